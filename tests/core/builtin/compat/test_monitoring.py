"""`aitune.utils.monitoring`."""

import csv
from pathlib import Path

import nvtx
import pytest
import torch

from aitune.utils.monitoring import annotate, disable_hardware_metrics, enable_hardware_metrics, snapshot
from support import mlp, tuned


def phases(path):
    return {row["phase"] for row in csv.DictReader(Path(path).read_text().splitlines())}


@annotate(color="green")
def double(x):
    return 2 * x


def test_annotations_are_nvtx_ranges_only_when_those_are_on(monkeypatch, tmp_path):
    calls, push, pop = [], nvtx.push_range, nvtx.pop_range
    monkeypatch.setattr(
        nvtx, "push_range", lambda text, **kw: push(text, **kw) or calls.append((text, kw.get("color")))
    )
    monkeypatch.setattr(nvtx, "pop_range", lambda **kw: pop(**kw) or calls.append(None))
    assert double(2) == 4 and not calls and not list(tmp_path.iterdir())
    monkeypatch.setenv("AITUNE_NVTX_EVENTS", "1")
    with pytest.raises(TypeError, match="NoneType"), annotate("outer", color="no such colour"):
        double(None)
    assert calls[0][0] == "outer" and calls[1:] == [("double", "green"), None, None]
    with pytest.raises(TypeError, match=r"@annotate\(\)"):
        annotate(double)


def test_an_annotation_breaks_no_graph():
    assert torch.compile(double, backend="eager", fullgraph=True)(torch.ones(1)) == 2


def test_metrics_are_switched_by_the_program_whatever_the_variable_says(monkeypatch, tmp_path):
    enable_hardware_metrics()
    double(1)
    with annotate("setup"):
        tuned(mlp(), torch.randn(2, 8))
    enable_hardware_metrics()
    with annotate("afresh"):
        pass
    monkeypatch.setenv("AITUNE_HARDWARE_METRICS", "1")
    disable_hardware_metrics()
    with annotate("too late"):
        pass
    first, second = sorted(map(phases, tmp_path.glob("*.csv")), key=len, reverse=True)
    assert {"double", "setup/record", "setup/build"} <= first and second == {"afresh", "other"}


def test_a_snapshot_has_the_samples_since_the_last_reset(monkeypatch, warned):
    snapshot("off.csv")
    assert "hardware metrics are off" in warned() and not Path("off.csv").exists()
    monkeypatch.setenv("AITUNE_HARDWARE_METRICS_PATH", "all.csv")
    enable_hardware_metrics()
    for name, reset in (("a", False), ("b", True), ("c", True)):
        with annotate(name):
            pass
        snapshot(f"{name}.csv", reset_metrics=reset)
    found = [phases(f"{name}.csv") - {"other"} for name in ("a", "b", "c", "all")]
    assert found == [{"a"}, {"a", "b"}, {"c"}, {"a", "b", "c"}]
    with pytest.raises(ValueError, match="another path"):
        snapshot("all.csv")
