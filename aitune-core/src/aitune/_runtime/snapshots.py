"""Seeing that a module's lists and dicts are as they were, in few reads: a call leaves the CPU's caches cold."""

from __future__ import annotations

from collections.abc import Sequence

from aitune._base.torch_private import dict_version
from aitune._spec.attributes import Table, are_equal


class Snapshots:
    """`copies` has one for each of the `live` tables."""

    def __init__(self, live: Sequence[Table], copies: list[Table]) -> None:
        self.copies = copies
        pairs = list(zip(live, copies, strict=True))
        # From Python 3.12 on, an update of an empty dict leaves its version as it is.
        self._empty = [table for table, copy in pairs if not copy]
        self._lists = [table for table, copy in pairs if copy and isinstance(copy, list)]
        self._dicts = [table for table, copy in pairs if copy and isinstance(copy, dict)]
        self._list_copies = [copy for copy in copies if copy and isinstance(copy, list)]
        self._dict_copies = [copy for copy in copies if copy and isinstance(copy, dict)]
        self._versions = -1  # their sum when the dicts last equalled their copies; versions only rise

    def are_current(self) -> bool:
        if any(self._empty) or not are_equal(self._lists, self._list_copies):
            return False
        if (versions := sum(map(dict_version, self._dicts))) != self._versions:
            if not are_equal(self._dicts, self._dict_copies):
                return False
            self._versions = versions
        return True
