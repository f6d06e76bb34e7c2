"""Blocks that look alike and are not. A huge tolerance shows that no comparison by value is what saves them."""

import functools
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from block_support import Block, Stack, Traced, blocks_run, by_blocks, notes, stack
from torch import nn

import aitune.torch as ait
from aitune.errors import BackendUnavailableError
from aitune.plugin import Blockwise
from support import served, tuned


class Varied(Block):
    def __init__(self, effect, setting):
        super().__init__()
        self.effect, self.setting = effect, setting

    def forward(self, x):
        return self.effect(self, super().forward(x))


def unchecked(blocks, lengths=(3, 5)):
    model = Stack(blocks)
    return by_blocks(model, [torch.randn(length, 8) for length in lengths], tolerance=1e9), model


def window(length):
    return lambda x: x[:, -length:].mean(1, keepdim=True) + x


DIFFERENCES = {
    "a number": (lambda self, x: x * self.setting, [1.0, 1.001]),
    "a function": (lambda self, x: self.setting(x), [torch.tanh, torch.sin]),
    "a closure": (lambda self, x: self.setting(x), [window(20), window(30)]),
    "a partial": (lambda self, x: self.setting(x), [functools.partial(torch.clamp, max=top) for top in (1, 2)]),
    "a mode": (lambda self, x: nn.functional.gelu(x, approximate=self.setting), ["none", "tanh"]),
    "a window": (lambda self, x: x[:, -min(self.setting, x.shape[1]) :].mean(1, keepdim=True) + x, [20, 30]),
    "an object": (
        lambda self, x: -x if x.shape[1] > self.setting.longest else x,
        [types.SimpleNamespace(longest=longest) for longest in (50, 20)],
    ),
    "an item of a dict": (lambda self, x: -x if x.shape[1] > self.setting["n"] else x, [{"n": 50}, {"n": 20}]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENCES)
def test_blocks_that_differ_in_a_setting_get_a_build_each(name):
    effect, settings = DIFFERENCES[name]
    fast, model = unchecked([Varied(effect, setting) for setting in settings * 2])
    assert notes(fast) == "4 blocks on 2 builds"
    assert blocks_run(fast, model, torch.randn(2, 4, 8)) == 4
    blocks_run(fast, model, torch.randn(2, 40, 8))


@pytest.mark.slow
def test_a_setting_that_only_the_longer_samples_reach_tells_blocks_apart():
    def effect(self, x):
        return x * self.setting if x.shape[1] > 4 else x

    fast, model = unchecked([Varied(effect, scale) for scale in (1.0, 2.0, 3.0)], lengths=(3, 9, 9, 9))
    for length in (3, 9, 20):
        blocks_run(fast, model, torch.randn(2, length, 8))


def test_a_tensor_that_is_a_plain_attribute_is_an_input():
    fast, model = unchecked([Varied(lambda self, x: x * self.setting, torch.randn(8)) for _ in range(3)])
    assert notes(fast) == "3 blocks on 1 build" and blocks_run(fast, model, torch.randn(2, 4, 8)) == 3


def test_a_block_with_a_tensor_out_of_reach_runs_eager():
    hidden = [Varied(lambda self, x: x * self.setting[0], [torch.ones(8)]) for _ in range(2)]
    fast, model = unchecked([Block(), Block(), *hidden])
    assert "eager for blocks.2 and 1 more: it reads a tensor" in notes(fast)
    hidden[1].setting[0].mul_(3)
    assert blocks_run(fast, model, torch.randn(2, 4, 8)) == 2


def test_weights_tied_inside_one_block_are_not_taken_for_tied_in_the_others():
    class Square(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.second(self.first(x).tanh())

    blocks = [Square() for _ in range(4)]
    blocks[0].second.weight = blocks[0].first.weight
    blocks[1].first.weight = blocks[1].second.weight
    blocks[3].first.weight = blocks[2].first.weight
    fast, model = unchecked(blocks)
    assert blocks_run(fast, model, torch.randn(2, 4, 8)) == 4


def test_one_block_may_be_listed_many_times():
    shared = Block()
    fast, model = unchecked([shared, Block(), shared, shared])
    assert blocks_run(fast, model, torch.randn(2, 4, 8)) == 4


def test_a_block_that_keeps_something_for_its_parent_runs_eager():
    def keep(self, x):
        self.setting = x.mean()
        return x

    class Reading(Stack):
        def forward(self, x):
            return super().forward(x) + self.blocks[-1].setting

    model = Reading([Block(), Block(), Varied(keep, None), Varied(keep, None)])
    fast = by_blocks(model, torch.randn(2, 8), tolerance=1e9)
    assert "its attributes are set while the model runs" in notes(fast)
    assert blocks_run(fast, model, torch.randn(2, 8) + 5) == 2


def test_a_block_whose_parent_sets_its_scale_runs_eager():
    class Setting(Stack):
        def forward(self, x):
            for block in self.blocks[2:]:
                block.setting = float(x.abs().max())
            return super().forward(x)

    model = Setting([Block(), Block(), *(Varied(lambda self, x: x * self.setting, 1.0) for _ in range(2))])
    fast = by_blocks(model, torch.randn(2, 8), tolerance=1e9)
    assert blocks_run(fast, model, 3 * torch.randn(2, 8)) == 2


@pytest.mark.parametrize(
    "forward", [lambda self, x: x.add_(self.norm(x)), lambda self, x: self.norm(x) if x.sum() > 0 else x]
)
def test_a_block_that_edits_its_input_or_branches_on_it_runs_eager(forward):
    odd = type("Odd", (Block,), {"forward": forward})
    fast, model = unchecked([Block(), Block(), odd(), odd()])
    assert "eager for blocks.2 and 1 more" in notes(fast)
    for shift in (-9, 9):
        assert blocks_run(fast, model, torch.randn(2, 4, 8) + shift) == 2


def test_the_models_own_branch_on_its_data_is_still_taken():
    class Skipping(Stack):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else self.head(self.blocks[0](x))

    model = Skipping([Block() for _ in range(3)])
    fast = by_blocks(model, torch.rand(2, 8))
    assert [blocks_run(fast, model, sign * torch.rand(2, 8)) for sign in (1, -1)] == [3, 1]


def test_a_hook_inside_a_block_rules_it_out():
    model = stack()
    model.blocks[2].up.register_forward_hook(lambda _, args, result: 2 * result)
    with pytest.raises(BackendUnavailableError, match=r"forward hook on 'blocks\.2\.up'"):
        by_blocks(model, torch.randn(2, 8))


@torch.no_grad()
def test_a_hook_that_comes_later_runs_until_it_is_removed():
    model, x = stack(), torch.randn(2, 8)
    fast = by_blocks(model, x)
    with model.blocks[2].up.register_forward_hook(lambda _, args, result: 2 * result):
        torch.testing.assert_close(fast(x), model(x))
    assert served(fast) == (0, 1) and blocks_run(fast, model, x) == 4


def test_tuning_leaves_the_model_as_it_was():
    model = stack()
    before = [(type(part), dict(vars(part)), dict(part.named_parameters())) for part in model.modules()]
    by_blocks(model, torch.randn(2, 8))
    for part, (cls, attributes, weights) in zip(model.modules(), before, strict=True):
        assert type(part) is cls and vars(part).keys() == attributes.keys()
        assert all(weight is weights[name] for name, weight in part.named_parameters())


def test_threads_share_the_code_and_not_the_weights():
    model, inputs = stack(), torch.randn(32, 2, 8)
    fast = by_blocks(model, inputs[0])
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(torch.no_grad()(fast), inputs))
    torch.testing.assert_close(torch.stack(answers), model(inputs))
    assert served(fast) == (32, 0)


@pytest.mark.slow
@pytest.mark.parametrize("slow_is_first", [True, False])
def test_the_fastest_variant_serves(slow_is_first):
    class Slow(Traced):
        def run_flat(self, tensors):
            time.sleep(0.02)
            return self.program.forward(*tensors)  # uncounted

    model, (first, second) = stack(2), (Slow(), Traced()) if slow_is_first else (Traced(), Slow())
    assert blocks_run(tuned(model, torch.randn(2, 8), Blockwise(first, [second])), model, torch.randn(2, 8)) == 2


def test_a_variant_that_is_wrong_or_fails_is_not_chosen():
    class Wrong(Traced):
        def run_flat(self, tensors):
            return (tensors[0].clone(),)  # and by far the fastest

    class Failing(Traced):
        def build(self, *_):
            raise RuntimeError("no kernel")

    model = stack()
    fast = tuned(model, torch.randn(2, 8), Blockwise(Failing(), [Wrong(), Traced()]))
    assert blocks_run(fast, model, torch.randn(2, 8)) == 4 and ait.stats(fast)["fallback"] == 0


def test_a_kind_that_is_compiled_wrongly_runs_eager_among_the_others():
    class WrongWithoutBias(Traced):
        def run_flat(self, tensors):
            results = super().run_flat(tensors)
            return results if len(tensors) == 7 else [-result for result in results]

    model, x = stack(4), torch.randn(2, 8)
    model.blocks[2].up.bias = model.blocks[3].up.bias = None
    fast = tuned(model, x, Blockwise(WrongWithoutBias()))
    assert "eager for blocks.2 and 1 more: its error, 2," in notes(fast)
    assert blocks_run(fast, model, x) == 2


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_setting_that_the_model_changes_around_an_unseen_call_is_read(is_shared):
    class Switching(Stack):
        def forward(self, x):
            holder = self.blocks[1].setting if is_shared else self.blocks[1]
            holder.gain = 3.0 if x.shape[1] == 4 else 1.0
            try:
                return super().forward(x)
            finally:
                holder.gain = 1.0

    blocks = [Varied(lambda self, x: x * self.gain * self.setting.gain, types.SimpleNamespace(gain=1.0)) for _ in "abc"]
    for block in blocks:
        block.gain = 1.0
    model = Switching(blocks)
    fast = by_blocks(model, [torch.randn(length, 8) for length in (6, 6, 9, 9)], tolerance=1e9)
    assert [blocks_run(fast, model, torch.randn(2, length, 8)) for length in (7, 4, 7)] == [3, 2, 3]
    blocks[0].setting.unread = "a note"
    fast(torch.randn(2, 7, 8))  # which looks into the change
    assert blocks_run(fast, model, torch.randn(2, 7, 8)) == 3
