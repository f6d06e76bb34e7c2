"""Fast `generate`: takes over transformers' loops for greedy search, sampling and beams, and leaves it all the rest."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from transformers import GenerationMixin

from aitune.errors import NotCoveredError
from aitune.plugin import Sample, TunedStep
from aitune_transformers.agreement import logits_agree, same_code_tolerance
from aitune_transformers.batch import Batch
from aitune_transformers.beams import check_beams_are_covered, search_beams
from aitune_transformers.decoder import PROMPT_STEP, Decoder, Layout, enlarged, reads_text
from aitune_transformers.loop import Memory, Sequences, decode
from aitune_transformers.pipelines import ModelAdapter
from aitune_transformers.prefill import prefill
from aitune_transformers.prefill_pass import (
    PREFILL,
    PrefillPass,
    inputs_of,
    is_worth_compiling,
    record_passes,
    run_pass,
)
from aitune_transformers.request import Request, with_rows
from aitune_transformers.runner import ModelRunner
from aitune_transformers.sampler import SAMPLER, Sampler, record_draw
from aitune_transformers.scheduler import Call, Scheduler
from aitune_transformers.seeds import apply_seed
from aitune_transformers.step import DecodeStep
from aitune_transformers.teacher_forcing import greedy, logits_along
from aitune_transformers.workspace import Pool, Workspace, bucket

logger = logging.getLogger("aitune")

_RECORDED_TOKENS = 16
_DEFAULT_NEW_TOKENS = 8
_DIFFERS = "its logits differ with a static cache"
_UNEXPECTED = "the fast loop failed to start, on this input or this release of transformers"
_FIRST_SIGHT_TOKENS, _AUDITED_TOKENS = 3, 256
_MAX_WITNESSES = 16
_TRIAL_PADDING = 5
# Eager's loop calls these, and the fast one does their work itself.
_BYPASSED = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")


@attrs.define
class _Findings:
    """What comparing the two loops has shown. It holds while the model has these `methods`."""

    methods: list[Any]
    layouts: dict[Any, Layout | str] = attrs.Factory(dict)  # by kind of call, or why that kind falls back to eager
    compared: set[Any] = attrs.Factory(set)  # kinds, each with a bucket of prompt lengths
    batches: dict[Any, bool] = attrs.Factory(dict)  # by kind, whether padding in a batch leaves its logits alone
    memory: Memory = attrs.Factory(Memory)
    refusal: str = ""


@contextlib.contextmanager
def _or_eager() -> Iterator[None]:
    """For work that has no side effect. If the input is at fault, eager says so itself."""
    try:
        yield
    except NotCoveredError:
        raise
    except Exception as error:
        logger.info("%s: %r", _UNEXPECTED, error)
        raise NotCoveredError(_UNEXPECTED) from error


class GenerationAdapter(ModelAdapter):
    # `generate` prepares the inputs, processors and criteria, and then calls one of these.
    method, more_methods = "_sample", ("_beam_search",)
    step_name = "generate"
    step: DecodeStep

    def __init__(self, model: Any) -> None:
        self._model, self.step, self._pool = model, DecodeStep(model), Pool()
        self.helpers = {PREFILL: PrefillPass(model), SAMPLER: Sampler()}
        self._findings, self._comparing = _Findings([]), threading.RLock()
        self._scheduler = Scheduler(self._pool, self.step.forward)
        self._witnesses: dict[Any, tuple[torch.Tensor, Request]] = {}

    @classmethod
    def suits(cls, model_class: type) -> bool:
        """Not a model with a loop of its own."""
        method = getattr(model_class, cls.method, None)
        return method is not None and method.__qualname__ == f"{GenerationMixin.__name__}.{cls.method}"

    def inference_function(self, wrapper: Any, batch: Sample) -> Callable[..., Any] | None:
        """A batch that is only a prompt is continued. A decoder alone is also called on it, as for scoring."""
        args, kwargs = batch
        tensors = all(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values()))
        if not tensors or len(args) > 1 or not kwargs.keys() <= {wrapper.main_input_name, "attention_mask"}:
            return None

        def function(*args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
            args = tuple(tensor.to(wrapper.device) for tensor in args)
            kwargs = {name: tensor.to(wrapper.device) for name, tensor in kwargs.items()}
            lengths = {"max_new_tokens": _DEFAULT_NEW_TOKENS, "min_new_tokens": _DEFAULT_NEW_TOKENS}
            if wrapper.config.is_encoder_decoder:
                return wrapper.generate(*args, **kwargs, **lengths)
            # A text that fills the model's positions can be scored, but not continued.
            limit = getattr(wrapper.config, "max_position_embeddings", None)
            prompt = args[0] if args else kwargs[wrapper.main_input_name]
            if not limit or prompt.shape[1] + _DEFAULT_NEW_TOKENS <= limit:
                try:
                    wrapper.generate(*args, **kwargs, **lengths)
                except Exception as error:  # nobody asked for it, so the plain call is still tuned
                    logger.info("%s does not generate from this batch: %s", type(wrapper).__name__, error)
            return wrapper(*args, **kwargs)

        return function

    def record(self, step: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Eager answers, and the step is then led along its tokens."""
        self._pool.clear()  # its graphs hold the code of an earlier tuning
        with _or_eager():
            request = Request.of(self._model, *args, **kwargs)
            layout, again = self._layout(request, request.kind()), request.unused()
        result = request.run_original()
        sequences = result if isinstance(result, torch.Tensor) else result.sequences
        # Of the beams, only the best come back.
        tokens = with_rows(sequences[:, request.input_ids.shape[1] :][:, :_RECORDED_TOKENS], len(request.input_ids))
        turns = itertools.cycle([False, True])

        def sampled(**inputs: torch.Tensor) -> Any:
            return step(**(enlarged(inputs, reads_text(self._model)) if next(turns) else inputs))

        # Further if it ended at once, so that both lengths are seen.
        tokens = tokens if tokens.shape[1] > 2 else tokens.repeat(1, 3)[:, : min(3, request.new_tokens)]
        logits_along(tokens, again, functools.partial(self._decode, layout, sampled))
        self._record_helpers(step, again)
        if len(self._witnesses) < _MAX_WITNESSES:
            self._witnesses.setdefault((len(tokens), self._model.dtype, request.source_mask is None), (tokens, again))
        return result

    def _record_helpers(self, step: Any, request: Request) -> None:
        """Only those that such a call would gain from."""
        passes = step.helper(PREFILL) if is_worth_compiling(request) else None
        draws = step.helper(SAMPLER) if request.config.do_sample and not request.has_beams else None
        if not (passes or draws):
            return
        logits = prefill(request).logits
        if draws:
            record_draw(draws, request.processors, logits)
        try:
            plain = run_pass(self.helpers[PREFILL], inputs_of(request)).logits if passes else None
        except Exception as error:
            logger.info("%s keeps its own prefill: %r", type(self._model).__name__, error)
            return
        if passes and plain is not None and logits_agree(self._model.dtype, logits, plain):
            record_passes(passes, request, self._findings.memory.prefixes.suit(request))

    def serve(self, step: TunedStep, /, *args: Any, **kwargs: Any) -> Any:
        apply_seed(*args, **kwargs)
        with _or_eager():
            request = Request.of(self._model, *args, **kwargs)
            sequences = Sequences(request, step)
        if request.has_beams:
            check_beams_are_covered(self._model)
        if not _may_join_a_batch(sequences):
            return self._serve(step, self._pool, request)
        with self._scheduler.caller():
            return self._serve_among_others(step, sequences)

    def _serve(self, step: TunedStep, pool: Pool, request: Request) -> Any:
        """With a `pool` of its own, the call is a check, and leaves nothing for others."""
        with _or_eager():
            kind = request.kind()
            layout = self._layout(request, kind)
        with Decoder(request, layout, pool, self.step.forward, step) as decoder:
            self._check(request, kind, layout, step.audit_is_due())  # only now, when tuned code is known to take it
            memory = self._findings.memory if pool is self._pool else None
            return _decode_alone(request, decoder, step, memory)

    def _serve_among_others(self, step: TunedStep, sequences: Sequences) -> Any:
        """A call runs in its own thread for as long as it is the only one, and then moves to the scheduler."""
        request = sequences.request
        with _or_eager():
            kind = request.kind()
            layout = self._layout(request, kind)
        memory = self._findings.memory
        call = Call(
            sequences, layout, step, lambda: self._check(request, kind, layout, step.audit_is_due()), memory.prefixes
        )

        def should_join() -> bool:
            return self._scheduler.has_several_callers and self._is_the_same_in_a_batch(request, kind, layout)

        if not should_join():
            with Decoder(request, layout, self._pool, self.step.forward, step) as decoder:
                call.check()
                if decode(sequences, decoder, step.may_capture, should_join, memory):
                    return sequences.finish(decoder)
                call.context = decoder.context()
        self._scheduler.run(call)
        return sequences.finish(None)

    def _decode(self, layout: Layout, step: Callable[..., Any], request: Request) -> Any:
        with Decoder(request, layout, Pool(), step) as decoder:
            return _decode_alone(request, decoder)

    def _decode_padded(self, layout: Layout, request: Request) -> Any:
        """As beside a longer call in a batch."""
        sequences = Sequences(request)
        with Decoder(request, layout, Pool(), self.step.forward) as decoder:
            sequences.extend(decoder.prefill())
            context = decoder.context()
        # Never past the last position, which a model that counts cache entries would look up.
        length = min(request.prompt_length + request.new_tokens + _TRIAL_PADDING, request.position_limit)
        space = Workspace(layout.plan(sequences.rows, length, has_positions=True), request.input_ids.device)
        Batch(space, [context], length - request.new_tokens + 1)
        runner = ModelRunner(space, self.step.forward)
        while not sequences.is_at_limit:
            sequences.extend(runner.step(sequences.last_tokens))
        return sequences.finish(None)

    def _is_the_same_in_a_batch(self, request: Request, kind: Any, layout: Layout) -> bool:
        """Not for a model that takes positions from the cache's length."""
        batches = self._findings.batches
        with self._comparing:
            if kind not in batches:
                try:
                    run = functools.partial(self._decode_padded, layout)
                    batches[kind] = not self._difference(request, run, _FIRST_SIGHT_TOKENS)
                except Exception as error:  # short of memory; this call may be under way, so it goes on alone
                    logger.info("%s could not be tried in a batch: %r", type(self._model).__name__, error)
        return batches.get(kind, False)

    def end_to_end_cases(self) -> list[Callable[[TunedStep, int | None], tuple[Callable[[], Any], Callable[[], Any]]]]:
        witnesses, self._witnesses = self._witnesses, {}
        largest_first = sorted(witnesses.values(), key=lambda witness: -len(witness[0]))
        return [functools.partial(self._end_to_end_case, *witness) for witness in largest_first]

    def _end_to_end_case(
        self, tokens: torch.Tensor, request: Request, step: TunedStep, rows: int | None
    ) -> tuple[Callable[[], Any], Callable[[], Any]]:
        rows = rows or len(tokens)
        along = functools.partial(logits_along, with_rows(tokens, rows), request.with_rows(rows))
        serve = functools.partial(self._serve, step, Pool())
        return lambda: along(Request.run_original), lambda: along(serve)

    def _layout(self, request: Request, kind: Any) -> Layout:
        methods = [getattr(self._model, name, None) for name in _BYPASSED]
        if methods != self._findings.methods:
            self._findings = _Findings(methods)
        findings = self._findings
        if not findings.refusal and kind not in findings.layouts:
            with self._comparing:  # so that threads which arrive together probe once
                if kind not in findings.layouts:
                    findings.layouts[kind] = self._probe(request)
                    findings.compared.add(_with_length(kind, request))
        if isinstance(layout := findings.refusal or findings.layouts[kind], str):
            raise NotCoveredError(layout)
        return layout

    def _probe(self, request: Request) -> Layout | str:
        try:
            layout = Layout.of(prefill(request))
        except NotCoveredError as refusal:
            return str(refusal)
        return self._difference(request, self._untuned(layout), _FIRST_SIGHT_TOKENS) or layout

    def _check(self, request: Request, kind: Any, layout: Layout, audit: bool) -> None:
        """Loops that part at some position do so for shorter prompts too, once the answer reaches it."""
        findings, key = self._findings, _with_length(kind, request)
        if audit or key not in findings.compared:
            count = _AUDITED_TOKENS if audit else _FIRST_SIGHT_TOKENS
            with _or_eager():
                difference = self._difference(request, self._untuned(layout), count)
            if difference:
                findings.refusal = difference
                raise NotCoveredError(difference)
            findings.compared.add(key)

    def _untuned(self, layout: Layout) -> Callable[[Request], Any]:
        return functools.partial(self._decode, layout, self.step.forward)

    def _difference(self, request: Request, run: Callable[[Request], Any], count: int) -> str:
        """Compare `run` with eager's loop. A model may prepare its inputs in a way of its own."""
        tokens, expected = greedy(min(count, request.new_tokens), request)
        try:
            actual = logits_along(tokens, request, run)
            same_code_tolerance(self._model.dtype).check(expected, actual)
        except (NotCoveredError, torch.OutOfMemoryError):  # short of memory, which says nothing about the next call
            raise
        except Exception as error:
            logger.info("%s: %s: %s", type(self._model).__name__, _DIFFERS, error)
            return f"{_DIFFERS}, or in training mode; call .eval()" if self._model.training else _DIFFERS
        return ""


def _decode_alone(
    request: Request, decoder: Decoder, step: TunedStep | None = None, memory: Memory | None = None
) -> Any:
    if request.has_beams:
        return search_beams(request, decoder)
    sequences = Sequences(request, step)
    decode(sequences, decoder, lambda: bool(step and step.may_capture()), lambda: False, memory)
    return sequences.finish(decoder)


def _may_join_a_batch(sequences: Sequences) -> bool:
    """The scheduler's thread runs none of the user's code, keeps no cache to return, and uses the default stream."""
    request, device = sequences.request, sequences.ids.device
    if request.has_source or request.has_beams or request.positions is None or request.config.return_dict_in_generate:
        return False
    on_default_stream = device.type != "cuda" or torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
    return on_default_stream and not sequences.runs_user_code


def _with_length(kind: Any, request: Request) -> Any:
    return kind, bucket(request.prompt_length, PROMPT_STEP)
