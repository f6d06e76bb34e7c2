"""What we assume of torch's private interfaces. Run these first on a new release of torch."""

import re

import pytest
import torch
from torch import nn

from aitune._base import torch_private as private
from support import ROOT


def test_they_are_used_nowhere_else():
    use = re.compile(r"\btorch(\.\w+)*\._(?!_)\w+|from torch\S* import _|(?<!self)[.\"]_(parameters|buffers|modules)\b")
    files = [path for path in ROOT.glob("aitune-*/src/**/*.py") if path.name != "torch_private.py"]
    assert files and not [str(path) for path in files if use.search(path.read_text())]


def test_a_modules_tables():
    module = nn.BatchNorm1d(2)
    assert all(isinstance(vars(module)[name], dict) for name in (*private.HOOK_TABLES, *private.MEMBER_TABLES))
    assert not private.has_hooks(module) and callable(getattr(module, private.CALL_IMPL))
    module.register_buffer("empty", None, persistent=False)
    assert private.buffers_of(module)["empty"] is None and "empty" in private.unsaved_buffers(module)
    module.register_forward_pre_hook(print)
    module.compile(backend="eager")
    assert private.has_hooks(module) and callable(vars(module)[private.COMPILED_CALL])


def test_modes():
    assert not private.any_autocast() and not private.is_traced()
    with torch.autocast("cpu"), torch.enable_grad():
        private.set_grad_enabled(False)
        assert private.any_autocast() and not torch.is_grad_enabled()
    seen = []
    torch.vmap(lambda x: seen.append(private.is_traced()) or x)(torch.ones(2))
    assert seen == [True]


def test_edits_are_counted_and_reads_are_seen():
    class Names(private.PlainDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(private.operator_name(op))
            return op(*args, **(kwargs or {}))

    x, names = torch.ones(1), []
    before = private.version_of(x)
    with Names():
        assert private.is_traced() and x.add_(1).item() == 2
    assert private.version_of(x) > before and names == ["aten::add_", private.READ_SCALAR]


def test_a_borrowed_tensor_shares_memory():
    x = torch.zeros(4, 3)[1:].T
    private.borrowed(x).add_(1)
    assert x.all()


def test_an_exports_assumptions_are_found():
    class Even(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 2 == 0 else x

    program = torch.export.export(Even(), (torch.ones(4),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    (size,) = next(iter(program.graph.nodes)).meta["val"].shape
    symbol, conditions = private.symbolic(size), private.shape_assumptions([size])
    assert [all(condition.subs(symbol, n) for condition in conditions) for n in (6, 7)] == [True, False]


@pytest.mark.gpu
def test_the_raw_stream_is_the_current_one():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.raw_stream(torch.cuda.current_device()) == stream.cuda_stream
