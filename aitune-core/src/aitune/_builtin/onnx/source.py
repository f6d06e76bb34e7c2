"""One graph as an ONNX model, for every backend that reads ONNX. The backend's distribution requires onnxscript."""

from __future__ import annotations

import importlib.util
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._backend.export import export_graph
from aitune._backend.flat import FlatModule
from aitune._backend.shape_guard import ShapeGuard
from aitune._backend.trace_copy import copy_for_tracing
from aitune._base.torch_private import rnn_loops, symbolic
from aitune._builtin.onnx import reuse
from aitune._builtin.onnx.calibration import CALIBRATION_FILES, Calibration, write_calibration
from aitune._builtin.onnx.fixups import mended
from aitune._builtin.onnx.layers import MARK, fold_weights, mark_weights
from aitune._builtin.onnx.selected_rows import skip_unread_rows
from aitune._builtin.onnx.shape_range import shape_range
from aitune._builtin.onnx.tracer_limits import RefuseWrongConversions
from aitune._spec.calls import inference
from aitune._spec.graph import GraphSpec, Sample, Shapes, tracing_example
from aitune._spec.state import ModuleState
from aitune.errors import BackendUnavailableError

_PROGRAM, _EXAMPLE = "exported.pt2", "example.safetensors"
_TRACED, _TRACED_WEIGHTS = "traced.onnx", "traced.onnx.data"


@attrs.frozen
class OnnxSource:
    """An export on its way to ONNX. `write` does the part that needs the user's code, and a job does the rest.

    `files`, `options` and `imports` go into the `Job`, which passes `options` to `convert`. `guard` holds the
    shapes that the export is good for. `sized_by_inputs` says that the inputs' shapes settle the outputs'.
    `outputs` are files for later builds, which the `Job` lists beside its own.
    """

    files: tuple[str, ...]
    options: dict[str, Any]
    imports: tuple[str, ...]
    guard: ShapeGuard
    sized_by_inputs: bool
    outputs: tuple[str, ...] = ()

    MODEL = "model.onnx"
    WEIGHTS = "model.onnx.data"

    @staticmethod
    def input_names(count: int) -> list[str]:
        """In the order of `input_spec`. The model may lack those that it does not use."""
        return [f"input_{index}" for index in range(count)]

    @staticmethod
    def output_names(count: int) -> list[str]:
        return [f"output_{index}" for index in range(count)]

    @staticmethod
    def shape_range(graph_spec: GraphSpec, guard: ShapeGuard) -> tuple[Shapes, Shapes, Shapes]:
        """The smallest, the usual and the largest input shapes: the graph's ranges, narrowed to where `guard` holds."""
        return shape_range(graph_spec, guard)

    @staticmethod
    def missing_package() -> str | None:
        return next((name for name in ("onnx", "onnxscript") if importlib.util.find_spec(name) is None), None)

    @classmethod
    def write(
        cls,
        module: torch.nn.Module,
        graph_spec: GraphSpec,
        data: list[Sample],
        folder: Path,
        use_dynamo: bool = True,
        opset_version: int | None = None,
        fp32_layers: Sequence[str] | None = None,
    ) -> OnnxSource:
        """Export into `folder`: with `torch.export`, or else with the TorchScript tracer.

        Give `fp32_layers`, even an empty one, if the job will quantise. It can then call `calibration`.
        """
        from safetensors.torch import save_file

        outputs = graph_spec.flat_output().tensors
        for spec in (*graph_spec.input_spec.tensors, *outputs):
            if spec.dtype.is_complex:
                raise BackendUnavailableError(f"ONNX runtimes take and return no complex tensors, such as {spec}")
        exported = export_graph(module, graph_spec, data) if use_dynamo else None
        example = exported.example if exported else tracing_example(graph_spec, data)
        save_file(dict(zip(cls.input_names(len(example)), example, strict=True)), folder / _EXAMPLE)
        files, int8 = [_EXAMPLE], fp32_layers is not None
        options = {"use_dynamo": use_dynamo, "opset_version": opset_version, "outputs": len(outputs), "int8": int8}
        if fp32_layers is not None:
            write_calibration(module, graph_spec, data, folder, fp32_layers)
            files += CALIBRATION_FILES
        if exported is None:
            _trace(module, graph_spec, example, folder, opset_version)
            # A tracer records no assumptions. The check by value on each new shape is what catches them.
            sizes: list[list[Any]] = [list(spec.shape) for spec in graph_spec.input_spec.tensors]
            guard = ShapeGuard([list(tensor.shape) for tensor in example], sizes, [])
            return cls((*files, _TRACED, _TRACED_WEIGHTS), options, (), guard, False)
        sized, guard = _sized_by_inputs(exported.program), exported.guard.in_fp32(exported.program)
        if int8 and reuse.reuse_conversion(exported.program, opset_version, folder):
            return cls((*files, *reuse.FILES), options, (), guard, sized)
        exported.save(folder / _PROGRAM)
        return cls((*files, _PROGRAM), options, exported.imports(), guard, sized, reuse.FILES if int8 else ())

    @classmethod
    def convert(cls, folder: Path, options: dict[str, Any]) -> list[torch.Tensor]:
        """In the job: write `MODEL` and `WEIGHTS` into `folder`. Returns real inputs to try them on, on the CPU."""
        import onnx_ir
        from safetensors.torch import load_file

        from aitune._builtin.onnx.optimizer import protect
        from aitune._builtin.onnx.rewrites import match_torch

        example = load_file(folder / _EXAMPLE)
        names = cls.input_names(len(example))
        if not options["use_dynamo"]:
            model = onnx_ir.load(folder / _TRACED)
            protect(model)
        elif options["int8"] and (folder / reuse.MODEL).exists():
            model = onnx_ir.load(folder / reuse.MODEL)
        else:
            model = _converted(folder / _PROGRAM, options, [*names, *cls.output_names(options["outputs"])])
            if options["int8"]:
                _save(model, folder / reuse.MODEL, reuse.WEIGHTS)
        match_torch(model, options["int8"])
        if options["opset_version"] not in (None, model.opset_imports[""]):  # the exporter only logs this
            raise RuntimeError(f"the model cannot be written in opset {options['opset_version']}; leave it unset")
        _save(model, folder / cls.MODEL, cls.WEIGHTS)
        return [example[name] for name in names]

    @classmethod
    def calibration(cls, folder: Path) -> Calibration:
        """In a job that quantises: its samples, and which nodes stay in fp32."""
        from safetensors import safe_open

        with safe_open(folder / _EXAMPLE, "numpy") as example:
            return Calibration(folder, cls.input_names(len(example.keys())))


def _converted(program: Path, options: dict[str, Any], names: list[str]) -> Any:
    """The optimised model. `names` are for its inputs and then its outputs."""
    from aitune._builtin.onnx.optimizer import optimize
    from aitune._builtin.onnx.translations import TRANSLATIONS

    exported = torch.export.load(program)
    skip_unread_rows(exported.graph)
    try:
        with rnn_loops():
            converted = torch.onnx.export(
                mended(exported),
                opset_version=options["opset_version"],
                custom_translation_table=TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RuntimeError(f"it has no ONNX form: {_first_cause(error)}") from error
    assert converted is not None
    if options["int8"]:
        mark_weights(converted.model)
    optimize(converted)
    model = converted.model
    if options["int8"]:
        fold_weights(model)
    # Only now: the optimiser renames an input that is also a result.
    for value, name in zip((*model.graph.inputs, *model.graph.outputs), names, strict=True):
        value.name = name
    return model


def _first_cause(error: BaseException) -> BaseException:
    """The exporter's own message is a page of advice; the operator at fault is named at the bottom."""
    return _first_cause(error.__cause__) if error.__cause__ else error


def _save(model: Any, path: Path, weights: str) -> None:
    """With the weights in a file of their own, always: a protobuf ends at 2 GB."""
    import onnx_ir

    for node in model.graph.all_nodes():
        for key in [key for key in node.metadata_props if not key.startswith(MARK)]:
            del node.metadata_props[key]  # stack traces, with the paths of the user's files
    onnx_ir.save(model, path, external_data=weights, size_threshold_bytes=1024)
    path.with_name(weights).touch()


def _sized_by_inputs(program: torch.export.ExportedProgram) -> bool:
    def symbols(nodes: Any) -> set[Any]:
        shapes = [getattr(getattr(node, "meta", {}).get("val"), "shape", ()) for node in nodes]
        return {s for shape in shapes for size in shape for s in getattr(symbolic(size), "free_symbols", ())}

    return symbols(program.graph.output_node().args[0]) <= symbols(program.graph.find_nodes(op="placeholder"))


def _trace(
    module: torch.nn.Module, graph: GraphSpec, example: list[torch.Tensor], folder: Path, opset: int | None
) -> None:
    import onnx_ir

    names = OnnxSource.input_names(len(example))
    axes = {
        name: {axis: size for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for name, spec in zip(names, graph.input_spec.tensors, strict=True)
    }
    module = copy_for_tracing(module)
    state = ModuleState(module)
    # Its own folder, since past 2 GB the tracer writes a file for each weight.
    with tempfile.TemporaryDirectory(dir=folder) as scratch, inference(), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            with RefuseWrongConversions():  # in a plain call, where sizes are still numbers and not tensors
                FlatModule(module, graph)(*[tensor.clone() for tensor in example])
            state.restore(attributes=True)
            torch.onnx.export(
                FlatModule(module, graph),
                tuple(example),
                str(Path(scratch, _TRACED)),
                input_names=names,
                output_names=OnnxSource.output_names(len(graph.flat_output().tensors)),
                opset_version=opset,
                dynamo=False,
                dynamic_axes=axes,
            )
        finally:
            state.restore(attributes=True)  # the tracer sets every submodule's mode
        _save(onnx_ir.load(Path(scratch, _TRACED)), folder / _TRACED, _TRACED_WEIGHTS)
