"""The compile job: an export in, an engine out."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from aitune.plugin import OnnxSource
from aitune_backend_tensorrt.engine import Engine
from aitune_backend_tensorrt.library import failure, listener, tensorrt
from aitune_backend_tensorrt.profile import Profile
from aitune_backend_tensorrt.quantization import of_onnx
from aitune_backend_tensorrt.quantization.markers import expand_markers
from aitune_backend_tensorrt.uint8 import cast_first

ENGINE, OLD_TIMINGS, NEW_TIMINGS = "model.engine", "timings.old", "timings.new"
# The parser's errors for these name no node.
_FAIL_UNNAMED = ("BitShift", "ScatterElements")


def compile_engine(
    folder: Path,
    source: dict[str, Any],
    profiles: list[dict[str, Any]],
    settings: dict[str, Any],
    device: str,
    quantization: dict[str, Any] | None,
) -> None:
    ranges = [Profile(**profile) for profile in profiles]
    try:
        example = OnnxSource.convert(folder, source)
        _adapt_model(folder)
        if quantization:
            of_onnx.quantize(folder, **quantization)
        build_engine(folder, ranges, **settings)
    finally:
        for name in (OnnxSource.MODEL, OnnxSource.WEIGHTS):  # the engine holds the weights
            (folder / name).unlink(missing_ok=True)
    if torch.device(device).type == "cuda":
        # Run it here first: an illegal access would poison the user's process.
        engine = Engine(folder / ENGINE, torch.device(device), len(example), source["outputs"], ranges)
        for profile in ranges:
            engine([_tiled(tensor, shape) for tensor, shape in zip(example, profile.opt, strict=True)])
        torch.cuda.synchronize(device)


def _tiled(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    for axis, size in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor


def _adapt_model(folder: Path) -> None:
    import onnx_ir

    model = onnx_ir.load(folder / OnnxSource.MODEL)
    if any([cast_first(model), expand_markers(model)]):
        onnx_ir.save(model, folder / OnnxSource.MODEL, external_data=OnnxSource.WEIGHTS)


def build_engine(
    folder: Path,
    profiles: list[Profile],
    workspace_size: int | None,
    optimization_level: int | None,
    enable_tf32: bool,
    compatibility_level: str | None,
    only_for: str | None,
) -> None:
    """`only_for` names the one compute capability that TensorRT-RTX builds for, in place of its portable default."""
    trt = tensorrt()
    builder = trt.Builder(listener())
    # Precision comes from the ONNX graph alone. TensorRT 11 has no other kind of network.
    flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = trt.OnnxParser(network, listener())  # it owns the weights until the build ends
    if not parser.parse_from_file(str(folder / OnnxSource.MODEL)):
        raise _parse_failure(parser, folder / OnnxSource.MODEL)

    config = builder.create_builder_config()
    (config.set_flag if enable_tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if hasattr(trt.BuilderFlag, "REQUIRE_USER_ALLOCATION"):  # TensorRT-RTX cannot be captured without it
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if workspace_size is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_size)
    if optimization_level is not None:
        config.builder_optimization_level = optimization_level
    if compatibility_level is not None:
        config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, compatibility_level)
    if only_for is not None:
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(
            getattr(trt.ComputeCapability, only_for, trt.ComputeCapability.CURRENT), 0
        ):
            raise failure(f"build for {only_for}")
    for profile in profiles:
        if config.add_optimization_profile(_ranges(builder, network, profile)) < 0:
            raise failure(f"use {profile}")
    timings = _attach_timings(config, (folder / OLD_TIMINGS).read_bytes())

    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise failure("build the engine")
    (folder / ENGINE).write_bytes(engine)
    (folder / NEW_TIMINGS).write_bytes((timings and timings.serialize()) or b"")


def _parse_failure(parser: Any, model: Path) -> RuntimeError:
    import onnx_ir

    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    if not errors:
        return failure("parse the model")
    present = {node.op_type for node in onnx_ir.load(model).graph.all_nodes()}
    suspects = " or ".join(name for name in _FAIL_UNNAMED if name in present) or "an operator"
    told = "; ".join(f"{error.node_operator() or suspects} ({error.node_name()}): {error.desc()}" for error in errors)
    return RuntimeError(f"TensorRT could not parse the ONNX model: {told}")


def _ranges(builder: Any, network: Any, profile: Profile) -> Any:
    ranges, names = builder.create_optimization_profile(), OnnxSource.input_names(len(profile.min))
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise RuntimeError(f"the values of {tensor.name} decide a shape, and no range is known for them")
        index = names.index(tensor.name)
        if -1 in tuple(tensor.shape):
            ranges.set_shape(tensor.name, *(tuple(shapes[index]) for shapes in (profile.min, profile.opt, profile.max)))
    return ranges


def _attach_timings(config: Any, saved: bytes) -> Any:
    """The earlier builds' kernel timings, or an empty cache if those are damaged or from another GPU."""
    for content in (saved, b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            return cache
    return None
