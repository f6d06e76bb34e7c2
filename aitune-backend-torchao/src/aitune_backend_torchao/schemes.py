"""The named quantisations, and torchao's configurations. torchao is imported on use, since it is slow to."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch

from aitune.errors import BackendUnavailableError, CheckpointError

DISTRIBUTION = "aitune-backend-torchao"
NAMES = ("int8wo", "int8dq", "fp8wo", "fp8dq", "mxfp8dq", "nvfp4dq")
_LEAST_PEAK = 2.0**-14  # divided by fp8's largest value, it is still above zero in fp16


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def default_name(weights: Sequence[torch.Tensor]) -> str:
    """fp8 products take only sizes that are multiples of 16."""
    suits = any(has_fp8(weight.device) and all(size % 16 == 0 for size in weight.shape) for weight in weights)
    return "fp8dq" if suits else "int8wo"


def named_config(name: str, weights: Sequence[torch.Tensor]) -> Any:
    from torchao import quantization as ao

    if name in ("mxfp8dq", "nvfp4dq"):
        return _block_config(name, weights)
    device = weights[0].device
    if not has_fp8(device) and (name == "fp8dq" or (name == "fp8wo" and device.type == "cuda")):
        raise BackendUnavailableError(
            f"{name} needs a GPU of compute capability 8.9 or later, which {device} is not; use int8wo or int8dq"
        )
    if name == "int8wo":
        return ao.Int8WeightOnlyConfig(version=2)
    if name == "int8dq":
        return ao.Int8DynamicActivationInt8WeightConfig(version=2)
    if name == "fp8wo":
        return ao.Float8WeightOnlyConfig()
    # A scale for each row keeps a batch's rows independent, but its kernel takes only bf16.
    by_row = all(weight.dtype == torch.bfloat16 for weight in weights)
    return ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow() if by_row else ao.PerTensor())


def has_block_formats(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (10, 0)


def _block_config(name: str, weights: Sequence[torch.Tensor]) -> Any:
    """MXFP8 and NVFP4 have a scale for each block of 32 and of 16 values."""
    device, block = weights[0].device, 32 if name == "mxfp8dq" else 16
    if not has_block_formats(device):
        raise BackendUnavailableError(f"{name} needs a GPU of compute capability 10.0 or later, which {device} is not")
    for weight in weights:
        if weight.dtype != torch.bfloat16:
            raise BackendUnavailableError(f"{name} takes bf16 weights, not {weight.dtype}; set dtype=torch.bfloat16")
        if any(size % block for size in weight.shape):
            raise BackendUnavailableError(
                f"{name} needs sizes that are multiples of {block}, and a weight is {tuple(weight.shape)}; "
                "leave that layer out with filter_fn"
            )
    from torchao.prototype import mx_formats

    if name == "mxfp8dq":
        return mx_formats.MXDynamicActivationMXWeightConfig()
    # Its Triton kernel is in a package that torchao does not install.
    return mx_formats.NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=False)


def is_config(value: object) -> bool:
    from torchao.core.config import AOBaseConfig

    return isinstance(value, AOBaseConfig)


def names_its_layers(config: Any) -> bool:
    """An `FqnToConfig` chooses layers itself, and takes no filter."""
    return hasattr(config, "fqn_to_config")


def made_safe(config: Any) -> Any:
    """A copy without two of torchao's defaults."""

    def mend(value: Any) -> None:
        if hasattr(value, "set_inductor_config"):  # it changes Inductor's settings and TF32 for the process
            value.set_inductor_config = False
        if getattr(value, "activation_value_lb", 0) is None:  # a row of zeros gets a scale of 0, and becomes NaN
            value.activation_value_lb = _LEAST_PEAK
        for part in value.values() if isinstance(value, dict) else vars(value).values() if is_config(value) else ():
            mend(part)

    config = copy.deepcopy(config)
    mend(config)
    return config


def encode_config(config: Any) -> dict[str, Any]:
    from torchao.core.config import config_to_dict

    try:
        data: dict[str, Any] = config_to_dict(config)
        decode_config(data)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise CheckpointError(f"torchao cannot save and load a {type(config).__name__} as JSON: {error}") from None
    return data


def decode_config(data: dict[str, Any]) -> Any:
    from torchao.core.config import config_from_dict

    return config_from_dict(data)
