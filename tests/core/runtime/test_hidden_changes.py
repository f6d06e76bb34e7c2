"""Changes and inputs that no assignment to the module, and no shape or stride, gives away."""

import types

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from aitune._runtime.watch import MAX_EPOCHS
from support import ExportedProgram, Function, Snapshot, mlp, served, tuned

X = torch.linspace(-1, 1, 16).reshape(2, 8)


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.gains, self.offsets = types.SimpleNamespace(scale=2.0, label="a"), [1.0], {"x": 0.0}
        self.eval()

    def forward(self, x):
        return self.config.scale * self.gains[-1] * x + self.offsets["x"]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.config, "scale", 5.0),
        lambda model: setattr(model, "config", types.SimpleNamespace(scale=5.0)),
        lambda model: model.gains.append(3.0),
        lambda model: model.offsets.update(x=1.0),
    ],
)
def test_an_edit_inside_a_held_object_is_followed(change):
    model = Configured()
    fast = tuned(model, X, ExportedProgram())
    before = fast(X)
    change(model)
    assert not torch.equal(model(X), before)
    assert all(torch.equal(fast(X), model(X)) for _ in range(2)) and served(fast) == (1, 2)


def test_an_edit_that_changes_no_answer_keeps_tuned_code_unless_it_never_ends(warned):
    model = Configured()
    fast = tuned(model, X, ExportedProgram())
    for label in range(MAX_EPOCHS + 3):
        model.config.label = label
        assert torch.equal(fast(X), model(X))
    assert served(fast) == (MAX_EPOCHS, 3) and "config keeps changing" in warned()


def test_tuning_puts_back_a_list_that_is_the_modules_state():
    class Logging(nn.Module):
        def __init__(self):
            super().__init__()
            self.sizes = ["earlier"]

        def forward(self, x):
            self.sizes.append(len(x))
            return x + len(self.sizes)

    model = Logging().eval()
    tuned(model, X, Snapshot())
    assert model.sizes == ["earlier"]


def test_a_fused_optimisers_step_is_seen():
    model = mlp()
    fast = tuned(model, X, Snapshot())
    model(X).sum().backward()
    torch.optim.Adam(model.parameters(), lr=0.5, fused=True).step()
    assert torch.equal(fast(X), model(X)) and served(fast) == (0, 1)


def test_a_hook_on_all_modules_runs():
    model = mlp()
    fast = tuned(model, X, ExportedProgram())
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y + 1):
        assert torch.equal(fast(X), model(X))
    fast(X)
    assert served(fast) == (1, 1)


def test_forward_mode_derivatives_come_from_the_original():
    model = mlp()
    fast = tuned(model, X, Snapshot(torch.Tensor.detach))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(X, torch.ones_like(X))
        torch.testing.assert_close(*(forward_ad.unpack_dual(module(dual)).tangent for module in (fast, model)))


def test_a_backend_never_gets_a_tensor_that_is_only_marked_as_conjugated():
    class Native(ExportedProgram):
        def run_flat(self, tensors):
            return super().run_flat([torch.from_numpy(tensor.numpy()) for tensor in tensors])

    model, z = Function(lambda z: 2 * z), torch.randn(2, 4, dtype=torch.complex64)
    fast = tuned(model, z, Native())
    assert torch.equal(fast(z.conj()), model(z.conj())) and served(fast) == (1, 0)
