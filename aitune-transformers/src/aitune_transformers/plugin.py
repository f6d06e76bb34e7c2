"""The entry point. It imports transformers only for an object that came from there."""

from __future__ import annotations

import logging
import re
import sys

import torch

from aitune import hookimpl
from aitune.plugin import Approximation, ModuleAdapter, ValueAdapter, config
from aitune_transformers.caches import CacheAdapter
from aitune_transformers.classes import descends
from aitune_transformers.length_groups import LengthGroups
from aitune_transformers.pipelines import ModelAdapter
from aitune_transformers.sentences import RerankerAdapter, SentenceAdapter

logger = logging.getLogger("aitune")

# The oldest release whose decoding loop `loop.py` has been compared with.
_OLDEST = (5, 16)


@hookimpl
def aitune_approximations() -> list[type[Approximation]]:
    return [LengthGroups]


@hookimpl
def aitune_adapt_value(value_type: type) -> ValueAdapter | None:
    return CacheAdapter() if descends(value_type, "transformers", "Cache", "CacheLayerMixin") else None


@hookimpl
def aitune_adapt_module(module: torch.nn.Module) -> ModuleAdapter | None:
    if not config.enable_transformers_integration:
        return None
    cls = type(module)
    if descends(cls, "sentence_transformers", "SentenceTransformer"):
        return SentenceAdapter()
    if descends(cls, "sentence_transformers", "CrossEncoder"):
        return RerankerAdapter()
    if descends(cls, "transformers", "GenerationMixin") and _has_fast_generate(cls):
        from aitune_transformers.generation import GenerationAdapter

        if GenerationAdapter.suits(cls):
            return GenerationAdapter(module)
    return ModelAdapter() if descends(cls, "transformers", "PreTrainedModel") else None


def _has_fast_generate(cls: type) -> bool:
    version = sys.modules["transformers"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST:
        return True
    message = "%s.generate is not tuned with transformers %s. Upgrade to %d.%d or later for that."
    logger.warning(message, cls.__name__, version, *_OLDEST)
    return False
