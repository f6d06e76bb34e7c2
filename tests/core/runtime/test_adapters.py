"""Edits that PEFT and diffusers make, with no `ait.invalidate`. Each shows on the next call, and can be undone."""

import pytest
import torch
from torch import nn

from support import ExportedProgram, mlp, served, tuned

X = torch.linspace(-1, 1, 16).reshape(2, 8)


def lora(seed=1):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    base = mlp()
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False))
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
    return model.eval()


def swap_in(seed):
    def swap(model):
        from peft.utils.hotswap import hotswap_adapter

        lora(seed).save_pretrained(f"adapter-{seed}")
        hotswap_adapter(model, f"adapter-{seed}", "default", torch_device="cpu")

    return swap


def scale(factor):
    return lambda model: model.base_model.model[0].scale_layer(factor)


@torch.no_grad()
def assert_followed_and_undone(fast, model, edit, undo, *args):
    before = fast(*args)
    edit(fast)
    torch.testing.assert_close(fast(*args), model(*args))
    undo(fast)
    torch.testing.assert_close(fast(*args), before)
    assert served(fast) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "undo"),
    [
        (swap_in(2), swap_in(1)),
        (lambda model: model.merge_adapter(), lambda model: model.unmerge_adapter()),
        (scale(4.0), scale(0.25)),
        (lambda model: model.set_adapter("other"), lambda model: model.set_adapter("default")),
        (lambda model: model.disable_adapter_layers(), lambda model: model.enable_adapter_layers()),
    ],
    ids=["hot-swap", "merge", "scale", "switch", "disable"],
)
def test_peft(edit, undo):
    model = lora()
    assert_followed_and_undone(tuned(model, X, ExportedProgram()), model, edit, undo, X)


def test_adapters_can_be_switched_without_end():
    model = lora()
    fast = tuned(model, X, ExportedProgram())
    for name in ["other", "default"] * 50:
        model.set_adapter(name)
        torch.testing.assert_close(fast(X), model(X))
    assert served(fast) == (50, 50)


@pytest.mark.parametrize("how", ["edited", "replaced"])
def test_an_attention_processor(how):
    processors = pytest.importorskip("diffusers.models.attention_processor")

    class Scaled(processors.AttnProcessor2_0):
        def __init__(self, scale):
            self.scale = [scale]

        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
            return super().__call__(attn, hidden_states) * self.scale[0]

    def set_scale(value):
        if how == "replaced":
            return lambda model: model[0].set_processor(Scaled(value))
        return lambda model: model[0].processor.scale.__setitem__(0, value)

    model, x = nn.Sequential(processors.Attention(8, heads=2, dim_head=4, processor=Scaled(1.0))).eval(), X[:, None]
    assert_followed_and_undone(tuned(model, x, ExportedProgram()), model, set_scale(3.0), set_scale(1.0), x)


def test_an_edit_of_a_table_entry_that_the_next_call_does_not_read():
    class Priced(nn.Module):
        def __init__(self):
            super().__init__()
            self.settings = {"prices": [1.0, 2.0, 3.0]}

        def forward(self, region):
            return torch.tensor(self.settings["prices"])[region]

    model = Priced().eval()
    fast = tuned(model, torch.tensor([0, 1]), ExportedProgram())
    model.settings["prices"][2] = 9.0
    assert [fast(torch.tensor(regions)).tolist() for regions in ([0, 1], [2, 2])] == [[1, 2], [9, 9]]
