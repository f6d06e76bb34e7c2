"""Taking wrappers off their tuned code, for the tuning thread alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from aitune._base.intercept import Args, Kwargs, Proceed, intercepting

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@attrs.frozen(eq=False)
class Scope:
    """`threads` are the one that opened it and, for a recording, those that they start. Others are serving."""

    handler: Handler | None
    threads: set[threading.Thread]


scopes: list[Scope] = []


def current_scope() -> Scope | None:
    return next((scope for scope in scopes[::-1] if threading.current_thread() in scope.threads), None)


@contextlib.contextmanager
def diverted(handler: Handler | None = None) -> Iterator[None]:
    """Send every wrapper's calls to `handler(wrapped, args, kwargs)`, or with none, straight to eager."""
    scope = Scope(handler, {threading.current_thread()})

    def start(proceed: Proceed, thread: Any, args: Args, kwargs: Kwargs) -> Any:
        if threading.current_thread() in scope.threads:
            scope.threads.add(thread)
        return proceed(thread, args, kwargs)

    scopes.append(scope)
    try:
        with intercepting(start, threading.Thread, "start") if handler else contextlib.nullcontext():
            yield
    finally:
        scopes.remove(scope)
