"""sentence-transformers, whose models are used through `encode` and `predict`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aitune.plugin import ModuleAdapter, Sample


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
