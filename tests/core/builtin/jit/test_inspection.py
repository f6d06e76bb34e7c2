import gc
import itertools
import json
import re
import tracemalloc
import weakref

import pytest
import torch
from pipelines import Stack
from torch import nn

from aitune._builtin.jit.switch import save_report
from aitune.torch import jit
from aitune.torch.jit.config import JITMode
from support import mlp, run_python, small_bert, tokens


def recorded(path=None):
    page = (path or save_report("report.html")).read_text()
    return {row["path"]: row for row in json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])}


def test_the_tree_has_times_shapes_and_batch_axes():
    before = Stack()
    expected = before(torch.ones(2, 3, 8))
    jit.start(JITMode.INSPECT)
    assert torch.equal(before(torch.ones(2, 3, 8)), expected)
    before(x=torch.ones(4, 7, 8))
    mlp()(torch.ones(1, 8))
    rows = recorded()
    block = rows["Stack.blocks.1"]
    assert (block["depth"], block["calls"], block["parameters"], block["type"]) == (1, 2, 88, "pipelines.Block")
    (signature,) = rows["Stack"]["signatures"]
    tensor = {"type": "float32", "shape": [[2, 4], [3, 7], [8, 8]], "batch_axes": [0]}
    assert signature == {"calls": 2, "inputs": [{"path": "x", **tensor}], "outputs": [{"path": "output", **tensor}]}
    assert rows["Stack"]["seconds"] >= sum(rows[f"Stack.blocks.{index}"]["seconds"] for index in range(3)) > 0
    assert "Sequential.2" in rows and not jit.reports()


def test_structured_results_and_gradients_are_unchanged():
    model, batch = small_bert(), tokens(2, 5)
    (expected,) = torch.autograd.grad(model(**batch).pooler_output.sum(), model.pooler.dense.weight)
    jit.start(JITMode.INSPECT)
    (actual,) = torch.autograd.grad(model(**batch).pooler_output.sum(), model.pooler.dense.weight)
    assert torch.equal(actual, expected)
    assert "output.pooler_output" in [row["path"] for row in recorded()["BertModel"]["signatures"][0]["outputs"]]


def test_a_failing_call_keeps_its_error_and_spoils_nothing():
    model = mlp()
    jit.start(JITMode.INSPECT)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(1, 3))
    model(torch.ones(1, 8))
    assert {path: row["calls"] for path, row in recorded().items()} == dict.fromkeys(
        ["Sequential", "Sequential.0", "Sequential.1", "Sequential.2"], 1
    )


class Restless(nn.Module):
    def forward(self, x, step):
        return nn.Identity()(x)


@pytest.mark.slow
def test_memory_does_not_grow_with_calls_shapes_or_short_lived_modules():
    model = Restless()
    jit.start(JITMode.INSPECT)

    def traced_after(steps):
        for step in steps:
            nn.Identity()(model(torch.empty(1, step), step))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        sizes = [traced_after(range(first, first + 1000)) for first in range(1, 4000, 1000)]
    finally:
        tracemalloc.stop()
    # A leak shows in every stretch. One of the interpreter's own tables may be reallocated in any single one.
    assert min(late - early for early, late in itertools.pairwise(sizes)) < 4 * 1000  # half a pointer a step
    assert set(recorded()) == {"Restless", "Restless.(Identity)", "Identity"}
    alive, model = weakref.ref(model), None
    assert alive() is None


@pytest.mark.slow
def test_the_import_turns_it_on(tmp_path):
    run_python("""
        import aitune.torch.jit.enable_inspection as inspection
        import torch
        torch.nn.Linear(2, 2)(torch.ones(2))
        inspection.save_report("file.html", "MODEL NAME")
    """)
    assert list(recorded(tmp_path / "file.html")) == ["Linear"]


@pytest.mark.gpu
def test_asynchronous_work_counts_for_the_module_that_launched_it():
    model = nn.Sequential(nn.Linear(8192, 8192), nn.Identity()).cuda()
    x = torch.randn(8192, 8192, device="cuda")
    model(x)
    jit.start(JITMode.INSPECT)
    model(x)
    rows = recorded()
    # 1.1 TFLOP takes any card more than this, and a launch much less.
    assert rows["Sequential.0"]["seconds"] > max(5e-4, 10 * rows["Sequential.1"]["seconds"])
