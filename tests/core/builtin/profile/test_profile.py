import json

import pytest
import torch
from pipelines import Codec, Pipeline, Slow, latent_diffusion
from torch import nn

import aitune.torch as ait
from aitune._builtin.profile.device import device_seconds
from aitune._builtin.profile.regions import LABEL
from support import Snapshot, tuned

X = torch.randn(2, 8)


def regions(result):
    data = json.loads(json.dumps(result.data))
    parts = [*data["regions"], data["residual"]]
    assert sum(part["cpu_ms"] for part in parts) == pytest.approx(data["wall_ms"])
    assert all(part["cpu_ms"] >= 0 for part in parts)
    return {region["name"]: region for region in data["regions"]}


def test_modules_and_methods_are_attributed_and_nothing_is_left_behind(tmp_path):
    decode = Codec.decode
    result = ait.profile(Pipeline(), X, warmup_runs=1, measured_runs=2)
    found = regions(result)
    assert {name: (r["kind"], r["calls"]) for name, r in found.items()} == {
        "net": ("untuned", 3),
        "vae.decode": ("method", 1),
    }
    assert found["net"]["cpu_ms"] >= 12 and found["vae.decode"]["cpu_ms"] >= 4
    assert "| vae.decode | method | 1 |" in result.markdown() and "Residual" in result.markdown()
    assert Codec.decode is decode and not list(tmp_path.iterdir())


def test_a_tuned_region_inside_a_method_is_not_counted_twice():
    pipe = tuned(Pipeline(), X, Snapshot(), batch_sizes=[2])
    found = regions(ait.profile(pipe, X, warmup_runs=1, measured_runs=2))
    assert {name: r["kind"] for name, r in found.items()} == {
        "net": "tuned",
        "vae.decoder": "tuned",
        "vae.decode": "method",
    }
    assert found["vae.decoder"]["cpu_ms"] >= 4 and ait.stats(pipe)["fallback"] == 0


def test_a_dataset_and_a_trace(tmp_path):
    vae, seen = Codec(), []
    vae.decoder.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, 0].item()))
    samples = [torch.full((8,), value) for value in (1.0, 2.0)]
    result = ait.profile(
        vae, samples, inference_function=vae.decode, warmup_runs=1, measured_runs=2, trace_file="t.json"
    )
    assert set(regions(result)) == {"Codec.decode", "decoder"} and seen[:3] == [2, 4, 2]
    names = [event.get("name") for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]]
    assert names.count(LABEL + "Codec.decode") == 2


def test_names_stay_text_in_markdown():
    model = type("<i>x</i>|[a](b)\n", (Slow,), {})(0)
    assert r"| &lt;i&gt;x&lt;/i&gt;\|\[a\](b)\\n |" in ait.profile(model, X, measured_runs=1).markdown()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="measured_runs"):
        ait.profile(Slow(0), X, measured_runs=0)
    with pytest.raises(ValueError, match="empty"):
        ait.profile(Slow(0), [])
    with pytest.raises(TypeError, match="inference_function"):
        ait.profile(Slow(0), X, inference_function=3)


def test_device_work_counts_where_it_was_launched():
    def span(name, start, length):
        return {"cat": "user_annotation", "name": LABEL + name, "ts": start, "dur": length}

    events = [span("outer", 0, 100), span("inner", 10, 20)]
    for number, (launched, length) in enumerate([(5, 1e6), (15, 2e6), (50, 4e6), (200, 8e6)]):
        events.append({"cat": "cuda_runtime", "ts": launched, "args": {"correlation": number}})
        events.append({"cat": "kernel", "ts": 1000, "dur": length, "args": {"correlation": number}})
    assert device_seconds(events) == {LABEL + "outer": 5, LABEL + "inner": 2, None: 8}


def test_diffusers_pipeline():
    pipe, generate = latent_diffusion()
    found = regions(
        ait.profile(pipe, torch.randn(1, 4, 8), inference_function=generate, warmup_runs=1, measured_runs=1)
    )
    assert {name: region["calls"] for name, region in found.items()} == {"unet": 2, "vae.decode": 1}


@pytest.mark.gpu
def test_device_time_is_attributed():
    model = nn.Sequential(nn.Linear(4096, 4096), nn.Identity()).cuda()
    result = ait.profile(model, torch.randn(4096, 4096, device="cuda"))
    found, data = regions(result), result.data
    assert found["0"]["device_ms"] > 0.1 and found["1"]["device_ms"] == 0
    assert sum(r["device_ms"] for r in [*found.values(), data["residual"]]) == pytest.approx(data["device_ms"])
