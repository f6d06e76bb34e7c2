"""A job's process. Its working folder is the job's."""

from __future__ import annotations

import ctypes
import importlib
import os
import traceback
from pathlib import Path
from typing import Any, NoReturn

ERROR_FILE = "error.txt"
_STACK_SIZE = 0  # CU_LIMIT_STACK_SIZE


def _use_gpu(device: str) -> None:
    """Half of a new CUDA context is stacks for the GPU's threads. The driver adds those that a kernel needs."""
    import torch

    torch.cuda.set_device(device)
    if torch.version.cuda:
        torch.cuda.synchronize()  # by now the context exists
        ctypes.CDLL("libcuda.so.1").cuCtxSetLimit(_STACK_SIZE, ctypes.c_size_t(0))


def _take_environment(wanted: dict[str, str], inherited: set[str]) -> None:
    """What the server's imports have set stays, as it would in a new process."""
    for name in inherited - wanted.keys():
        os.environ.pop(name, None)
    os.environ.update(wanted)


def run(request: dict[str, Any], log: int, inherited: set[str]) -> NoReturn:
    """`inherited` names the variables that the server was started with."""
    folder, status = Path(request["folder"]), 1
    try:
        for stream in (1, 2):
            os.dup2(log, stream)
        os.chdir(folder)
        _take_environment(request["environment"], inherited)
        importlib.invalidate_caches()
        if request["device"].startswith("cuda:"):
            _use_gpu(request["device"])
        for name in request["imports"]:
            importlib.import_module(name)
        module, _, function = request["entry"].partition(":")
        getattr(importlib.import_module(module), function)(Path.cwd(), **request["options"])
        status = 0
    except SystemExit as exit_request:
        status = exit_request.code if isinstance(exit_request.code, int) else int(exit_request.code is not None)
    except Exception as error:
        traceback.print_exc()
        (folder / ERROR_FILE).write_text(f"{type(error).__name__}: {error}")
    finally:
        # Compilers keep worker pools that take seconds to wind down; the server kills the group.
        os._exit(status)
