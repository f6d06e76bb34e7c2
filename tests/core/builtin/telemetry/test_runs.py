import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pipelines import Refusing

import aitune.torch as ait
from aitune.torch.backend import TorchEagerBackend
from aitune.torch.tune_strategy import FastestStrategy
from support import Snapshot, mlp, run_python, served, tuned

X = torch.randn(2, 8)


def runs(path=None):
    data = json.loads((path or ait.config.tuning_data_output_path).read_text(), parse_constant=pytest.fail)
    assert data["schema_version"] == 1
    return data["runs"]


def test_every_attempt_of_every_run_is_written():
    backends = [Refusing("Sequential"), Snapshot(lambda result: result * torch.inf), TorchEagerBackend()]
    first = ait.get_report(ait.optimize(mlp(), X, strategy=FastestStrategy(backends)))
    tuned(mlp(), X)
    assert runs()[0] == json.loads(json.dumps(first.to_dict())) and len(runs()) == 2
    failed, wrong, eager = runs()[0]["modules"][0]["graphs"][0]["trials"]
    assert (failed["status"], failed["reason"], wrong["status"]) == ("failed", "RuntimeError: refused", "inaccurate")
    assert eager["throughput"]["2"] > 0 and eager["baseline_throughput"]["2"] > 0


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failed_run_is_written(error, tmp_path, monkeypatch):
    monkeypatch.setenv("AITUNE_TUNING_DATA_PATH", "mine/data.json")
    with pytest.raises(error):
        tuned(mlp(), X, Refusing("Sequential", error))
    (run,) = runs(tmp_path / "mine" / "data.json")
    assert run["status"] == "failed" and "refused" in run["failure"]


def test_a_snapshot_shows_a_run_under_way():
    class Snapping(Snapshot):
        def build(self, *args):
            ait.snapshot_tuning_data("now.json")
            return super().build(*args)

    report = ait.get_report(tuned(mlp(), X, Snapping()))
    statuses = {run["run_id"]: run["status"] for run in runs(ait.config.cache_dir.parent / "now.json")}
    assert statuses[report.run_id] == "running"


def test_an_unwritable_path_warns_and_tuning_goes_on(tmp_path, warned):
    (tmp_path / "file").touch()
    ait.config.tuning_data_output_path = tmp_path / "file" / "report.json"
    fast = tuned(mlp(), X)
    fast(X)
    assert served(fast) == (1, 0) and warned().count("Telemetry cannot be written") == 1


def test_a_foreign_file_is_set_aside(tmp_path):
    ait.config.tuning_data_output_path = "notes.json"
    (tmp_path / "notes.json").write_text("[1, 2]")
    tuned(mlp(), X)
    assert len(runs()) == 1 and [path.read_text() for path in tmp_path.glob("notes.json.*.bak")] == ["[1, 2]"]


@pytest.mark.slow
def test_two_processes_keep_each_others_runs(tmp_path):
    code = """
        import pathlib, sys, time, torch
        from support import mlp, tuned
        pathlib.Path(sys.argv[1]).touch()
        while len(list(pathlib.Path().glob("*.ready"))) < 2:
            time.sleep(0.01)
        for _ in range(10):
            tuned(mlp(), torch.ones(1, 8), dry_run=True)
    """
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: run_python(code, name), ["a.ready", "b.ready"]))
    assert len({run["run_id"] for run in runs()}) == 20
