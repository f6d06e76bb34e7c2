"""Traffic whose shapes keep changing."""

import itertools

import pytest
import torch

from support import ExportedProgram, Function, Guarded, served, tuned

SAMPLES = [torch.randn(length, 4) for length in (9, 12)]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "checks"), [(Guarded(), 4 * 3), (ExportedProgram(), 12 * 112)])
@torch.no_grad()
def test_a_backend_with_an_exact_guard_is_checked_once_for_each_class_of_sizes(backend, checks):
    calls = []
    fast = tuned(Function(lambda x: (calls.append(None), x.cumsum(1))[1]), SAMPLES, backend)
    calls.clear()
    for rows, length in itertools.product(range(2, 14), range(17, 129)):
        x = torch.randn(rows, length, 4)
        torch.testing.assert_close(fast(x), x.cumsum(1))
    assert len(calls) == checks and served(fast) == (12 * 112, 0)


@torch.no_grad()
def test_a_model_that_branches_on_a_size_is_right_at_every_size():
    model = Function(lambda x: x + 1 if x.shape[1] == 13 or x.shape[1] > 27 else x * 2)
    fast = tuned(model, SAMPLES, Guarded())
    for length in [*range(1, 40)] * 2:
        x = torch.randn(2, length, 4)
        assert torch.equal(fast(x), model(x))
    assert served(fast) == (2 * 26, 2 * 13)
