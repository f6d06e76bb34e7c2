"""Why a call ran eager, and the counts behind `ait.stats`. The reasons' wording is public, and stays."""

from __future__ import annotations

import collections
import logging
from collections.abc import Sequence
from typing import Any

import attrs

from aitune._base.config import config
from aitune._base.text import printable
from aitune.errors import NotCoveredError

logger = logging.getLogger("aitune")

UNCOVERED = "no tuned graph covers the call"
REFUSED = "the backend does not take this shape"
MISMATCH = "the backend's answer was off for this shape"
FAILED = "the backend failed"
DRIFTED = "an audit found the backend's answer off"
CHANGED = "the module changed after tuning"
NON_FINITE = "the backend's answer held NaN or infinity"
TRACED = "the call is being traced"


@attrs.frozen
class Fallback:
    """A reason with a `detail` warns, once. `transient` means that the next such call may be served."""

    reason: str
    detail: str = ""
    transient: bool = False


class CallStats:
    """Counts one module's calls by who served them. A `quiet` one neither warns nor is strict."""

    def __init__(self, name: str, quiet: bool = False) -> None:
        self.name, self.quiet = name, quiet
        self.tuned = self.checked = 0
        self.reasons: collections.Counter[str] = collections.Counter()
        self.last_problem = ""
        self._warned: set[str] = set()

    @property
    def calls(self) -> int:
        return self.tuned + sum(self.reasons.copy().values())

    def note(self, fallback: Fallback) -> None:
        self.reasons[fallback.reason] += 1
        if fallback.detail:
            self.last_problem = f"{fallback.reason}: {fallback.detail}"
            if fallback.reason not in self._warned and not self.quiet:
                self._warned.add(fallback.reason)
                logger.warning(printable(f"{self.name} runs eager, since {self.last_problem}"))

    def wants_detail(self, reason: str) -> bool:
        return self.quiet or config.strict_mode or reason not in self._warned

    def raise_if_strict(self, fallback: Fallback) -> None:
        if config.strict_mode and not self.quiet and fallback.reason in (UNCOVERED, REFUSED):
            detail = f": {fallback.detail}" if fallback.detail else "."
            raise NotCoveredError(
                printable(f"{self.name}: {fallback.reason}, and ait.config.strict_mode is on{detail}")
            )


def summed(counts: Sequence[CallStats]) -> dict[str, Any]:
    reasons = sum((collections.Counter(dict(one.reasons)) for one in counts), collections.Counter[str]())
    tuned, checked = sum(one.tuned for one in counts), sum(one.checked for one in counts)
    return {"tuned": tuned, "checked": checked, "fallback": sum(reasons.values()), "reasons": dict(reasons)}
