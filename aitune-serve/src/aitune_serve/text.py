"""Measuring texts against the limits, before they reach the model."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Sequence
from typing import Any

from aitune_serve.errors import RequestError

# Up to this many characters, tokenising is quicker than handing it to a thread.
_INLINE_CHARS = 2000


def position_limit(tokenizer: Any, model: Any) -> int:
    """The most tokens that a transformers model takes. On a GPU, one more could end the process."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limit: int = min(tokenizer.model_max_length, positions or tokenizer.model_max_length)
    # RoBERTa and its like count positions from after the padding index.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None and positions:
        limit = min(limit, positions - padding - 1)
    return limit


def check_chars(texts: Sequence[str], limit: int, param: str) -> None:
    for index, text in enumerate(texts):
        if len(text) > limit:
            raise RequestError(f"{param}[{index}] has {len(text)} characters, and the limit is {limit}.", param)


class TokenCounter:
    def __init__(self, tokenizer: Any, max_tokens: int, max_chars: int, truncates: bool = False) -> None:
        # A copy, since the model's thread changes its tokenizer's padding and truncation as it goes.
        self._tokenizer = copy.deepcopy(tokenizer)
        self._max_tokens, self._max_chars, self._truncates = max_tokens, max_chars, truncates
        self._lengths(["This settles those settings here, before threads share the copy."], None)

    async def count(self, texts: list[str], param: str, beside: str | None = None) -> int:
        """The tokens that the model will read, each text paired with `beside`. Refuses a text that is too long."""
        check_chars(texts, self._max_chars, param)
        if sum(map(len, texts)) + len(texts) * len(beside or "") <= _INLINE_CHARS:
            lengths = self._lengths(texts, beside)
        else:
            lengths = await asyncio.to_thread(self._lengths, texts, beside)
        for index, length in enumerate(lengths):
            if length > self._max_tokens and not self._truncates:
                message = f"{param}[{index}] makes {length} tokens, and the model takes at most {self._max_tokens}."
                raise RequestError(message, param)
        return sum(min(length, self._max_tokens) for length in lengths)

    def _lengths(self, texts: list[str], beside: str | None) -> list[int]:
        # The other text is counted once: it may be long, and stand beside thousands.
        extra = self._tokenizer.num_special_tokens_to_add(pair=beside is not None)
        everything = texts if beside is None else [*texts, beside]
        lengths = list(map(len, self._tokenizer(everything, add_special_tokens=False, verbose=False)["input_ids"]))
        if beside is not None:
            extra += lengths.pop()
        return [length + extra for length in lengths]
