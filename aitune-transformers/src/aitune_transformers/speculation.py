"""Prompt lookup: where the text repeats itself, one pass gives the logits after several guessed tokens.

Tokens are still chosen one at a time, by the caller's own options. A guess only saves the step for a token that is
then chosen, so greedy search and sampling give what they would without it.
"""

from __future__ import annotations

import collections
import logging
import math
import time
from collections.abc import Sequence

import attrs
import torch

from aitune_transformers.decoder import Decoder

logger = logging.getLogger("aitune")

# A repeat shorter than this goes on too seldom.
_MIN_MATCH = 4
_MIN_GUESSES, _MAX_GUESSES = 3, 24
_MAX_MATCH = 256


class Lookup:
    """Finds where the end of a text has been before."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = list(tokens)
        self._ends = {tuple(tokens[end - _MIN_MATCH : end]): end for end in range(_MIN_MATCH, len(tokens))}
        self._source = self.matched = 0  # the end of the earlier text, and the length that is the same

    def add(self, token: int) -> None:
        tokens = self._tokens
        self._ends[tuple(tokens[-_MIN_MATCH:])] = len(tokens)
        goes_on = self.matched and tokens[self._source] == token
        tokens.append(token)
        if goes_on:
            self._source, self.matched = self._source + 1, self.matched + 1
            return
        self._source, self.matched = self._ends.get(tuple(tokens[-_MIN_MATCH:]), 0), 0
        longest = min(self._source, _MAX_MATCH)
        while self.matched < longest and tokens[self._source - 1 - self.matched] == tokens[-1 - self.matched]:
            self.matched += 1

    def guess(self, count: int) -> list[int]:
        return self._tokens[self._source : self._source + count]


@attrs.define
class Record:
    """How guessing has gone for one model. After a pass that cost more than it saved, a longer match is needed."""

    needed_match: int = _MIN_MATCH
    is_sound: bool | None = None  # whether a pass gives the step's logits

    def note(self, has_paid: bool) -> None:
        self.needed_match = max(_MIN_MATCH, self.needed_match // 2) if has_paid else 2 * self.needed_match


class Speculator:
    """Stands in for `decoder.advance`, for one sequence whose tokens so far are `prompt`."""

    def __init__(self, decoder: Decoder, prompt: Sequence[int], record: Record) -> None:
        self._decoder, self._lookup, self._record = decoder, Lookup(prompt), record
        self._ahead: collections.deque[tuple[int, torch.Tensor]] = collections.deque()  # guesses, with their logits
        self._step_s = math.inf  # the quickest so far
        self._debt_s: float | None = None  # what the last pass has yet to save
        record.needed_match = max(_MIN_MATCH, record.needed_match * 3 // 4)  # this call may be unlike the last

    def advance(self, tokens: torch.Tensor, may_wait: bool) -> torch.Tensor:
        token = int(tokens)
        self._lookup.add(token)
        if not self._ahead or self._ahead[0][0] != token:
            self._look_ahead(token)
        if self._ahead:
            self._decoder.skip()
            self._settle(self._step_s)
            return self._ahead.popleft()[1]
        start = time.perf_counter()
        logits = self._decoder.advance(tokens, may_wait)
        self._step_s = min(self._step_s, time.perf_counter() - start)
        return logits

    def _settle(self, saved_s: float) -> None:
        if self._debt_s is not None:
            self._debt_s -= saved_s
            if self._debt_s <= 0:
                self._record.note(has_paid=True)
                self._debt_s = None

    def _look_ahead(self, token: int) -> None:
        lookup, record = self._lookup, self._record
        self._ahead.clear()
        if self._debt_s is not None:
            record.note(has_paid=False)
            self._debt_s = None
        if lookup.matched < record.needed_match or record.is_sound is False or self._step_s == math.inf:
            return
        # The longer a repeat has lasted, the longer it tends to go on.
        tokens = [token, *lookup.guess(min(2 * lookup.matched, _MAX_GUESSES))][: self._decoder.room]
        if len(tokens) <= _MIN_GUESSES:
            return
        try:
            start = time.perf_counter()
            logits = self._decoder.look_ahead(tokens)
            seconds = time.perf_counter() - start
            record.is_sound = record.is_sound or self._decoder.step_agrees(tokens, logits)
        except Exception as error:
            logger.info("Generation goes on without prompt lookup: %r", error)
            record.is_sound = False
        if record.is_sound:
            self._debt_s = seconds
            self._ahead.extend(zip(tokens, logits.split(1), strict=True))
