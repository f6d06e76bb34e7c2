"""Running the calls that were taken from the queue: group, merge, check, split."""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from aitune._base.oom import is_out_of_memory
from aitune._base.text import printable, summary
from aitune._builtin.batching.agreement import check_agreement
from aitune._builtin.batching.call import Call
from aitune._builtin.batching.merger import Merger
from aitune._builtin.batching.tensors import FREE_TOKENS
from aitune._spec.calls import inference

logger = logging.getLogger("aitune")

Batch = tuple[Merger | None, list[Call]]

# A CPU pays for every padded token beyond about this many.
_FREE_TOKENS_ON_CPU = 256


class BatchRunner:
    """Gives each call its `result` or `error`. A merger is trusted once its answers agreed within `limit`."""

    def __init__(self, function: Callable[..., Any], name: str, limit: float) -> None:
        self._function, self._name, self._limit = function, name, limit
        self._has_warned = False

    def run(self, calls: list[Call]) -> Iterator[list[Call]]:
        """Yields the calls of each batch as soon as they are answered."""
        for merger, batch in _batches(calls):
            autocast = batch[0].form.autocast
            with inference(autocast) if autocast else contextlib.nullcontext():
                self._run_batch(merger, [call for call in batch if not call.is_cancelled])
            yield batch

    def _run_batch(self, merger: Merger | None, calls: list[Call]) -> None:
        if merger is None or merger.is_refused or len(calls) < 2:
            for call in calls:
                self._run_alone(call)
            return
        is_trusted = merger.is_trusted(calls)
        if not is_trusted and merger is calls[0].form.padder and len({call.form.length for call in calls}) == 1:
            self._run_batch(calls[0].form.merger, calls)  # equal lengths would show nothing about padding
            return
        try:
            merged = merger.run(calls)
            results = merger.split(merged, calls) if is_trusted else None
        except Exception as error:
            cause, is_transient = summary(error), is_out_of_memory(error)
        else:
            if results is None:
                self._check(merger, merged, calls)
            else:
                _answer(calls, results)
            return
        # Halving finds a bad input in few runs, and a batch that fits in memory.
        self._run_batch(merger, calls[: len(calls) // 2])
        self._run_batch(merger, calls[len(calls) // 2 :])
        if len(calls) == 2 and not is_trusted and not is_transient and all(call.error is None for call in calls):
            self._refuse(merger, calls[0], cause)

    def _run_alone(self, call: Call) -> None:
        merger = call.form.merger
        args, kwargs = merger.arguments(call) if merger else (call.args, call.kwargs)
        try:
            call.result = self._function(*args, **kwargs)
        except Exception as error:
            call.error = error

    def _check(self, merger: Merger, merged: Any, calls: list[Call]) -> None:
        """Answer the calls, having compared some of them with what they get alone."""
        checked = merger.calls_to_check(calls)
        for call in checked:
            self._run_alone(call)
        rest = [call for call in calls if call not in checked]
        if all(call.error is None for call in checked):
            alone = {call: call.result for call in checked}
            try:
                merger.learn(merged, calls, alone)
                results = dict(zip(calls, merger.split(merged, calls), strict=True))
                check_agreement(list(alone.values()), [results[call] for call in alone], self._limit)
            except Exception as error:
                self._refuse(merger, calls[0], summary(error))
            else:
                merger.note_passed(calls)
                _answer(rest, [results[call] for call in rest])
                return
        for call in rest:
            self._run_alone(call)

    def _refuse(self, merger: Merger, example: Call, cause: str) -> None:
        merger.is_refused = True
        if merger is example.form.padder:
            logger.info(printable(f"{self._name} is batched only at equal lengths, since with padding {cause}."))
        elif not self._has_warned:
            self._has_warned = True
            logger.warning(
                printable(
                    f"ait.batched refuses to merge calls to {self._name}, and runs them in turn. Its rows affect each "
                    f"other, it is random, or it takes no batches. In a batch: {cause}"
                )
            )


def _answer(calls: list[Call], results: list[Any]) -> None:
    for call, result in zip(calls, results, strict=True):
        call.result = result


def _batches(calls: list[Call]) -> Iterator[Batch]:
    groups: dict[Merger, list[Call]] = collections.defaultdict(list)
    for call in calls:
        form = call.form
        merger = form.padder if form.padder and not form.padder.is_refused else form.merger
        if merger is None or merger.is_refused:
            yield None, [call]
        else:
            groups[merger].append(call)
    for merger, group in groups.items():
        for batch in _of_like_length(group) if merger is group[0].form.padder else [group]:
            yield merger, batch


def _of_like_length(calls: list[Call]) -> Iterator[list[Call]]:
    """Batches, each from its longest call to its shortest, so that one long text does not slow many short ones."""
    free = _FREE_TOKENS_ON_CPU if calls[0].form.cuda_index is None else FREE_TOKENS
    calls = sorted(calls, key=lambda call: -call.form.length)
    start = padding = 0
    for index, call in enumerate(calls):
        padding += call.form.rows * (calls[start].form.length - call.form.length)
        if padding > free:
            yield calls[start:index]
            start, padding = index, 0
    yield calls[start:]
