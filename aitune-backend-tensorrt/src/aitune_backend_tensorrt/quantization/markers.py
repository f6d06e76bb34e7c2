"""An operator that marks a tensor to quantise, and the ONNX nodes that it becomes in the job."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

DOMAIN = "aitune"
# Quantisation in blocks came with this opset.
OPSET = 21
_FP4_LARGEST, _FP8_LARGEST = 6.0, 448.0
# What a tensor's largest value is scaled to. NVFP4 scales twice: each block to fp4, and the blocks' scales to fp8.
LARGEST = {"int8": 127.0, "int4": 7.0, "fp8": _FP8_LARGEST, "nvfp4": _FP4_LARGEST * _FP8_LARGEST}


def _marker_node(x: torch.Tensor, scale: torch.Tensor, format: str, axis: int, block: int, weight: int) -> torch.Tensor:
    attributes: dict[str, Any] = {"format": format, "axis": axis, "block": block, "weight": weight}
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::Quantize", (x, scale), attributes, dtype=x.dtype, shape=x.shape, version=1
    )


# An export cannot be saved with `symbolic` in it. It keeps this operator whole, and the ONNX exporter looks inside.
_OPERATOR = "aitune_tensorrt::quantize"
torch.library.define(_OPERATOR, "(Tensor x, Tensor scale, str format, int axis, int block, int weight) -> Tensor")
torch.library.impl(_OPERATOR, "CompositeImplicitAutograd", _marker_node)


class _Marker:
    def __init__(self, node: Any) -> None:
        import onnx_ir as ir

        self._node, self._x, self._types, self.tape = node, node.inputs[0], ir.DataType, ir.tape.Tape()
        self._scale = ir.convenience.get_const_tensor(node.inputs[1]).numpy()
        self._axis, self._block = node.attributes.get_int("axis"), node.attributes.get_int("block")

    def expand(self) -> Any:
        kind, is_weight = self._node.attributes.get_string("format"), self._node.attributes.get_int("weight")
        if kind == "int4":
            return self._int4_weight()
        if kind == "nvfp4":
            return self._nvfp4_weight() if is_weight else self._nvfp4_activation()
        return self._pair(self._types.INT8 if kind == "int8" else self._types.FLOAT8E4M3FN)

    def _constant(self, role: str, array: Any, dtype: Any) -> Any:
        import onnx_ir as ir

        tensor = ir.tensor(np.asarray(array).astype(dtype.numpy()), name=f"{self._node.name}_{role}")
        value = ir.Value(name=tensor.name, shape=tensor.shape, type=ir.TensorType(dtype), const_value=tensor)
        self._node.graph.register_initializer(value)
        return value

    def _blocks(self) -> Any:
        """The weight, as (rows, blocks, block)."""
        if self._x.const_value is None:
            raise RuntimeError(f"the weight {self._x.name} is computed, so it cannot be stored in 4 bits")
        weight = self._x.const_value.numpy().astype(np.float32)
        return weight.reshape(len(weight), -1, self._block)

    def _pair(self, dtype: Any) -> Any:
        scale = self._constant("scale", self._scale, self._x.dtype)
        zero = self._constant("zero", np.zeros(self._scale.shape), dtype)
        narrow = self.tape.op("QuantizeLinear", [self._x, scale, zero], {"axis": self._axis})
        return self.tape.op("DequantizeLinear", [narrow, scale, zero], {"axis": self._axis})

    def _from_blocks(self, narrow: Any, scales: Any) -> Any:
        return self.tape.op("DequantizeLinear", [narrow, scales], {"axis": -1, "block_size": self._block})

    def _int4_weight(self) -> Any:
        blocks = self._blocks()
        scales = self._scale.reshape(blocks.shape[:2])
        values = np.rint(blocks / scales[..., None]).clip(-8, 7).reshape(len(blocks), -1)
        narrow = self._constant("int4", values, self._types.INT4)
        return self._from_blocks(narrow, self._constant("scales", scales, self._x.dtype))

    def _nvfp4_weight(self) -> Any:
        blocks = self._blocks()
        # 2**-9 is fp8's smallest value.
        wanted = (np.abs(blocks).max(-1) / _FP4_LARGEST / self._scale).clip(2.0**-9, _FP8_LARGEST)
        scales = self._constant("scales", wanted, self._types.FLOAT8E4M3FN)
        steps = scales.const_value.numpy().astype(np.float32)[..., None] * self._scale
        values = (blocks / steps).clip(-_FP4_LARGEST, _FP4_LARGEST).reshape(len(blocks), -1)
        return self._from_nvfp4(self._constant("fp4", values, self._types.FLOAT4E2M1), scales)

    def _nvfp4_activation(self) -> Any:
        inputs = [self._x, self._constant("input_scale", self._scale, self._types.FLOAT)]
        attributes = {"axis": -1, "block_size": self._block, "scale_type": int(self._types.FLOAT8E4M3FN)}
        narrow, scales = self.tape.op_multi_out(
            "TRT_FP4DynamicQuantize", inputs, attributes, num_outputs=2, domain="trt"
        )
        self._node.graph.opset_imports["trt"] = 1
        return self._from_nvfp4(narrow, scales)

    def _from_nvfp4(self, narrow: Any, scales: Any) -> Any:
        whole = self._constant("scale", self._scale, self._x.dtype)
        return self._from_blocks(narrow, self.tape.op("DequantizeLinear", [scales, whole]))


def expand_markers(model: Any) -> bool:
    """Returns whether `model` had any."""
    import onnx_ir as ir
    from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

    nodes = [node for node in model.graph.all_nodes() if node.domain == DOMAIN]
    if not nodes:
        return False
    for node in nodes:
        marker = _Marker(node)
        result = marker.expand()
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], marker.tape.nodes, node.outputs, [result])
    model.opset_imports.pop(DOMAIN, None)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    return True
