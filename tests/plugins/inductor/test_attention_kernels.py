"""An attention kernel that loses when it is timed alone gets no build."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from aitune_backend_inductor import attention_kernels
from aitune_backend_inductor.attention_kernels import is_outrun
from support import Function


def outrun_kernels(attend, device):
    x = torch.randn(2, 8, 4096, 64, dtype=torch.bfloat16, device=device)
    program = torch.export.export(Function(attend), (x,))
    return {kernel for kernel in ("cudnn", "flash") if is_outrun(kernel, program.graph.nodes, x.device)}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("times", "outrun"), [((1, 2), {"flash"}), ((2, 1), {"cudnn"}), ((1, 1.1), set())], ids=["cudnn", "flash", "tie"]
)
def test_only_a_kernel_that_is_far_slower_is_left_out(times, outrun, monkeypatch):
    real = attention_kernels._milliseconds
    scripted = dict(zip(attention_kernels._KERNELS.values(), times, strict=True))

    def milliseconds(attend, first, device):
        assert 0 < real(attend, first, device) < 1e3
        return scripted[first]

    monkeypatch.setattr(attention_kernels, "_milliseconds", milliseconds)
    order = torch._C._get_sdp_priority_order
    x = torch.ones(1, 1, 8, 64, dtype=torch.bfloat16, device="cuda")
    scaled_dot_product_attention(x, x, x)  # torch settles its order at the first call
    before = order()
    assert outrun_kernels(lambda x: scaled_dot_product_attention(x, x, x), "cuda") == outrun
    assert order() == before


@pytest.mark.gpu
def test_with_a_mask_every_kernel_is_built():
    assert not outrun_kernels(lambda x: scaled_dot_product_attention(x, x, x, x[0, 0, :, :1] > 0), "cuda")
