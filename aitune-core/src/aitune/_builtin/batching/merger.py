"""`Merger`: how one kind of call is merged and split, and what has been shown about that."""

from __future__ import annotations

import abc
from collections.abc import Hashable
from typing import Any

from aitune._builtin.batching.agreement import are_identical
from aitune._builtin.batching.call import Call
from aitune._spec.graph import Sample


class Merger(abc.ABC):
    checks_needed = 1

    def __init__(self) -> None:
        self.is_refused = False
        self._cases: set[Hashable] = set()
        self._checks = 0

    @abc.abstractmethod
    def run(self, calls: list[Call]) -> Any:
        """The model's result for the calls together."""

    @abc.abstractmethod
    def learn(self, merged: Any, calls: list[Call], alone: dict[Call, Any]) -> None:
        """Find where a call's answer lies in `merged`, from the answers that some of the calls got alone."""

    @abc.abstractmethod
    def split(self, merged: Any, calls: list[Call]) -> list[Any]:
        """Each call's answer. Raises `CorrectnessCheckError` if `merged` is unlike what was learned."""

    def calls_to_check(self, calls: list[Call]) -> list[Call]:
        return calls

    def arguments(self, call: Call) -> Sample:
        """For running `call` alone."""
        return call.args, call.kwargs

    def is_trusted(self, calls: list[Call]) -> bool:
        if not self._cases.issuperset([call.form.case for call in calls]):
            return False
        return self._checks >= self.checks_needed or _all_identical(calls)

    def note_passed(self, calls: list[Call]) -> None:
        self._cases.update(call.form.case for call in calls)
        # Equal rows hide what they do to each other, so they vouch only for batches of equal rows.
        if not _all_identical(calls):
            self._checks += 1


def _all_identical(calls: list[Call]) -> bool:
    first = calls[0].args, calls[0].kwargs
    return all(are_identical(first, (call.args, call.kwargs)) for call in calls[1:])
