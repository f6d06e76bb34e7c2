"""Whole runs: what they do, what they show, and how they fail."""

import ctypes
import dataclasses
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import aitune
import aitune.torch as ait
from aitune.errors import TuningError
from aitune.plugin import Job
from aitune.torch.tune_strategy import FastestStrategy, FirstWinsStrategy, OneBackendStrategy
from support import (
    ROOT,
    Clock,
    Costly,
    Paced,
    Snapshot,
    forced,
    graphs,
    is_gone,
    mlp,
    run_python,
    served,
    trials,
    tuned,
)

X = torch.linspace(-1, 1, 32).reshape(4, 8)


def race(*backends):
    return FastestStrategy(list(backends)).enable_performance_validation(False)


def test_a_dry_run_builds_nothing(caplog):
    class Unbuildable(Snapshot):
        def build(self, *args):
            pytest.fail("a dry run built a backend")

    caplog.set_level("INFO", "aitune")
    model = ait.Module(mlp(), strategy=forced(Unbuildable()))
    ait.tune(model, X, dry_run=True)
    model(X)
    assert "Dry run: would tune Sequential" in caplog.text and served(model) == (0, 1)


def test_a_second_model_and_then_the_first_again():
    first, second = (ait.Module(mlp(n), strategy=forced(Snapshot())) for n in (8, 3))
    for model, x in ((first, X), (second, X[:, :3]), (first, X[None])):
        assert [module.name for module in ait.tune(model, x).modules] == ["Sequential"]
    for model, x in ((first, X), (second, X[:, :3]), (first, X[None])):
        torch.testing.assert_close(model(x), model[2](model[1](model[0](x))))
    assert served(first) == (2, 0) and served(second) == (1, 0)


class Raising(Snapshot):
    def build(self, *args):
        print("said by Python")
        libc = ctypes.CDLL(None)
        libc.puts(b"said by C")
        raise ValueError("no such kernel")


def test_a_builds_output_goes_to_its_log_and_its_failure_to_the_user(capfd, warned):
    fast = ait.optimize(mlp(), X, strategy=race(Raising(name="Raising"), Snapshot()))
    failed = trials(fast)["Raising"]
    log = Path(failed.log_file).read_text()
    assert failed.status == "failed" and "no such kernel" in failed.reason and "no such kernel" in warned()
    assert "said by Python" in log and "said by C" in log and "Traceback" in log
    assert "said by" not in "".join(capfd.readouterr())
    assert trials(fast)["Snapshot"].status == "selected"


class WithJob(Snapshot):
    def __init__(self, fault):
        super().__init__(name=fault)

    def compile_jobs(self, module, graph_spec, data, device, cache_dir):
        (cache_dir / "input").touch()
        return [Job(f"faulty_jobs:{self.name}", cache_dir, ("input",), (), {"marker": str(Path("pid").absolute())})]


def test_a_job_that_dies_costs_one_candidate(warned):
    fast = ait.optimize(mlp(), X, strategy=race(WithJob("segfault"), WithJob("fail"), Snapshot()))
    assert "SIGSEGV" in trials(fast)["segfault"].reason and "SIGSEGV" in warned()
    assert "ValueError: bad graph" in trials(fast)["fail"].reason
    assert [trial.candidate for trial in graphs(fast)[0].selected] == ["Snapshot"]


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["build_timeout_s", "time_budget_s"])
def test_a_job_that_never_ends_is_killed_with_its_children(limit, warned):
    fast = ait.optimize(mlp(), X, strategy=race(Snapshot(), WithJob("sleep")), **{limit: 6})
    assert trials(fast)["sleep"].status == "timed out" and "timed out" in warned()
    assert trials(fast)["Snapshot"].status == "selected" and is_gone("pid")


@pytest.mark.slow
def test_a_build_in_this_process_is_stopped_by_its_timeout():
    class Sleeping(Snapshot):
        def build(self, *args):
            time.sleep(1000)

    fast = ait.optimize(mlp(), X, strategy=race(Sleeping(name="Sleeping"), Snapshot()), build_timeout_s=2)
    assert [trial.status for trial in trials(fast).values()] == ["timed out", "selected"]


@pytest.mark.slow
@pytest.mark.parametrize("stalls_in", ["job", "process"])
def test_one_backend_raises_its_own_timeout_but_not_the_end_of_the_budget(stalls_in):
    class Sleeping(Snapshot):
        def build(self, *args):
            time.sleep(1000)

    model, backend = mlp(), WithJob("sleep") if stalls_in == "job" else Sleeping()
    fast = ait.optimize(model, X, strategy=OneBackendStrategy(backend), time_budget_s=3)
    assert [trial.status for trial in trials(fast).values()] == ["timed out"]
    assert ait.get_report(fast).needed_budget_s > 3 and torch.equal(fast(X), model(X))
    with pytest.raises(TimeoutError, match="build_timeout_s"):
        ait.optimize(mlp(), X, strategy=OneBackendStrategy(backend), build_timeout_s=1)


def test_a_spent_budget_keeps_the_best_so_far(monkeypatch):
    real = time.monotonic

    class Slow(Snapshot):
        def build(self, *args):
            monkeypatch.setattr(time, "monotonic", lambda: real() + 1000)
            return super().build(*args)

    fast = ait.optimize(mlp(), X, strategy=race(Slow(name="Slow"), Snapshot()), time_budget_s=100)
    assert trials(fast)["Slow"].status == "selected" and "time_budget_s" in trials(fast)["Snapshot"].reason


def test_ctrl_c_in_a_build_leaves_the_earlier_tuning_and_the_streams(capfd):
    class Interrupted(Snapshot):
        def build(self, *args):
            signal.raise_signal(signal.SIGINT)

    fast = tuned(mlp(), X, Snapshot())
    expected = fast(X)
    with pytest.raises(KeyboardInterrupt):
        ait.tune(ait.Module(fast, strategy=race(Snapshot(), Interrupted())), X)
    os.write(1, b"back on the console")
    assert torch.equal(fast(X), expected) and served(fast) == (2, 0)
    assert "back on the console" in capfd.readouterr().out


def test_ctrl_c_during_a_job_kills_it(register):
    class Interrupting:
        @aitune.hookimpl(wrapper=True)
        def aitune_run_job(self, job):
            waiter = "import os, sys, time\nwhile not os.path.exists('pid'): time.sleep(0.05)\nos.kill(os.getppid(), 2)"
            with subprocess.Popen([sys.executable, "-c", waiter]):
                return (yield)

    register(Interrupting())
    model = ait.Module(mlp(), strategy=race(WithJob("sleep")))
    with pytest.raises(KeyboardInterrupt):
        ait.tune(model, X)
    assert is_gone("pid") and model(X).shape == (4, 4)


def test_failures_can_be_raised_instead():
    class Broken(FirstWinsStrategy):
        def _tune(self, *args):
            raise OSError("disk full")

    model = ait.Module(mlp(), strategy=Broken())
    assert "disk full" in next(ait.tune(model, X).graphs())[1].reason
    with pytest.raises(OSError, match="disk full"):
        ait.tune(model, X, ignore_failing_modules=False)


@pytest.mark.parametrize(
    ("model", "why"), [(mlp(), "no candidate was built and found correct"), (torch.nn.Dropout(), "different answers")]
)
def test_a_graph_that_stays_original_can_raise_too(model, why):
    wrapper = ait.Module(model, strategy=FirstWinsStrategy([Snapshot(torch.neg)]))
    with pytest.raises(TuningError, match=why):
        ait.tune(wrapper, X, ignore_failing_modules=False)


@pytest.mark.slow
def test_the_table_says_who_won_and_why_each_other_lost():
    strategy = FastestStrategy([Snapshot(torch.neg, "Wrong"), Raising(name="Raising"), Snapshot()])
    strategy.min_speedup_threshold_percent = -99.9
    report = ait.get_report(ait.optimize(mlp(), X, strategy=strategy))
    text, data = str(report), json.loads(json.dumps(report.to_dict(), allow_nan=False))
    for wanted in ("Speed-up", "Wrong: its error, 2, is above the tolerance", "no such kernel", "Tuned 1 of 1 graphs"):
        assert wanted in text
    winner = data["modules"][0]["graphs"][0]["trials"][2]
    assert winner["status"] == "selected" and winner["error"] == 0 and set(winner["speedup"]) == {"1", "2", "4"}


def test_progress_is_plain_lines_in_a_pipe_and_can_be_turned_off(capfd):
    for shown in (True, False):
        ait.config.progress = shown
        tuned(mlp(), X, Snapshot())
        text = capfd.readouterr().err
        assert ("[aitune]   Building Snapshot" in text and "Speed-up" in text) if shown else not text
        assert "\x1b" not in text


@pytest.mark.parametrize(
    ("columns", "end"), [(100, "...: 4.00x at batch 1, 4.00x at batch 2, 4.00x at batch 4"), (50, "long...")]
)
def test_a_progress_line_loses_some_of_a_long_name_and_no_part_of_a_figure(columns, end, capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    ait.config.progress, clock = True, Clock()
    strategy = FastestStrategy([Paced("a " + "long " * 20, clock, lambda _: 1)], profiling_config=clock.config())
    ait.tune(ait.Module(Costly(clock, lambda _: 4), strategy=strategy), X)
    (line,) = [line for line in capfd.readouterr().err.splitlines() if line.startswith("[aitune]   a long")]
    assert len(line) == columns and line.endswith(end)


@pytest.mark.slow
def test_progress_is_live_on_a_terminal_and_names_stay_text():
    code = "from support import *; tuned(ait.Module(mlp(), '[red]\\x1b]0;x\\x07'), torch.ones(2, 8), Snapshot())"
    ours, theirs = pty.openpty()
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "AITUNE_PROGRESS": "1", "TERM": "xterm", "PYTHONPATH": path}
    with subprocess.Popen([sys.executable, "-c", code], stderr=theirs, env=environment) as child:
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # the other end has closed
            os.close(ours)
    assert child.returncode == 0 and b"Tuned 1 of 1" in shown and b"[red]" in shown and b"\x1b]0;" not in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")  # the cursor is back


@pytest.mark.slow
def test_importing_loads_no_compiler_or_runtime():
    loaded = run_python("import sys, aitune.torch as ait; ait.Module, ait.optimize; print(*sys.modules)").stdout.split()
    heavy = {"torch._dynamo", "torch._inductor", "onnx", "onnxruntime", "torchao", "transformers", "ray", "tensorrt"}
    assert not heavy & set(loaded)


@pytest.mark.slow
def test_an_export_ends_with_the_time_budget():
    class Endless(Snapshot):
        def compile_jobs(self, *args):
            while True:
                time.sleep(0.01)

    strategy = FirstWinsStrategy([Endless()])
    (trial,) = trials(ait.optimize(mlp(), torch.randn(2, 8), strategy=strategy, time_budget_s=3)).values()
    assert trial.status == "timed out" and "the time budget" in trial.reason


def test_the_functions_result_need_not_be_one_that_can_be_rebuilt():
    @dataclasses.dataclass
    class Output(dict):
        images: torch.Tensor
        flags: list | None

        def __post_init__(self):
            self["images"] = self.images

    fast = ait.Module(mlp(), strategy=forced(Snapshot()))
    assert ait.tune(lambda x: Output(fast(x), None), torch.randn(2, 8)).end_to_end_error == 0


@torch.no_grad()
def test_sizes_at_the_border_of_two_winners_are_checked_while_tuning():
    class Exact(Paced):
        guards_shapes = True

    clock = Clock()
    backends = [Exact("small", clock, lambda rows: rows), Exact("large", clock, lambda _: 4)]
    strategy = FastestStrategy(backends, profiling_config=clock.config())
    fast = ait.optimize(Costly(clock, lambda _: 99), torch.randn(32, 4), strategy=strategy, batch_sizes=[2, 32])
    assert [trial.serves for trial in trials(fast).values()] == [(2,), (32,)]
    for rows in range(1, 33):
        fast(torch.randn(rows, 4))
    assert served(fast) == (32, 0) and ait.stats(fast)["checked"] == 0
