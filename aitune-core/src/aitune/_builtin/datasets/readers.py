"""Every kind of dataset, as batches of the sizes asked for."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from aitune._builtin.compat.dynamic_shape_dataset import DynamicShapeDataset
from aitune._builtin.datasets.collate import as_tensors, batch_length, collate, shape_key, take
from aitune._capture.recorder import Batches
from aitune._spec.graph import Sample, volume_of
from aitune._spec.tree import flatten

# A stream may never end.
MAX_STREAMED_SAMPLES = 1024
MAX_STREAMED_BATCHES = 64
# Enough samples to tell a number that varies from an option, and the most shapes to keep waiting.
_PEERS = 64
_EMPTY = "The dataset is empty. Give at least one real input."


@attrs.frozen
class DataLoaderFactory:
    """A dataset with its own way of making batches."""

    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None = None
    num_workers: int = 0

    def create_dataloader(self, batch_size: int) -> DataLoader[Any]:
        """A loader of full batches. A dataset smaller than one is repeated."""
        samples = _indexable(self.dataset)
        if isinstance(samples, DynamicShapeDataset):
            rows = [[row] * batch_size for row in range(len(samples))]
        else:
            rows = list(_row_groups(len(samples), batch_size))
        return DataLoader(samples, batch_sampler=rows, collate_fn=self.collate_fn, num_workers=self.num_workers)


@attrs.frozen(kw_only=True)
class Samples(Batches):
    """Batches of `count` samples. `part` gives those at some positions, as a dataset of the same kind."""

    count: int
    part: Callable[[Sequence[int]], Samples]


def _of_samples(samples: Any, read: Callable[[Any, int], Iterable[Sample]]) -> Samples:
    def part(rows: Sequence[int]) -> Samples:
        if isinstance(samples, DynamicShapeDataset):
            return _of_samples(DynamicShapeDataset(samples[row] for row in rows), read)
        return _of_samples(Subset(samples, rows), read)

    def regrouped(size: int) -> Iterator[Sample]:
        """Neighbours stay neighbours, since the user may have sorted them by length."""
        count = len(samples)
        for shift in sorted({size * fifths // 5 % count for fifths in (1, 2, 3, 4)} - {0}):
            yield from part([*range(shift, count), *range(shift)]).calls(size)

    calls: Any = functools.partial(read, samples)
    return Samples(calls, regrouped=regrouped, count=len(samples), part=part)


def as_call(batch: Any) -> Sample:
    """A batch as arguments: a mapping by keyword, a tuple by position, anything else whole."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if type(batch) is tuple or (type(batch) is list and flatten(batch)[0]):
        return tuple(batch), {}
    return (batch,), {}


def open_dataset(dataset: Any, streamed: int | None = None) -> Batches:
    """Check `dataset` and read as much of it as can be read only once, or at least `streamed` samples of that."""
    if isinstance(dataset, Batches):
        return dataset
    if isinstance(dataset, DataLoaderFactory):
        factory, samples = dataset, _indexable(dataset.dataset, streamed)
        if not factory.collate_fn:
            return open_dataset(samples, streamed)
        return _of_samples(samples, functools.partial(_loaded, factory))
    if isinstance(dataset, DataLoader):
        limit = max(MAX_STREAMED_BATCHES, (streamed or 0) // (dataset.batch_size or 1))
        loaded = list(itertools.islice(dataset, limit))
        return _of_batches(loaded) if dataset.batch_sampler is not None else open_dataset(loaded, streamed)
    if isinstance(dataset, Mapping) and dataset and all(isinstance(column, list) for column in dataset.values()):
        rows = [dict(zip(dataset, row, strict=True)) for row in zip(*dataset.values(), strict=True)]
        return attrs.evolve(open_dataset(rows), own_size=len(rows))
    if isinstance(dataset, (torch.Tensor, Mapping)) or (
        isinstance(dataset, np.ndarray) and dataset.dtype.kind in "biufc"
    ):
        return _of_batches([as_tensors(dataset)])
    samples = _indexable(dataset, streamed)
    if isinstance(samples, DynamicShapeDataset):
        return _of_samples(samples, _repeated)
    if _is_tokenized_batch(samples[0]):
        return _of_batches([samples[index] for index in range(min(len(samples), streamed or MAX_STREAMED_SAMPLES))])
    peers = functools.cache(lambda: _peers(samples))  # of the whole, so that every part makes the same kind of call
    return _of_samples(samples, lambda part, size: map(as_call, _stacked(part, size, peers())))


def _loaded(factory: DataLoaderFactory, samples: Any, size: int) -> Iterator[Sample]:
    workers = factory.num_workers if len(samples) > size else 0
    return map(as_call, attrs.evolve(factory, dataset=samples, num_workers=workers).create_dataloader(size))


def _repeated(samples: Any, size: int) -> Iterator[Sample]:
    return (as_call(_filled([as_tensors(samples[row])], size, [])) for row in range(len(samples)))


def _is_tokenized_batch(item: Any) -> bool:
    """A tokenizer's or processor's output is no plain dict, and has a batch axis when it holds tensors."""
    if not isinstance(item, Mapping) or isinstance(item, dict):
        return False
    tensors = flatten(dict(item))[0]
    return bool(tensors) and tensors[0].ndim >= 2


def _indexable(dataset: Any, streamed: int | None = None) -> Any:
    sized = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    if isinstance(dataset, (str, bytes)) or not (sized or isinstance(dataset, Iterable)):
        raise TypeError(
            f"A {type(dataset).__name__} is not a dataset. Give a batched tensor, a sequence of samples, "
            "a Dataset, a DataLoader or a DataLoaderFactory."
        )
    samples = dataset if sized else list(itertools.islice(dataset, streamed or MAX_STREAMED_SAMPLES))
    if len(samples) == 0:
        raise ValueError(_EMPTY)
    return samples


def _row_groups(length: int, size: int) -> Iterator[list[int]]:
    for start in range(0, max(length - size, 0) + 1, size):
        yield [(start + offset) % length for offset in range(size)]


def _of_batches(batches: Sequence[Any]) -> Samples:
    lengths = [batch_length(batch) for batch in batches]
    filled = [(batch, length) for batch, length in zip(batches, lengths, strict=True) if length]
    if not filled:
        scalar = None in lengths and bool(flatten(batches[0])[0])
        raise ValueError("The dataset has no batch axis: its tensors have no dimensions." if scalar else _EMPTY)

    def read(size: int) -> Iterator[Any]:
        # The first rows of every batch come first, so that a short reading still sees every shape.
        columns = [zip(itertools.repeat(item), _row_groups(item[1], size)) for item in filled]
        for group in itertools.zip_longest(*columns):
            for (batch, length), rows in filter(None, group):
                yield take(batch, length, rows)

    places = [(index, row) for index, (_, length) in enumerate(filled) for row in range(length)]

    def part(positions: Sequence[int]) -> Samples:
        groups = itertools.groupby((places[position] for position in positions), key=lambda place: place[0])
        return _of_batches([take(filled[i][0], filled[i][1], [row for _, row in group]) for i, group in groups])

    return Samples(lambda size: map(as_call, read(size)), _own_size(filled), count=len(places), part=part)


def _own_size(batches: Sequence[tuple[Any, int]]) -> int:
    """The largest, unless long samples come in small batches: repeated to that size, they might not fit."""
    volumes = [(volume_of(flatten(as_call(batch))[0]), length) for batch, length in batches]
    room, longest = 2 * max(volumes)[0], max(volume / length for volume, length in volumes)
    return max(length for _, length in volumes if length * longest <= room)


def _peers(samples: Any) -> dict[Any, list[Any]]:
    peers: dict[Any, list[Any]] = {}
    for index in range(min(len(samples), _PEERS)):
        sample = as_tensors(samples[index])
        peers.setdefault(shape_key(sample)[0], []).append(sample)
    return peers


def _stacked(samples: Any, size: int, peers: dict[Any, list[Any]]) -> Iterator[Any]:
    """Samples of unequal shape are padded if they carry a mask; otherwise each batch holds one shape."""
    waiting: dict[Any, list[Any]] = {}
    served = set()
    for index in range(len(samples)):
        sample = as_tensors(samples[index])
        key = shape_key(sample)
        waiting.setdefault(key, []).append(sample)
        if len(waiting[key]) == size or (len(waiting) > _PEERS and (key := next(iter(waiting)))):
            served.add(key)
            yield _filled(waiting.pop(key), size, peers.get(key[0], []))
    for key, group in waiting.items():
        if key not in served:
            yield _filled(group, size, peers.get(key[0], []))


def _filled(group: list[Any], size: int, peers: list[Any]) -> Any:
    return collate([group[index % len(group)] for index in range(size)], group + peers)


def open_items(dataset: Any, streamed: int | None = None) -> Batches:
    """For what makes its own batches, from a list of pairs, chats, pictures or clips."""
    if isinstance(dataset, (Batches, DataLoaderFactory, DataLoader, Mapping, torch.Tensor, np.ndarray)):
        return open_dataset(dataset, streamed)

    def calls(items: Any, size: int) -> Iterator[Sample]:
        for rows in _row_groups(len(items), size):
            # Copies, since a pipeline may take a dict apart.
            yield ([copy.copy(item) if isinstance(item := items[row], (dict, list)) else item for row in rows],), {}

    return _of_samples(_indexable(dataset, streamed), calls)
