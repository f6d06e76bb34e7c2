"""The model's side of one generation: prefill, then one step for each token, on a static cache."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from aitune.errors import NotCoveredError
from aitune.plugin import TunedStep
from aitune_transformers.agreement import logits_agree
from aitune_transformers.batch import Context
from aitune_transformers.hybrid import ATTENTION, STATE, give_states, layers_of
from aitune_transformers.prefill import Prefilled, prefill, prefill_after
from aitune_transformers.prefill_pass import PREFILL, PrefillPass, compiled_pass, inputs_of, is_plain_text, run_pass
from aitune_transformers.prefixes import Prefixes
from aitune_transformers.request import Request
from aitune_transformers.runner import ModelRunner
from aitune_transformers.workspace import Plan, Pool, Workspace, bucket

CACHE_STEP, SOURCE_STEP, PROMPT_STEP = 64, 32, 16
# Most answers end long before their limit, so the cache starts with this much room and grows.
FIRST_ROOM = 64
# Beyond this many tokens a prefill keeps the GPU busy, and a graph would only hold memory.
_MAX_CAPTURED_PROMPT = 2048


@contextlib.contextmanager
def room_needed() -> Iterator[None]:
    """Before the first token, eager can still take over, and its cache is smaller."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise NotCoveredError("a static cache does not fit in memory") from None


@attrs.define
class Layout:
    """What only running the model shows: its vocabulary, and each cache's layers, heads, features and dtype."""

    vocabulary: int
    caches: dict[str, tuple[int, int, int, torch.dtype]]
    states: dict[str, tuple[tuple[int, ...], torch.dtype]]  # of a hybrid model, with one row's shape
    # Whether a `PrefillPass` gives the logits of the model's own prefill, once a call has shown it.
    pass_agrees: bool | None = attrs.field(default=None, eq=False)

    @classmethod
    def of(cls, done: Prefilled) -> Layout:
        caches = {name: (len(c), c[0].shape[1], c[0].shape[3], c[0].dtype) for name, c in done.caches.items()}
        states = {name: ((len(s), *s[0].shape[1:]), s[0].dtype) for name, s in done.states.items()}
        return cls(done.logits.shape[1], caches, states)

    def bytes_per_row(self, length: int) -> int:
        entry = sum(layers * heads * width * dtype.itemsize for layers, heads, width, dtype in self.caches.values())
        return length * entry + sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.states.values())

    def plan(self, batch: int, length: int, has_positions: bool, source_length: int = 0) -> Plan:
        plan = [
            ("logits", (batch, self.vocabulary), torch.float32),
            ("tokens", (batch, 1), torch.long),
            ("index", (), torch.long),
            ("mask", (batch, length), torch.bool),
        ]
        if has_positions:
            plan.append(("positions", (batch, 1), torch.long))
        for name, (layers, heads, features, dtype) in self.caches.items():
            entries = source_length if name.startswith("source") else length
            plan.append((name, (batch, layers, heads, entries, features), dtype))
        return (*plan, *((name, (batch, *shape), dtype) for name, (shape, dtype) in self.states.items()))


class Decoder:
    """Runs the code of `tuned`, or else `plain`. As a context, it holds a workspace from `pool`."""

    def __init__(
        self, request: Request, layout: Layout, pool: Pool, plain: Callable[..., Any], tuned: TunedStep | None = None
    ) -> None:
        self._request, self._layout, self._pool, self._plain, self._tuned = request, layout, pool, plain, tuned
        self.filled = request.prompt_length

    def __enter__(self) -> Decoder:
        with room_needed():
            self._runner = ModelRunner(self._take(self.filled + FIRST_ROOM), self._plain)
        self._runner.use_tuned(self._tuned)
        return self

    @property
    def _space(self) -> Workspace:
        return self._runner.space

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        if failure is None:
            self._pool.give_back(self._space)

    def _take(self, entries: int) -> Workspace:
        request = self._request
        length = min(
            bucket(min(entries, request.prompt_length + request.new_tokens), CACHE_STEP), request.position_limit
        )
        return self._pool.take(self._plan(length), request.input_ids.device)

    def _plan(self, length: int) -> Plan:
        request, batch = self._request, len(self._request.input_ids)
        plan: list[tuple[str, tuple[int, ...], torch.dtype]] = []
        source_length = 0
        if (source := request.source) is not None:
            source_length, mask = source.shape[1], request.source_mask
            if reads_text(request.model):
                source_length = bucket(source_length, SOURCE_STEP)
                plan.append(("source_mask", (batch, source_length), torch.long))
            elif mask is not None:
                plan.append(("source_mask", tuple(mask.shape), torch.long))
            plan.append(("source", (batch, source_length, source.shape[2]), source.dtype))
        return (*self._layout.plan(batch, length, request.positions is not None, source_length), *plan)

    def prefill(self, prefixes: Prefixes | None = None, pause: Callable[[], None] | None = None) -> torch.Tensor:
        """The first token's logits, which last until the next call. `pause` is as for `Prefixes.prefill`."""
        request, inputs = self._request, self._space.inputs
        # Masked entries still count where they hold NaN, and may be another caller's.
        for name in inputs.keys() - {"tokens", "index", "mask", "positions"}:
            inputs[name].zero_()
        inputs["index"].fill_(self.filled)
        inputs["mask"].fill_(True)
        if request.mask is not None:
            _put(inputs["mask"], request.mask)
        if request.positions is not None:
            inputs["positions"].copy_(request.positions[:, -1:] + 1)
        if request.source is not None:
            _put(inputs["source"], request.source)
            if request.source_mask is not None:
                _put(inputs["source_mask"], request.source_mask)
            elif "source_mask" in inputs:
                inputs["source_mask"][:, : request.source.shape[1]] = 1
        with room_needed():
            if prefixes and self._tuned and not self._layout.states and prefixes.suit(request):
                agree = functools.partial(logits_agree, request.model.dtype)
                self._store(prefixes.prefill(request, self._tuned, self._whole_pass, agree, pause))
            elif not self._replay_prefill():
                self._store(self._whole_pass())
        return self._space.logits

    def _whole_pass(self) -> Prefilled:
        """By tuned code, unless the model turns out to prepare its inputs in a way of its own."""
        request, layout = self._request, self._layout
        suits = is_plain_text(request) and layout.pass_agrees is not False and self._tuned
        done = compiled_pass(self._tuned, inputs_of(request)) if suits else None
        if done and layout.pass_agrees:
            return done
        own = prefill(request)
        if done:
            agrees = logits_agree(request.model.dtype, own.logits, done.logits)
            layout.pass_agrees = agrees and layout.pass_agrees is not False  # another thread may have seen them differ
        return done if done and layout.pass_agrees else own

    def _store(self, done: Prefilled) -> None:
        self._space.logits.copy_(done.logits)
        for name, layers in (done.caches | done.states).items():
            for layer, entries in enumerate(layers):
                _put(self._space.inputs[name][:, layer], entries)

    def _replay_prefill(self) -> bool:
        """A short prompt's pass is bound by the host, so it is padded to a bucket and replayed."""
        request, space = self._request, self._space
        batch, length = len(request.input_ids), min(bucket(self.filled, PROMPT_STEP), space.length)
        short = batch * length <= _MAX_CAPTURED_PROMPT
        if not (short and space.device.type == "cuda" and self._tuned and self._runner.is_tuned):
            return False
        if not is_plain_text(request):  # padding would enter a hybrid model's states
            return False
        if length not in space.prompts:
            shapes = {**dict.fromkeys(("tokens", "positions", "mask"), (batch, length)), "last": ()}
            space.prompts[length] = {name: space.new(shape, torch.long) for name, shape in shapes.items()}
        prompt = space.prompts[length]
        assert request.positions is not None
        _put(prompt["tokens"].zero_(), request.input_ids)
        _put(prompt["positions"].zero_(), request.positions.expand(batch, -1))
        prompt["mask"].copy_(space.inputs["mask"][:, :length])
        prompt["last"].fill_(self.filled - 1)
        code = self._tuned.helper_code(PREFILL, prompt)
        if code and code.checking:
            code(**prompt)
            code = self._tuned.helper_code(PREFILL, prompt)
        name = length, code
        if space.replay(name):
            return True
        if not self._runner.may_capture(name):
            return False
        space.run_and_capture(name, lambda: self._store(run_pass(code or PrefillPass(request.model), prompt)))
        expected = prefill(request)
        space.replay(name)
        if not logits_agree(request.model.dtype, expected.logits, space.logits):
            space.discard(name)
            self._store(expected)
        return True

    def advance(self, tokens: torch.Tensor, may_wait: bool) -> torch.Tensor:
        """As `ModelRunner.step`."""
        if self.filled == self._space.length:
            self._grow()
        self.filled += 1
        return self._runner.step(tokens, may_wait)

    @property
    def room(self) -> int:
        """How many tokens `look_ahead` may take: none while the step is being checked, or is lossy."""
        if self._layout.states:  # a wrong guess could not be taken out of them
            return 0
        wanted = self._request.prompt_length + self._request.new_tokens - 1
        return min(self._space.length, wanted) - self.filled if self._runner.is_interchangeable else 0

    def look_ahead(self, tokens: Sequence[int]) -> torch.Tensor:
        """The logits after each of one sequence's next `tokens`. Their entries count only after a `skip` each."""
        inputs, end = self._space.inputs, self.filled + len(tokens)
        ids = torch.tensor([tokens], device=self._space.device)
        positions = inputs["positions"] + torch.arange(len(tokens), device=ids.device)
        given = {"input_ids": ids, "attention_mask": inputs["mask"][:, :end], "position_ids": positions}
        keys, values = (inputs[name][:, :, :, : self.filled] for name in ("keys", "values"))
        done = prefill_after(self._request.model, keys, values, given)
        for name, layers in done.caches.items():
            inputs[name][:, :, :, self.filled : end] = torch.stack([new[:, :, self.filled :] for new in layers], dim=1)
        return done.logits

    def step_agrees(self, tokens: Sequence[int], logits: torch.Tensor) -> bool:
        """Whether the untuned step gives the last of the logits that `look_ahead` has just returned."""
        inputs, count = self._space.inputs, len(tokens) - 1
        last = {name: inputs[name] + count for name in ("index", "positions")}
        last["tokens"] = torch.full_like(inputs["tokens"], tokens[-1])
        return logits_agree(self._request.model.dtype, self._plain(**inputs | last)[0], logits[-1:])

    def skip(self) -> None:
        self.filled += 1
        self._runner.move(1)

    def reorder(self, parents: torch.Tensor) -> None:
        """Each row goes on from that of its parent. They are beams of one prompt, so only new entries differ."""
        for name in ("keys", "values"):
            generated = self._space.inputs[name][:, :, :, self._request.prompt_length : self.filled]
            generated.copy_(generated.index_select(0, parents))
        for name in self._layout.states:
            state = self._space.inputs[name]
            state.copy_(state.index_select(0, parents))

    def raise_if_overflowed(self) -> None:
        self._runner.raise_if_overflowed()

    def _grow(self) -> None:
        self.raise_if_overflowed()
        old, self._runner = self._space, ModelRunner(self._take(self.filled + self.filled // 4 + 1), self._plain)
        for name, tensor in self._space.inputs.items():
            _put(tensor.fill_(name == "mask"), old.inputs[name])
        self._pool.give_back(old)
        try:
            self._runner.use_tuned(self._tuned)
        except NotCoveredError:  # tokens may have been streamed, so it is too late to start again
            self._runner.use_tuned(None)

    def context(self) -> Context:
        """A copy of what a decoder-only call has seen, from which a `Batch` can go on."""
        return Context.within(self._space, slice(None), slice(self.filled)).clone()

    def fill(self, cache: Any, entries: int) -> None:
        """Leave in transformers' own empty cache what eager would have, in tensors that the caller may keep."""
        inputs, source = self._space.inputs, self._request.source
        parts = [(cache, "", entries)]
        if source is not None:
            parts = [
                (cache.self_attention_cache, "", entries),
                (cache.cross_attention_cache, "source_", source.shape[1]),
            ]
            cache.is_updated.update(dict.fromkeys(range(inputs["source_keys"].shape[1]), True))
        kinds = self._request.layer_kinds
        for part, prefix, length in parts:
            keys, values = (inputs[prefix + name][:, :, :, :length].clone() for name in ("keys", "values"))
            for index, layer in enumerate(layers_of(ATTENTION, range(len(kinds) or keys.shape[1]), kinds)):
                part.update(keys[:, index], values[:, index], layer)
        if kinds:
            for index, layer in enumerate(layers_of(STATE, cache.layers, kinds)):
                states = {name: inputs[name][:, index] for name in self._layout.states}
                give_states(layer, states, inputs["index"].new_tensor(entries))


def reads_text(model: Any) -> bool:
    """Only for text does the mask fit the encoder's result, so that both can be padded. Speech is subsampled."""
    return bool(model.main_input_name == "input_ids")


def enlarged(inputs: Mapping[str, torch.Tensor], pads_source: bool) -> dict[str, torch.Tensor]:
    """The same step in the next buckets, from which tuning learns that these lengths vary."""
    axes = {"mask": 1, "keys": 3, "values": 3}
    source_axes = {"source": 1, "source_mask": 1, "source_keys": 3, "source_values": 3} if pads_source else {}
    result = dict(inputs)
    for names, more in ((axes, CACHE_STEP), (source_axes, SOURCE_STEP)):
        for name in names.keys() & inputs.keys():
            after = inputs[name].ndim - 1 - names[name]
            result[name] = torch.nn.functional.pad(inputs[name], (0, 0) * after + (0, more))
    return result


def _put(target: torch.Tensor, tensor: torch.Tensor) -> None:
    target[tuple(map(slice, tensor.shape))].copy_(tensor)
