"""Why compiled code failed. Torch 2.11 raises "API call failed", and only prints the cause."""

from __future__ import annotations

import os
import re
from pathlib import Path

_UNEXPLAINED = "API call failed"
_TAIL_BYTES = 1 << 16
# An operator prints its own error, and the compiled code then prints which call failed.
_PRINTED = re.compile(r"(?:^Error|Exception in aoti_torch): (.+)", re.MULTILINE)
_STDERR = Path("/proc/self/fd/2")


def _printed_last() -> str:
    """The end of the standard error, where that is a file, as it is during a build and in a job."""
    try:
        if not _STDERR.is_file():
            return ""
        with _STDERR.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return log.read().decode(errors="replace")
    except OSError:
        return ""


def with_cause(error: RuntimeError) -> RuntimeError:
    """`error`, or one that names its cause."""
    if _UNEXPLAINED not in str(error):
        return error
    causes = [line for line in _PRINTED.findall(_printed_last())[-2:] if _UNEXPLAINED not in line]
    return RuntimeError(f"{causes[-1] if causes else 'the compiled code printed the cause to stderr'} ({error})")
