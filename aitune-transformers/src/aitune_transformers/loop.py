"""Greedy search and sampling, as transformers does them, without waiting for the device at each token."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import torch
from transformers import EosTokenCriteria, MaxLengthCriteria, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from aitune.plugin import TunedStep
from aitune_transformers.decoder import Decoder
from aitune_transformers.prefixes import Prefixes
from aitune_transformers.request import Request
from aitune_transformers.sampler import Draw, draw_for
from aitune_transformers.seeds import SeededDraw
from aitune_transformers.speculation import Record, Speculator
from aitune_transformers.step import CACHE
from aitune_transformers.suppression import Suppression, merge_suppressions


@attrs.frozen
class Memory:
    """What one model's calls leave for later ones."""

    prefixes: Prefixes = attrs.Factory(Prefixes)
    guessing: Record = attrs.Factory(Record)


class _Ending:
    """Says when every row has ended. If `late`, it learns so one token late, and the GPU always has work queued."""

    def __init__(self, device: torch.device, late: bool) -> None:
        self._device, self._late = device, late
        self._stream: Any = torch.cuda.current_stream(device) if late else None
        self._pending: tuple[torch.Tensor, Any, int] | None = None
        self.surplus = 0

    def is_reached(self, ended: torch.Tensor) -> bool:
        ended = ended if len(ended) == 1 else ended.all()
        if not self._late:
            return bool(ended)
        generator = torch.cuda.default_generators[self._device.index]
        flag = ended.to("cpu", non_blocking=True)
        earlier = self._pending
        self._pending = flag, self._stream.record_event(), generator.get_offset()
        if earlier is None:
            return False
        earlier[1].synchronize()
        self.surplus = int(earlier[0])
        self._offset = earlier[2]
        return bool(self.surplus)

    def undo_draw(self) -> None:
        """Put back the random numbers of the surplus token, so that a seeded program goes on as it would have."""
        torch.cuda.default_generators[self._device.index].set_offset(self._offset)


class Sequences:
    """The tokens of one call so far, and how its next ones are chosen."""

    def __init__(self, request: Request, tuned: TunedStep | None = None) -> None:
        config, self._tuned = request.config, tuned
        self._draw: Draw | None = None
        self._processors = merge_suppressions(request.processors)
        self._may_edit_logits = not all(isinstance(processor, Suppression) for processor in self._processors)
        self.request, self.ids = request, request.input_ids
        self.rows, self.length = self.ids.shape
        self.last_tokens = self.ids.new_empty(0)
        self.criteria = [criterion for criterion in request.criteria if not _is_the_limit(criterion, request)]
        self.ended = torch.zeros(self.rows, dtype=torch.bool, device=self.ids.device)
        self._ending_tokens: dict[int, torch.Tensor] = {}
        self._limit = request.criteria.max_length
        pads = self.rows > 1 and any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        self._pad = request.pad.to(self.ids.device) if pads else None
        self._scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self._logits: Any = () if config.return_dict_in_generate and config.output_logits else None

    @property
    def is_at_limit(self) -> bool:
        return bool(self.length >= self._limit)

    @property
    def runs_user_code(self) -> bool:
        """In a processor or a criterion, which may count its calls, read the clock or wait."""
        known = all(type(criterion) in (EosTokenCriteria, StopStringCriteria) for criterion in self.criteria)
        return not (known and all(map(_is_built_in, self.request.processors)))

    def extend(self, logits: torch.Tensor, likeliest: torch.Tensor | None = None) -> None:
        """Add one token to each row. `likeliest` is the argmax of `logits`, if that is at hand."""
        request = self.request
        if not len(self.last_tokens) and request.config.do_sample and self._scores is None:
            self._draw = draw_for(self._processors, logits, self._tuned)
        if self._logits is not None:
            self._logits += (logits.clone(),)
        chosen = self._draw(self.ids, logits) if self._draw else self._choose(logits, likeliest)
        tokens = chosen if self._pad is None else torch.where(self.ended, self._pad, chosen)
        self.ids, self.last_tokens = torch.cat([self.ids, tokens[:, None]], dim=-1), tokens
        self.length += 1
        for criterion in self.criteria:
            self.ended = self.ended | self._has_ended(criterion, chosen, logits.shape[1])

    def _has_ended(self, criterion: Any, chosen: torch.Tensor, vocabulary: int) -> Any:
        """A small model's step is shorter than the host's work on each token, so end tokens are looked up."""
        if type(criterion) is not EosTokenCriteria:
            return criterion(self.ids, self._scores)
        if id(criterion) not in self._ending_tokens:
            every_token: Any = torch.arange(vocabulary, device=self.ids.device)[:, None]
            self._ending_tokens[id(criterion)] = criterion(every_token, None)
        return self._ending_tokens[id(criterion)].gather(0, chosen)  # a pad may lie outside the vocabulary

    def _choose(self, logits: torch.Tensor, likeliest: torch.Tensor | None) -> torch.Tensor:
        processors = self._processors
        scores = logits.clone() if self._may_edit_logits or self._scores is not None else logits
        for processor in processors:  # their list would read each one's signature, at every token
            scores = processor(self.ids, scores)
        if self._scores is not None:
            self._scores += (scores,)
        if self.request.config.do_sample:
            # Weights need not add up to one, and `softmax` gives a whole row to one block of the GPU.
            return torch.multinomial((scores - scores.amax(-1, keepdim=True)).exp_(), 1)[:, 0]
        return scores.argmax(-1) if processors or likeliest is None else likeliest

    def drop_last(self) -> None:
        self.ids, self.length = self.ids[:, :-1].contiguous(), self.length - 1
        self._scores, self._logits = self._scores and self._scores[:-1], self._logits and self._logits[:-1]

    def finish(self, decoder: Decoder | None) -> Any:
        """What `request.run_original` would return. A result with the cache takes the `decoder` that holds it."""
        request = self.request
        if request.streamer is not None:
            request.streamer.end()
        if not request.config.return_dict_in_generate:
            return self.ids
        assert decoder is not None
        decoder.fill(request.arguments[CACHE], request.embedded + self.length - 1)
        output = GenerateEncoderDecoderOutput if request.has_source else GenerateDecoderOnlyOutput
        return output(sequences=self.ids, scores=self._scores, logits=self._logits, **{CACHE: request.arguments[CACHE]})


def decode(
    sequences: Sequences,
    decoder: Decoder,
    is_alone: Callable[[], bool],
    should_pause: Callable[[], bool],
    memory: Memory | None = None,
) -> bool:
    """Extend `sequences` to their end, or until `should_pause`. Returns whether they have ended.

    Among other threads, the generator is not wound back. With a `memory`, earlier prompts and guesses may save work.
    """
    request = sequences.request
    # If nobody sees the tokens as they come, eager can still start the call again, so nothing has to be known at once.
    is_late = request.streamer is None and not sequences.runs_user_code and sequences.ids.is_cuda
    ending = _Ending(sequences.ids.device, is_late)
    stepper: Decoder | Speculator = decoder
    if memory and _may_guess(sequences):
        stepper = Speculator(decoder, sequences.ids[0].tolist(), memory.guessing)
    logits = decoder.prefill(memory.prefixes if memory else None)
    while True:
        sequences.extend(logits)
        if request.streamer is not None:
            request.streamer.put(sequences.last_tokens.cpu())
        if (sequences.criteria and ending.is_reached(sequences.ended)) or sequences.is_at_limit:
            break
        if should_pause():
            decoder.raise_if_overflowed()
            return bool(sequences.ended.all())
        logits = stepper.advance(sequences.last_tokens, may_wait=not is_late)
    decoder.raise_if_overflowed()
    if ending.surplus:
        sequences.drop_last()
        if request.config.do_sample and is_alone():
            ending.undo_draw()
    return True


def _may_guess(sequences: Sequences) -> bool:
    """A pass runs the model's own code, which on a GPU takes as long as many steps. In half precision it would also
    round otherwise than the step, and the text would then depend on timings."""
    request = sequences.request
    is_plain = sequences.rows == 1 and request.positions is not None and not request.has_source
    suits_model = sequences.ids.is_cpu and request.model.dtype == torch.float32
    return is_plain and suits_model and not sequences.runs_user_code


def _is_the_limit(criterion: Any, request: Request) -> bool:
    return type(criterion) is MaxLengthCriteria and criterion.max_length >= request.criteria.max_length


def _is_built_in(processor: Any) -> bool:
    """And calls no function of the user's."""
    home = type(processor).__module__ == "transformers.generation.logits_process"
    return type(processor) is SeededDraw or (home and not any(map(callable, vars(processor).values())))
