"""A repeated module with layers of its own around a few blocks is compiled whole."""

import pytest
import torch
from block_support import Block, Stack, Traced, blocks_run, notes
from torch import nn

import aitune.torch as ait
from aitune.plugin import Blockwise, export_graph
from support import tuned


class Group(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.norm, self.blocks = nn.LayerNorm(8), nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        y = self.norm(x)
        for block in self.blocks:
            y = block(y)
        return x + y


class Branching(Group):
    def forward(self, x):
        return super().forward(x) * (2 if x.abs().sum() > 0 else 3)


class Counting(Group):
    def forward(self, x):
        self.last_shape = x.shape
        return super().forward(x)


class Exporting(Traced):
    """As compilers do, it exports before its jobs."""

    def compile_jobs(self, module, graph_spec, data, device, cache_dir):
        export_graph(module, graph_spec, data)
        return []


def grouped(model, max_unrolled=8):
    return tuned(model, torch.randn(2, 8), Blockwise(Exporting(), max_unrolled=max_unrolled))


@pytest.mark.parametrize(("limit", "note"), [(5, "4 blocks on 2 builds"), (4, "10 blocks on 1 build")])
def test_groups_are_compiled_whole_while_their_kinds_unroll_few_enough_blocks(limit, note):
    model = Stack([Group(2), Group(2), Group(3), Group(3)])
    fast = grouped(model, limit)
    assert notes(fast) == note
    assert blocks_run(fast, model, torch.randn(2, 8)) == int(note.split()[0])


def test_a_list_of_blocks_with_nothing_around_them_is_no_group():
    model = Stack([nn.Sequential(Block(), Block()) for _ in range(2)])
    assert notes(grouped(model)) == "4 blocks on 1 build"


@pytest.mark.parametrize("awkward", [Branching, Counting])
def test_a_group_that_cannot_be_compiled_gives_way_to_its_blocks(awkward):
    model, builds = Stack([Group(3), Group(3), awkward(), awkward()]), Traced.builds
    fast = grouped(model)
    assert notes(fast) == "6 blocks on 2 builds" and Traced.builds == builds + 2
    assert blocks_run(fast, model, torch.randn(2, 8)) == 6


def test_groups_are_saved_and_follow_new_weights():
    ait.save(grouped(Stack([Group(), Group()])), "model.ait")
    model = Stack([Group(), Group()])
    fast = ait.load(model, "model.ait")
    model.load_state_dict(Stack([Group(), Group()]).state_dict())
    assert blocks_run(fast, model, torch.randn(2, 8)) == 2


def test_a_bad_limit_is_named():
    with pytest.raises(ValueError, match="max_unrolled"):
        Blockwise(Traced(), max_unrolled=-1)
