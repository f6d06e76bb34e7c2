"""The tensors of one generation at fixed addresses, and the CUDA graphs that work on them."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable

import torch

from aitune.plugin import CudaGraphCache

logger = logging.getLogger("aitune")

Plan = tuple[tuple[str, tuple[int, ...], torch.dtype], ...]
"""Each tensor's name, shape and dtype."""

MAX_IDLE = 8
_IDLE_SHARE_OF_GPU = 0.1


def bucket(size: int, least: int) -> int:
    """`size` rounded up to a multiple of `least`, and by at most half once it is larger."""
    step = max(least, (1 << (size - 1).bit_length()) // 4)
    return -(-size // step) * step


class Workspace:
    """One call at a time has it. `inputs` are the step's arguments, and `logits` is where its answer goes."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.key, self.device = (plan, device), device
        self.inputs = {name: self.new(shape, dtype) for name, shape, dtype in plan}
        self.logits = self.inputs.pop("logits")
        self.peak = self.new((), torch.float32)  # of all logits since it was last zeroed; NaN if any was
        self.prompts: dict[int, dict[str, torch.Tensor]] = {}
        self._owner: object = None
        self.captures = 0
        self._graphs = CudaGraphCache(device)

    def new(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode(False):  # a later call may come from outside that mode
            return torch.zeros(shape, dtype=dtype, device=self.device)

    @property
    def length(self) -> int:
        return int(self.inputs["mask"].shape[1])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs.values())

    def bind(self, owner: object) -> None:
        """Drop the graphs unless they were captured for `owner`."""
        if owner is not self._owner:
            self._owner, self._graphs, self.captures = owner, CudaGraphCache(self.device), 0

    def replay(self, name: Hashable) -> bool:
        if captured := self._graphs.get(name):
            captured[0].replay()
        return captured is not None

    def can_capture(self, name: Hashable) -> bool:
        return self.device.type == "cuda" and name not in self._graphs

    def discard(self, name: Hashable) -> None:
        self._graphs.discard(name)

    def run_and_capture(self, name: Hashable, function: Callable[[], None]) -> None:
        """Run `function` once, and keep it as a graph if it can be captured. Its results go into fixed tensors."""
        runs = 0

        def counted() -> None:
            nonlocal runs
            function()
            runs += 1

        try:
            self._graphs.capture(name, counted)
            self.captures += 1
        except Exception as error:
            if not runs:
                raise
            logger.info("Generation runs without a CUDA graph for %s: %s", name, error)
            self._graphs.discard(name)


class Pool:
    """Lends workspaces, so that no two calls share a cache, and keeps a few for their graphs."""

    def __init__(self) -> None:
        self._idle: list[Workspace] = []
        self._lock = threading.Lock()

    def take(self, plan: Plan, device: torch.device) -> Workspace:
        with self._lock:
            if fitting := [idle for idle in reversed(self._idle) if idle.key == (plan, device)]:
                # One that was made among threads has no graph.
                best = max(fitting, key=lambda idle: idle.captures)
                self._idle.remove(best)
                return best
        try:
            return Workspace(plan, device)
        except torch.OutOfMemoryError:
            self.clear()
            return Workspace(plan, device)

    def give_back(self, workspace: Workspace) -> None:
        if workspace.device.type != "cuda":
            return
        torch.cuda.current_stream(workspace.device).synchronize()  # the next call may be on another stream
        room = _IDLE_SHARE_OF_GPU * torch.cuda.get_device_properties(workspace.device).total_memory
        with self._lock:
            self._idle.append(workspace)
            while len(self._idle) > MAX_IDLE or sum(idle.nbytes for idle in self._idle) > room:
                del self._idle[self._least_valuable()]

    def _least_valuable(self) -> int:
        """The oldest without a graph, or else the oldest: among threads, a graph cannot be captured again."""
        return min(range(len(self._idle)), key=lambda index: bool(self._idle[index].captures))

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()
