"""NVTX ranges for Nsight Systems, with `AITUNE_NVTX_EVENTS` set."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Generator, Sequence
from typing import Any

import torch

from aitune import hookimpl
from aitune._backend.backend import Backend, Runner
from aitune._base.config import env_flag
from aitune._base.events import Event
from aitune._base.text import printable
from aitune._spec.graph import GraphSpec

logger = logging.getLogger("aitune")

DOMAIN = "AITune"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pushed: list[Any] = []  # for each open span the library or None, since the variable may change meanwhile


_thread = _Thread()


@functools.cache
def _library() -> Any:
    try:
        import nvtx
    except ImportError:
        logger.warning("AITUNE_NVTX_EVENTS is set, but there are no ranges without nvtx: run `pip install nvtx`.")
        return None
    return nvtx


def active_nvtx() -> Any:
    return _library() if env_flag("AITUNE_NVTX_EVENTS") else None


@hookimpl
def aitune_event(event: Event) -> None:
    span, _, edge = event.kind.partition("_")
    if edge == "started":
        _thread.pushed.append(nvtx := active_nvtx())
        if nvtx:
            words = (event.phase or f"tune {span}", event.module, event.graph, event.candidate)
            nvtx.push_range(printable(" ".join(filter(None, words))), domain=DOMAIN)
    elif span != "trial" and edge == "finished" and _thread.pushed and (nvtx := _thread.pushed.pop()):
        nvtx.pop_range(domain=DOMAIN)


@hookimpl(wrapper=True)
def aitune_infer(backend: Backend, graph_spec: GraphSpec) -> Generator[None, Runner, Runner]:
    run = yield
    if not (nvtx := active_nvtx()):
        return run
    message = printable(f"infer {graph_spec.name} {backend.describe()}")

    def ranged(tensors: Sequence[torch.Tensor]) -> Any:
        nvtx.push_range(message, color="green", domain=DOMAIN)
        try:
            return run(tensors)
        finally:
            nvtx.pop_range(domain=DOMAIN)

    return ranged
