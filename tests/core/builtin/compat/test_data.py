"""Datasets, and the batch size that a function can ask for."""

import pytest
import torch

import aitune.torch as ait
from aitune.global_context import BATCH_SIZE_KEY, global_context
from aitune.torch.dataloader import DataLoaderFactory, DynamicShapeDataset, samples_generator
from support import Snapshot, forced, mlp, served, tuned


def test_each_sample_of_a_dynamic_dataset_is_a_batch_of_its_own():
    dataset = DynamicShapeDataset([{"mask": torch.full((n,), row), "k": 3} for row, n in enumerate((2, 2, 5))])
    assert isinstance(dataset, list) and isinstance(dataset, torch.utils.data.Dataset)
    for source in (dataset, DataLoaderFactory(dataset, torch.utils.data.default_collate)):
        batches = [kwargs["mask"].tolist() for _, _, kwargs in samples_generator(source, [2])]
        assert batches == [[[0] * 2] * 2, [[1] * 2] * 2, [[2] * 5] * 2]


def test_a_dynamic_dataset_makes_its_axis_dynamic():
    fast = tuned(mlp(), DynamicShapeDataset([torch.randn(3, 8), torch.randn(9, 8)]), Snapshot())
    fast(torch.randn(2, 5, 8))
    assert served(fast) == (1, 0)


def test_samples_come_in_full_batches_of_each_size_in_turn():
    dataset = list(torch.arange(5.0)[:, None])
    found = [(size, args[0].flatten().tolist(), kwargs) for size, args, kwargs in samples_generator(dataset, [2, 4])]
    assert found == [(2, [0, 1], {}), (2, [2, 3], {}), (4, [0, 1, 2, 3], {})]
    assert [size for size, *_ in samples_generator(dataset, [2, 1], 1)] == [2, 1]
    assert [args[0].shape for _, args, _ in samples_generator(torch.ones(3, 4), [2])] == [(2, 3, 4)]
    with pytest.raises(ValueError, match="batch size"):
        next(samples_generator(dataset, [0]))


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_function_can_ask_for_the_size_of_its_batch(is_timed):
    fast, seen = ait.Module(mlp(), strategy=forced(Snapshot()).enable_performance_validation(is_timed)), set()

    def function(x):
        seen.add((len(x), global_context.get(BATCH_SIZE_KEY, 99), global_context.get("other", "unset")))
        return fast(x) + 1

    ait.tune(function, torch.randn(4, 8), batch_sizes=[2, 4])
    assert seen == {(2, 2, "unset"), (4, 4, "unset")} and global_context.get(BATCH_SIZE_KEY, 99) == 99
