"""Small models, backends and helpers that the tests share."""

import copy
import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from torch import nn

import aitune.torch as ait
from aitune.plugin import FlatBackend, ShapeGuard, export_graph
from aitune.torch.backend import Backend, TorchEagerBackend
from aitune.torch.tune_strategy import ModelExecutionTimeMeasuringStrategy, OneBackendStrategy, ProfilingConfig

ROOT = Path(__file__).resolve().parent.parent


def mlp(features=8):
    return nn.Sequential(nn.Linear(features, 16), nn.GELU(), nn.Linear(16, 4)).eval()


def small_bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    return BertModel(BertConfig(vocab_size=100, **sizes)).eval()


def tokens(*shape):
    return {"input_ids": torch.randint(1, 100, shape), "attention_mask": torch.ones(shape, dtype=torch.long)}


class Function(nn.Module):
    """A module around a plain function, with that function's signature."""

    def __init__(self, function):
        super().__init__()
        self.forward = function
        self.eval()


def forced(backend):
    """A strategy that selects `backend` if it is correct, whoever wins a timing."""
    return OneBackendStrategy(backend).enable_performance_validation(False)


def tuned(model, dataset, backend=None, **options):
    return ait.optimize(model, dataset, strategy=forced(backend or TorchEagerBackend()), **options)


def graphs(wrapper):
    return [graph for _, graph in ait.get_report(wrapper).graphs()]


def trials(wrapper):
    return {trial.candidate: trial for graph in graphs(wrapper) for trial in graph.trials}


def served(wrapper):
    """Calls served by (tuned code, the original)."""
    stats = ait.stats(wrapper)
    return stats["tuned"], stats["fallback"]


class Snapshot(Backend):
    """A third party's three-method backend. It runs a copy of the module, as a compiler would, then `edit`."""

    def __init__(self, edit=None, name="Snapshot"):
        self.edit, self.name = edit, name

    def build(self, module, graph_spec, data, device, cache_dir):
        self.module = copy.deepcopy(module)
        return self

    def infer(self, *args, **kwargs):
        result = self.module(*args, **kwargs)
        return self.edit(result) if self.edit else result

    def describe(self):
        return self.name


class ExportedProgram(FlatBackend):
    """Runs the export itself: all that a compiler would get, without the wait for one."""

    def build(self, module, graph_spec, data, device, cache_dir):
        exported = export_graph(module, graph_spec, data)
        self.graph_spec, self.guard = graph_spec, exported.guard
        self.program = copy.deepcopy(exported.program.module(check_guards=False))
        self.guard.save(cache_dir / "guard.json")
        self.guard = ShapeGuard.load(cache_dir / "guard.json")
        return self

    def accepts_shapes(self, shapes):
        return self.guard.accepts(shapes)

    def run_flat(self, tensors):
        return self.program.forward(*tensors)

    def describe(self):
        return "ExportedProgram"


class Guarded(ExportedProgram):
    guards_shapes = True


class Clock:
    """Time that passes only when a `Costly` module or a `Paced` backend says so."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def __deepcopy__(self, memo):
        return self

    def config(self, **fields):
        fields = {"batching": "batch_sizes" in fields, **fields}
        return ProfilingConfig(measuring_strategy=ModelExecutionTimeMeasuringStrategy(self), **fields)


class Costly(nn.Module):
    """Doubles its input, in `cost(batch size)` milliseconds."""

    def __init__(self, clock, cost):
        super().__init__()
        self.clock, self.cost = clock, cost

    def forward(self, x):
        self.clock.now += self.cost(len(x)) / 1e3
        return 2 * x


class Paced(Backend):
    """The same answer as `Costly`, at its own cost."""

    def __init__(self, name, clock, cost):
        self.name, self.module = name, Costly(clock, cost)

    def build(self, module, graph_spec, data, device, cache_dir):
        return self

    def infer(self, x):
        return self.module(x)

    def describe(self):
        return self.name


def wakes_torch_threads(call):
    """OpenMP starts workers for each thread that first gives it work, so a new thread shows whether `call` does."""

    def starts_threads(work):
        before = {thread.id for thread in psutil.Process().threads()}
        work()
        return any(thread.id not in before for thread in psutil.Process().threads())

    count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(1) as pool:
            woke = pool.submit(starts_threads, torch.no_grad()(call)).result()
            assert woke or pool.submit(starts_threads, lambda: torch.ones(1 << 20)).result()
            return woke
    finally:
        torch.set_num_threads(count)


def is_gone(marker):
    pid = int(Path(marker).read_text())
    for _ in range(100):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return True
        time.sleep(0.05)
    return False


def run_python(code, *arguments, cwd=None, env=None, check=True):
    """Runs `code` in a new process that can import this file."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": path, **(env or {})}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
