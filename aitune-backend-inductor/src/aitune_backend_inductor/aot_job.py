"""The compile job: an exported program in, a package of native code out."""

from __future__ import annotations

import functools
import pkgutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from aitune.plugin import ShapeGuard, decode_constant
from aitune_backend_inductor import gpu_memory, shared_weights
from aitune_backend_inductor.exact import match_eager
from aitune_backend_inductor.rewrites import functional, rewrite
from aitune_backend_inductor.rewrites.fp8 import has_fp8_products
from aitune_backend_inductor.rewrites.norms import long_norm_widths
from aitune_backend_inductor.torch_private import (
    allow_fused_convolutions,
    allow_onednn_on_inputs,
    cache_triton_analysis,
    compile_package,
    compiling,
    keep_writers_apart,
    leave_triton_unread,
    open_package,
    reduce_rows_in_registers,
    surround_autotuning,
)

PROGRAM, PACKAGE = "exported.pt2", "model.pt2"
TRACED_GUARD, GUARD = "traced.json", "shapes.json"
# The host's code only launches kernels. Probing the CPU takes a compilation and a new process for each of its vector
# extensions, precompiling the header costs more than its one use saves, and optimising triples the C++ compiler's time.
_ON_ACCELERATOR = {
    "cpp.vec_isa_ok": False,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}
# The code's library is never unloaded, so weights inside it would stay in memory for good.
_WEIGHTS_APART = {
    "aot_inductor.package_constants_in_so": False,
    "aot_inductor.package_constants_on_disk_format": "binary_blob",
}
_ATTENTION = ("flash", "mem_efficient", "cudnn", "math")


def read_switches() -> dict[str, Any]:
    """What an export leaves open and the compiler settles, by settings that a new process does not inherit."""
    return {
        "dtype": torch.get_default_dtype(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        **{name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION},
    }


def _set_switches(switches: dict[str, Any]) -> None:
    torch.set_default_dtype(switches["dtype"])
    torch.use_deterministic_algorithms(switches["deterministic"], warn_only=True)
    for name in _ATTENTION:
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(switches[name])


def _drop_empty_weights(package: Path) -> None:
    """The loader maps the file of weights into memory, and fails if it is empty."""
    with zipfile.ZipFile(package) as archive:
        kept = [member for member in archive.infolist() if member.file_size or not member.filename.endswith(".blob")]
        if len(kept) == len(archive.infolist()):
            return
        contents = {member.filename: archive.read(member) for member in kept}
    with zipfile.ZipFile(package, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


def _with_plugin_rewrites(program: ExportedProgram, entries: Sequence[str]) -> ExportedProgram:
    program = functional(program)
    for entry in entries:
        print(f"Places rewritten by {entry}: {pkgutil.resolve_name(entry)(program)}")
    program.graph_module.recompile()
    cache_triton_analysis()
    return program


def _with_own_rewrites(program: ExportedProgram, names: list[str]) -> ExportedProgram:
    program, counts = rewrite(program, names)
    print(f"Places rewritten: {counts}")
    if counts.get("convolution_epilogues"):
        allow_fused_convolutions()
    if counts.get("onednn_linears"):
        allow_onednn_on_inputs()
    if has_fp8_products(program):
        reduce_rows_in_registers()
    elif counts.get("whole_norms"):
        reduce_rows_in_registers(set(long_norm_widths(program.graph)))
    return program


def compile_program(
    folder: Path,
    settings: Any,
    rewrites: list[str],
    device: str,
    switches: Any,
    plugin_entries: Sequence[str] = (),
    shared: Sequence[str] = (),
    whole_rows: bool = False,
) -> None:
    _set_switches(decode_constant(switches))
    program, options = torch.export.load(folder / PROGRAM), decode_constant(settings)
    shared_weights.fill_in(program, shared)
    keep_writers_apart()
    running = functools.partial(gpu_memory.running_on, torch.device(device), gpu_memory.largest_activation(program))
    surround_autotuning(running)
    if device == "cpu":
        leave_triton_unread()
    else:
        options = _ON_ACCELERATOR | options
    if not options.keys() & {*_WEIGHTS_APART, "aot_inductor.force_mmap_weights"}:
        options |= _WEIGHTS_APART
    inputs = program.example_inputs
    with torch.no_grad(), compiling(options):
        if plugin_entries:
            program = _with_plugin_rewrites(program, plugin_entries)
        if rewrites:
            program = _with_own_rewrites(program, rewrites)
        if whole_rows:
            reduce_rows_in_registers()
        match_eager(program)
        program.example_inputs = inputs
        with shared_weights.as_inputs(program, list(shared)):
            compile_package(program, folder / PACKAGE, options)
        _drop_empty_weights(folder / PACKAGE)
        ShapeGuard.load(folder / TRACED_GUARD).narrowed(program).save(folder / GUARD)
        # Run it here first: an illegal access would poison the user's process.
        with running():
            open_package(folder / PACKAGE, torch.device(device))(program.example_inputs[0])
