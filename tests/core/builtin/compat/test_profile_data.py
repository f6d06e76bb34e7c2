"""The keys of `ait.profile(...).data` that NVIDIA AITune documents."""

import datetime
import json

import pytest
import torch
from pipelines import Pipeline
from torch import nn

import aitune
import aitune.torch as ait
from aitune._builtin.profile.device import device_seconds
from aitune._builtin.profile.regions import LABEL
from support import Snapshot, mlp, tuned

X = torch.randn(2, 8)


def test_the_trace_file_is_absolute_or_none(tmp_path):
    assert ait.profile(mlp(), X, measured_runs=1).trace_file is None
    path = ait.profile(mlp(), X, measured_runs=1, trace_file="t.json").trace_file
    assert path == tmp_path.resolve() / "t.json" and json.loads(path.read_text())["traceEvents"]


def test_the_setup_the_runs_and_the_operators():
    pipe = Pipeline()
    pipe.net = tuned(pipe.net, X, Snapshot())
    data = ait.profile(pipe, {"x": X, "b": 1}, inference_function=lambda x, b: pipe(x), measured_runs=2).data
    assert data == json.loads(json.dumps(data))
    assert (data["schema_version"], data["aitune_version"], data["warnings"]) == (1, aitune.__version__, [])
    assert datetime.datetime.fromisoformat(data["created_at"]).tzinfo
    assert data["config"] == {"warmup_runs": 3, "measured_runs": 2, "uses_inference_function": True}
    assert (data["target"], data["input"]) == ({"type": "pipelines.Pipeline"}, {"args_count": 0, "kwargs": ["b", "x"]})
    regions = {region["id"]: (region["module_type"], region.get("wrapper_state")) for region in data["regions"]}
    assert regions == {
        "aot_module:net": ("pipelines.Slow", "tuned"),
        "untuned_module:vae.decode": ("pipelines.Codec", None),
    }
    assert [run["run_index"] for run in data["runs"]] == [0, 1]
    for run, ms in zip(data["runs"], data["runs_ms"], strict=True):
        parts = [*run["regions"], run["residual"]]
        assert [(part["region_id"], part["calls"]) for part in parts[:-1]] == list(
            zip(sorted(regions), (3, 1), strict=True)
        )
        assert run["timing"]["wall_time_us"] == pytest.approx(1e3 * ms) and parts[0]["cpu_time_us"] >= 12_000
        assert sum(part["cpu_time_us"] for part in parts) == pytest.approx(run["timing"]["cpu_time_us"])
        assert sum(part["cpu_time_fraction"] for part in parts) == pytest.approx(1)
    events = data["profiler"]["key_averages"]["cpu_time_total"]["events"]
    totals = [event["cpu_time_total_us"] for event in events]
    assert 0 < len(events) <= 20 and totals == sorted(totals, reverse=True)
    (linear,) = (event for event in events if event["key"] == "aten::linear")
    assert (linear["count"], linear["device_type"]) == (8, "CPU")
    assert linear["self_cpu_time_total_us"] < linear["cpu_time_total_us"]
    if not torch.cuda.is_initialized():
        assert data["profiler"]["activities"] == ["CPU"]
        assert "device_time" not in json.dumps([data["runs"], data["profiler"]])


def test_a_wrapper_that_is_not_tuned_says_why():
    recording = ait.Module(mlp())
    passthrough = ait.optimize(mlp(), X, strategy=ait.FastestStrategy([Snapshot(torch.neg)]))
    data = ait.profile(
        nn.ModuleList([recording, passthrough]), X, inference_function=lambda x: recording(x) + passthrough(x)
    ).data
    states = {region["id"]: region["wrapper_state"] for region in data["regions"]}
    assert states == {"aot_module:0": "recording", "aot_module:1": "passthrough"}
    assert "No module" in ait.profile(mlp(), X, inference_function=torch.neg).data["warnings"][0]


def test_device_work_counts_in_the_run_that_launched_it():
    spans = [("run 1", 0, 50), ("run 10", 60, 50), (LABEL + "net", 70, 10)]
    events = [{"cat": "user_annotation", "name": name, "ts": start, "dur": length} for name, start, length in spans]
    for number, launched in enumerate([5, 65, 75]):
        events.append({"cat": "cuda_runtime", "ts": launched, "args": {"correlation": number}})
        events.append({"cat": "kernel", "ts": 1000, "dur": 1e6 * 2**number, "args": {"correlation": number}})
    assert device_seconds(events, "run 1") == {None: 1}
    assert device_seconds(events, "run 10") == {None: 2, LABEL + "net": 4}


@pytest.mark.gpu
def test_the_device_keys():
    data = ait.profile(nn.Sequential(nn.Linear(2048, 2048)).cuda(), torch.randn(2048, 2048), measured_runs=2).data
    assert data == json.loads(json.dumps(data)) and data["profiler"]["activities"] == ["CPU", "CUDA"]
    for run in data["runs"]:
        parts = [*run["regions"], run["residual"]]
        assert sum(part["device_time_us"] for part in parts) == pytest.approx(run["timing"]["device_time_us"])
        assert sum(part["device_time_fraction"] for part in parts) == pytest.approx(1)
        assert max(region["device_time_us"] for region in run["regions"]) > 10
    top = data["profiler"]["key_averages"]["device_time_total"]["events"][0]
    assert top["device_time_total_us"] >= top["self_device_time_total_us"] and top["device_time_total_us"] > 10
