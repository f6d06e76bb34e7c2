"""ONNX Runtime's fused operators, for the patterns that it does not find by itself."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from aitune.plugin import OnnxSource


def fuse(folder: Path, join_projections: bool, on_cpu: bool) -> list[str]:
    """Rewrite the model in `folder` if it has attention. Returns a note on what was fused.

    The quantisers leave an operator that holds Q, K and V's projections in fp32, so for them those stay matmuls.
    """
    import onnx_ir
    from onnx_ir.passes.common import NameFixPass
    from onnxscript.rewriter.ort_fusions import optimize_for_ort
    from onnxscript.rewriter.ort_fusions.attention import fuse_attention
    from onnxscript.rewriter.ort_fusions.mha_bias import fuse_mha_bias

    model = onnx_ir.load(folder / OnnxSource.MODEL)
    if not any(node.op_type == "Softmax" for node in model.graph):
        return []
    onnx_ir.external_data.load_to_model(model)
    _drop_idle_reshapes(model)
    model, counts = optimize_for_ort(model)
    _restore_batch_transposes(model)
    # It joins the projections to attention only where its first pattern matched, which few exports allow.
    _drop_idle_reshapes(model)
    if join_projections:
        counts |= {"projection biases": fuse_mha_bias(model), "projections": fuse_attention(model)}
    _drop_idle_reshapes(model)
    if on_cpu:
        counts["skip_layer_normalization"] -= _split_skip_norms(model)
    NameFixPass()(model)
    onnx_ir.save(model, folder / OnnxSource.MODEL, external_data=OnnxSource.WEIGHTS, size_threshold_bytes=1024)
    fused = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    return [f"fused: {fused}"] if fused else []


def _restore_batch_transposes(model: Any) -> None:
    """The fusion puts them into any matmul, but the kernel takes one only between operands of the same rank."""
    import onnx_ir

    for node in [node for node in model.graph if node.op_type == "FusedMatMul"]:
        ranks = [len(operand.shape or ()) for operand in node.inputs]
        for index, flag in enumerate(("transBatchA", "transBatchB")):
            if node.attributes.get_int(flag, 0) and 0 < ranks[index] != ranks[1 - index]:
                last = ranks[index] - 1
                transpose = onnx_ir.node("Transpose", [node.inputs[index]], {"perm": [*range(1, last), 0, last]})
                model.graph.insert_before(node, transpose)
                node.replace_input_with(index, transpose.outputs[0])
                del node.attributes[flag]


def _split_skip_norms(model: Any) -> int:
    """The CPU kernel of a sum and its layer norm takes five times as long as the two apart."""
    import onnx_ir

    nodes = [node for node in model.graph if node.op_type == "SkipLayerNormalization"]
    for node in nodes:
        x, skip, gain, shift, bias = (*node.inputs, None, None)[:5]
        tape, epsilon = onnx_ir.tape.Tape(), node.attributes.get_float("epsilon", 1e-12)
        total = tape.op("Add", [x if bias is None else tape.op("Add", [x, bias]), skip])
        normed = tape.op("LayerNormalization", [total, gain, shift], {"epsilon": epsilon})
        # The sum is its optional fourth result. The two between are for training, and the fusion leaves them unused.
        old = node.outputs[::3]
        new = (normed, total)[: len(old)]
        onnx_ir.convenience.replace_nodes_and_values(model.graph, node, [node], tape.nodes, old, new)
    return len(nodes)


def _drop_idle_reshapes(model: Any) -> None:
    """Runs of reshapes that end as they began. They keep transposes from cancelling, and patterns from matching."""
    import onnxscript.optimizer

    for node in [node for node in model.graph if node.op_type == "Reshape"]:
        (result,) = (source,) = node.outputs
        if result.shape is None or result.shape.has_unknown_dim() or result.is_graph_output():
            continue
        while (producer := source.producer()) and producer.op_type == "Reshape":
            source = producer.inputs[0]
            if source.shape == result.shape:
                result.replace_all_uses_with(source)
    onnxscript.optimizer.remove_unused_nodes(model)
