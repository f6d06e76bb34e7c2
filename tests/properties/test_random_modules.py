"""Random small modules and calls: after tuning, the original's answer or the original's error."""

import collections
import copy
import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aitune.torch as ait
from aitune.torch.backend import TorchEagerBackend
from aitune.torch.tune_strategy import FirstWinsStrategy
from support import ExportedProgram, Function, Snapshot, served, tuned

pytestmark = pytest.mark.slow

WIDTH = 4
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    left: object
    right: object


STEPS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "norm": lambda: nn.LayerNorm(WIDTH),
    "softmax": lambda: nn.Softmax(-1),
    "across rows": lambda: Function(lambda x: x - x.mean(0)),
    "view": lambda: Function(lambda x: x.view(-1, WIDTH).view(x.shape)),
    "branch on size": lambda: Function(lambda x: x * 2 if x.shape[-2] > 4 else -x),
    "branch on parity": lambda: Function(lambda x: x.flip(0) if len(x) % 2 else x + 1),
    "branch on value": lambda: Function(lambda x: x + 1 if x.sum() > 0 else x - 1),
    "size as number": lambda: Function(lambda x: x * x.shape[-2]),
    "slice": lambda: Function(lambda x: x[..., :3, :]),
    "select": lambda: Function(lambda x: x[x.flatten(1).sum(1) > 0]),
}
CONTAINERS = {
    "tuple": (lambda a, b: (a, b), lambda c: c),
    "list": (lambda a, b: [a, b], lambda c: c),
    "dict": (lambda a, b: {"b": b, "a": a}, lambda c: (c["a"], c["b"])),
    "namedtuple": (Pair, lambda c: c),
    "dataclass": (Box, lambda c: (c.left, c.right)),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "expanded": lambda x: x[:1].expand_as(x),
    "offset": lambda x: torch.cat([x, x])[len(x) :],
}


class Random(nn.Module):
    def __init__(self, steps, takes, gives):
        super().__init__()
        self.steps, self.takes, self.gives = nn.Sequential(*(STEPS[step]() for step in steps)), takes, gives
        self.eval()

    def forward(self, both, scale=1):
        x, shift = CONTAINERS[self.takes][1](both)
        y = self.steps(x if shift is None else x + shift) * scale
        return CONTAINERS[self.gives][0](y, (y.shape[-1], None))


def outcome(module, both, scale):
    try:
        return module(both, scale=scale)
    except Exception as error:
        return type(error)


USUAL = {"dtype": torch.float32, "shifted": True, "scale": 1}
UNUSUAL = [
    {"dtype": torch.float64},
    {"dtype": torch.int64},
    {"shifted": False},
    *({"scale": s} for s in (1.0, True, 2)),
]
calls = st.tuples(st.integers(0, 7), st.integers(1, 9), st.sampled_from(list(LAYOUTS)), st.sampled_from(UNUSUAL))


def test_any_call_gets_the_originals_answer_or_error():
    totals = collections.Counter()

    @settings(max_examples=60)
    @given(
        st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3),
        st.tuples(*[st.sampled_from(list(CONTAINERS))] * 2),
        st.sampled_from([ExportedProgram] * 3 + [Snapshot, TorchEagerBackend]),
        st.lists(st.integers(1, 7), min_size=2, max_size=3, unique=True),
        st.lists(calls, min_size=6, max_size=10),
    )
    def check(steps, containers, backend, lengths, later):
        torch.manual_seed(0)
        model, (pack, _), (_, unpack) = Random(steps, *containers), *map(CONTAINERS.get, containers)
        original = copy.deepcopy(model)
        fast = ait.Module(model, strategy=FirstWinsStrategy([backend()]).enable_performance_validation(False))
        ait.tune(lambda x: fast(pack(x, x.cos())), [torch.randn(length, WIDTH) for length in lengths])
        for rows, length, layout, unusual in later:
            for change in ({}, {}, unusual):  # twice with other values, since the first call of a shape is checked
                dtype, shifted, scale = (USUAL | change).values()
                x = LAYOUTS[layout](torch.randn(rows, length, WIDTH).to(dtype))
                expected, actual = (outcome(m, pack(x, x if shifted else None), scale) for m in (original, fast))
                if isinstance(expected, type):
                    assert actual is expected
                else:
                    assert type(actual) is type(expected) and unpack(actual)[1] == unpack(expected)[1]
                    torch.testing.assert_close(unpack(actual)[0], unpack(expected)[0], equal_nan=True)
        totals.update(dict(zip(("tuned", "original"), served(fast), strict=True)))

    check()
    assert min(totals.values()) > 200


DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.int8, torch.bool, torch.float8_e4m3fn]
tensors = st.tuples(
    st.sampled_from(["parameter", "buffer", "hidden", "attribute", "tied", "view"]),
    st.sampled_from(DTYPES),
    st.lists(st.integers(0, 3), max_size=3),
)


def holder(specs):
    model, last = nn.Linear(2, 2), torch.randn(2, 3)
    for index, (kind, dtype, shape) in enumerate(specs):
        name, last = f"t{index} é", last if kind in ("tied", "view") else (9 * torch.randn(shape)).to(dtype)
        if kind == "parameter":
            last = nn.Parameter(last, requires_grad=False)
        if kind in ("buffer", "hidden"):
            model.register_buffer(name, last, persistent=kind == "buffer")
        else:
            setattr(model, name, last.permute(list(range(last.ndim))[::-1]).detach() if kind == "view" else last)
    return model


@given(st.lists(tensors, max_size=5), st.booleans(), st.sampled_from(["cpu", "meta"]))
def test_any_tensors_come_back_from_a_checkpoint(specs, training, device):
    model, x = holder(specs).train(training), torch.randn(1, 2)
    path = ait.save(tuned(model, x), "m")
    with torch.device(device):
        fresh = holder(specs)
    loaded = ait.load(fresh, path)
    for name in (f"t{index} é" for index in range(len(specs))):
        ours, theirs = getattr(loaded, name), getattr(model, name)
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
        assert ours.tolist() == theirs.tolist()
    assert list(loaded.state_dict()) == list(model.state_dict()) and loaded.training == training
    assert torch.equal(loaded(x), model(x)) and served(loaded) == (1, 0)
