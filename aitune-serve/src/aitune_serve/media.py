"""Pictures and audio, to and from bytes. A request's text is never taken for a path or a URL."""

from __future__ import annotations

import base64
import io
from typing import Any

import soundfile
import soxr
from PIL import Image, ImageOps

from aitune_serve.errors import RequestError

# A small file can unpack to gigabytes, so both are read from its header first.
MAX_PIXELS = 50_000_000
MAX_AUDIO_SECONDS = 600
_MAX_SAMPLES = MAX_AUDIO_SECONDS * 48_000 * 2
# Less than one frame of a speech model's front end.
_MIN_AUDIO_SECONDS = 0.1
_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
# A processor that scales the shorter side up would turn a thin strip into a huge picture.
_MAX_ASPECT = 50


def from_base64(text: str, param: str) -> bytes:
    """Plain base64, or a data URL."""
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise RequestError(f"{param} is not base64. Send the file's bytes, not a path or a URL.", param) from None


def read_picture(data: bytes, param: str) -> Any:
    try:
        with Image.open(io.BytesIO(data), formats=_PICTURE_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS or max(picture.size) > _MAX_ASPECT * min(picture.size):
                raise RequestError(
                    f"{param} is {picture.width}x{picture.height}. A picture may have {MAX_PIXELS} pixels, and one "
                    f"side {_MAX_ASPECT} times the other.",
                    param,
                )
            return ImageOps.exif_transpose(picture).convert("RGB")
    except Image.DecompressionBombError:
        raise RequestError(f"{param} has more than {MAX_PIXELS} pixels.", param) from None
    except (OSError, SyntaxError, ValueError):
        raise RequestError(f"{param} is no whole picture in {', '.join(_PICTURE_FORMATS)}.", param) from None


def read_audio(data: bytes, rate: int, param: str) -> Any:
    """Mono samples at `rate`."""
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            seconds = sound.frames / sound.samplerate
            if not _MIN_AUDIO_SECONDS <= seconds <= MAX_AUDIO_SECONDS:
                limits = f"{_MIN_AUDIO_SECONDS} to {MAX_AUDIO_SECONDS}"
                raise RequestError(f"{param} lasts {seconds:.4g} seconds, and must last {limits}.", param)
            if sound.frames * sound.channels > _MAX_SAMPLES:
                raise RequestError(f"{param} has more than {_MAX_SAMPLES} samples. Send it as 16 kHz mono.", param)
            samples = sound.read(dtype="float32", always_2d=True).mean(axis=1)
            return soxr.resample(samples, sound.samplerate, rate)
    except soundfile.SoundFileError:
        raise RequestError(f"{param} is no WAV, FLAC, MP3 or Ogg audio.", param) from None


def png_base64(pixels: Any) -> str:
    """`pixels` is height × width × channels, from 0 to 1."""
    values = (pixels * 255).round().astype("uint8")
    file = io.BytesIO()
    Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
