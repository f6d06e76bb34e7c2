"""Seeing the steps of fused optimisers, which edit weights without torch counting it."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_lock = threading.Lock()
_alarms: weakref.WeakSet[StepAlarm] = weakref.WeakSet()


class StepAlarm:
    """`rang` once a fused optimiser has updated one of `parameters`."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.rang, self.ids = False, set(map(id, parameters))
        with _lock:
            _listen()
            _alarms.add(self)


@functools.cache
def _listen() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():  # a compiled step counts its edits
        return
    groups = [group["params"] for group in optimizer.param_groups if group.get("fused")]
    if stepped := {id(parameter) for group in groups for parameter in group if parameter.grad is not None}:
        with _lock:
            for alarm in _alarms:
                alarm.rang = alarm.rang or not stepped.isdisjoint(alarm.ids)
