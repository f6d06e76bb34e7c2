"""The search for the largest batch size worth running."""

from __future__ import annotations

import functools
import statistics
import time
import traceback
from pathlib import Path

import torch

from aitune._backend.backend import Backend
from aitune._backend.registry import build_backend, runner_of
from aitune._base.host import release_memory
from aitune._base.oom import is_out_of_memory
from aitune._base.output import control_output
from aitune._search.profiling import ProfilingConfig
from aitune._search.timing import time_in_turns
from aitune._spec.graph import GraphSpec, Sample, resized, shapes_of

# A CPU has no error for memory that runs out, and calls this long are past any gain.
_LONGEST_CALL_MS = 2000.0


def search_max_batch_size(
    backend: Backend,
    module: torch.nn.Module,
    graph: GraphSpec,
    data: list[Sample],
    device: torch.device,
    folder: Path,
    config: ProfilingConfig,
    deadline: float,
) -> int:
    """Grow the batch through `config`'s sizes until throughput stops rising or memory runs out."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "error.log").unlink(missing_ok=True)
    try:
        with control_output(folder / "build.log"):
            if graph.batch_axis is None or not config.batching:
                print("The graph has no batch axis to grow.")
                return max(graph.batch_sizes)
            built = build_backend(backend, module, graph, data, device, folder)
            return _grow(built, graph, data, device, config, deadline)
    except Exception:
        (folder / "error.log").write_text(traceback.format_exc())
        raise


def _grow(
    backend: Backend,
    graph: GraphSpec,
    data: list[Sample],
    device: torch.device,
    config: ProfilingConfig,
    deadline: float,
) -> int:
    run, stop = runner_of(backend, graph), config.profiling_stop_strategy
    # The longest sample, so that the size found fits them all.
    tensors = max(map(graph.tensors, data), key=lambda ts: sum(t.numel() for t in ts) / graph.batch_size(shapes_of(ts)))
    sampled = graph.sizes(shapes_of(tensors)) or {}
    sizes: list[int] = []
    throughputs: list[float] = []
    for size in sorted(set(config.batch_sizes)):
        shapes = graph.shapes(
            {**sampled, **{name: size * a.per_batch for name, a in graph.axes.items() if a.per_batch}}
        )
        if graph.sizes(shapes) is None or not backend.accepts_shapes(shapes):
            continue
        try:
            call = functools.partial(run, list(map(resized, tensors, shapes)))
            latency = statistics.median(time_in_turns([call], config, device, deadline)[0])
        except Exception as error:
            if not sizes or not is_out_of_memory(error):
                raise
            print(f"Batch size {size}: out of memory")
            break
        sizes.append(size)
        throughputs.append(1e3 * size / max(latency, 1e-9))
        print(f"Batch size {size}: {latency:.3f} ms, {throughputs[-1]:.1f} samples a second")
        if stop.is_saturated(throughputs) or latency > _LONGEST_CALL_MS or time.monotonic() > deadline:
            break
    release_memory(device)
    found = sizes[stop.last_gain(throughputs)] if sizes else max(graph.batch_sizes)
    print(f"Largest batch size: {found}")
    return found
