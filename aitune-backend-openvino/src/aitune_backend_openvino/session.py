"""A compiled OpenVINO model that takes and returns torch's tensors."""

from __future__ import annotations

import ctypes
import json
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from aitune.plugin import OnnxSource
from aitune_backend_openvino.limits import check_input, check_integers
from aitune_backend_openvino.runtime import core, library

# The key, among a saved model's notes, of the input shapes that get code of their own.
USUAL_SHAPES = "aitune_usual_shapes"


class _Compiled:
    def __init__(self, model: Any, settings: dict[str, Any]) -> None:
        self.model = core().compile_model(model, "CPU", settings)
        self._tensor = library().Tensor
        self._idle: list[Any] = []

    def __call__(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        try:
            request = self._idle.pop()  # one that no other thread is using
        except IndexError:
            request = self.model.create_infer_request()
        # Given the arrays, `infer` would spend 0.1 ms on finding out what they are.
        for index, array in enumerate(inputs):
            request.set_input_tensor(index, self._tensor(array, shared_memory=True))
        outputs = list(request.infer().values())  # copies, since the request writes its next ones in the same place
        self._idle.append(request)
        return outputs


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
        model, names = core().read_model(path), OnnxSource.input_names(inputs)
        self._positions = [next(i for i, name in enumerate(names) if name in port.names) for port in model.inputs]
        self._general = self._usual = _Compiled(model, settings)
        self._usual_shapes = None
        if model.has_rt_info(USUAL_SHAPES):
            shapes = json.loads(model.get_rt_info(USUAL_SHAPES).astype(str))
            self._usual_shapes = [tuple(shapes[position]) for position in self._positions]
            model.reshape(dict(enumerate(map(library().PartialShape, map(list, self._usual_shapes)))))
            self._usual = _Compiled(model, settings)
        _sessions.add(self)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = [tensors[position].numpy(force=True) for position in self._positions]
        for array in inputs:
            check_input(array)
        is_usual = [array.shape for array in inputs] == self._usual_shapes
        outputs = (self._usual if is_usual else self._general)(inputs)
        for array in outputs:
            check_integers(array)
        return list(map(torch.from_numpy, outputs))


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _never_free() -> None:
    """A forked child has none of OpenVINO's threads, and would wait for them for ever when it frees their owner."""
    owners = [*_sessions, core()] if core.cache_info().currsize else []
    for owner in owners:
        # Any Python reference would be dropped when the interpreter exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


os.register_at_fork(after_in_child=_never_free)
