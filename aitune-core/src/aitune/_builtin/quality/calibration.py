"""A graph's calls over all the calibration data. Fixed ranges from the few that tuning checks lose several points."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from aitune._runtime.plan import Plan
from aitune._runtime.scope import diverted
from aitune._runtime.wrapper_state import WrapperState
from aitune._spec.calls import Binder, autocast_state
from aitune._spec.graph import cloned
from aitune._spec.tensors import total_bytes

_MAX_BYTES, _MAX_SECONDS = 256 << 20, 20.0


def calibration_calls(
    wrapped: WrapperState, plan: Plan, calls: Iterable[Callable[[], Any]]
) -> list[list[torch.Tensor]]:
    """The tensors of each call of `plan`'s graph that `calls` make, as far as there is time and room."""
    found: list[list[torch.Tensor]] = []
    binder, wanted, room = Binder(wrapped.module.forward), plan.spec.input_spec.tensors, _MAX_BYTES

    def collect(called: WrapperState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal room
        if called is wrapped and room > 0:
            leaves = plan.match(binder.bind(args, kwargs)[0], wrapped.module.training, autocast_state())
            if leaves is not None:
                pairs = zip(leaves, wanted, strict=True)
                found.append([cloned(torch.as_tensor(leaf, dtype=own.dtype, device=own.device)) for leaf, own in pairs])
                room -= total_bytes(found[-1])
        return called.module.forward(*args, **kwargs)

    deadline = time.monotonic() + _MAX_SECONDS
    with diverted(collect):
        for call in calls:
            call()
            if room <= 0 or time.monotonic() > deadline:
                break
    return found
