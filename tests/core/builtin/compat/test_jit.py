"""Just-in-time mode's switches, settings and printouts."""

import copy
import threading

import pytest
import torch
from pipelines import Block, Stack
from torch import nn

import aitune.torch as ait
from aitune.plugin import Job, run_job_locally
from aitune.torch import jit
from support import Snapshot, forced, mlp, run_python

X = torch.randn(2, 8)
BOOTSTRAP = {"AUTOWRAPT_BOOTSTRAP": "aitune_enable_jit_tuning"}


@pytest.fixture(autouse=True)
def inference():
    ait.jit_config.strategy = forced(Snapshot())
    with torch.no_grad():
        yield


def tuned_names():
    return [module.name for report in jit.reports() for module, graph in report.graphs() if graph.selected]


def hierarchy():
    lines = []
    ait.PatchedModule.print_hierarchy(lines.append)
    return lines[1:]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["import torch", "from aitune.global_context import global_context"])
def test_the_variable_turns_the_mode_on_whichever_is_imported_first(first):
    script = f"""
        import sys
        assert "torch" not in sys.modules
        {first}
        import torch
        import aitune.torch as ait
        from support import Snapshot, forced, mlp

        ait.jit_config.strategy = forced(Snapshot())
        with torch.no_grad():
            mlp()(torch.ones(2, 8))
        print(ait.jit.stats()["tuned"])
    """
    assert run_python(script, env=BOOTSTRAP).stdout == "1\n"


def test_a_compile_job_does_not_inherit_the_variable(monkeypatch, tmp_path):
    job = "import os\ndef run(folder, *_, **__):\n    print('hooks:', repr(os.environ['AUTOWRAPT_BOOTSTRAP']))"
    (tmp_path / "printing_job.py").write_text(job)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("AUTOWRAPT_BOOTSTRAP", "aitune_enable_jit_tuning,other")
    job = Job("printing_job:run", tmp_path, (), ())
    run_job_locally(job, threading.Event())
    assert "hooks: 'other'" in job.log_file.read_text()


def test_only_modules_constructed_in_a_decorated_function_are_tuned():
    before, constructor = mlp(), nn.Module.__init__

    @ait.patch_for_jit_tuning
    def create(scale):
        return Block(scale).eval(), copy.deepcopy(before)

    block, twin = create(scale=2.0)
    for model in (before, mlp()):
        model(X)
    assert not jit.reports() and nn.Module.__init__ is constructor and create.__name__ == "create"
    nn.Sequential(block, twin)(X)
    assert tuned_names() == ["Block", "Sequential"] and jit.stats()["tuned"] == 2


def test_the_decorator_does_not_narrow_a_mode_that_is_on():
    jit.start()
    ait.patch_for_jit_tuning(Block)()
    mlp()(X)
    assert tuned_names() == ["Sequential"]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(x) if x.abs().sum() >= 0 else x


@pytest.mark.parametrize(("detect", "names"), [(False, ["Branching"]), (True, ["Branching.block"])])
def test_a_module_with_a_graph_break_can_give_way_to_its_children(detect, names):
    ait.jit_config.detect_graph_breaks, model = detect, Branching().eval()
    expected = model(X)
    jit.start()
    assert all(torch.equal(model(X), expected) for _ in range(2))
    assert tuned_names() == names


@pytest.mark.parametrize(("required", "runs"), [(False, [0, 1, 1, 1]), (True, [0, 0, 0, 1])])
def test_tuning_can_wait_for_an_axis_to_vary(required, runs):
    ait.jit_config.min_samples, ait.jit_config.batch_axis_required = 2, required
    model, seen = mlp(), []
    jit.start()
    for rows in (2, 2, 2, 3):
        model(torch.randn(rows, 8))
        seen.append(len(jit.reports()))
    assert seen == runs


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (("pipe", "pipelines.Blo"), {"Block"}),
        (("pipelines.Block",), {"Block.norm", "Block.linear"}),
        (("pipelines", "torch.nn.modules.linear"), {"Block.norm"}),
        (("pipelines", "torch"), set()),
    ],
)
def test_modules_can_be_excluded_by_class_module_or_package(patterns, names, monkeypatch):
    monkeypatch.setattr("aitune._builtin.selection.MIN_SHARE", 0)
    ait.jit_config.patch_exclude, model = patterns, Block().eval()
    jit.start()
    for _ in range(2):
        model(X)
    assert set(tuned_names()) == names
    with pytest.raises(TypeError, match="patch_exclude"):
        ait.jit_config.patch_exclude = "torch"


def test_the_hierarchy_and_the_history_show_each_modules_fate(monkeypatch, capsys):
    monkeypatch.setattr("aitune._builtin.selection.MIN_SHARE", 0)
    ait.jit_config.min_samples, ait.jit_config.skip_modules = 2, ["Stack.blocks.1"]
    model = Stack((1.0, 2.0))
    jit.start()
    model(X)
    assert hierarchy()[:2] == [
        "Stack params=176 level=0 state=recording calls=1",
        "  ModuleList params=176 level=1 state=init",
    ]
    for _ in range(4):
        model(X)
    lines = hierarchy()
    assert lines[0] == "Stack params=176 level=0 state=eager calls=5" and len(lines) == 8
    assert lines[2] == "    Block params=88 level=2 state=tuned backend=Snapshot calls=4"
    assert lines[3] == "      LayerNorm params=16 level=3 state=detached"
    assert lines[5] == "    Block params=88 level=2 state=skipped calls=4"
    texts = []
    ait.PatchedModule.print_history(texts.append)
    (steps,) = map(str.splitlines, texts)
    assert steps[:3] == [
        "Stack: recording its calls",
        "Stack: tuning on 2 calls",
        "Stack: not tuned, so its children are tried",
    ]
    assert steps[-1] == "Stack.blocks.0: tuned"
    ait.PatchedModule.print_hierarchy()
    assert capsys.readouterr().out.splitlines() == ["JIT Tuning Hierarchy:", *lines]
