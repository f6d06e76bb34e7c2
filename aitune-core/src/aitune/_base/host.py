"""The devices and software at hand."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import platform
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

import aitune
from aitune._base import plugins

# The features that compilers emit instructions for; the others differ between hosts without mattering.
_INSTRUCTIONS = re.compile(r"s?sse.*|avx.*|amx.*|fma|f16c|bmi\d|popcnt|movbe|gfni|asimd.*|sve.*|bf16|i8mm")
# A cache that is this many times smaller than the GPU's spare memory is in nobody's way.
_SMALL_CACHE = 4
# Less than a CUDA context is not worth the wait for the GPU.
_MUCH_GROWTH = 512 << 20
# Python 3.12 has a few hundred frozen objects of its own.
_FROZEN_AT_START = 10_000


def checked_device(device: str | int | torch.device) -> torch.device:
    """`device` with its index, or an error that says why it cannot be used."""
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{device!r} is not a device: {error}") from None
    if found.type == "cpu":
        return torch.device("cpu")
    runtime = getattr(torch, found.type, None)
    count = runtime.device_count() if runtime and hasattr(runtime, "device_count") and runtime.is_available() else 0
    if (found.index or 0) >= count:
        raise ValueError(
            f"The device '{found}' is not available: torch sees {count} {found.type} devices on this host."
        )
    return torch.empty(0, device=found).device


def device_of(module: torch.nn.Module) -> torch.device | None:
    first = next(itertools.chain(module.parameters(), module.buffers()), None)
    return None if first is None else first.device


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@functools.cache
def _cpu_info(*fields: str) -> str:
    path = Path("/proc/cpuinfo")
    match = re.search(rf"^(?:{'|'.join(fields)})\s*: (.*)$", path.read_text() if path.exists() else "", re.MULTILINE)
    return match.group(1) if match else ""


def cpu_features() -> list[str]:
    """The instruction sets of this CPU that compiled code may use, as Linux names them."""
    return sorted(filter(_INSTRUCTIONS.fullmatch, _cpu_info("flags", "Features").split()))


def gpu_architecture(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return (_cpu_info("model name") or platform.machine()) if device.type == "cpu" else device.type


@functools.cache
def package_version(name: str) -> str | None:
    import importlib_metadata

    if name == "torch":
        return str(torch.__version__)
    try:
        return importlib_metadata.version(name)
    except importlib_metadata.PackageNotFoundError:
        return None


def describe_host(device: torch.device) -> dict[str, Any]:
    """What decides whether code built here runs, and runs as fast, elsewhere."""
    plugins.plugin_manager()
    return {
        "device": str(device),
        "device_name": device_name(device),
        "gpu_architecture": gpu_architecture(device) if device.type == "cuda" else None,
        "platform": f"{platform.system()}-{platform.machine()}",
        "cpu_features": cpu_features(),
        "threads": torch.get_num_threads(),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "aitune-core": aitune.__version__,
            **plugins.versions,
        },
    }


def release_memory(device: torch.device) -> None:
    """Give a GPU's memory back: compiled code allocates beside torch's cache, and cannot reuse it."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """Spares each `release_memory` a walk over the million objects that imports made. Older cycles wait till after."""
    if gc.get_freeze_count() > _FROZEN_AT_START:  # by the program, which wants them to stay so
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.collect()  # or Python would soon do so by itself, in some request


@contextlib.contextmanager
def giving_back(device: torch.device) -> Iterator[None]:
    """Empty torch's cache afterwards if it grew much. Each stream and each CUDA graph would add as much again."""
    before = torch.cuda.memory_reserved(device) if device.type == "cuda" else None
    yield
    if before is not None and torch.cuda.memory_reserved(device) - before > _MUCH_GROWTH:
        torch.cuda.empty_cache()


def release_large_cache(device: torch.device) -> None:
    """Before a call that needs more memory than the last: it cannot join their pieces, and would add to them."""
    if device.type == "cuda" and _cached_bytes(device) > _MUCH_GROWTH:
        torch.cuda.empty_cache()


def _cached_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def free_bytes(device: torch.device) -> int:
    """On the host, or on a GPU with what torch's cache would give back."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + _cached_bytes(device)
    import psutil

    return int(psutil.virtual_memory().available)


def make_room(device: torch.device, needed: int = 0) -> None:
    """Empty torch's cache if memory is short. A capture, a loaded package and a job cannot take memory from it.

    Emptying waits for the GPU, so nothing is done while there is plenty of room beyond the `needed` bytes.
    """
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] - needed < _SMALL_CACHE * _cached_bytes(device):
        torch.cuda.empty_cache()


def _resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


class MemoryMeter:
    """Bytes beyond what was held at the start: torch's peak on a GPU, the growth of the process on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device if device.type == "cuda" else None
        if self._device:
            torch.cuda.reset_peak_memory_stats(device)
        self._start = torch.cuda.memory_allocated(device) if self._device else _resident_bytes()

    def peak(self) -> int:
        now = torch.cuda.max_memory_allocated(self._device) if self._device else _resident_bytes()
        return max(0, now - self._start)


T = TypeVar("T")


def synchronized_time(device: torch.device | None = None) -> float:
    """The time once the GPU has finished what was launched, so that work counts for whoever launched it."""
    if device is not None and device.type not in ("cpu", "meta"):  # it may not be the current one
        synchronize(device)
    elif torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(function: Callable[..., T], *args: Any, clock: Callable[[], float] = synchronized_time) -> tuple[T, float]:
    """What `function` returns, and the seconds that it took."""
    start = clock()
    result = function(*args)
    return result, clock() - start


def launch_share(call: Callable[[], Any]) -> float:
    """How much of a call's time the host spends on launching it. The rest it would only wait for the GPU."""
    (_, launching), whole = timed(lambda: timed(call, clock=time.perf_counter))
    return launching / whole


def torch_switches() -> tuple[Any, ...]:
    """The process-wide settings that choose among kernels."""
    cuda = torch.backends.cuda
    attention = [getattr(cuda, f"{name}_sdp_enabled")() for name in ("flash", "mem_efficient", "cudnn", "math")]
    # `get_float32_matmul_precision` raises once a program has set one of these.
    matmuls = cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return (*matmuls, *attention, str(torch.get_default_dtype()), torch.are_deterministic_algorithms_enabled())
