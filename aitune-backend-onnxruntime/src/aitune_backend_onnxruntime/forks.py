"""A forked child has none of a session's threads, and would wait for them for ever when it frees the session."""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Any

_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def keep_after_fork(session: Any) -> None:
    _sessions.add(session)


def _never_free() -> None:
    for session in _sessions:
        # Any Python reference would be dropped when the interpreter exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


os.register_at_fork(after_in_child=_never_free)
