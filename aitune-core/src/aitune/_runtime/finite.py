"""Looking for NaN and infinity in a result without holding a GPU up."""

from __future__ import annotations

import math
from typing import Any

import torch

from aitune._runtime.keys import extend_key


class Totals:
    """The sum of each floating tensor, which is finite only if they all are. On a GPU it is read later."""

    def __init__(self, result: Any) -> None:
        tensors: list[torch.Tensor] = []
        extend_key([result], [], tensors)
        self._sums, self._streams = [], set()
        for tensor in tensors:
            if not tensor.is_floating_point() or tensor.itemsize == 1:
                continue
            if tensor.is_cuda:
                if torch.cuda.is_current_stream_capturing():  # a replay could not act on the answer
                    continue
                self._streams.add(torch.cuda.current_stream(tensor.device))
            total = tensor.sum(dtype=torch.float32 if tensor.itemsize < 4 else None)
            self._sums.append(total.to("cpu", non_blocking=True) if tensor.is_cuda else total)

    def are_finite(self, masks: bool) -> bool:
        """With `masks`, minus infinity is as it should be."""
        for stream in self._streams:
            stream.synchronize()
        return all(total < math.inf and (masks or total > -math.inf) for total in map(float, self._sums))
