"""A third party's backend and strategy for AITune."""

import json

import aitune
from aitune.plugin import FlatBackend, Requirements, TuneStrategy, export_graph


class StraightLineBackend(FlatBackend):
    """Runs the module's operators as one straight function, without the Python of its layers in between."""

    backend_id = "example.straight_line"

    def build(self, module, graph_spec, data, device, cache_dir):
        exported = export_graph(module, graph_spec, data)
        self.graph_spec, self.guard = graph_spec, exported.guard
        self.function = exported.program.module(check_guards=False).forward
        return self

    def accepts_shapes(self, shapes):
        return self.guard.accepts(shapes)

    def run_flat(self, tensors):
        return self.function(*tensors)

    def describe(self):
        return "StraightLineBackend"

    def save_state(self, folder):
        (folder / "shapes.json").write_text(json.dumps(self.guard.traced))
        return {}

    @classmethod
    def load_state(cls, state, folder, module, graph_spec, device):
        tensors = graph_spec.synthetic(json.loads((folder / "shapes.json").read_text()))
        return cls().build(module, graph_spec, [graph_spec.sample(tensors)], device, folder)

    def host_requirements(self):
        return Requirements({"aitune-backend-example": None})


class MostAccurateStrategy(TuneStrategy):
    """Of the candidates that beat eager, the one with the smallest error."""

    def _tune(self, module, name, graph_spec, data, device, cache_dir):
        search = self.current_search()
        faster = [results for results in search.iter_results(self.backends) if any(r.beats_eager for r in results)]
        return search.select(min(faster, key=lambda results: results[0].trial.error or 0.0, default=[]))


@aitune.hookimpl
def aitune_backends():
    return [StraightLineBackend]


@aitune.hookimpl
def aitune_strategies():
    return [MostAccurateStrategy]
