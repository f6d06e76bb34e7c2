"""The caches of recent prompts, from which a conversation's next turn, or a long prompt's next chunk, goes on."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable

import attrs
import torch

from aitune.plugin import TunedStep
from aitune_transformers.prefill import Prefilled, first_chunk, prefill_after
from aitune_transformers.prefill_pass import compiled_pass, inputs_of, is_plain_text
from aitune_transformers.request import Request

logger = logging.getLogger("aitune")

# On a GPU, a shorter prompt is replayed from a CUDA graph, which is quicker than any pass of the model's own code.
_MIN_TOKENS_ON_GPU, _MIN_TOKENS = 2049, 64
# Enough that a pass is bound by arithmetic, not by reading the weights or launching kernels.
_CHUNK_TOKENS_ON_GPU, CHUNK_TOKENS = 2048, 256
_MAX_PREFIXES = 8
_SHARE_OF_GPU, _CPU_BYTES = 0.05, 512 << 20
# A chat template may write the end of the last prompt otherwise once its answer follows.
_MIN_SHARED = 0.9


@attrs.frozen(eq=False)
class _Prefix:
    ids: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor

    def shared_with(self, ids: torch.Tensor) -> int:
        """The tokens that `ids` starts with, if it is a later turn."""
        if len(ids) <= len(self.ids):
            return 0
        shared = int((ids[: len(self.ids)] == self.ids).cumprod(0).sum())
        return shared if shared >= _MIN_SHARED * len(self.ids) else 0


class Prefixes:
    """They hold for one `version` of the model."""

    def __init__(self) -> None:
        self._kept: list[_Prefix] = []
        self._version: object = None
        self._lock = threading.Lock()
        self._is_sound: bool | None = None  # whether going on from a cache gives the logits of a whole pass

    def suit(self, request: Request) -> bool:
        """One long text, with no padding."""
        least = _MIN_TOKENS if request.input_ids.is_cpu else _MIN_TOKENS_ON_GPU
        if self._is_sound is False or len(request.input_ids) != 1 or request.prompt_length < least:
            return False
        if request.has_source or request.prompt_inputs or request.positions is None:
            return False
        counts_up = request.positions[0].tolist() == list(range(request.prompt_length))
        return counts_up and (request.mask is None or bool(request.mask.all()))

    def prefill(
        self,
        request: Request,
        tuned: TunedStep,
        whole_pass: Callable[[], Prefilled],
        agree: Callable[[torch.Tensor, torch.Tensor], bool],
        pause: Callable[[], None] | None = None,
    ) -> Prefilled:
        """As `whole_pass` over a prompt that they `suit`. Its cache is kept, in place of that of its last turn.

        With `pause`, it goes in chunks and calls that between them. A whole pass is quicker where nobody waits.
        """
        ids, version = request.input_ids[0].to("cpu", copy=True), tuned.module_version()
        with self._lock:
            if version is not self._version:
                self._kept, self._version = [], version
            earlier = max(self._kept, key=lambda prefix: prefix.shared_with(ids), default=None)
        shared = earlier.shared_with(ids) if earlier else 0
        chunk = (CHUNK_TOKENS if request.input_ids.is_cpu else _CHUNK_TOKENS_ON_GPU) if pause else len(ids)
        ends = [*range(shared, len(ids), chunk), len(ids)]
        earlier = earlier if shared else None
        done = self._go_on(request, tuned, earlier, ends, pause) if earlier or len(ends) > 2 else None
        if done is None or not self._is_sound:
            whole = whole_pass()
            if done:
                self._is_sound = agree(whole.logits, done.logits)
            done = whole
        self._keep(ids, done, version, earlier)
        return done

    def _go_on(
        self,
        request: Request,
        tuned: TunedStep,
        earlier: _Prefix | None,
        ends: list[int],
        pause: Callable[[], None] | None,
    ) -> Prefilled | None:
        """From `earlier`'s cache up to the first of `ends`, with a pass to each of the others."""
        caches = [cache[:, :, :, : ends[0]] for cache in (earlier.keys, earlier.values)] if earlier else []
        for start, end in itertools.pairwise(ends):
            try:
                done = _pass(request, tuned, caches, start, end)
            except Exception as error:  # if the input is at fault, the whole pass says so
                logger.info("A prompt could not go on from a cache: %r", error)
                return None
            if pause and end < ends[-1]:
                caches = [torch.stack(done.caches[name], dim=1) for name in ("keys", "values")]
                pause()
        return attrs.evolve(done, logits=done.logits[-1:])

    def _keep(self, ids: torch.Tensor, done: Prefilled, version: object, replaced: _Prefix | None) -> None:
        device = done.logits.device
        room = _SHARE_OF_GPU * torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else _CPU_BYTES
        if sum(layer.nbytes for layers in done.caches.values() for layer in layers) > room:
            return
        new = _Prefix(ids, torch.stack(done.caches["keys"], dim=1), torch.stack(done.caches["values"], dim=1))
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # the next turn may be on another stream
        with self._lock:
            if version is self._version:
                others = [old for old in self._kept if old is not replaced and not torch.equal(old.ids, ids)]
                self._kept = [*others, new][-_MAX_PREFIXES:]
            while sum(prefix.keys.nbytes + prefix.values.nbytes for prefix in self._kept) > room:
                del self._kept[0]


def _pass(request: Request, tuned: TunedStep, caches: list[torch.Tensor], start: int, end: int) -> Prefilled:
    past = dict(zip(("keys", "values"), caches, strict=False))
    if is_plain_text(request) and (done := compiled_pass(tuned, inputs_of(request, start, end, past))):
        return done
    assert request.positions is not None
    given = {name: request.arguments[name] for name in ("logits_to_keep",) if name in request.arguments}
    given |= {"input_ids": request.input_ids[:, start:end], "position_ids": request.positions[:, start:end]}
    given["attention_mask"] = None if request.mask is None else request.mask[:, :end]
    return prefill_after(request.model, caches[0], caches[1], given) if caches else first_chunk(request.model, given)
