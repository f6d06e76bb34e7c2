"""A padded batch run in groups of similar length, since a CPU spends as long on padding as on text."""

from __future__ import annotations

import collections
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from aitune.errors import CorrectnessCheckError
from aitune.plugin import Approximation, ApproximationSeries, Tolerance
from aitune_transformers.classes import descends
from aitune_transformers.sentences import follow_encode, ignores_padding, stop_following

logger = logging.getLogger("aitune")

Kwargs = dict[str, Any]

_MASK = "attention_mask"
_TOKEN_INPUTS = {_MASK, "input_ids", "token_type_ids"}
_FLAGS = ("return_dict", "use_cache", "output_hidden_states", "output_attentions")
# A call reads all weights once, and a thread computes about this many tokens in that time.
_CALL_TOKENS_A_THREAD = 24
# Tracers treat a size of 1 apart.
_SHORTEST = 2
_PROBE_TOKENS = 8
# Rounding in fp32 stays far below this.
_SAME = Tolerance(1e-3)


class _Probe(NamedTuple):
    """What eager showed at `width` tokens. `has_tokens`: a result has a value for each token."""

    width: int = 0
    is_same: bool = True
    has_tokens: bool = False


class LengthGroups(Approximation):
    """`call_tokens` is what one more call costs, as a number of tokens."""

    approximation_id = "aitune-transformers.length-groups"
    lossless = True

    def __init__(self, call_tokens: int) -> None:
        self._call_tokens = call_tokens
        self._probes: dict[Any, _Probe] = {}  # by kind of call

    @classmethod
    def offer(cls, obj: Any, calls: Sequence[Callable[[], Any]]) -> list[ApproximationSeries]:
        if isinstance(obj, torch.nn.Module):
            parts = dict(obj.named_modules())
        else:
            parts = {"model": obj.model} if descends(type(obj), "transformers", "Pipeline") else {}
        models = {path: part for path, part in parts.items() if descends(type(part), "transformers", "PreTrainedModel")}
        if any(model.can_generate() or model.device.type != "cpu" for model in models.values()):
            return []
        paths = [path for path, model in models.items() if model.main_input_name == "input_ids"]
        return [ApproximationSeries(path, [cls(_CALL_TOKENS_A_THREAD * torch.get_num_threads())]) for path in paths]

    def describe(self) -> str:
        return "a padded batch runs in groups of similar length"

    def attach(self, obj: Any) -> None:
        follow_encode(obj)

    def detach(self, obj: Any) -> None:
        stop_following(obj)

    def save_state(self) -> dict[str, Any]:
        return {"call_tokens": self._call_tokens}

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> Approximation:
        return cls(int(state["call_tokens"]))

    def applies(self, args: tuple[Any, ...], kwargs: Kwargs) -> bool:
        mask = kwargs.get(_MASK)
        if args or not isinstance(mask, torch.Tensor) or mask.ndim != 2 or len(mask) < 2:
            return False
        if self.module.training or mask.numel() <= self._call_tokens:
            return False
        return _is_plain(kwargs) and len(self._groups(mask)) > 1 and self._is_safe(kwargs)

    def call(self, compute: Callable[[tuple[Any, ...], Kwargs], Any], args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        count, width = kwargs[_MASK].shape
        groups = self._groups(kwargs[_MASK])
        results = [compute((), _cut(kwargs, rows, length)) for rows, length in groups]
        joined = {}
        for name, first in results[0].items():
            has_tokens = first.shape[1:] != results[1][name].shape[1:]
            joined[name] = first.new_zeros(count, *((width, *first.shape[2:]) if has_tokens else first.shape[1:]))
            for (rows, length), result in zip(groups, results, strict=True):
                (joined[name][:, :length] if has_tokens else joined[name])[rows] = result[name]
        return type(results[0])(**joined)

    def _groups(self, mask: torch.Tensor) -> list[tuple[torch.Tensor, int]]:
        """The rows of each group, and its length. None unless all padding is on the right."""
        lengths = mask.sum(1)
        if not bool((mask == (torch.arange(mask.shape[1]) < lengths[:, None])).all()) or lengths.min() < _SHORTEST:
            return []
        tops = _cheapest_lengths([int(length) for length in lengths.tolist()], self._call_tokens)
        return [
            (((lengths > low) & (lengths <= top)).nonzero()[:, 0], top) for low, top in itertools.pairwise([0, *tops])
        ]

    def _is_safe(self, kwargs: Kwargs) -> bool:
        """Some models change their attention or positions past a length, so each new greatest one is probed."""
        width, config = kwargs[_MASK].shape[1], self.module.config
        settings = [(name, value) for name, value in kwargs.items() if not isinstance(value, torch.Tensor)]
        kind = (*kwargs, *settings, *(getattr(config, name, None) for name in _FLAGS), torch.is_autocast_enabled("cpu"))
        probe = self._probes.get(kind, _Probe())
        if probe.is_same and width > probe.width:
            try:
                probe = _Probe(width, has_tokens=self._probe(kwargs))
            except CorrectnessCheckError as error:
                logger.info("%s runs such padded batches whole: %s", type(self.module).__name__, error)
                probe = _Probe(width, is_same=False)
            self._probes[kind] = probe
        return probe.is_same and (not probe.has_tokens or ignores_padding(self.module))

    @torch.no_grad()
    def _probe(self, kwargs: Kwargs) -> bool:
        """Whether a result has a value for each token. Raises unless eager answers a few tokens alike when padded."""
        mask = kwargs[_MASK]
        row, width = mask.sum(1).argmin()[None], mask.shape[1]
        length = min(_PROBE_TOKENS, int(mask[row].sum()))
        whole = _cut(kwargs, row, width)
        whole[_MASK][:, length:] = 0
        alone, padded = self.module.forward(**_cut(kwargs, row, length)), self.module.forward(**whole)
        if not isinstance(alone, dict) or not all(_has_one_row(value) for value in alone.values()):
            raise CorrectnessCheckError("its result is not made of tensors with a row for each text")
        by_token = [name for name in alone if alone[name].shape != padded[name].shape]
        _SAME.check(dict(alone), {name: x[:, :length] if name in by_token else x for name, x in padded.items()})
        return bool(by_token)


def _has_one_row(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:1] == (1,)


def _is_plain(kwargs: Kwargs) -> bool:
    """Only tokens and flags: a loss over `labels`, for one, is not made row by row."""
    shape = kwargs[_MASK].shape
    return all(
        value is None
        or isinstance(value, bool)
        or (name in _TOKEN_INPUTS and type(value) is torch.Tensor and value.shape == shape and value.is_cpu)
        for name, value in kwargs.items()
    )


def _cut(kwargs: Kwargs, rows: torch.Tensor, length: int) -> Kwargs:
    return {name: x[rows, :length] if isinstance(x, torch.Tensor) else x for name, x in kwargs.items()}


def _cheapest_lengths(lengths: list[int], call_tokens: int) -> list[int]:
    """The groups' lengths, rising, for which their tokens and their calls cost the least."""
    counts = collections.Counter(lengths)
    best: list[tuple[int, int, list[int]]] = [(0, 0, [])]  # for the shortest rows: their number, cost and groups
    for length in sorted(counts):
        rows = best[-1][0] + counts[length]
        cost, tops = min((cost + call_tokens + (rows - done) * length, tops) for done, cost, tops in best)
        best.append((rows, cost, [*tops, length]))
    return best[-1][2]
