"""`free_weights=True`: the model's own layers are quantised, and exact tuning then starts from that model."""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from aitune._backend.quantized_layer import QuantizedLayer
from aitune._base.host import device_of, release_memory
from aitune._base.plugins import offered
from aitune._base.text import summary
from aitune._base.torch_private import has_hooks
from aitune._builtin.inspect.holdings import outermost
from aitune._builtin.quality.judges import Judge
from aitune._builtin.quality.search import Choice, Result, trial_of
from aitune._report.quality import QualityTrial
from aitune._runtime.find import Place, find_modules
from aitune._runtime.scope import diverted
from aitune._spec.offload import why_offloaded
from aitune._spec.tensors import weight_bytes

Format = type[QuantizedLayer]
Layers = dict[str, QuantizedLayer]


class WeightSearch:
    """Finds the smallest weights that hold the budget, in eager. `call` makes the user's call on calibration data.

    Layers that differ only in their block's number share a role, and so a format: blocks must stay alike to share code.
    """

    def __init__(self, obj: Any, judge: Judge, call: Callable[[], Any]) -> None:
        self._obj, self._judge, self._call = obj, judge, call
        self._formats: list[Format] = sorted(offered("aitune_quantized_layers"), key=lambda cls: cls.bits)
        self._places = {place.path: place for place in _convertible(obj, self._formats)}
        self._layers: Layers = {}
        self.results: list[Result] = []
        self.best: Result | None = None
        self.has_unseen = False

    def run(self, deadline: float) -> None:
        """Leaves the best in the model."""
        with diverted():
            self._drop_unseen()
            series = self._series() if self._places else []
        chosen: dict[str, Format] = {}

        def ends_search(formats: dict[str, Format]) -> bool:
            nonlocal chosen
            if self.results and time.monotonic() + self._judge.seconds > deadline:
                return True
            self.results.append(result := self._judged(formats))
            if result.holds:
                self.best, chosen = result, formats
            return result.holds or result.trial.status == "failed"

        bisect.bisect_left(series, True, key=ends_search)
        self._layers = self._converted(chosen)
        self._put(self._layers)

    def undo(self) -> None:
        self._put({path: self._places[path].module for path in self._layers})

    @contextlib.contextmanager
    def original(self) -> Iterator[None]:
        """The model as it came, in eager."""
        serving = {place.path: place.module for place in find_modules(self._obj) if place.path in self._layers}
        try:
            self.undo()
            with diverted():
                yield
        finally:
            self._put(serving)

    def freed_bytes(self) -> int:
        before = sum(weight_bytes(self._places[path].module) for path in self._layers)
        return before - sum(map(weight_bytes, self._layers.values()))

    def _put(self, layers: dict[str, Any]) -> None:
        for path, layer in layers.items():
            self._places[path].replace(layer)

    def _drop_unseen(self) -> None:
        """A module whose results the score ignores would pass with any weights."""
        for module in outermost(find_modules(self._obj)):
            parts = set(module.modules())
            layers = [place.module for place in self._places.values() if place.module in parts]
            if layers and not self._is_seen(layers):
                self._places = {path: place for path, place in self._places.items() if place.module not in parts}
                self.has_unseen = True

    def _is_seen(self, layers: Sequence[torch.nn.Module]) -> bool:
        with contextlib.ExitStack() as stack, contextlib.suppress(Exception):  # nonsense may well fail the call
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(lambda _, __, output: output.roll(1, -1).neg()))
            return self._judge.finds_fault()
        return True

    def _series(self) -> list[dict[str, Format]]:
        """Each layer's format, from the smallest model on. One role after another moves up to the next format."""
        ranks = {role: rank for rank, role in enumerate(self._roles_by_error())}
        layers = {path: ranks[_role(path)] for path in self._places if _role(path) in ranks}
        series = []
        for index, lower in enumerate(self._formats):
            for count in range(len(ranks)):
                formats = dict.fromkeys(layers, lower)
                for path in (path for path, rank in layers.items() if rank < count):
                    if index + 1 < len(self._formats):
                        formats[path] = self._formats[index + 1]
                    else:
                        del formats[path]
                series.append(formats)
        return series

    def _roles_by_error(self) -> list[str]:
        """Those that the call runs, the worst first. A layer's error is that of its own result, in the fewest bits."""
        errors: dict[str, float] = {}

        def measure(path: str, layer: torch.nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> None:
            if path not in errors:
                rounded = self._formats[0].convert(layer)(*args, **kwargs)
                errors[path] = float(((rounded - output).float().norm() / output.float().norm()).nan_to_num())

        with contextlib.ExitStack() as stack:
            for path, place in self._places.items():
                hook = functools.partial(measure, path)
                stack.enter_context(place.module.register_forward_hook(hook, with_kwargs=True))
            self._call()
        by_role = collections.defaultdict(list)
        for path, error in errors.items():
            by_role[_role(path)].append(error)
        return sorted(by_role, key=lambda role: -statistics.fmean(by_role[role]))

    @property
    def devices(self) -> set[torch.device]:
        return {device for place in self._places.values() if (device := device_of(place.module))}

    def _converted(self, formats: dict[str, Format]) -> Layers:
        for device in self.devices:  # or each new weight could hold a far larger block of torch's cache
            release_memory(device)
        with torch.inference_mode(False), torch.no_grad():
            return {path: cls.convert(self._places[path].module) for path, cls in formats.items()}

    def _judged(self, formats: dict[str, Format]) -> Result:
        counts = collections.Counter(cls.label for cls in formats.values())
        shares = " and ".join(f"{label} weights in {count}" for label, count in sorted(counts.items()))
        choice = Choice((f"{shares} of {len(self._places)} layers",))
        try:
            self._layers = self._converted(formats)
            self._put(self._layers)
            with diverted():
                estimate = self._judge.score()
        except Exception as error:
            return Result(choice, QualityTrial(choice.name, "failed", reason=summary(error)))
        finally:
            self.undo()
            self._layers = {}
        return Result(choice, trial_of(choice.name, estimate, self._judge), estimate, worst=self._judge.worst)


def _convertible(obj: Any, formats: Sequence[Format]) -> list[Place]:
    """Not a layer with a hook, which its replacement would lose, nor one with a tied weight, which would stay held."""
    places = find_modules(obj)
    if not formats or any(why_offloaded(place.module) for place in places if "." not in place.path):
        return []
    holders = collections.Counter(id(weight) for place in places for weight in place.module.parameters(recurse=False))
    children = {child for place in places for child in place.module.children()}
    return [
        place
        for place in places
        if place.module in children
        and all(cls.suits(place.module) for cls in formats)
        and not has_hooks(place.module)
        and all(holders[id(weight)] == 1 for weight in place.module.parameters())
    ]


def _role(path: str) -> str:
    return re.sub(r"\d+\.", "", path)
