"""The least time for a `generate`: reading the decoder's weights and its cache once for each new token."""

from __future__ import annotations

from typing import Any

import torch

# Bytes a second, read and written, in a copy within the GPU's memory.
BANDWIDTH = {"NVIDIA H100 80GB HBM3": 3.0e12, "NVIDIA H200": 4.3e12}


def bytes_read(model: Any, cache: Any, new_tokens: int, calls: int = 1) -> int:
    """`cache` is what one call left. Several `calls` count as one batch. Encoding and prefill are left out."""
    decoder = model.get_decoder()
    tables = [part.weight for part in decoder.modules() if isinstance(part, torch.nn.Embedding)]
    weights = (set(decoder.parameters()) - set(tables)) | set(model.get_output_embeddings().parameters())
    own, crossed = getattr(cache, "self_attention_cache", cache), getattr(cache, "cross_attention_cache", None)
    entries = sum(tensor[:, :, new_tokens // 2 :].nbytes for tensor in _tensors(own))  # at its mean length
    entries += sum(tensor.nbytes for tensor in _tensors(crossed)) if crossed else 0
    return int(new_tokens * (sum(weight.nbytes for weight in weights) + calls * entries))


def _tensors(cache: Any) -> list[torch.Tensor]:
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


def floor_ms(results: dict[str, Any], result: dict[str, Any]) -> float | None:
    """For one contestant's `result` among a suite's `results`."""
    bandwidth = BANDWIDTH.get(results["device"])
    return 1e3 * result["bytes_read"] / bandwidth if bandwidth and {"bytes_read", "ms"} <= result.keys() else None
