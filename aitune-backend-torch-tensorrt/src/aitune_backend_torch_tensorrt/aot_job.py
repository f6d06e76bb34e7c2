"""The compile job: an export in, a program with TensorRT engines in it out."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from aitune_backend_torch_tensorrt.library import torch_tensorrt
from aitune_backend_torch_tensorrt.settings import decode_options

PROGRAM, COMPILED = "exported.pt2", "compiled.pt2"


def compile_program(
    folder: Path, options: dict[str, Any], smallest: Any, largest: Any, pickle_protocol: int, device: str
) -> None:
    library, program = torch_tensorrt(), torch.export.load(folder / PROGRAM)
    example = tuple(program.example_inputs[0])
    with torch.no_grad():
        bounded = _bounded(program, example, smallest, largest)
        compiled = library.dynamo.compile(
            bounded, arg_inputs=list(example), device=torch.device(device), **decode_options(options)
        )
        # Retracing would need the ranges again, and would fix any size that it was not told of.
        library.save(compiled, str(folder / COMPILED), retrace=False, pickle_protocol=pickle_protocol)
        # Run it here first: an illegal access would poison the user's process.
        library.load(str(folder / COMPILED)).module()(*example)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _bounded(
    program: torch.export.ExportedProgram, example: tuple[torch.Tensor, ...], smallest: Any, largest: Any
) -> torch.export.ExportedProgram:
    """Torch-TensorRT takes an engine's profile from the export's ranges, and AITune's export leaves those open."""
    shapes: Any = torch.export.ShapesCollection()
    for tensor, lows, highs in zip(example, smallest, largest, strict=True):
        bounds = enumerate(zip(lows, highs, strict=True))
        shapes[tensor] = {axis: torch.export.Dim.AUTO(min=low, max=high) for axis, (low, high) in bounds if low < high}
    return torch.export.export(program.module(), example, dynamic_shapes=shapes)
