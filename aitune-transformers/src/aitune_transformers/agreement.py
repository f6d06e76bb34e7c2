"""Whether two ways to run a model give the same logits."""

from __future__ import annotations

import torch

from aitune.errors import CorrectnessCheckError
from aitune.plugin import Tolerance

_NOISE = {torch.float16: 2e-2, torch.bfloat16: 1e-1}


def same_code_tolerance(dtype: torch.dtype) -> Tolerance:
    """For the model's own code run in two ways, which differ only in their kernels' rounding."""
    return Tolerance(_NOISE.get(dtype, 5e-3), _logits_error)


def _logits_error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """A trained model's rounding shifts all of a row's logits alike, which changes no token's probability."""
    centred = [logits - logits.median(-1, keepdim=True).values for logits in (expected, actual)]
    error = Tolerance().error
    return min(error(expected, actual), error(*centred))


def logits_agree(dtype: torch.dtype, expected: torch.Tensor, actual: torch.Tensor) -> bool:
    try:
        same_code_tolerance(dtype).check(expected, actual)
    except CorrectnessCheckError:
        return False
    return True
