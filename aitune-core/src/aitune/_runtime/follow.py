"""Keeping a variant's code when the module's weights or adapters are replaced."""

from __future__ import annotations

import abc
import logging
import threading
import time
import weakref

import attrs
import torch

from aitune._backend.backend import Backend
from aitune._base.text import summary
from aitune._base.torch_private import global_hook_tables
from aitune._runtime.plan import Code, Variant
from aitune._runtime.scope import diverted
from aitune._runtime.watch import Change, Watch
from aitune._spec.attributes import hooked_child
from aitune._spec.calls import inference
from aitune._spec.graph import GraphSpec
from aitune._spec.offload import why_offloaded
from aitune._spec.state import ModuleState, preserved_randomness
from aitune._spec.trace import trace_of

logger = logging.getLogger("aitune")

# Following costs several calls. After this many changes, it gets no more than this share of the time.
_BURST, _SHARE = 16, 0.1


class FollowsChanges(abc.ABC):
    """A backend whose compiled code holds no weights."""

    graph_spec: GraphSpec

    @property
    def can_follow(self) -> bool:
        return True

    @abc.abstractmethod
    def rebound(self, module: torch.nn.Module) -> Backend | None:
        """A backend with the same compiled code for `module` as it is now, or None if none of that code fits."""


@attrs.define
class _Attempts:
    lock: threading.RLock = attrs.Factory(threading.RLock)
    refused: Watch | None = None  # of the last state that no code fitted
    allowance: float = _BURST
    last_at: float = 0.0
    last_s: float = 1.0

    def take_turn(self) -> bool:
        now = time.monotonic()
        self.allowance = min(_BURST, self.allowance + _SHARE * (now - self.last_at) / self.last_s)
        self.last_at = now
        if self.allowance < 1:
            return False
        self.allowance -= 1
        return True


_attempts: weakref.WeakKeyDictionary[Variant, _Attempts] = weakref.WeakKeyDictionary()


def follow(variant: Variant, code: Code, change: Change | None) -> Change | None:
    """Give `variant` new `code` for its changed module, if its backend can. Returns the change if it still stands.

    The new code starts a new epoch, so its first call in each class of shapes is compared with eager.
    """
    backend = code.backend
    if not (change and code.watch and isinstance(backend, FollowsChanges) and backend.can_follow):
        return change
    if variant.check.is_lossy:  # it was judged on the weights that it had, and no call of it is compared
        return change
    module, attempts = code.watch.module, _attempts.setdefault(variant, _Attempts())
    postponed = Change(change.what)  # not lasting, so that a later call tries again
    with attempts.lock:
        if variant.code is not code:  # another thread was first
            return None
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return postponed
        if attempts.refused and not attempts.refused.change() and not attempts.refused.epoch:
            return change
        if reason := why_offloaded(module):
            return Change(reason, lasting=True)
        if hooked_child(module) or any(global_hook_tables()) or not attempts.take_turn():
            return postponed
        try:
            fresh = _rebound(variant, backend, module)
        except Exception as error:
            logger.info("%s cannot follow the change: %s", variant.description, summary(error))
            fresh = None
        attempts.last_s = max(time.monotonic() - attempts.last_at, 1e-3)
        if not (fresh and fresh.code and fresh.code.watch):
            attempts.refused = Watch(module, False, False, variant.volatile)
            return change
        fresh.code.watch.epoch = code.watch.epoch + 1
        attempts.refused, variant.check, variant.code = None, fresh.check, fresh.code
    return None


def _rebound(variant: Variant, backend: FollowsChanges, module: torch.nn.Module) -> Variant | None:
    graph, check = backend.graph_spec, variant.check
    with diverted(), preserved_randomness(), inference(graph.autocast):
        if (rebound := backend.rebound(module)) is None:
            return None
        if check.trace:
            state = ModuleState(module)
            check = attrs.evolve(check, trace=trace_of(module, graph, check.trace.shapes))
            # A CUDA graph would not replay what it does to its own state.
            if state.updated() or state.written():
                state.restore(attributes=True)
                return None
        return Variant(rebound, module, graph, check, variant.volatile)
