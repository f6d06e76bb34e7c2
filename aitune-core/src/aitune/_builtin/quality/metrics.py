"""The named metrics. Each keeps what it needs of one sample's result, and scores that against eager's."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch

from aitune._builtin.quality.results import arrays_in, as_array, fields_of
from aitune._spec.tree import map_tensors

# Identical pictures would make the mean infinite.
_MAX_PSNR = 100.0
# How the names end of what a model returns beside its answer.
_NO_LABELS = ("hidden_states", "attentions", "past_key_values")
_OWN_METRIC = "Return that from inference_function, or give metric a function of (reference, result)."


@attrs.frozen
class Metric:
    name: str
    extract: Callable[[Any], Any]
    score: Callable[[Any, Any], float]
    range: tuple[float, float] = (-math.inf, math.inf)


def own_metric(function: Callable[[Any, Any], float]) -> Metric:
    def score(reference: Any, result: Any) -> float:
        value = function(reference, result)
        if (array := as_array(value)) is None or array.numel() != 1:
            raise TypeError(f"The metric must return one number, not {value!r:.80}.")
        return float(array)

    return Metric(getattr(function, "__name__", "metric"), lambda result: map_tensors(torch.clone, result), score)


def _labels(result: Any) -> list[Any]:
    if labels := list(_labels_in(result)):
        return labels
    if any(array.is_floating_point() for array in arrays_in(result)):
        raise ValueError(f"agreement needs a score for each class, and a sample has just one. {_OWN_METRIC}")
    if result in ([], [[]]):  # nothing was found in the sample, which is an answer too
        return []
    raise ValueError(f"agreement needs logits, labels, tokens or text, and got {result!r:.80}. {_OWN_METRIC}")


def _labels_in(value: Any) -> Iterator[Any]:
    """A tensor of the top class at each position, or a plain value that has to be equal as a whole."""
    members = fields_of(value)
    if isinstance(value, (str, numbers.Integral)):
        yield value
    elif isinstance(value, numbers.Real):
        return  # the score beside a label
    elif (array := as_array(value)) is not None:
        axis = 1 if array.ndim > 3 else -1  # a picture's classes are its channels
        if not array.is_floating_point():
            yield array.tolist()
        elif array.ndim and array.shape[axis] > 1:
            yield array.argmax(axis)
    elif named := [name for name in members if str(name).endswith("logits") or name == "sequences"]:
        for name in ["sequences"] if "sequences" in named else named:
            yield from _labels_in(members[name])
    elif members.keys() >= {"labels", "scores"} and isinstance(members["labels"], list):
        yield members["labels"][0]
    elif members and all(map(_is_ranked, members.values())):
        yield from _labels_in(max(members.values(), key=lambda option: option["score"]))
    else:
        for name, member in members.items():
            if name != "box" and not str(name).endswith(_NO_LABELS):  # a box is whole pixels, which are no label
                yield from _labels_in(member)


def _is_ranked(value: Any) -> bool:
    """One of several labels for a sample, as opposed to one of several things found in it."""
    return isinstance(value, Mapping) and "score" in value and not value.keys() & {"start", "index", "box"}


def _agreement(reference: list[Any], result: list[Any]) -> float:
    if len(reference) != len(result):
        return 0.0
    shares = [1.0]
    for expected, actual in zip(reference, result, strict=True):
        if isinstance(expected, torch.Tensor):
            shares.append(float((expected == actual).double().mean()) if expected.shape == actual.shape else 0.0)
        else:
            shares.append(float(expected == actual))
    return min(shares)


def _worst(score: Callable[[torch.Tensor, torch.Tensor], float]) -> Callable[[list[Any], list[Any]], float]:
    """A result may have several heads or frames, and an average would let an easy one hide another."""

    def of_all(reference: list[Any], result: list[Any]) -> float:
        if len(reference) != len(result):
            return 0.0
        return float(torch.tensor(list(map(score, reference, result)), dtype=torch.float64).min())  # keeps a NaN

    return of_all


def _embeddings(result: Any) -> list[torch.Tensor]:
    arrays = arrays_in(fields_of(result).get("sentence_embedding", result))
    if not (found := [array.clone() for array in arrays if array.is_floating_point() and array.numel() > 1]):
        raise ValueError(f"cosine needs a vector for each sample, and got {result!r:.80}. {_OWN_METRIC}")
    return found


def _cosine(reference: torch.Tensor, result: torch.Tensor) -> float:
    if reference.shape != result.shape:
        return 0.0
    if torch.equal(reference, result):  # zeros too
        return 1.0
    return float(torch.cosine_similarity(reference.double().flatten(), result.double().flatten(), dim=0, eps=1e-30))


def _signals(result: Any) -> list[torch.Tensor]:
    arrays = (array for array in arrays_in(result) if array.numel() > 1)
    if not (found := [array.clone() for array in arrays if array.is_floating_point() or array.dtype == torch.uint8]):
        raise ValueError(f"psnr needs a picture or a signal for each sample, and got {result!r:.80}. {_OWN_METRIC}")
    return found


def _psnr(reference: torch.Tensor, result: torch.Tensor) -> float:
    if reference.shape != result.shape:
        return 0.0
    low, high = float(reference.min()), float(reference.max())
    peak = max(high - low, 1e-30)
    if reference.dtype == torch.uint8:
        peak = 255.0
    elif low >= 0 and high <= 1:
        peak = 1.0
    error = float((reference.double() - result.double()).square().mean())
    if not math.isfinite(error):
        return 0.0
    return min(_MAX_PSNR, 10 * math.log10(peak**2 / error)) if error else _MAX_PSNR


METRICS = {
    "agreement": Metric("agreement", _labels, _agreement, (0.0, 1.0)),
    "cosine": Metric("cosine", _embeddings, _worst(_cosine), (-1.0, 1.0)),
    "psnr": Metric("psnr", _signals, _worst(_psnr), (0.0, _MAX_PSNR)),
}
