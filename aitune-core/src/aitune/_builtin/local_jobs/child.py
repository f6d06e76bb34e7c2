"""A job's process. Its working folder is the job's."""

from __future__ import annotations

import ctypes
import gc
import importlib
import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

ERROR_FILE = "error.txt"
_STACK_SIZE = 0  # CU_LIMIT_STACK_SIZE


def _die_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes, however it died
    os.killpg(0, signal.SIGKILL)


def _use_gpu(device: str) -> None:
    """Half of a new CUDA context is stacks for the GPU's threads. The driver adds those that a kernel needs."""
    import torch

    torch.cuda.set_device(device)
    if torch.version.cuda:
        torch.cuda.synchronize()  # by now the context exists
        ctypes.CDLL("libcuda.so.1").cuCtxSetLimit(_STACK_SIZE, ctypes.c_size_t(0))


def main() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    gc.set_threshold(100_000, 20, 100)  # importing a compiler makes millions of objects that all stay
    request, folder, status = json.loads(sys.argv[1]), Path.cwd(), 0
    try:
        if request["device"].startswith("cuda:"):
            _use_gpu(request["device"])
        for name in request["imports"]:
            importlib.import_module(name)
        module, _, function = request["entry"].partition(":")
        getattr(importlib.import_module(module), function)(folder, **request["options"])
    except Exception as error:
        traceback.print_exc()
        (folder / ERROR_FILE).write_text(f"{type(error).__name__}: {error}")
        status = 1
    # Compilers keep worker pools that take seconds to wind down; the parent kills the group.
    os._exit(status)


if __name__ == "__main__":
    main()
