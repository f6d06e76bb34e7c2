"""`TorchTensorRTConfig`, and the options that it stands for."""

from __future__ import annotations

import dataclasses
from typing import Any

import attrs
import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import decode_constant, encode_constant
from aitune_backend_torch_tensorrt.library import torch_tensorrt


@dataclasses.dataclass
class TorchTensorRTConfig:
    """Lets a program construct its settings on a host that cannot run Torch-TensorRT."""

    enabled_precisions: Any = None
    use_explicit_typing: bool = True
    workspace_size: int = 0


def settings_class() -> Any:
    try:
        return torch_tensorrt().dynamo.CompilationSettings
    except BackendUnavailableError:
        return TorchTensorRTConfig


def default_settings() -> Any:
    # The real class asks CUDA for the current device.
    return settings_class()() if torch.cuda.is_available() else TorchTensorRTConfig()


def check_settings(_: object, __: object, value: object) -> None:
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        raise TypeError(f"compile_config must be an instance of TorchTensorRTConfig, not {value!r}.")


def changed_options(settings: Any) -> dict[str, Any]:
    """The fields that differ from their defaults. The device is always the module's."""
    changed = {}
    for field in dataclasses.fields(settings):
        if field.name == "device":
            continue
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if getattr(settings, field.name) != default:
            changed[field.name] = getattr(settings, field.name)
    return changed


def _operator_name(operator: Any) -> str:
    return operator if isinstance(operator, str) else f"torch.ops.{operator}"


def encode_options(options: dict[str, Any]) -> dict[str, Any]:
    """As JSON, for a job or a checkpoint."""
    encoded = {}
    for name, value in options.items():
        if name == "torch_executed_ops":  # Torch-TensorRT takes operators by name too
            value = set(map(_operator_name, value))
        is_set = isinstance(value, (set, frozenset))
        try:
            encoded[name] = {"set": is_set, "value": encode_constant(sorted(value, key=str) if is_set else value)}
        except TypeError as error:
            raise BackendUnavailableError(f"compile_config.{name} has to be written as JSON, and {error}") from None
    return encoded


def decode_options(encoded: dict[str, Any]) -> dict[str, Any]:
    torch_tensorrt()  # for its enums
    options = {}
    for name, entry in encoded.items():
        value = decode_constant(entry["value"])
        options[name] = set(value) if entry["set"] else value
    return options


def describe(name: str, config: Any) -> str:
    """`name`, with the settings that differ from their defaults. It names the build in the cache too."""
    changed = changed_options(config.compile_config)
    for field in attrs.fields(type(config)):
        if field.name != "compile_config" and getattr(config, field.name) != field.default:
            changed[field.name] = getattr(config, field.name)
    parts = []
    for setting, value in changed.items():
        parts.append(f"{setting}={sorted(map(str, value)) if isinstance(value, set) else value}")
    return f"{name}({', '.join(parts)})" if parts else name


def encode_config(config: Any) -> dict[str, Any]:
    own = attrs.asdict(config, recurse=False, filter=lambda field, _: field.name != "compile_config")
    return {"own": encode_constant(own), "options": encode_options(changed_options(config.compile_config))}


def decode_config(state: dict[str, Any]) -> dict[str, Any]:
    """The keywords of the backend's configuration."""
    return {"compile_config": settings_class()(**decode_options(state["options"])), **decode_constant(state["own"])}
