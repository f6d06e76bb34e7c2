"""What a compile job holds of its GPU, which it shares with the model and with other jobs."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import torch
from torch.export import ExportedProgram

from aitune_backend_inductor.torch_private import traced_shape

# With one activation this large, a run takes gigabytes. They are small change beside this many times as much.
_HEAVY_BYTES, _SMALL_CHANGE = 256 << 20, 40
_LONGEST_WAIT_S = 60.0


def largest_activation(program: ExportedProgram) -> int:
    """Its bytes."""
    values = (node.meta.get("val") for node in program.graph.nodes if node.op == "call_function")
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return max((math.prod(traced_shape(tensor)) * tensor.element_size() for tensor in tensors), default=0)


@contextlib.contextmanager
def running_on(device: torch.device, activation: int) -> Iterator[None]:
    """Around a run of a program's kernels, whose memory goes back afterwards. `activation` is its largest.

    A run that adds much to what the GPU holds waits for any other such, though not for ever.
    """
    if device.type != "cuda":
        yield
        return
    with contextlib.ExitStack() as stack:
        free, total = torch.cuda.mem_get_info(device)
        if activation >= max(_HEAVY_BYTES, min(total - free, free) / _SMALL_CHANGE):
            name = f"aitune-job-{os.getuid()}-{torch.cuda.get_device_properties(device).uuid}.lock"
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(Path(tempfile.gettempdir(), name), timeout=_LONGEST_WAIT_S))
        yield
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
