"""transformers' pipelines, which run a list one item at a time unless they are given a batch size."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from typing import Any

from aitune.plugin import ModuleAdapter, Sample

logger = logging.getLogger("aitune")


class ModelAdapter(ModuleAdapter):
    """For any model of transformers."""

    def takes_items(self, obj: Any) -> bool:
        home = sys.modules.get("transformers.pipelines.base")
        return home is not None and isinstance(obj, home.Pipeline)

    def pipeline_function(self, pipeline: Any, batch: Sample) -> Callable[..., Any] | None:
        """The model gets each batch whole, from which tuning learns that the batch size varies."""
        args, kwargs = batch
        if not self.takes_items(pipeline) or kwargs or [type(arg) for arg in args] != [list]:
            return None

        def function(items: list[Any]) -> Any:
            try:
                return pipeline(items, batch_size=len(items))
            except Exception as error:  # no padding token, or pictures of several sizes
                logger.info("%s does not run these items as a batch: %s", type(pipeline).__name__, error)
            return pipeline(items)

        return function
