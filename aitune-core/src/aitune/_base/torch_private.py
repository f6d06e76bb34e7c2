"""Every use that the core makes of torch's private interfaces. tests/core/base holds what it assumes of them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
MEMBER_TABLES = PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
CALL_IMPL = "_call_impl"  # what `Module.__call__` goes through, hooks included
COMPILED_CALL = "_compiled_call_impl"
FUNCTIONAL_HOMES = ("torch", "torch._C._nn", "torch._C", "torch.nn.functional")  # where its functions are defined
PYTREE_LOGGER = "torch.utils._pytree"
READ_SCALAR = "aten::_local_scalar_dense"
TRACER_MODULE, INDUCTOR_MODULE = "torch._dynamo", "torch._inductor.compile_fx"
ONNX_EXPORTER_MODULE = "torch.onnx._internal.exporter._compat"

any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled
dict_version: Callable[[Any], int] = torch._C._dynamo.guards.dict_version
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


class PlainDispatchMode(TorchDispatchMode):
    """Sees every operator, without importing the whole compiler at the first."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def buffers_of(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Its own table, empty places included. A ScriptModule's is no real dict."""
    return module._buffers


def unsaved_buffers(module: torch.nn.Module) -> Container[str]:
    return module._non_persistent_buffers_set


def is_traced() -> bool:
    """Whether a tracer, `vmap`, a dispatch mode or forward-mode autograd needs to see the operators of this call."""
    return bool(
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    )


def operator_name(op: Any) -> str:
    return str(op._schema.name)


def defining_module(op: Any) -> str | None:
    """The Python module that made `op` with `torch.library.custom_op`, if one did."""
    definition = OPDEFS.get(operator_name(op)) if hasattr(op, "_schema") else None
    return getattr(definition._init_fn, "__module__", None) if definition else None


def raw_stream(index: int) -> int:
    """The current CUDA stream's handle, without the cost of a `Stream` object."""
    return int(torch._C._cuda_getCurrentRawStream(index))


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A view of `tensor`'s memory that does not keep it allocated."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def address_range(start: int, size: int, device: torch.device) -> torch.Tensor:
    """A device's memory as bytes. It owns none of it, and only what tensors hold there may be read."""
    storage = torch._C._construct_storage_from_data_pointer(start, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,), (1,))


def abandon_capture(index: int, pool: Any) -> None:
    """Stop allocating from a graph's pool: a capture that fails leaves that on."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(index, pool)


def symbolic(size: float | torch.SymInt | torch.SymFloat) -> Any:
    """A traced size, or a number made of sizes, as a sympy expression. A plain one stays as it is."""
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat) else size


def shape_assumptions(sizes: Iterable[int | torch.SymInt]) -> list[Any]:
    """The sympy conditions under which the trace that produced `sizes` holds."""
    env = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if env is None:
        return []
    asserted = [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
    return [env.replace(condition) for condition in [guard.expr for guard in env.guards] + asserted]


def can_be_saved(target: Any) -> bool:
    """Of Python's functions on sizes, an export may hold more than `torch.export.save` knows."""
    from torch._export.serde.serialize import _SYM_OPS

    return isinstance(target, torch._ops.OperatorBase) or target is operator.getitem or target in _SYM_OPS


@contextlib.contextmanager
def rnn_loops() -> Iterator[None]:
    """Tracing finds the shapes of an LSTM or a GRU by a loop, and not by unrolling it, which fixes its length."""
    from torch.export import _patches

    def forget_kernels() -> None:
        torch.ops.aten.lstm.input._dispatch_cache.clear()
        torch.ops.aten.gru.input._dispatch_cache.clear()

    forget_kernels()
    try:
        with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
            yield
    finally:
        forget_kernels()


def clear_cublas_workspaces() -> None:
    """Around a capture, this puts the graph's workspace in its own pool, where no other graph's replay can use it."""
    torch._C._cuda_clearCublasWorkspaces()


def global_hook_tables() -> tuple[dict[int, Any], ...]:
    """The forward hooks that run on every module."""
    return torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` does more than its `forward`."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or any(global_hook_tables()))
