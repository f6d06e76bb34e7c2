"""Taking wrappers off their tuned code, for the tuning thread alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import attrs

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@attrs.frozen(eq=False)
class Scope:
    handler: Handler | None
    owner: int
    bystanders: frozenset[threading.Thread]

    def applies(self) -> bool:
        """True on the owner's thread and, for a recording, on those started since: others are serving."""
        if threading.get_ident() == self.owner:
            return True
        return self.handler is not None and threading.current_thread() not in self.bystanders


scopes: list[Scope] = []


def current_scope() -> Scope | None:
    return next((scope for scope in reversed(scopes) if scope.applies()), None)


@contextlib.contextmanager
def diverted(handler: Handler | None = None) -> Iterator[None]:
    """Send every wrapper's calls to `handler(wrapped, args, kwargs)`, or with none, straight to eager."""
    scope = Scope(handler, threading.get_ident(), frozenset(threading.enumerate() if handler else ()))
    scopes.append(scope)
    try:
        yield
    finally:
        scopes.remove(scope)
