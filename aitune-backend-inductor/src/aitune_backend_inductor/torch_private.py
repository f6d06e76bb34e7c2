"""Every use that this plugin makes of torch's private interfaces. They are imported on use, since they are slow to."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch

from aitune_backend_inductor.causes import with_cause
from aitune_backend_inductor.toolchain import compiler_settings

Flat = Callable[[list[torch.Tensor]], list[torch.Tensor]]

_MANY_RECOMPILES = 1 << 16
_LONGEST_ROW = 8192


def mode_options(mode: str | None) -> dict[str, Any]:
    import torch._inductor

    return dict(torch._inductor.list_mode_options(mode)) if mode else {}


@contextlib.contextmanager
def compiling(options: dict[str, Any]) -> Iterator[None]:
    """Settings for one build. Dynamo reads `freezing` too, before the compiler gets its options."""
    import torch._dynamo
    import torch._inductor.config

    # After a graph break, the model's own code objects are compiled, and every candidate counts towards their limit.
    limits = {"recompile_limit": _MANY_RECOMPILES, "accumulated_recompile_limit": _MANY_RECOMPILES}
    with torch._dynamo.config.patch(limits), torch._inductor.config.patch(compiler_settings() | options):
        yield


def hint_dynamic(tensor: torch.Tensor, axis: int) -> None:
    import torch._dynamo

    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def never_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, using what has been compiled for it and running as plain Python where nothing fits."""
    import torch._dynamo

    run: Callable[..., Any] = torch._dynamo.run(function)  # type: ignore[no-untyped-call]
    return run


def forget_compiled(code: CodeType) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)


@contextlib.contextmanager
def frozen_weights_owned_by(owner: object) -> Iterator[None]:
    """Inductor sets frozen weights on the Python modules that it generates, and lists those for ever."""
    from torch._inductor.codecache import PyCodeCache

    def unlist(modules: list[ModuleType]) -> None:
        PyCodeCache.modules[:] = [module for module in PyCodeCache.modules if module not in modules]
        for module in modules:
            if sys.modules.get(module.__name__) is module:
                del sys.modules[module.__name__]

    known = set(PyCodeCache.modules)
    try:
        yield
    finally:
        added = [module for module in PyCodeCache.modules if module not in known]
        holders = [m for m in added if any(isinstance(value, torch.Tensor) for value in vars(m).values())]
        weakref.finalize(owner, unlist, holders).atexit = False


def compile_package(program: torch.export.ExportedProgram, path: Path, options: dict[str, Any]) -> None:
    import torch._inductor

    torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


def set_positional_inputs(program: torch.export.ExportedProgram, example: tuple[torch.Tensor, ...]) -> None:
    """Tell a program whose signature has gained inputs how it is now called."""
    from torch.utils._pytree import tree_structure

    call = program.module_call_graph[0].signature
    assert call is not None
    call.in_spec, call.forward_arg_names = tree_structure((example, {})), None
    program._guards_code = []  # they name the old inputs, and `ShapeGuard` does their work
    program.example_inputs = example, {}


def open_package(path: Path, device: torch.device) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
    """A compiled package as a function. `aoti_load_package` would import the compiler, and look for g++."""
    index = device.index if device.type == "cuda" else -1
    try:
        with torch.cuda.device(index):  # the loader would leave its device as the current one
            # Single-threaded, it records no CUDA events, and so can be captured in a graph.
            boxed: Flat = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, index).boxed_run
    except RuntimeError as error:
        raise with_cause(error) from None

    def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        try:
            return boxed(list(tensors))  # it empties the list
        except RuntimeError as error:
            raise with_cause(error) from None

    def on_its_device(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch.cuda.device(index):  # it runs on the current device's stream
            return run(tensors)

    return on_its_device if device.type == "cuda" and torch.cuda.device_count() > 1 else run


def with_tensors(result: Any, change: Flat) -> Any:
    """`result` with its tensors replaced, in any container that torch knows."""
    from torch.utils._pytree import tree_flatten, tree_unflatten

    leaves, tree = tree_flatten(result)
    changed = iter(change([leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]))
    return tree_unflatten([next(changed) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], tree)


def schema_arguments(op: Any) -> list[tuple[str, Any]]:
    """An operator's argument names, each with its default or None."""
    return [(argument.name, argument.default_value) for argument in op._schema.arguments]


def mutates(op: Any) -> bool:
    return hasattr(op, "_schema") and bool(op._schema.is_mutable)


def reduce_rows_in_registers(lengths: Collection[int] | None = None) -> None:
    """Inductor loops over a row of more than 1,024 values, so finding its scale and applying it reads it twice.

    Only rows of these `lengths` change, if any are given. It lasts, so call it in a job only.
    """
    from torch._inductor.choices import InductorChoices
    from torch._inductor.virtualized import V

    class WholeRows(InductorChoices):
        @staticmethod
        def should_use_persistent_reduction(features: Any, cooperative_reduction: bool) -> bool:
            length = features.reduction_numel
            fits = length.is_number and length <= _LONGEST_ROW and not cooperative_reduction
            fits = fits and (lengths is None or int(length) in lengths)
            return bool(fits or InductorChoices.should_use_persistent_reduction(features, cooperative_reduction))

    V.set_choices_handler(WholeRows())


def cache_triton_analysis() -> None:
    """Torch translates a Triton kernel four times for each launch, to see what it writes: a minute for 16 layers.

    It lasts, so call it in a job only.
    """
    import sympy
    from torch._higher_order_ops import triton_kernel_wrap
    from torch._inductor.ir import TensorBox

    def kind(value: Any) -> str:
        if isinstance(value, (torch.Tensor, TensorBox)):
            return f"{type(value).__name__} of {value.dtype}"
        return "size" if isinstance(value, (torch.SymInt, sympy.Expr)) else repr(value)

    def cached(analyse: Callable[..., Any]) -> Callable[..., Any]:
        known: dict[Any, Any] = {}

        def lookup(kernel: Any, arguments: dict[str, Any], descriptors: Any) -> Any:
            tiles = [config.kwargs for config in getattr(kernel, "configs", ())]
            key = id(kernel.fn), repr((tiles, descriptors, {name: kind(value) for name, value in arguments.items()}))
            if key not in known:
                known[key] = analyse(kernel, arguments, descriptors)
            return known[key]

        return lookup

    for name in ("identify_mutated_tensors", "identify_accessed_tensors"):  # in torch 2.11, and in 2.13
        if hasattr(triton_kernel_wrap, name):
            setattr(triton_kernel_wrap, name, cached(getattr(triton_kernel_wrap, name)))


def keep_writers_apart() -> None:
    """Inductor remembers the C++ arrays that it has declared by the `id` of the function that wrote them.

    Once that is freed, another can get its `id`, and the code fails to compile, by chance. It lasts, so call it in a
    job only.
    """
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    declare, writers = CppWrapperCpu.codegen_int_array_var, []

    def keeping(self: Any, int_array: str, writeline: Any, *args: Any, **kwargs: Any) -> str:
        writers.append(writeline)
        return declare(self, int_array, writeline, *args, **kwargs)

    CppWrapperCpu.codegen_int_array_var = keeping  # type: ignore[method-assign]


def surround_autotuning(context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Inductor tunes its GPU kernels on tensors of their real sizes. It lasts, so call it in a job only."""
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    autotune = PythonWrapperCodegen.generate_and_run_autotune_block

    def surrounded(self: Any) -> None:
        with context():
            autotune(self)  # type: ignore[no-untyped-call]

    PythonWrapperCodegen.generate_and_run_autotune_block = surrounded  # type: ignore[method-assign]


def traced_shape(value: torch.Tensor) -> list[int]:
    """The sizes that a tensor was traced with. 0 where they depend on data."""
    sizes: Sequence[Any] = value.shape
    return [int(size if isinstance(size, int) else size.node.hint or 0) for size in sizes]


def leave_triton_unread() -> None:
    """For its caches' keys, Inductor hashes all of Triton's files, which takes seconds. Code for a CPU uses none.

    It lasts, so call it in a job only.
    """
    from torch._inductor.codecache import CacheBase

    CacheBase.get_system = staticmethod(lambda: {"hash": "cpu"})  # type: ignore[method-assign,assignment]


def allow_fused_convolutions() -> None:
    """Teach Inductor the shapes and layouts of cuDNN's fused operators. It lasts, so call it in a job only."""
    from torch._inductor.lowering import constrain_to_fx_strides, make_fallback

    def result(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
        stride, padding, dilation, _ = rest[-4:]
        sides = [
            (x.shape[2 + i] + 2 * padding[i] - dilation[i] * (weight.shape[2 + i] - 1) - 1) // stride[i] + 1
            for i in range(2)
        ]
        return x.new_empty(x.shape[0], *sides, weight.shape[0]).permute(0, 3, 1, 2)

    for op in (torch.ops.aten.cudnn_convolution_relu.default, torch.ops.aten.cudnn_convolution_add_relu.default):
        torch.library.impl(op.name(), "Meta", result)
        make_fallback(op, constrain_to_fx_strides, warn=False)


def onednn_linear(x: Any, weight: Any, bias: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def allow_onednn_on_inputs() -> None:
    """Inductor's own lowerings assert that the weight is a constant, which the kernels do not need."""
    from torch._inductor import ir, lowering, mkldnn_ir

    def lowered_as(kernel: Any) -> Callable[..., Any]:
        return lambda *arguments: ir.TensorBox.create(kernel.create(*arguments))

    operator = torch.ops.mkldnn._linear_pointwise  # Inductor turns one that a sum follows into the binary form
    lowering.lowerings[operator.default] = lowered_as(mkldnn_ir.LinearUnary)
    lowering.lowerings[operator.binary] = lowered_as(mkldnn_ir.LinearBinary)
