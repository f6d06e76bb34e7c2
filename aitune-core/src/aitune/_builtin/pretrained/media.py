"""Pictures and audio from a folder."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from aitune._base.text import summary
from aitune._builtin.pretrained import library
from aitune.errors import AITuneError, TuningError

MAX_FILES = 64
# The window of Whisper and its like. Longer clips take another path through a pipeline.
_MAX_SECONDS = 30
_PICTURES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_AUDIO = (".flac", ".mp3", ".ogg", ".opus", ".wav")


def read_pictures(path: Path) -> list[Any]:
    def read(file: Path) -> Any:
        with library("PIL.Image").open(file) as picture:
            return library("PIL.ImageOps").exif_transpose(picture).convert("RGB")

    return _read_each(path, _PICTURES, read)


def read_audio(path: Path, rate: int) -> list[Any]:
    """Mono clips at `rate`."""

    def read(file: Path) -> Any:
        with library("soundfile").SoundFile(file) as sound:
            samples = sound.read(_MAX_SECONDS * sound.samplerate, dtype="float32", always_2d=True)
            if not len(samples):
                raise ValueError("it holds no sound")
            return library("soxr").resample(samples.mean(axis=1), sound.samplerate, rate)

    return _read_each(path, _AUDIO, read)


def _read_each(path: Path, suffixes: Collection[str], read: Callable[[Path], Any]) -> list[Any]:
    # Hidden files are left out, such as the `._photo.jpg` that macOS adds.
    files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    files = [file for file in files if file.suffix.lower() in suffixes and file.is_file()]
    if not files:
        raise TuningError(f"{path} holds no file of the kinds that this model takes: {', '.join(suffixes)}.")
    items = []
    for file in files[:MAX_FILES]:
        try:
            items.append(read(file))
        except AITuneError:
            raise
        except Exception as error:
            raise TuningError(f"{file} cannot be read: {summary(error)}") from error
    return items
