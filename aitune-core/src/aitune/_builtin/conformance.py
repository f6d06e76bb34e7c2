"""The tests that every backend has to pass."""

from __future__ import annotations

import copy
import os
import shutil
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import nn

import aitune.torch as ait
from aitune._spec.compare import DEFAULT_TOLERANCE
from aitune._spec.tree import flatten, map_tensors
from aitune.plugin import Backend, GraphSpec, Sample, Tolerance, TuneStrategy

_WIDTH, _BATCH_SIZES, _LENGTHS = 32, (1, 4), (5, 12)
_THREADS, _CALLS_PER_THREAD = 8, 10


class _Model(nn.Module):
    """Two varying axes, a keyword argument, an integer input and a result that is a container."""

    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(_WIDTH, 2 * _WIDTH), nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, x: torch.Tensor, *, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = self.down(self.up(x).relu()) * mask.unsqueeze(-1)
        return {"hidden": hidden, "pooled": hidden.sum(1)}


class _Only(TuneStrategy):
    """Selects the one backend however slow it is, and raises what goes wrong with it."""

    raises_on_failure = True
    _validates_performance = False

    def _tune(
        self,
        module: nn.Module,
        name: str,
        graph_spec: GraphSpec,
        data: list[Sample],
        device: torch.device,
        cache_dir: Path,
    ) -> Backend:
        search = self.current_search()
        results = search.benchmark_all(self.backends)
        search.raise_failure()
        return search.select(results)


class BackendConformance:
    """Builds a backend once, on a small model, and checks what AITune relies on.

    Calls go through the wrapper, as a user's do. One that the wrapper hands back to eager counts as a failure.
    """

    device: ClassVar[str] = "cpu"
    """Where to run. The tests skip if the backend says that it cannot run there."""
    tolerance: ClassVar[float | None] = None
    """The largest error to accept. By default the backend's own, or else 1e-2."""
    dynamic_shapes: ClassVar[bool] = True
    """Whether it serves the sizes between those that it was built with."""
    saves: ClassVar[bool] = True
    """Whether it has `save_state` and `load_state`."""

    _folder: ClassVar[Path]
    _limit: ClassVar[float]
    _original: ClassVar[nn.Module]
    _model: ClassVar[nn.Module]
    _tuned: ClassVar[Any]

    @classmethod
    def make_backend(cls) -> Backend:
        """A new backend, not yet built."""
        raise NotImplementedError(f"{cls.__name__} must define the class method make_backend.")

    @classmethod
    def setup_class(cls) -> None:
        backend, device = cls.make_backend(), torch.device(cls.device)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise unittest.SkipTest("needs a CUDA device")
        if reason := backend.why_unavailable(device):
            raise unittest.SkipTest(reason)
        cls._limit = (backend.default_tolerance or DEFAULT_TOLERANCE) if cls.tolerance is None else cls.tolerance
        cls._model, cls._folder = cls._new_model(seed=0), Path(tempfile.mkdtemp(prefix="aitune-conformance-"))
        cls._original = copy.deepcopy(cls._model)
        cls._tuned = ait.Module(cls._model, strategy=_Only(backends=[backend]))
        x, mask = cls._inputs(max(_BATCH_SIZES), max(_LENGTHS))

        def call(batch: torch.Tensor) -> None:
            for length in _LENGTHS:
                cls._tuned(batch[:, :length].contiguous(), mask=mask[: len(batch), :length].contiguous())

        try:
            with mock.patch.dict(os.environ, AITUNE_CACHE_DIR=str(cls._folder / "cache"), AITUNE_PROGRESS="0"):
                ait.tune(call, x, batch_sizes=_BATCH_SIZES, tolerance=cls.tolerance, time_budget_s=None)
        except BaseException:
            cls.teardown_class()
            raise

    @classmethod
    def teardown_class(cls) -> None:
        cls._tuned = None
        shutil.rmtree(cls._folder, ignore_errors=True)

    @classmethod
    def _new_model(cls, seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return _Model().eval().to(cls.device)

    @classmethod
    def _inputs(cls, batch: int, length: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        mask = torch.randint(0, 2, (batch, length), generator=generator)
        mask[:, 0] = 1
        return torch.randn(batch, length, _WIDTH, generator=generator).to(cls.device), mask.to(cls.device)

    def _check(self, x: torch.Tensor, mask: torch.Tensor, tuned: Any = None, served: bool = True) -> Any:
        """Call twice, since the first call with a new shape is also the wrapper's own check."""
        tuned = self._tuned if tuned is None else tuned
        before = ait.stats(tuned)
        with torch.no_grad():
            expected = self._original(x, mask=mask)
            results = [tuned(x, mask=mask) for _ in range(2)]
        for result in results:
            Tolerance(self._limit).check(expected, result)
        after = ait.stats(tuned)
        reasons = [why for why, count in after["reasons"].items() if count != before["reasons"].get(why)]
        assert not (served and reasons), f"eager ran for the shape {tuple(x.shape)}: {'; '.join(reasons)}"
        return results[-1]

    def test_new_values_at_the_tuned_shapes(self) -> None:
        for batch in _BATCH_SIZES:
            for length in _LENGTHS:
                self._check(*self._inputs(batch, length, seed=1))

    def test_shapes_inside_the_tuned_range(self) -> None:
        for shape in ((2, 7), (3, 11), (1, 6)):
            self._check(*self._inputs(*shape, seed=2), served=self.dynamic_shapes)

    def test_shapes_outside_the_tuned_range_are_right_or_refused(self) -> None:
        for shape in ((33, 5), (2, 40), (2, 1), (0, 5)):
            self._check(*self._inputs(*shape, seed=3), served=False)
        self._check(*self._inputs(4, 12, seed=3))

    def test_layouts(self) -> None:
        x, mask = self._inputs(8, 12, seed=4)
        transposed = x[:4].transpose(1, 2).contiguous().transpose(1, 2)
        offset = x.flatten()[1 : 1 + x[:4].numel()].view(x[:4].shape)  # contiguous, at an odd address
        for view in (transposed, x[::2], x[:1].expand(4, -1, -1), offset):
            self._check(view, mask[::2])

    def test_inputs_are_left_alone(self) -> None:
        inputs = self._inputs(4, 12, seed=5)
        self._check(*inputs)
        assert all(map(torch.equal, inputs, self._inputs(4, 12, seed=5))), "a call changed its arguments"

    def test_kept_outputs_survive_later_calls(self) -> None:
        kept = self._check(*self._inputs(4, 12, seed=6))
        copies = flatten(map_tensors(torch.clone, kept))[0]
        for shape in ((4, 12), (1, 5)):
            self._check(*self._inputs(*shape, seed=7))
        assert all(map(torch.equal, flatten(kept)[0], copies)), "a later call overwrote a result"

    def test_editing_an_output_changes_no_later_one(self) -> None:
        inputs = self._inputs(4, 12, seed=8)
        for tensor in flatten(self._check(*inputs))[0]:
            tensor.zero_()
        self._check(*inputs)

    def test_inference_mode_and_grad_mode(self) -> None:
        before = ait.stats(self._tuned)["tuned"]
        for mode in (torch.inference_mode, torch.enable_grad):
            with mode():
                x, mask = self._inputs(4, 12, seed=9)
                Tolerance(self._limit).check(self._original(x, mask=mask), self._tuned(x, mask=mask))
        assert ait.stats(self._tuned)["tuned"] == before + 2, f"eager ran: {ait.stats(self._tuned)['reasons']}"

    def test_threads(self) -> None:
        def work(thread: int) -> None:
            for call in range(_CALLS_PER_THREAD):
                shape = _BATCH_SIZES[thread % 2], _LENGTHS[thread // 2 % 2]
                self._check(*self._inputs(*shape, seed=100 * thread + call))

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(work, range(_THREADS)))

    def test_the_users_module_is_unchanged(self) -> None:
        def outline(model: nn.Module) -> list[Any]:
            tensors = [(name, type(t), t.dtype, t.stride()) for name, t in model.state_dict().items()]
            return [tensors, [(type(part), part.training) for part in model.modules()]]

        assert outline(self._model) == outline(self._original), "the build changed the module's layers or tensors"
        assert all(map(torch.equal, self._model.parameters(), self._original.parameters())), "the build changed weights"

    def test_save_and_load(self) -> None:
        if not self.saves:
            raise unittest.SkipTest("the backend does not save")
        shutil.rmtree(self._folder / "cache", ignore_errors=True)  # a checkpoint must need nothing from the build
        ait.save(self._tuned, self._folder / "model.ait")
        loaded = ait.load(self._new_model(seed=1), self._folder / "model.ait")
        for shape in ((4, 12), (1, 5)):
            self._check(*self._inputs(*shape, seed=10), tuned=loaded)
        self._check(*self._inputs(3, 7, seed=10), tuned=loaded, served=self.dynamic_shapes)
        ait.save(loaded, self._folder / "again.ait")
