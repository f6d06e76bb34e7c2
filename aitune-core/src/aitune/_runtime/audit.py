"""When a bucket's next call is compared with eager's, so that audits take `config.audit_share` of its time."""

from __future__ import annotations

import random

from aitune._base.config import config

# Until an audit has been timed, it is taken to cost this many tuned calls: eager's, and the comparison.
_FIRST_COST = 20.0
# Its own generator, since the program's may be seeded.
_jitter = random.Random()


class AuditSchedule:
    """The gaps vary at random, or traffic that repeats could hide one of its inputs from every audit."""

    def __init__(self) -> None:
        self._cost, self._calls, self._stretch = _FIRST_COST, 0, _jitter.uniform(0.5, 1.5)

    def is_due(self) -> bool:
        """Count a call."""
        self._calls += 1
        if self._calls * config.audit_share < self._stretch * self._cost:
            return False
        self._calls, self._stretch = 0, _jitter.uniform(0.5, 1.5)
        return True

    def note_cost(self, tuned_seconds: float, audit_seconds: float) -> None:
        # Never under one call, so that one slow tuned call cannot bring on a burst of audits.
        self._cost = max(1.0, audit_seconds / max(tuned_seconds, 1e-9))
