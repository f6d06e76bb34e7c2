"""The range of shapes that an engine is built for."""

from __future__ import annotations

from aitune._backend.shape_guard import ShapeGuard
from aitune._spec.graph import GraphSpec, Shapes


def shape_range(graph: GraphSpec, guard: ShapeGuard) -> tuple[Shapes, Shapes, Shapes]:
    traced = graph.sizes(tuple(map(tuple, guard.traced))) or {}
    axes = [graph.axes[name] for name in traced]
    # Any module takes a batch of one, but a smaller image may leave nothing to pool, which fails the build.
    low = {a.name: min(a.per_batch if a.per_batch and not a.declared else a.min, traced[a.name]) for a in axes}
    high = {a.name: max(a.max, traced[a.name]) for a in axes}

    def holds(sizes: dict[str, int]) -> bool:
        return guard.accepts(graph.shapes({**traced, **sizes}))

    def nearest(wanted: dict[str, int]) -> dict[str, int]:
        if holds(wanted):
            return wanted
        found: dict[str, int] = {}
        for name, size in wanted.items():
            steps = range(size, traced[name], 1 if size < traced[name] else -1)
            found[name] = next((step for step in steps if holds({**found, name: step})), traced[name])
        return found

    low, high = nearest(low), nearest(high)
    usual = nearest({a.name: min(max(a.opt, low[a.name]), high[a.name]) for a in axes})
    return graph.shapes(low), graph.shapes(usual), graph.shapes(high)
