"""What a compile job needs to open an export, and who shares one."""

import gc
import weakref

import pytest
import torch

import aitune.torch as ait
from aitune.plugin import CompiledBackend, Job, Precision, Transformed, export_graph
from aitune.torch.tune_strategy import FastestStrategy
from backend_support import jobs_here
from support import Function, Snapshot, mlp, trials, tuned


@torch.library.custom_op("no_such_package::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)


def test_a_job_imports_the_module_that_defines_a_custom_operator():
    found = []

    class Exporting(Snapshot):
        def build(self, module, graph_spec, data, device, cache_dir):
            found.extend(export_graph(module, graph_spec, data).imports())
            return super().build(module, graph_spec, data, device, cache_dir)

    tuned(Function(lambda x: doubled(x).sin()), torch.randn(2, 3), Exporting())
    assert found == [__name__]


def no_work(folder):
    pass


@pytest.mark.slow
def test_stacks_with_the_same_transforms_share_an_export_and_one_is_held_at_a_time(monkeypatch):
    monkeypatch.setenv("AITUNE_MAX_JOBS", "4")
    programs, held = [], []

    def alive():
        gc.collect()
        return [program() is not None for program in programs]

    class Saving(CompiledBackend):
        def __init__(self, name):
            self.name = name

        def make_job(self, module, graph_spec, data, device, cache_dir):
            exported = export_graph(module, graph_spec, data)
            programs.append(weakref.ref(exported.program))
            held.append(alive())
            exported.save(cache_dir / "program.pt2")
            return Job(f"{__name__}:no_work", cache_dir, (), ("program.pt2",))

        def open_artifacts(self, folder, device):
            held.append(any(alive()))
            self.program = torch.export.load(folder / "program.pt2").module()

        def run_flat(self, tensors):
            return self.program(*tensors)

        def describe(self):
            return self.name

    dtypes = {"a": torch.float16, "b": torch.float16, "c": torch.bfloat16}
    stacks = [Transformed(Saving(name), [Precision(dtype)]) for name, dtype in dtypes.items()]
    with jobs_here():
        fast = ait.optimize(mlp(), torch.randn(2, 8), strategy=FastestStrategy(stacks), tolerance=0.1, batch_sizes=[2])
    assert held[:4] == [[True], [True, True], [False, False, True], False]
    a, b, c = (trials(fast)[stack.describe()].error for stack in stacks)
    assert 0 < a == b < c
