"""What a compile job holds of its GPU, which it shares with the model and with other jobs."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
import torch
from torch.export import ExportedProgram

from aitune_backend_inductor.torch_private import traced_bytes

# With one activation this large, a run takes gigabytes.
_HEAVY_BYTES = 256 << 20
_LONGEST_WAIT_S = 60.0


def is_heavy(program: ExportedProgram) -> bool:
    values = (node.meta.get("val") for node in program.graph.nodes if node.op == "call_function")
    return any(traced_bytes(value) >= _HEAVY_BYTES for value in values if isinstance(value, torch.Tensor))


@contextlib.contextmanager
def running_on(device: torch.device, in_turn: bool) -> Iterator[None]:
    """Around a run of the program's kernels, whose memory goes back afterwards.

    With `in_turn`, it waits for another such run on this GPU, though not for ever.
    """
    if device.type != "cuda":
        yield
        return
    with contextlib.ExitStack() as stack:
        if in_turn:
            name = f"aitune-job-{os.getuid()}-{torch.cuda.get_device_properties(device).uuid}.lock"
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(Path(tempfile.gettempdir(), name), timeout=_LONGEST_WAIT_S))
        yield
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
