"""Turning tokens into text as they are generated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch


class StopGenerating(Exception):
    """Ends `generate` from its streamer. A stopping criterion of ours would keep the call out of the running batch."""


class TextStreamer:
    """A streamer for `generate` that passes `emit` each piece of text once it is final, up to a stop string."""

    def __init__(self, tokenizer: Any, stops: Sequence[str], emit: Callable[[str], Any]) -> None:
        self._tokenizer, self._stops, self._emit = tokenizer, stops, emit
        self.tokens: list[int] = []
        self.found_stop = self.is_cancelled = False
        self._has_prompt = False
        # A token's text depends on the one before, so each is decoded behind some that were decoded already.
        self._context = self._decoded = 0
        self._held = ""

    def put(self, tokens: torch.Tensor) -> None:
        if self.is_cancelled:
            raise StopGenerating
        if not self._has_prompt:
            self._has_prompt = True
            return
        self.tokens += tokens.flatten().tolist()
        self._advance(is_last=False)
        if self.found_stop:
            raise StopGenerating

    def end(self) -> None:
        self._advance(is_last=True)

    def _advance(self, is_last: bool) -> None:
        known = self._decode(self.tokens[self._context : self._decoded])
        text = self._decode(self.tokens[self._context :])
        is_whole = len(text) > len(known) and not text.endswith("\N{REPLACEMENT CHARACTER}")
        if not is_whole and not is_last:
            return
        self._context, self._decoded = self._decoded, len(self.tokens)
        text = self._held + text[len(known) :]
        stops = [text.index(stop) for stop in self._stops if stop in text]
        if stops:
            self.found_stop, end = True, min(stops)
        elif is_last:
            end = len(text)
        else:
            end = next((at for at in range(len(text)) if self._may_begin_a_stop(text[at:])), len(text))
        self._held = text[end:]
        if end:
            self._emit(text[:end])

    def _may_begin_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
