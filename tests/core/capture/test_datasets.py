"""What the tuned function receives from each kind of dataset."""

from collections import UserDict

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import aitune.torch as ait
from aitune._builtin.datasets.readers import open_dataset
from support import mlp, served, tuned

ROWS = torch.arange(12.0).reshape(4, 3)


def calls(dataset, size):
    return list(open_dataset(dataset).calls(size))


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield from ROWS


@pytest.mark.parametrize(
    "make",
    [
        lambda: ROWS,
        lambda: ROWS.numpy(),
        lambda: list(ROWS),
        lambda: tuple(ROWS),
        lambda: list(ROWS.numpy()),
        lambda: (row for row in ROWS),
        Endless,
        lambda: TensorDataset(ROWS),
        lambda: DataLoader(list(ROWS), batch_size=4),
        lambda: DataLoader(TensorDataset(ROWS), batch_size=3),
        lambda: ait.DataLoaderFactory(list(ROWS)),
        lambda: ait.DataLoaderFactory(list(ROWS), collate_fn=torch.stack),
    ],
)
def test_rows_are_stacked_into_one_positional_argument(make):
    (x,), kwargs = calls(make(), 2)[0]
    assert torch.equal(x, ROWS[:2]) and kwargs == {}


@pytest.mark.parametrize(
    "dataset",
    [[{"x": row} for row in ROWS], {"x": ROWS}, UserDict(x=ROWS), [UserDict(x=ROWS)], {"x": ROWS.tolist()}],
)
def test_mappings_are_passed_by_keyword(dataset):
    args, kwargs = calls(dataset, 2)[1]
    assert args == () and torch.equal(kwargs["x"], ROWS[2:])


def test_strings_come_as_a_list_and_a_small_dataset_is_repeated():
    assert calls(["a", "b"], 3) == [((["a", "b", "a"],), {})]
    assert torch.equal(calls(ROWS, 6)[0][0][0], ROWS[[0, 1, 2, 3, 0, 1]])


def test_tuples_are_positional_arguments():
    (x, label, text), _ = calls([(row, index, "t") for index, row in enumerate(ROWS)], 2)[0]
    assert torch.equal(x, ROWS[:2]) and label.tolist() == [0, 1] and text == ["t", "t"]


def test_an_option_that_all_samples_share_stays_a_number():
    dataset = [{"prompt": word, "steps": 4, "extra": None} for word in "ab"]
    assert calls(dataset, 2) == [((), {"prompt": ["a", "b"], "steps": 4, "extra": None})]


def test_unequal_samples_are_padded_only_where_a_mask_says_so():
    masked = [{"ids": [7] * n, "attention_mask": [1] * n} for n in (1, 3)]
    assert calls(masked, 2)[0][1]["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 1]]
    plain = [args[0] for args, _ in calls([torch.ones(n, 2) for n in (1, 3)], 2)]
    assert [tuple(x.shape) for x in plain] == [(2, 1, 2), (2, 3, 2)] and all(x.all() for x in plain)


@pytest.mark.parametrize(
    ("dataset", "sizes"), [(ROWS, [1, 2, 4]), (list(ROWS), [1, 2]), (DataLoader(list(ROWS), batch_size=3), [1, 2, 3])]
)
def test_default_batch_sizes_include_the_datas_own(dataset, sizes):
    assert open_dataset(dataset).default_sizes() == sizes


@pytest.mark.parametrize(
    ("shapes", "own"),
    [
        ([(8, 40), (4, 126), (16, 100)], 16),
        ([(1, 5), (3, 5)], 3),
        ([(256, 16), (64, 64), (16, 256), (8, 512)], 16),  # batches of as many tokens each
    ],
)
def test_the_own_size_of_unequal_batches_is_the_largest_that_suits_their_longest_sample(shapes, own):
    batches = [UserDict(input_ids=torch.ones(shape, dtype=torch.long)) for shape in shapes]
    assert open_dataset(batches).own_size == open_dataset(batches[::-1]).own_size == own


def test_the_own_size_of_unequal_batches_of_text_is_the_largest():
    assert open_dataset(DataLoader(list("abcdef"), batch_sampler=[[0], [1, 2, 3], [4, 5]])).own_size == 3


@pytest.mark.parametrize(
    "dataset", [[], torch.empty(0, 8), np.empty((0, 8)), {}, iter(()), DataLoader([]), ait.DataLoaderFactory([], list)]
)
def test_an_empty_dataset_is_named_as_such(dataset):
    with pytest.raises(ValueError, match="dataset is empty"):
        tuned(mlp(), dataset)


@pytest.mark.parametrize("dataset", ["a sentence", None, 3])
def test_what_is_no_dataset_is_refused(dataset):
    with pytest.raises(TypeError, match="is not a dataset"):
        tuned(mlp(), dataset)


def test_the_function_gets_copies_and_no_more_batches_than_asked():
    data, seen = torch.ones(10, 8), []
    fast = tuned(mlp(), data)
    ait.tune(lambda x: (seen.append(len(x)), fast(x.mul_(2)))[1], data, [1, 3], max_num_batches_per_batch_size=2)
    assert seen == [1, 1, 3, 3] and data.eq(1).all() and served(fast) == (0, 0)
