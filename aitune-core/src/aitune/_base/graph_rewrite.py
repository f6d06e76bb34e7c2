"""What a plugin offers through `aitune_graph_rewrites`."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import torch


@attrs.frozen
class GraphRewrite:
    """An edit of an exported program, which a backend tries as a candidate of its own.

    `entry` ("package.module:function") is called in the compile job with a program that has no in-place operator. It
    edits the program and returns the number of places that it changed. `suits` is asked first, in the tuning process,
    whether a program is worth a build. It must not edit the program.
    """

    name: str
    entry: str
    suits: Callable[[torch.export.ExportedProgram], bool]
    device_types: tuple[str, ...] = ("cpu", "cuda")
