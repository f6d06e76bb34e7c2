"""What a plugin offers through `aitune_quantizations`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import attrs

from aitune._backend.backend import Backend


@attrs.frozen
class Quantization:
    """A way to run a graph in fewer bits. It is tried only under `quality=`, and judged on whole results.

    `make` takes the names of the `Linear` and convolution layers that must stay in higher precision, as
    `named_modules` of the target's module has them, and returns an unbuilt backend. The search ranks layers by
    simulating `weights` and `activations`, whose scale is one for each "row", or one for the whole "tensor".
    Higher priorities go first, and one is skipped when less than `min_seconds` of the time budget is left.
    One that is not `by_layer` cannot leave layers out, and is tried only on all.
    """

    make: Callable[[tuple[str, ...]], Backend]
    weights: Literal["int8", "int4", "fp8"] = "int8"
    activations: Literal["row", "tensor"] | None = None
    priority: int = 50
    min_seconds: float = 0.0
    by_layer: bool = True
