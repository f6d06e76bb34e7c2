"""A compiled OpenVINO model that takes and returns torch's tensors."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from aitune.plugin import OnnxSource
from aitune_backend_openvino.limits import check_input, check_integers
from aitune_backend_openvino.runtime import core


class Session:
    """Contiguous tensors in, new tensors out, from any thread."""

    def __init__(self, path: Path, inputs: int, bf16: bool) -> None:
        settings = {
            # Left alone, it picks bf16 or fp16 wherever the CPU has them.
            "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
            # Or it may quantise activations on its own.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,  # it would pin the caller's thread too
        }
        self._model = core().compile_model(str(path), "CPU", settings)
        names = OnnxSource.input_names(inputs)
        self._positions = [next(i for i, name in enumerate(names) if name in port.names) for port in self._model.inputs]
        self._idle: list[Any] = []
        _sessions.add(self)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = [tensors[position].detach().numpy() for position in self._positions]
        for array in inputs:
            check_input(array)
        request = self._idle_request()
        # The results are copies, since the request writes its next ones into the same memory.
        outputs = request.infer(inputs, share_inputs=True).to_tuple()
        self._idle.append(request)
        for array in outputs:
            check_integers(array)
        return [torch.from_numpy(array) for array in outputs]

    def _idle_request(self) -> Any:
        """One that no other thread is using."""
        try:
            return self._idle.pop()
        except IndexError:
            return self._model.create_infer_request()


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _never_free() -> None:
    """A forked child has none of OpenVINO's threads, and would wait for them for ever when it frees their owner."""
    owners = [*_sessions, core()] if core.cache_info().currsize else []
    for owner in owners:
        # Any Python reference would be dropped when the interpreter exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


os.register_at_fork(after_in_child=_never_free)
