"""sentence-transformers, whose models are used through `encode` and `predict`."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch

from aitune.plugin import ModuleAdapter, Sample
from aitune_transformers.classes import descends

_BASE = "_aitune_encode_class"
# The library's own modules that read no padded token, or no token at all.
_AFTER_TOKENS = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")

# The model whose `encode` is under way, if that returns one vector for each text.
_pooling: contextvars.ContextVar[Any] = contextvars.ContextVar("pooling", default=None)


class SentenceAdapter(ModuleAdapter):
    batch_size = 32

    def inference_function(self, wrapper: Any, batch: Sample) -> Callable[..., Any] | None:
        args, _ = batch
        if not (args and isinstance(args[0], list)):
            return None
        return lambda texts: wrapper.encode(texts, batch_size=len(texts), show_progress_bar=False)


class RerankerAdapter(ModuleAdapter):
    """A `CrossEncoder`, which scores pairs of texts."""

    batch_size = 32

    def takes_items(self, obj: Any) -> bool:
        return hasattr(obj, "predict")

    def inference_function(self, wrapper: Any, batch: Sample) -> Callable[..., Any] | None:
        args, _ = batch
        if not (args and isinstance(args[0], list)):
            return None
        return lambda pairs: wrapper.predict(pairs, batch_size=len(pairs), show_progress_bar=False)


def ignores_padding(transformer: torch.nn.Module) -> bool:
    """Whether nothing will read what `transformer`, which is being called, gives for padded tokens."""
    if (model := _pooling.get()) is None:
        return False
    first, *later = model
    # A wrapper shares its module's attributes.
    if vars(getattr(first, "model", first)) is not vars(transformer):
        return False
    own = [type(part).__name__ for part in model if type(part).__module__.startswith("sentence_transformers.")]
    if len(own) < len(model) or own[:2] != ["Transformer", "Pooling"] or not set(own[1:]) <= set(_AFTER_TOKENS):
        return False
    return not any(map(_is_observed, (model, first, transformer, *later)))


def _is_observed(module: torch.nn.Module) -> bool:
    return any(vars(module).get(name) for name in ("forward", "_forward_hooks", "_forward_pre_hooks"))


def follow_encode(model: Any) -> None:
    """By a subclass, since an attribute would reach the unwrapped model, its copies and its pickles."""
    base: type = type(model)
    if descends(base, "sentence_transformers", "SentenceTransformer") and _BASE not in vars(base):
        model.__class__ = _following(base)


def stop_following(model: Any) -> None:
    if base := vars(type(model)).get(_BASE):
        model.__class__ = base


@functools.cache
def _following(base: Any) -> type:
    @functools.wraps(base.encode)
    def encode(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Further positional arguments may include `output_value`.
        pools = len(args) <= 1 and kwargs.get("output_value", "sentence_embedding") == "sentence_embedding"
        token = _pooling.set(model if pools else None)
        try:
            return base.encode(model, *args, **kwargs)
        finally:
            _pooling.reset(token)

    # The library writes a model's class name into the files that it saves.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    made: type = type(base)(base.__name__, (base,), {**names, "__slots__": (), "encode": encode, _BASE: base})
    return made
