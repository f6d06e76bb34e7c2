"""Continuous batching: calls from several threads join one running batch, and leave it as they finish."""

from __future__ import annotations

import contextlib
import functools
import math
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from aitune.errors import NotCoveredError
from aitune.plugin import TunedStep
from aitune_transformers.batch import Batch, Context
from aitune_transformers.decoder import CACHE_STEP, FIRST_ROOM, Decoder, Layout
from aitune_transformers.loop import Sequences
from aitune_transformers.prefixes import Prefixes
from aitune_transformers.runner import ModelRunner
from aitune_transformers.workspace import Pool, bucket

# The host spends about as long on this many calls for each token as a GPU does on the step.
MAX_ROWS = 64
# While the batch changes, the old cache and the new one both exist.
_CACHE_SHARE_OF_MEMORY = 0.15
_CPU_CACHE_BYTES = 2 << 30
_END = object()


@attrs.define(eq=False)
class Call:
    """One `generate`. Without a `context` it still needs its prefill, and `check` runs before that."""

    sequences: Sequences
    layout: Layout
    step: TunedStep
    check: Callable[[], None]
    prefixes: Prefixes
    context: Context | None = None
    # Tokens for its streamer, and then `_END` or an exception.
    events: queue.SimpleQueue[Any] = attrs.Factory(queue.SimpleQueue)
    is_over: bool = False
    thread: threading.Thread = attrs.Factory(threading.current_thread)

    @property
    def entries(self) -> int:
        return int(self.sequences.request.embedded + self.sequences.length)

    def end(self, outcome: Any = _END) -> None:
        self.is_over, self.context = True, None
        self.events.put(outcome)

    def fits_with(self, other: Call) -> bool:
        same_device = self.sequences.ids.device == other.sequences.ids.device
        return same_device and self.step is other.step and self.layout == other.layout


class Scheduler:
    """Callers wait while a thread of its own decodes for them, since threads that all launch kernels starve each other.

    That thread runs none of the user's code, so no caller can hold up another.
    """

    def __init__(self, pool: Pool, plain: Callable[..., Any]) -> None:
        self._pool, self._plain, self._lock = pool, plain, threading.Lock()
        self._callers, self._is_running = 0, False
        self._calls: list[Call] = []

    @contextlib.contextmanager
    def caller(self) -> Iterator[None]:
        with self._lock:
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1

    @property
    def has_several_callers(self) -> bool:
        return self._callers > 1

    def run(self, call: Call) -> None:
        """Return when the call has all its tokens."""
        try:
            with self._lock:
                self._calls.append(call)
                if not self._is_running:
                    threading.Thread(target=self._work, name="aitune-generate", daemon=False).start()
                    self._is_running = True
            while (event := call.events.get()) is not _END:
                if isinstance(event, BaseException):
                    raise event
                call.sequences.request.streamer.put(event)
        finally:
            call.is_over = True  # after Ctrl-C or a streamer's error, the batch drops it

    def _unfinished(self) -> list[Call]:
        with self._lock:
            self._calls = [call for call in self._calls if not call.is_over]
            self._is_running = bool(self._calls)
            return list(self._calls)

    def _waiting_threads(self) -> set[threading.Thread]:
        """A caller with a streamer runs the user's code meanwhile."""
        with self._lock:
            calls = [call for call in self._calls if not call.is_over]
        return {call.thread for call in calls if call.sequences.request.streamer is None}

    @torch.no_grad()
    def _work(self) -> None:
        TunedStep.note_waiting(self._waiting_threads)
        engine = _Engine(self._pool, self._plain)
        while calls := self._unfinished():
            try:
                engine.advance(calls)
            except BaseException as error:  # no caller may wait for ever
                for call in calls:
                    call.end(error)
                engine = _Engine(self._pool, self._plain)
        engine.release()


class _Engine:
    """The running batch, for one busy spell."""

    def __init__(self, pool: Pool, plain: Callable[..., Any]) -> None:
        self._pool, self._plain, self._max_rows = pool, plain, MAX_ROWS
        self._running: list[Call] = []
        self._batch: Batch | None = None

    def advance(self, calls: list[Call]) -> None:
        """One more token for each call that has room."""
        chosen = self._schedule(calls)
        if new := [call for call in chosen if call.context is None and call not in self._running]:
            for call in new:
                self._prefill(call, [other for other in chosen if other.context or other in self._running])
        else:
            self._decode(chosen)

    def _decode(self, calls: list[Call]) -> None:
        """One step for those of these prefilled calls that have not ended, if they fit in one batch."""
        chosen = [call for call in calls if not call.is_over]
        if chosen and (self._batch is None or self._batch.is_full or chosen != self._running):
            self._regroup(chosen)
        if self._batch and chosen == self._running:
            logits = self._runner.step(torch.cat([call.sequences.last_tokens for call in chosen]))
            self._batch.filled += 1
            _postprocess(chosen, logits, self._batch.rows)

    def release(self) -> None:
        if self._batch:
            self._pool.give_back(self._batch.space)
        self._batch, self._running = None, []

    def _schedule(self, calls: list[Call]) -> list[Call]:
        """In order of arrival, until one does not fit. The first always runs, as it would have alone."""
        first, chosen, rows, length = calls[0], [], 0, 0
        room = _cache_bytes(first.sequences.ids.device)
        for call in calls:
            rows, length = rows + call.sequences.rows, max(length, call.entries)
            needed = _padded_rows(rows) * first.layout.bytes_per_row(_cache_length(length))
            fits = rows <= self._max_rows and needed <= room
            if call is not first and not (fits and call.fits_with(first)):
                break
            chosen.append(call)
        return chosen

    def _prefill(self, call: Call, others: list[Call]) -> None:
        """The `others` go on between the chunks of a long prompt."""
        pause = functools.partial(self._decode, others) if others else None
        try:
            with Decoder(call.sequences.request, call.layout, self._pool, self._plain, call.step) as decoder:
                call.check()
                logits = decoder.prefill(call.prefixes, pause)
                call.context = decoder.context()
                _postprocess([call], logits, [slice(None)])
        except Exception as error:
            call.end(error)

    def _regroup(self, chosen: list[Call]) -> None:
        self._stop(chosen)
        first, rows = chosen[0], sum(call.sequences.rows for call in chosen)
        filled = max(call.entries for call in chosen) - 1  # the last token is not in the cache yet
        length = min(_cache_length(filled), first.sequences.request.position_limit)
        plan = first.layout.plan(_padded_rows(rows) if len(chosen) > 1 else rows, length, has_positions=True)
        try:
            runner = ModelRunner(self._pool.take(plan, first.sequences.ids.device), self._plain)
            runner.use_tuned(first.step)
        except (NotCoveredError, torch.OutOfMemoryError) as error:
            if len(chosen) > 1:
                self._max_rows = _padded_rows(rows) // 2
                return
            if not isinstance(error, NotCoveredError):
                first.end(error)
                return
            runner.use_tuned(None)  # tokens may have been streamed, so it is too late to start again
        self._batch = Batch(runner.space, [call.context for call in chosen if call.context], filled)
        self._runner, self._running = runner, chosen
        for call in chosen:
            call.context = None

    def _stop(self, chosen: list[Call]) -> None:
        """Give each running call its context back."""
        for index, call in enumerate(self._running):
            if self._batch and (call in chosen or not call.is_over):  # one may have been cancelled just now
                call.context = self._batch.context(index).clone()
        self.release()


def _postprocess(calls: list[Call], logits: torch.Tensor, rows: list[slice]) -> None:
    """Choose each call's tokens. All work is queued before the first wait for the device."""
    likeliest = logits.argmax(-1)
    served = []
    for call, own in zip(calls, rows, strict=True):
        try:
            call.sequences.extend(logits[own], likeliest[own])
            served.append(call)
        except Exception as error:
            call.end(error)
    stoppable = [call for call in served if call.sequences.criteria]
    ended = torch.stack([call.sequences.ended.all() for call in stoppable]).tolist() if stoppable else []
    stopped = [call for call, has_ended in zip(stoppable, ended, strict=True) if has_ended]
    for call in served:
        if call.sequences.request.streamer is not None:
            call.events.put(call.sequences.last_tokens.cpu())
        if call in stopped or call.sequences.is_at_limit:
            call.end()


def _padded_rows(rows: int) -> int:
    """Powers of two, so that few shapes have to be checked and captured."""
    return 1 << math.ceil(math.log2(rows))


def _cache_length(filled: int) -> int:
    return bucket(filled + FIRST_ROOM, CACHE_STEP)


@functools.cache
def _cache_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return _CPU_CACHE_BYTES
    return float(_CACHE_SHARE_OF_MEMORY * torch.cuda.get_device_properties(device).total_memory)
