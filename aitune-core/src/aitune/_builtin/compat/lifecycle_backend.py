"""Backends that define `_build` and `_infer`, and leave `build` and `infer` to their base."""

from __future__ import annotations

import abc
import contextlib
import inspect
import logging
from pathlib import Path
from typing import Any

import torch

from aitune._backend.backend import Backend
from aitune._builtin.compat.backend_state import decode_state, encode_state
from aitune._spec.graph import GraphSpec, Sample
from aitune.errors import CheckpointError

logger = logging.getLogger("aitune")


class LifecycleBackend(Backend):
    """Becomes a base of such a class as it is defined, so that `Backend` itself stays small."""

    is_jit: Any = True
    """It needs the original module at run time."""
    device: torch.device

    @abc.abstractmethod
    def _build(self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], cache_dir: Path) -> Backend:
        """Return the backend, ready to infer on `self.device`."""

    @abc.abstractmethod
    def _infer(self, *args: Any, **kwargs: Any) -> Any:
        """Answer a call."""

    def _activate(self) -> None:
        """Take up again what `_deactivate` released."""

    def _deactivate(self) -> None:
        """Release the device's resources."""

    def _deploy(self) -> None:
        """Get ready to infer, after `from_dict`."""

    def key(self) -> str:
        """The same in every process for the same settings."""
        return self.describe()

    def to_dict(self) -> dict[str, Any]:
        raise CheckpointError(f"{self.describe()} cannot be saved: {type(self).__name__} lacks to_dict and from_dict.")

    @classmethod
    def from_dict(cls, module: torch.nn.Module, state_dict: dict[str, Any]) -> LifecycleBackend:
        raise CheckpointError(f"{cls.__name__} cannot be loaded: it lacks from_dict.")

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        self._set_device(device)
        return self._build(module, graph_spec, data, cache_dir)

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        return self._infer(*args, **kwargs)

    def activate(self) -> None:
        self._activate()

    def deactivate(self) -> None:
        self._deactivate()

    def deploy(self, device: torch.device) -> None:
        self._set_device(device)
        self._deploy()

    def _set_device(self, device: torch.device) -> None:
        self._device = torch.device(device)
        with contextlib.suppress(AttributeError):  # a subclass's own property reads `_device`
            self.device = self._device

    @property
    def runs_module(self) -> bool:  # type: ignore[override]
        return bool(self.is_jit)

    def __aitune_key__(self) -> Any:
        """With the attributes, so that a `key` that leaves a setting out gets no other setting's build."""
        return self.key(), dict(vars(self))

    def save_state(self, folder: Path) -> dict[str, Any]:
        try:
            return {"dict": encode_state(self.to_dict(), folder)}
        except (TypeError, FileNotFoundError, FileExistsError) as error:
            raise CheckpointError(f"{self.describe()} cannot be saved: in what to_dict returns, {error}.") from None

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        backend = cls.from_dict(module, decode_state(state["dict"], folder, device))
        backend.deploy(device)
        return backend


def add_lifecycle(cls: type[Backend]) -> None:
    """A class with its own `build` and `infer` is left alone, whatever it calls its helpers."""
    lacking = [name for name in ("build", "infer") if getattr(cls, name) is getattr(Backend, name)]
    if any(hasattr(cls, f"_{name}") for name in lacking):
        cls.__bases__ = (*(base for base in cls.__bases__ if base not in LifecycleBackend.__mro__), LifecycleBackend)
    for name in ("build", "infer"):
        for base in cls.__bases__:
            is_finished = issubclass(base, Backend) and not inspect.isabstract(base)
            if is_finished and f"_{name}" in vars(cls) and name not in vars(cls) and not hasattr(base, f"_{name}"):
                logger.warning("%s does not call %s._%s. Override %s instead.", base.__name__, cls.__name__, name, name)
