"""The entry point."""

from __future__ import annotations

from aitune import hookimpl
from aitune.plugin import Backend
from aitune_backend_inductor import TorchInductorAotBackend, TorchInductorJitBackend
from aitune_backend_inductor import blocks as _blocks  # noqa: F401, since a checkpoint may name one of its classes


@hookimpl
def aitune_backends() -> list[type[Backend]]:
    return [TorchInductorAotBackend, TorchInductorJitBackend]
