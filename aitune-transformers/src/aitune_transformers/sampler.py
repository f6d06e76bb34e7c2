"""Temperature, top-k, top-p and the draw as one module of plain tensors, which never sorts the vocabulary."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import attrs
import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from aitune.plugin import TunedStep
from aitune_transformers.seeds import SeededDraw
from aitune_transformers.torch_private import assert_on_device

SAMPLER = "sampler"
MAX_TOP_K = 64
# Filtering fewer scores than this costs less than the sampler's own operators.
_MIN_VOCABULARY = 4096
_SCAN_BLOCK = 512
_INVALID = "probability tensor contains either `inf`, `nan` or element < 0"  # as `torch.multinomial` says


class Sampler(torch.nn.Module):
    """Each row's token, and whether every row had one to draw. `noise` is exponential, as in `torch.multinomial`.

    Scores from half precision often tie. As in transformers, top-k keeps all that tie with the last, and top-p drops
    the first of those that tie.
    """

    def __init__(self) -> None:
        super().__init__()
        self.training = False

    def forward(
        self,
        scores: torch.Tensor,
        noise: torch.Tensor,
        temperature: torch.Tensor,
        top_k: torch.Tensor,
        top_p: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        top = scores.topk(MAX_TOP_K).values
        peak, places = top[:, :1], torch.arange(MAX_TOP_K, device=top.device)
        lowest = torch.where(places < top_k, top, peak).amin(-1, keepdim=True)

        def weight(score: torch.Tensor) -> torch.Tensor:
            return ((score - peak) / temperature).exp()

        above = torch.where(top > lowest, weight(top), 0.0)
        total = above.sum(-1, keepdim=True) + (scores == lowest).sum(-1, keepdim=True) * weight(lowest)
        # A token is kept while the weight of those before it is short of `wanted`.
        wanted = top_p * total
        ahead = torch.where(top[:, None] > top[:, :, None], above[:, None], 0.0).sum(-1)
        edge = torch.where((top >= lowest) & (ahead < wanted), top, peak).amin(-1, keepdim=True)
        room = (wanted - torch.where(top > edge, above, 0.0).sum(-1, keepdim=True)) / weight(edge)
        later_ties = _count_later(scores == edge)
        is_kept = (scores > edge) | ((scores == edge) & ((later_ties < room) | (later_ties == 0)))
        return (torch.where(is_kept, weight(scores), 0.0) / noise).argmax(-1), peak.isfinite().all()


def _count_later(marks: torch.Tensor) -> torch.Tensor:
    """For each place, the marks after it in its row. In blocks, since Inductor in torch 2.11 fails on a long scan."""
    length = marks.shape[1]
    padded = torch.nn.functional.pad(marks.int(), (0, -length % _SCAN_BLOCK))
    blocks = torch.unflatten(padded, 1, (-1, _SCAN_BLOCK))
    counts = blocks.sum(-1)
    from_here = counts.sum(-1, keepdim=True) - counts.cumsum(-1) + counts
    return (from_here[:, :, None] - blocks.cumsum(-1)).flatten(1)[:, :length]


@attrs.frozen
class Sampling:
    """A call's processors, of which the `Sampler` can stand in for all but the `earlier` ones."""

    earlier: LogitsProcessorList
    temperature: float
    top_k: int
    top_p: float
    seeded: SeededDraw | None

    @classmethod
    def of(cls, processors: Sequence[Any]) -> Sampling | None:
        rest = list(processors)
        order = SeededDraw, TopPLogitsWarper, TopKLogitsWarper, TemperatureLogitsWarper
        seeded, top_p, top_k, warmth = (rest.pop() if rest and type(rest[-1]) is kind else None for kind in order)
        if top_k is None or top_k.top_k > MAX_TOP_K or (top_p and top_p.min_tokens_to_keep != 1):
            return None
        if any(warper and warper.filter_value != -math.inf for warper in (top_k, top_p)):
            return None
        temperature, share = warmth.temperature if warmth else 1.0, top_p.top_p if top_p else math.inf
        return cls(LogitsProcessorList(rest), temperature, top_k.top_k, share, seeded)

    def inputs(self, scores: torch.Tensor) -> dict[str, torch.Tensor]:
        """With noise that is still to be drawn."""
        settings = {name: scores.new_full((), getattr(self, name)) for name in ("temperature", "top_k", "top_p")}
        return {"scores": scores, "noise": torch.empty_like(scores), **settings}


class Draw:
    """Draws one call's tokens."""

    def __init__(self, sampling: Sampling, code: Callable[..., Any], inputs: dict[str, torch.Tensor]) -> None:
        self._sampling, self._code, self._inputs = sampling, code, inputs

    def __call__(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        earlier, seeded = self._sampling.earlier, self._sampling.seeded
        scores = earlier(ids, logits.clone()).float().contiguous() if earlier else logits
        self._inputs["noise"].exponential_(generator=seeded.generator(ids) if seeded else None)
        tokens, is_valid = self._code(**self._inputs | {"scores": scores})
        assert_on_device(is_valid, _INVALID)
        return cast(torch.Tensor, tokens)


def draw_for(processors: Sequence[Any], logits: torch.Tensor, tuned: TunedStep | None) -> Draw | None:
    """None where transformers' own processors are as quick. Untuned, the sampler only saves top-p's sort."""
    sampling = Sampling.of(processors)
    if sampling is None or logits.shape[1] < _MIN_VOCABULARY:
        return None
    inputs = sampling.inputs(logits)
    code = tuned.helper_code(SAMPLER, inputs) if tuned else None
    return Draw(sampling, code or Sampler().forward, inputs) if code or sampling.top_p < 1 else None


def record_draw(recorded: Callable[..., Any], processors: Sequence[Any], logits: torch.Tensor) -> None:
    """Only on a GPU, where launching its operators takes longer than running them."""
    sampling = Sampling.of(processors)
    if sampling and logits.is_cuda and logits.shape[1] >= _MIN_VOCABULARY:
        inputs = sampling.inputs(logits)
        inputs["noise"].exponential_(generator=torch.Generator(logits.device).manual_seed(0))
        recorded(**inputs)
