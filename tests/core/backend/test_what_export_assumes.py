"""Where torch.export and Inductor assume, or drop, more than their results say."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from aitune._backend.export import Exported
from aitune.plugin import ShapeGuard
from aitune_backend_inductor.torch_private import compile_package
from support import Function


def exported(module, x, *axes):
    with torch.no_grad():
        program = torch.export.export(module, (x,), dynamic_shapes=(dict.fromkeys(axes, torch.export.Dim.AUTO),))
    return Exported(program, [x], ShapeGuard.of(program, [x]))


class Lowered(BaseException):
    """Inductor has assumed all that it will, and only the C++ compiler is left."""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "holds", "breaks"),
    [
        (lambda x: functional.adaptive_avg_pool2d(x, 2), (5, 4, 8, 12), (3, 4, 4, 4)),
        (lambda x: x.diagonal(0, 2, 3) + 1, (5, 4, 6, 20), (3, 4, 20, 6)),
        (lambda x: functional.conv2d(x, torch.ones(8, 4, 3, 3)), (64, 4, 21, 9), None),
    ],
    ids=["a fixed size", "the lesser of two sizes", "only a choice of kernel"],
)
def test_a_guard_takes_on_what_inductor_assumes(function, holds, breaks, tmp_path, monkeypatch):
    def stop(*args, **kwargs):
        raise Lowered

    monkeypatch.setattr("torch._inductor.codecache.AotCodeCompiler.compile", stop)
    export = exported(Function(lambda x: (function(x),)), torch.randn(3, 4, 8, 12), 0, 2, 3)
    export.save(tmp_path / "exported.pt2")
    program = torch.export.load(tmp_path / "exported.pt2")
    with torch.no_grad(), pytest.raises(Lowered):
        compile_package(program, tmp_path / "model.pt2", {"cpp.vec_isa_ok": False})
    export.guard.narrowed(program).save(tmp_path / "guard.json")
    guard = ShapeGuard.load(tmp_path / "guard.json")
    assert guard.accepts((holds,)) and guard.accepts(((1, *holds[1:]),))
    assert breaks is None or (export.guard.accepts((breaks,)) and not guard.accepts((breaks,)))


def test_the_32_bit_limit_covers_tensors_made_under_autocast():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ x.t()).sum(1)

    guard = exported(Function(function), torch.randn(3, 4), 0).guard
    assert guard.accepts(((46_340, 4),)) and not guard.accepts(((46_341, 4),))


def test_a_square_root_of_a_size_holds_for_other_sizes_with_that_root():
    guard = exported(Function(lambda x: x[: int(x.shape[0] ** 0.5)] + 1), torch.randn(17), 0).guard
    assert [size for size in range(2, 40) if guard.accepts(((size,),))] == list(range(16, 25))


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        left, self.right = torch.randn(4, 8).chunk(2, dim=1)
        self.left = nn.Parameter(left)
        self.register_buffer("row", torch.randn(4).expand(4, 4), persistent=False)
        self.register_buffer("turn", torch.randn(4, dtype=torch.complex64).conj())

    def forward(self, x):
        return (x @ self.left @ self.right @ self.row) * self.turn


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_weights_that_are_views_reach_the_job_with_their_values(device, tmp_path, monkeypatch):
    with torch.device(device):
        module, x = Views(), torch.randn(3, 4)
    export = exported(module, x)
    if device == "cpu":  # from a GPU, `cpu` makes a dense copy
        monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor.detach().clone())
    export.save(tmp_path / "exported.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "exported.pt2").module()(x), module(x))
    assert export.program.state_dict["left"].data_ptr() == module.left.data_ptr()
