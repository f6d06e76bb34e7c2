"""`InspectedModulesInfo`."""

from __future__ import annotations

import attrs
import torch

from aitune._base.text import printable
from aitune._search.options import checked_count

_COLUMNS = (
    "Module Name",
    "Calls",
    "Total Time (s)",
    "Avg Time (s)",
    "% of Total",
    "# of params",
    "# of layers",
    "precisions",
)


@attrs.frozen(eq=False)
class ModuleInfo:
    """A module that ran. `name` is its dotted path, and `share` its fraction of the total time."""

    name: str
    module: torch.nn.Module = attrs.field(repr=False)
    calls: int
    total_time: float
    share: float

    @property
    def average_time(self) -> float:
        return self.total_time / self.calls

    @property
    def num_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    @property
    def num_layers(self) -> int:
        """The modules in it that hold no others."""
        return sum(next(part.children(), None) is None for part in self.module.modules())

    @property
    def precisions(self) -> list[str]:
        return sorted({str(parameter.dtype).removeprefix("torch.") for parameter in self.module.parameters()})


@attrs.frozen(eq=False, repr=False)
class InspectedModulesInfo:
    """What `ait.inspect` found. Times are seconds over all iterations, and no time counts for two modules."""

    _modules: list[ModuleInfo]
    total_execution_time: float
    number_of_batches: int

    def get_modules(
        self,
        min_execution_percentage: float | None = None,
        limit: int | None = None,
        *,
        min_execution_ratio: float | None = None,
    ) -> list[ModuleInfo]:
        """The modules, slowest first, whose own share of the time is at least the given fraction, such as 0.1."""
        if min_execution_percentage is not None and min_execution_ratio is not None:
            raise TypeError("min_execution_percentage and min_execution_ratio are one setting: give only one.")
        least = min_execution_percentage or min_execution_ratio or 0.0
        if not 0 <= least <= 1:
            raise ValueError(f"The share of the time is a fraction from 0 to 1, such as 0.1 for 10%, not {least}.")
        found = sorted((info for info in self._modules if info.share >= least), key=lambda info: -info.total_time)
        return found if limit is None else found[: checked_count("limit", limit, 0)]

    def describe(self) -> None:
        """Print the summary."""
        print(self)

    def __str__(self) -> str:
        rows = [_COLUMNS, *map(_row, self.get_modules())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<>>>>>><", widths, strict=True))
            for row in rows
        ]
        rule = "-" * len(lines[0])
        totals = [
            f"Total execution time: {self.total_execution_time:.6f} seconds",
            f"Number of batch iterations: {self.number_of_batches}",
        ]
        return "\n".join(map(str.rstrip, ["Module Execution Summary", lines[0], rule, *lines[1:], rule, *totals]))

    __repr__ = __str__


def _row(info: ModuleInfo) -> tuple[str, ...]:
    times = (f"{info.total_time:.4f}", f"{info.average_time:.4f}", f"{info.share:.2%}")
    sizes = (f"{info.num_parameters:,}", str(info.num_layers), ", ".join(info.precisions))
    return printable(info.name), str(info.calls), *times, *sizes
