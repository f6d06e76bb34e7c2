"""`torch.compile`'s code beside the core's captures, and after its end."""

import gc

import pytest
import torch
from torch import nn

from aitune._base.cuda_graph import own_casts
from aitune.torch.backend import TorchInductorJitBackend
from support import served, tuned


def test_the_casts_of_a_capture_are_made_anew_and_not_kept():
    layer, x = nn.Linear(4, 4), torch.ones(1, 4)

    def cast_weight():
        return layer(x).grad_fn.next_functions[0][0]

    with torch.autocast("cpu"):
        before = cast_weight()
        assert cast_weight() is before
        with own_casts():
            during = cast_weight()
        assert during is not before and cast_weight() is not during


@pytest.mark.slow
def test_frozen_code_runs_as_in_a_capture_and_its_weights_go_with_it():
    def copies():
        gc.collect()
        return sum(type(t) in (torch.Tensor, nn.Parameter) and t.numel() == 7 * 13 * 9 for t in gc.get_objects())

    model, x = nn.Sequential(nn.Conv2d(7, 13, 3), nn.BatchNorm2d(13)).eval(), torch.randn(2, 7, 4, 4)
    fast = tuned(model, x, TorchInductorJitBackend(freezing=True), batch_sizes=[2])
    with own_casts():
        fast(x)
    assert served(fast) == (1, 0) and copies() > 1
    del fast
    copies()  # the first collection ends the backend, and the next what that let go
    assert copies() == 1
