"""NVIDIA AITune reads a bare tensor as one sample with no batch axis, where we read it as a batch."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from aitune._base.oom import is_out_of_memory
from aitune._base.text import printable, summary
from aitune._builtin.datasets.readers import open_dataset
from aitune._capture.recorder import Batches
from aitune._search.options import Options

logger = logging.getLogger("aitune")

T = TypeVar("T")


def with_either_reading(
    dataset: Any, batches: Batches, work: Callable[[Batches], T], may_retry: Callable[[], bool]
) -> T:
    """Call `work` on `dataset`'s `batches`. If that raises for a bare tensor, try the tensor as one sample."""
    try:
        return work(batches)
    except Exception as error:
        if not isinstance(dataset, torch.Tensor) or is_out_of_memory(error) or not may_retry():
            raise
        first = error
    try:
        result = work(open_dataset([dataset]))
    except Exception as error:
        logger.info("The dataset fails as one sample too: %s", summary(error))
    else:
        message = f"The dataset of shape {tuple(dataset.shape)} is read as one sample, since as a batch it raised"
        logger.warning(printable(f"{message} {summary(first).rstrip('.')}. Pass [tensor] to say so."))
        return result
    raise first


def samples_generator(
    dataset: Any, batch_sizes: Sequence[int], max_num_batches_per_batch_size: int | None = None
) -> Iterator[tuple[int, tuple[Any, ...], dict[str, Any]]]:
    """`(batch_size, args, kwargs)` for each full batch of each size in turn. A bare tensor is one sample."""
    Options(batch_sizes, max_num_batches_per_batch_size)  # checks both
    batches = open_dataset([dataset] if isinstance(dataset, torch.Tensor) else dataset)
    for size in batch_sizes:
        for args, kwargs in itertools.islice(batches.calls(size), max_num_batches_per_batch_size):
            yield size, args, kwargs
