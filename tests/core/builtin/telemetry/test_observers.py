import csv
import threading
import time

import pytest
import torch
from pipelines import Refusing
from torch import nn

import aitune.torch as ait
from aitune._builtin.telemetry import hardware
from aitune.plugin import plugin_manager
from support import Snapshot, forced, mlp, tuned

X = torch.randn(2, 8)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def ranges(monkeypatch):
    """The calls that reach the real nvtx: a message for a push, and None for a pop."""
    nvtx, calls = pytest.importorskip("nvtx"), []
    push, pop = nvtx.push_range, nvtx.pop_range
    monkeypatch.setattr(nvtx, "push_range", lambda message, **kwargs: calls.append(message) or push(message, **kwargs))
    monkeypatch.setattr(nvtx, "pop_range", lambda **kwargs: calls.append(None) or pop(**kwargs))
    return calls


@pytest.fixture
def rows(monkeypatch, tmp_path):
    """Turns hardware metrics on. Calling it ends them, and returns the CSV's rows."""
    monkeypatch.setenv("AITUNE_HARDWARE_METRICS", "1")

    def read():
        hardware.stop()
        (path,) = tmp_path.glob("*.csv")
        return list(csv.DictReader(path.read_text().splitlines()))

    yield read
    hardware.stop()


def test_turned_off_they_add_nothing_to_a_call(ranges, tmp_path):
    class Own(Snapshot):
        def make_runner(self, graph_spec):
            return len

    assert plugin_manager().hook.aitune_infer(backend=Own(), graph_spec=None) is len
    tuned(mlp(), X)(X)
    assert not ranges and not list(tmp_path.glob("*.csv"))
    assert "aitune-hardware" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("device", DEVICES)
def test_nvtx_ranges_are_balanced_after_failures_too(device, ranges, monkeypatch):
    monkeypatch.setenv("AITUNE_NVTX_EVENTS", "1")
    x, broken = X.to(device), []
    with pytest.raises(KeyboardInterrupt):
        tuned(mlp().to(device), x, Refusing("Sequential", KeyboardInterrupt))
    fast = tuned(mlp().to(device), x, Snapshot(lambda result: result[99] if broken else result))
    broken.append(True)
    fast(x)
    assert ranges[-2:] == ["infer graph_0 Snapshot", None]
    assert {"tune run", "record", "build Sequential graph_0 Snapshot"} <= set(ranges)
    depths = torch.tensor([1 if message else -1 for message in ranges]).cumsum(0)
    assert depths.min() == depths[-1] == 0


def test_hardware_metrics_follow_the_phases_and_keep_names_as_text(rows):
    fast = ait.Module(mlp(), "=1+1", forced(Snapshot(name='@a,"b"\n')))
    ait.tune(fast, X)
    fast(X)
    found = rows()
    assert {"record", "build", "verify", "measure", "inference"} <= {row["phase"] for row in found}
    build = next(row for row in found if row["phase"] == "build")
    assert (build["module"], build["candidate"]) == ("'=1+1", '\'@a,"b"\\n')
    assert all(float(row["process_memory_mb"]) > 10 and 0 <= float(row["cpu_percent"]) <= 100 for row in found)
    assert ("gpu_power_w" in build) == torch.cuda.is_available()


def test_an_unwritable_csv_warns_once(rows, monkeypatch, tmp_path, warned):
    monkeypatch.setenv("AITUNE_HARDWARE_METRICS_PATH", str(tmp_path))
    assert ait.get_report(tuned(mlp(), X)).status == "finished"
    assert warned().count("Hardware metrics cannot be written") == 1


@pytest.mark.gpu
def test_hardware_metrics_have_real_utilisation_and_power(rows, monkeypatch):
    monkeypatch.setenv("AITUNE_HARDWARE_METRICS_PATH", "gpu.csv")
    x = torch.randn(4096, 4096, device="cuda")
    fast, end = tuned(nn.Linear(4096, 4096).cuda().eval(), x, batch_sizes=[4096]), time.monotonic() + 3
    while time.monotonic() < end:
        fast(x).sum().item()
    mine = [row for row in rows() if row["phase"] == "inference" and row["gpu_index"] == "0"]
    assert max(float(row["gpu_utilization_percent"]) for row in mine) > 30
    assert max(float(row["gpu_power_w"]) for row in mine) > 20
    assert mine[0]["gpu_uuid"].endswith(str(torch.cuda.get_device_properties(0).uuid))
