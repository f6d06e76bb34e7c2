"""The backend's settings, and their form in checkpoints."""

from __future__ import annotations

import os
from typing import Any

import attrs
import torch
from attrs.validators import ge, instance_of, le, optional

from aitune.plugin import BackendConfig
from aitune_backend_tensorrt.profile import ProfileMode, TensorRTProfile

# The members of `tensorrt.HardwareCompatibilityLevel`, in the order of their values.
_COMPATIBILITY_LEVELS = ("NONE", "AMPERE_PLUS", "SAME_COMPUTE_CAPABILITY")
_CALIBRATION_METHODS = {
    "int8": ("max", "entropy"),
    "fp8": ("max", "entropy"),
    "int4": ("awq_clip", "awq_lite", "awq_full", "rtn_dq"),
}
_PRESETS = (
    "FP8_DEFAULT_CFG",
    "INT8_DEFAULT_CFG",
    "INT8_SMOOTHQUANT_CFG",
    "INT4_AWQ_CFG",
    "NVFP4_DEFAULT_CFG",
    "NVFP4_FP8_MHA_CONFIG",
)


def _device_name(device: str | torch.device) -> str:
    try:
        return str(torch.device(device))
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be one such as 'cuda' or 'cuda:1', not {device!r}.") from None


def _one_of(choices: tuple[str, ...]) -> Any:
    def check(_: object, field: Any, value: object) -> None:
        if value not in choices:
            raise ValueError(f"{field.name} must be one of {', '.join(choices)}, not {value!r}.")

    return check


@attrs.define
class ONNXAutoCastConfig:
    """Computes in "fp16" or "bf16". Inputs and results keep the module's dtypes, whatever `keep_io_types` says."""

    precision: str = attrs.field(default="fp16", validator=_one_of(("fp16", "bf16")))
    keep_io_types: bool = True


@attrs.define
class ONNXQuantizationConfig:
    """ModelOpt quantises the ONNX model to "int8", "fp8" or "int4", calibrated on the recorded samples.

    Attributes:
        calibration_method: "max" or "entropy"; for int4, "awq_clip", "awq_lite", "awq_full" or "rtn_dq".
        use_model_opt_post_processing: Store int8 and fp8 weights quantised, and not only mark them for TensorRT.
    """

    precision: str = attrs.field(validator=_one_of(tuple(_CALIBRATION_METHODS)))
    calibration_method: str | None = None
    use_model_opt_post_processing: bool = False

    def __attrs_post_init__(self) -> None:
        methods = _CALIBRATION_METHODS[self.precision]
        if self.calibration_method not in (None, *methods):
            given = self.calibration_method
            raise ValueError(f"calibration_method for {self.precision} must be {' or '.join(methods)}, not {given!r}.")


@attrs.define
class TorchQuantizationConfig:
    """ModelOpt calibrates a copy of the module by the preset of this name, on `device`. "cuda" is the module's own."""

    quantization_config: str = attrs.field(default="FP8_DEFAULT_CFG", validator=_one_of(_PRESETS))
    device: str = attrs.field(default="cuda", converter=_device_name)


Quantization = ONNXAutoCastConfig | ONNXQuantizationConfig | TorchQuantizationConfig
_QUANTIZATIONS = (ONNXAutoCastConfig, ONNXQuantizationConfig, TorchQuantizationConfig)


def number_format(quantization: Quantization | None) -> str | None:
    """One of "fp16", "bf16", "int8", "fp8", "int4" and "nvfp4"."""
    if isinstance(quantization, TorchQuantizationConfig):
        return quantization.quantization_config.partition("_")[0].lower()
    return quantization.precision if quantization else None


def _path_text(path: str | os.PathLike[str] | None) -> str | None:
    return None if path is None else os.path.expanduser(path)


def _level_name(level: Any) -> str | None:
    if isinstance(level, int):
        return dict(enumerate(_COMPATIBILITY_LEVELS)).get(level, str(level))
    return None if level is None else str(getattr(level, "name", level))


def _profiles(given: Any) -> ProfileMode | list[TensorRTProfile]:
    if given in list(ProfileMode):
        return ProfileMode(given)
    if isinstance(given, (list, tuple)) and given and all(isinstance(part, TensorRTProfile) for part in given):
        return list(given)
    raise ValueError(f"profiles must be a ProfileMode or a list of TensorRTProfile, not {given!r}.")


def _check_gpu(_: object, __: object, device: str) -> None:
    if torch.device(device).type != "cuda":
        raise ValueError(f"device must be a CUDA device, not {device!r}.")


@attrs.define
class TensorRTBackendConfig(BackendConfig):
    """How to export and build.

    Attributes:
        use_dynamo: Export with `torch.export`, or else with the TorchScript tracer.
        workspace_size: The most scratch memory that a layer may use, in bytes.
        opset_version: The ONNX opset. By default, the exporter's.
        optimization_level: From 0, the quickest build, to 5, the widest search for kernels.
        compatibility_level: A `tensorrt.HardwareCompatibilityLevel` or its name, for engines that move between GPUs.
        timing_cache: The file that keeps kernel timings between builds. By default, one in AITune's cache.
        profiles: The ranges of shapes to build for: a `ProfileMode`, or a list of `TensorRTProfile`.
        device: The GPU that builds and runs the engine. "cuda" is the module's own.
        quantization_config: A lower precision. Without one, the engine has the module's.
        enable_tf32: Let fp32 products use TF32.
        use_cuda_graphs: Replay from CUDA graphs where the engine can be captured.
    """

    use_dynamo: bool = True
    workspace_size: int | None = attrs.field(default=None, validator=optional([instance_of(int), ge(0)]))
    opset_version: int | None = attrs.field(default=None, validator=optional(instance_of(int)))
    optimization_level: int | None = attrs.field(default=None, validator=optional([instance_of(int), ge(0), le(5)]))
    compatibility_level: str | None = attrs.field(
        default=None, converter=_level_name, validator=optional(_one_of(_COMPATIBILITY_LEVELS))
    )
    timing_cache: str | None = attrs.field(default=None, converter=_path_text)
    profiles: ProfileMode | list[TensorRTProfile] = attrs.field(default=ProfileMode.SINGLE, converter=_profiles)
    device: str = attrs.field(default="cuda", converter=_device_name, validator=_check_gpu)
    quantization_config: Quantization | None = attrs.field(
        default=None, validator=optional(instance_of(_QUANTIZATIONS))
    )
    enable_tf32: bool = True
    use_cuda_graphs: bool = False

    def __attrs_post_init__(self) -> None:
        if isinstance(self.quantization_config, TorchQuantizationConfig) and not self.use_dynamo:
            raise ValueError("A TorchQuantizationConfig needs use_dynamo=True.")


def encode(config: TensorRTBackendConfig) -> dict[str, Any]:
    """As JSON, less what belongs to this host."""
    state = attrs.asdict(config, recurse=False) | {"timing_cache": None, "device": "cuda"}
    if isinstance(config.profiles, list):
        state["profiles"] = [profile.ranges() for profile in config.profiles]
    if quantization := config.quantization_config:
        state["quantization_config"] = [type(quantization).__name__, attrs.asdict(quantization)]
    return state


def decode(state: dict[str, Any]) -> TensorRTBackendConfig:
    fields = dict(state)
    if isinstance(state.get("profiles"), list):
        fields["profiles"] = [TensorRTProfile() for _ in state["profiles"]]
        for profile, ranges in zip(fields["profiles"], state["profiles"], strict=True):
            for name, shapes in ranges.items():
                profile.add_input_shape(name, *shapes)
    if state.get("quantization_config"):
        name, settings = state["quantization_config"]
        fields["quantization_config"] = next(cls for cls in _QUANTIZATIONS if cls.__name__ == name)(**settings)
    return TensorRTBackendConfig(**fields)
