"""A result as a PNG file, if it is a picture."""

from __future__ import annotations

import importlib.util
import io
from typing import Any

import torch

from aitune._builtin.quality.results import arrays_in

_MIN_SIDE, _MAX_SIDE = 8, 512


def as_pictures(reference: Any, result: Any) -> tuple[bytes, ...]:
    """Both on the reference's scale, or neither. Of several, the pair that differs most."""
    found = zip(map(_pixels, arrays_in(reference)), map(_pixels, arrays_in(result)), strict=False)
    pairs = [(a, b) for a, b in found if a is not None and b is not None and a.shape == b.shape]
    if not pairs or not importlib.util.find_spec("PIL"):
        return ()
    pixels = max(pairs, key=lambda pair: float(torch.dist(pair[0].float(), pair[1].float())))
    low, high = float(pixels[0].min()), float(pixels[0].max())
    if pixels[0].dtype == torch.uint8:
        low, high = 0.0, 255.0
    elif low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    return tuple(_png((picture.float() - low) / max(high - low, 1e-12)) for picture in pixels)


def _pixels(array: torch.Tensor) -> torch.Tensor | None:
    """[height, width, channels]. Of a video, its middle frame."""
    if array.ndim < 3 or not (array.is_floating_point() or array.dtype == torch.uint8):
        return None
    is_batched = array.ndim > 3
    while array.ndim > 3:
        array = array[len(array) // 2]
    if is_batched and array.shape[-1] not in (1, 3, 4):
        array = array.permute(1, 2, 0)
    return array if array.shape[-1] in (1, 3, 4) and min(array.shape[:2]) >= _MIN_SIDE else None


def _png(pixels: torch.Tensor) -> bytes:
    from PIL import Image

    values = (255 * pixels[..., :3].nan_to_num().clamp(0, 1)).round().byte().squeeze(-1)
    picture, file = Image.fromarray(values.contiguous().numpy()), io.BytesIO()
    picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
    picture.save(file, "PNG")
    return file.getvalue()
