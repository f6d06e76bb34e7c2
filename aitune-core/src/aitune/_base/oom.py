"""Telling a lack of memory, which passes, from a fault."""

from __future__ import annotations

import re

import torch

# Compiled code, jobs, libraries and torch's CPU allocator report it only in words, each in its own.
_WORDS = re.compile(
    r"MemoryError|out ?of ?memory|(not enough|insufficient) (\w+ )?memory|"
    r"allocate memory|bad_alloc|ALLOC(ATION)?_FAILED",
    re.IGNORECASE,
)


def is_out_of_memory(failure: BaseException | str) -> bool:
    return isinstance(failure, (torch.OutOfMemoryError, MemoryError)) or bool(_WORDS.search(str(failure)))
