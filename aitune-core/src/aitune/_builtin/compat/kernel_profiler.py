"""`ait.ModuleFunctionKernelProfiler`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.cuda import is_available

from aitune._base.config import unknown_name
from aitune._base.intercept import Args, Kwargs, Proceed, identity, intercepting
from aitune._builtin.compat.functional_calls import observing_functions, public_functions
from aitune._builtin.inspect.holdings import name_of
from aitune._builtin.profile.device import TraceEvent, innermost, launched_work, trace_events
from aitune._capture.recorder import copied
from aitune._runtime.find import Place, find_modules
from aitune._search.options import checked_count
from aitune._spec.graph import Sample
from aitune._spec.tree import flatten, map_tensors
from aitune.errors import BackendUnavailableError

if TYPE_CHECKING:
    from pandas import DataFrame

FunctionData = dict[str, list[tuple[int, Sample]]]

_MODULE, _FUNCTION = "aitune module: ", "aitune function: "
_KERNEL_COLUMNS = ["module_name", "module", "function_name", "op", "kernel", "kernel_us"]
_SUMMARY_COLUMNS = [
    "function_name",
    "calls",
    "num_distinct_samples",
    "num_modules",
    "time_spent_us",
    "time_spent_pct",
    "tensor_size_MB",
]


class ModuleFunctionKernelProfiler:
    """Attributes each CUDA kernel to the module and the `torch.nn.functional` function that launched it.

    Args:
        function_names: The functions whose inputs are kept; None for all.
    """

    def __init__(self, function_names: Collection[str] | None = None) -> None:
        if isinstance(function_names, str):
            raise TypeError(f"function_names must be a set of names, such as {{{function_names!r}}}.")
        known = public_functions()
        for name in set(function_names or ()) - known.keys():
            raise ValueError(unknown_name("function of torch.nn.functional", name, known))
        self.function_names = None if function_names is None else set(function_names)

    def profile(
        self,
        function: Callable[..., Any],
        data: Sequence[Sample] | None = None,
        *,
        module: torch.nn.Module | None = None,
        warmup_iterations: int = 3,
    ) -> tuple[DataFrame, FunctionData]:
        """A frame with a row for each kernel, and by function name its distinct inputs, each with its count.

        Args:
            function: What to call, without gradients.
            data: The `(args, kwargs)` of each call; None for one call without arguments.
            module: The module whose parts the kernels are attributed to; `function` by default.
            warmup_iterations: How often to go through `data` first.
        """
        checked_count("warmup_iterations", warmup_iterations, 0)
        calls = _checked_calls(data)
        places = find_modules(getattr(function, "__self__", function) if module is None else module)
        if not places:
            raise TypeError("The profiler found no module. Where function is none, pass module= too.")
        pandas = _pandas()
        if not is_available():
            raise BackendUnavailableError("The kernel profiler needs a CUDA device. On a CPU, use ait.profile.")
        with torch.no_grad():
            for _ in range(warmup_iterations):
                for args, kwargs in map(copied, calls):
                    function(*args, **kwargs)
            # In a pass of its own, since copying the inputs launches kernels too.
            inputs = kept_inputs(function, calls, self.function_names)
            events = traced(function, calls, places)
        return pandas.DataFrame(kernel_rows(events, places), columns=_KERNEL_COLUMNS), inputs

    def describe_results(self, profiling_df: DataFrame, function_data: FunctionData, top_k: int = 10) -> DataFrame:
        """The `top_k` costliest functions. What needs a function's inputs is NaN where none were kept."""
        by_function = profiling_df.groupby("function_name")
        times = by_function["kernel_us"].sum().sort_values(ascending=False).head(checked_count("top_k", top_k))
        modules, total, rows = by_function["module_name"].nunique(), float(times.sum()), []
        for name, spent in times.items():
            calls = distinct = megabytes = math.nan
            if samples := function_data.get(name):
                calls, distinct = sum(count for count, _ in samples), len(samples)
                megabytes = sum(tensor.nbytes for _, sample in samples for tensor in flatten(sample)[0]) / 2**20
            share = 100 * spent / total if total else math.nan
            rows.append((name, calls, distinct, modules[name], spent, share, megabytes))
        return _pandas().DataFrame(rows, columns=_SUMMARY_COLUMNS)


def _pandas() -> Any:
    try:
        import pandas
    except ImportError as error:
        raise ImportError("The kernel profiler returns pandas frames. Run `pip install pandas`.") from error
    return pandas


def _checked_calls(data: Any) -> list[Sample]:
    if data is None:
        return [((), {})]
    calls = list(data) if isinstance(data, (list, tuple)) else []
    are_pairs = all(isinstance(call, (list, tuple)) and len(call) == 2 for call in calls)
    if not calls or not are_pairs or not all(isinstance(a, (list, tuple)) and isinstance(k, dict) for a, k in calls):
        raise TypeError("data must be a list of (args, kwargs), such as [((x,), {})], or None.")
    return [(tuple(args), kwargs) for args, kwargs in calls]


def kept_inputs(function: Callable[..., Any], calls: Sequence[Sample], names: Collection[str] | None) -> FunctionData:
    """The first inputs of each kind. Calls are of one kind if they differ only in their tensors' values."""
    found: dict[str, dict[Any, tuple[int, Sample]]] = {}

    def keep(name: str, args: Args, kwargs: Kwargs) -> contextlib.nullcontext[None]:
        if names is None or name in names:
            tensors, tree = flatten((args, kwargs))
            kind = tree, tuple((t.dtype, t.device, None if t.is_nested else t.shape) for t in tensors)
            kinds = found.setdefault(name, {})
            count, sample = kinds.get(kind) or (0, map_tensors(_copy_unless_weight, (args, kwargs)))
            kinds[kind] = count + 1, sample
        return contextlib.nullcontext()

    with observing_functions(keep):
        for args, kwargs in map(copied, calls):
            function(*args, **kwargs)
    return {name: list(kinds.values()) for name, kinds in found.items()}


def _copy_unless_weight(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if isinstance(tensor, torch.nn.Parameter) else tensor.clone()


def traced(function: Callable[..., Any], calls: Sequence[Sample], places: Sequence[Place]) -> list[TraceEvent]:
    """The trace of the calls, with a span for each function, and for each module under its position in `places`."""
    labels = {identity(place.module): f"{_MODULE}{index}" for index, place in enumerate(places)}

    def in_span(proceed: Proceed, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        label = labels.get(identity(module))
        with torch.profiler.record_function(label) if label else contextlib.nullcontext():
            return proceed(module, args, kwargs)

    copies = list(map(copied, calls))
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # or kernels of earlier calls would be in the trace
    with (
        intercepting(in_span),
        observing_functions(lambda name, *_: torch.profiler.record_function(_FUNCTION + name)),
        torch.profiler.profile() as profiler,  # of the GPU too where there is one, which it waits for at the end
    ):
        for args, kwargs in copies:
            function(*args, **kwargs)
    return trace_events(profiler)


def kernel_rows(events: Sequence[TraceEvent], places: Sequence[Place]) -> list[tuple[Any, ...]]:
    """Each kernel goes to the innermost module, function and operator that were running at its launch."""
    module_at, function_at = innermost(events, _MODULE), innermost(events, _FUNCTION)
    operator_at, rows = innermost(events, "", category="cpu_op"), []
    for launched, kernel in launched_work(events):
        label, function = module_at(launched), function_at(launched)
        place = places[int(label.removeprefix(_MODULE))] if label else None
        owner = (name_of(place), place.module) if place else (None, None)
        name = function and function.removeprefix(_FUNCTION)
        rows.append((*owner, name, operator_at(launched), kernel["name"], float(kernel["dur"])))
    return rows
