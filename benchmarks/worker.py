"""One contestant in a process of its own, so that caches, compiler settings and memory are its alone."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil
import pynvml
import torch


@dataclass
class Contestant:
    """`call` is what is timed. `facts` go into the results, and `extras` are measurements to make on request."""

    call: Callable[[], Any]
    facts: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, Callable[[], Any]] = field(default_factory=dict)


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def turn(call: Callable[[], Any], seconds: float) -> list[float]:
    """Milliseconds of each call in one turn. Unless calls are long, the first few only wake the device."""
    time.sleep(0.01)  # until the last contestant's threads stop spinning
    first = timed(call)
    if first > 4 * seconds:
        return [1e3 * first]
    count = max(3, min(200, int(seconds / first)))
    return [1e3 * timed(call) for _ in range(count + 2)][2:]


def memory(call: Callable[[], Any]) -> dict[str, float]:
    """Megabytes that the process holds at rest, and how many more torch takes on a GPU during a call."""
    gc.collect()
    if not torch.cuda.is_initialized():
        return {"held_mb": psutil.Process().memory_info().rss / 1e6}
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    timed(call)
    more = torch.cuda.max_memory_reserved() - reserved
    torch.cuda.empty_cache()
    counted = {"torch_held_mb": reserved / 1e6, "tensors_mb": torch.cuda.memory_allocated() / 1e6}
    return {**counted, "call_mb": more / 1e6, **_on_card()}


def _on_card() -> dict[str, float]:
    """Compiled code allocates where torch does not see it. In a container, the driver may not know this process."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for gpu in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
                if process.pid == os.getpid() and process.usedGpuMemory:
                    return {"held_mb": process.usedGpuMemory / 1e6}
    return {}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    torch.set_grad_enabled(False)
    contestant = Contestant(lambda: None)
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        try:
            if command == "import":
                builder, reply = f"benchmarks.{arguments[0]}", {}
                pkgutil.resolve_name(builder)  # ahead of the builds, whose times it would lengthen
            elif command == "build":
                contestant = pkgutil.resolve_name(builder)(**arguments[0])
                reply = contestant.facts
            elif command == "turn":
                reply = turn(contestant.call, *arguments)
            else:
                reply = memory(contestant.call) if command == "memory" else contestant.extras[command]()
        except Exception as error:
            traceback.print_exc()
            reply = {"failed": f"{type(error).__name__}: {error}"[:300]}
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
