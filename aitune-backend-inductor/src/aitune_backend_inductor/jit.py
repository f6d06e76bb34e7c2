"""`torch.compile`, compiled during the build and never while serving."""

from __future__ import annotations

import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune.errors import BackendUnavailableError, NotCoveredError
from aitune.plugin import (
    Backend,
    BackendConfig,
    Candidate,
    CudaGraphs,
    GraphSpec,
    QuantizedLayer,
    Requirements,
    Runner,
    Sample,
    Target,
    autocasting,
    checked_config,
    decode_constant,
    describe_config,
    encode_constant,
    with_default_wrappers,
)
from aitune_backend_inductor.aliases import Unaliased
from aitune_backend_inductor.toolchain import DISTRIBUTION, missing_tool
from aitune_backend_inductor.torch_private import (
    compiling,
    forget_compiled,
    frozen_weights_owned_by,
    hint_dynamic,
    mode_options,
    never_compiling,
    with_tensors,
)

MAX_COMPILES = 4
_serial = itertools.count()


@attrs.define
class TorchInductorJitBackendConfig(BackendConfig):
    """The arguments of `torch.compile`. `freezing` folds the weights into the code as constants."""

    fullgraph: bool = False
    dynamic: bool | None = None
    mode: str | None = None
    options: dict[str, Any] | None = None
    autocast_enabled: bool = False
    autocast_dtype: torch.dtype | None = None
    freezing: bool = False


def _own_entry(_aitune_module: torch.nn.Module) -> types.FunctionType:
    """A function that calls the module, with its own code object: Dynamo keeps and limits compilations by code."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            raise NotCoveredError("nothing was compiled for such a call")
        return _aitune_module.forward(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"entry_{next(_serial)}")
    # Its own globals too: Dynamo leaves compiled code in them, which would keep the weights alive.
    names = {"__name__": __name__, "__builtins__": __builtins__, "torch": torch, "NotCoveredError": NotCoveredError}
    return types.FunctionType(code, names, closure=entry.__closure__)


def _guards_to_keep(guards: Sequence[Any]) -> list[bool]:
    """The entry's guard on torch's settings would fail once a worker sets its number of threads.

    Its modes are the same on every call. Not so those of a frame after a graph break, which keeps the guard.
    """
    is_entry = any(guard.name.startswith("_aitune_module") for guard in guards)
    return [not (is_entry and guard.guard_type == "GLOBAL_STATE") for guard in guards]


def _persistent(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo's lookup now and then misses while other threads use the same code. A miss has run nothing."""

    def call(*args: Any, **kwargs: Any) -> Any:
        for _ in range(3):
            try:
                return function(*args, **kwargs)
            except NotCoveredError:
                pass
        return function(*args, **kwargs)

    return call


class TorchInductorJitBackend(Backend):
    """Compiles the module with `torch.compile`. A call that would need another compilation runs eager."""

    backend_id = "aitune.inductor_jit"
    calls_forward = guards_shapes = True

    def __init__(self, config: TorchInductorJitBackendConfig | None = None, **options: Any) -> None:
        self.config: TorchInductorJitBackendConfig = checked_config(config, TorchInductorJitBackendConfig, options)

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        return missing_tool(device, needs_cxx=False)

    @classmethod
    def offer_candidates(cls, target: Target) -> list[Candidate]:
        # Each stands by for its ahead-of-time twin, which has the same kernels and wins a tie.
        stacks = [*with_default_wrappers(lambda: cls(freezing=True), target), cls()]
        return [Candidate(stack, 78 - 2 * rank, "inductor", min_seconds=15) for rank, stack in enumerate(stacks)]

    def copied_bytes(self, module: torch.nn.Module) -> int:
        """Freezing merges Q, K and V, which are a quarter of a transformer's weights, and widens quantised ones."""
        linears = [part for part in module.modules() if isinstance(part, (torch.nn.Linear, QuantizedLayer))]
        held = sum(weight.nbytes for part in linears for weight in part.parameters())
        return held // 4 if self.config.freezing else 0

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        replays = self._compile(
            module, graph_spec, [graph_spec.tensors(sample) for sample in data], torch.device(device)
        )
        # Inductor's own CUDA graphs overwrite earlier results and belong to one thread, so the core's replace them.
        return CudaGraphs.around(self, graph_spec, data) if replays else self

    def _compile(
        self, module: torch.nn.Module, graph: GraphSpec, samples: list[list[torch.Tensor]], device: torch.device
    ) -> bool:
        if reason := self.why_unavailable(device):
            raise BackendUnavailableError(reason)
        config = self.config
        threads = {"cpp.dynamic_threads": True} if device.type == "cpu" else {}
        options = {"freezing": config.freezing, **threads, **mode_options(config.mode), **(config.options or {})}
        replays = bool(options.pop("triton.cudagraphs", False)) and device.type == "cuda"
        self.shares_weights = not options["freezing"]
        entry = _own_entry(module)
        weakref.finalize(self, forget_compiled, entry.__code__).atexit = False
        self._graph, self._compiled_for = graph, []
        self._run = self._runner(_persistent(never_compiling(entry)), device)
        with compiling(options), frozen_weights_owned_by(self):
            options = {"guard_filter_fn": _guards_to_keep, **options}
            compiled = torch.compile(entry, fullgraph=config.fullgraph, dynamic=config.dynamic, options=options)
            compile_for = self._runner(compiled, device)
            for tensors in samples:
                if self._wants_compiling(tensors):
                    compile_for(self._hinted(tensors))
                    self._compiled_for.append([list(tensor.shape) for tensor in tensors])
        return replays

    def _wants_compiling(self, tensors: list[torch.Tensor]) -> bool:
        if not self._compiled_for:
            return True
        # Each size of 1 costs a compilation of its own. A batch of one is worth it; a length of one, if it was seen.
        sizes = self._graph.sizes(tuple(tuple(tensor.shape) for tensor in tensors)) or {}
        unseen = any(
            size < self._graph.axes[name].min and not self._graph.axes[name].per_batch for name, size in sizes.items()
        )
        if unseen or len(self._compiled_for) >= (4 * MAX_COMPILES if self.config.dynamic is False else MAX_COMPILES):
            return False
        with contextlib.suppress(NotCoveredError):
            self._run(tensors)
            return False
        return True

    def _hinted(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Copies with their varying axes marked, which saves a first compilation for fixed sizes."""
        copies = [tensor.clone() for tensor in tensors]
        for tensor, spec in zip(copies, self._graph.input_spec.tensors, strict=True):
            for axis, size in enumerate(spec.shape):
                if isinstance(size, str) and self.config.dynamic is not False:
                    hint_dynamic(tensor, axis)
        return copies

    def _runner(self, function: Callable[..., Any], device: torch.device) -> Runner:
        if self.config.autocast_enabled:
            function = autocasting(function, self._graph, device, self.config.autocast_dtype)
        compiled, unaliased = self._graph.caller(function), Unaliased()

        def call(tensors: Sequence[torch.Tensor]) -> Any:
            result = compiled(tensors)
            return with_tensors(result, functools.partial(unaliased, tensors)) if unaliased.has_work else result

        def run(tensors: Sequence[torch.Tensor]) -> Any:
            # Compiled code is guarded on these modes and on the kind of tensor.
            if torch.is_grad_enabled() or torch.is_inference_mode_enabled() or any(map(_is_special, tensors)):
                with torch.inference_mode(False), torch.no_grad():
                    return call([tensor.detach().clone() if _is_special(tensor) else tensor for tensor in tensors])
            return call(tensors)

        return run

    def make_runner(self, graph_spec: GraphSpec) -> Runner:
        return self._run if type(self).infer is TorchInductorJitBackend.infer else super().make_runner(graph_spec)

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        return self._run([tensor.contiguous() for tensor in self._graph.tensors((args, kwargs))])

    def describe(self) -> str:
        return describe_config(type(self).__name__, self.config)

    def save_state(self, folder: Path) -> dict[str, Any]:
        return {"config": encode_constant(attrs.asdict(self.config)), "shapes": self._compiled_for}

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        backend = cls(**decode_constant(state["config"]))
        backend._compile(module, graph_spec, [graph_spec.synthetic(shapes) for shapes in state["shapes"]], device)
        return backend

    def host_requirements(self) -> Requirements:
        return Requirements({DISTRIBUTION: None})


def _is_special(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or tensor.is_inference() or type(tensor) is not torch.Tensor
