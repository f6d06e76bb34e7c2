"""Models of repeated blocks, and a quick stand-in for their compiler."""

import torch
from torch import nn

import aitune.torch as ait
from aitune.plugin import Blockwise, ShapeGuard, export_graph
from support import Guarded, graphs, tuned


class Traced(Guarded):
    """Runs a block's export, and can save it. `builds` and `runs` count for all instances."""

    ahead_of_time = True
    builds = runs = 0

    def build(self, module, graph_spec, data, device, cache_dir):
        Traced.builds += 1
        self.exported = export_graph(module, graph_spec, data)
        self.graph_spec, self.guard = graph_spec, self.exported.guard
        self.program = self.exported.program.module(check_guards=False)
        return self

    def run_flat(self, tensors):
        Traced.runs += 1
        return super().run_flat(tensors)

    def save_state(self, folder):
        self.exported.save(folder / "program.pt2")
        self.guard.save(folder / "guard.json")
        return {}

    @classmethod
    def load_state(cls, state, folder, module, graph_spec, device):
        self = cls()
        self.graph_spec, self.guard = graph_spec, ShapeGuard.load(folder / "guard.json")
        self.program = torch.export.load(folder / "program.pt2").module(check_guards=False)
        return self


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, blocks, width=8):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(width, 4)
        self.eval()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def stack(count=4, width=8):
    return Stack([Block(width) for _ in range(count)], width)


def by_blocks(model, dataset, **options):
    return tuned(model, dataset, Blockwise(Traced()), **options)


def notes(fast):
    return "\n".join(note for graph in graphs(fast) for trial in graph.selected for note in trial.notes)


@torch.no_grad()
def blocks_run(fast, model, *args, **kwargs):
    """How many blocks ran their compiled code for a call, which tuned code must have answered as eager does."""
    tuned_calls, runs = ait.stats(fast)["tuned"], Traced.runs
    torch.testing.assert_close(fast(*args, **kwargs), model(*args, **kwargs), rtol=1e-4, atol=1e-5)
    assert ait.stats(fast)["tuned"] == tuned_calls + 1, ait.stats(fast)
    return Traced.runs - runs
