"""How each task's model is called while it is tuned. That is how a server calls it, only shorter."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import attrs
import torch

from aitune._builtin.pretrained import tasks

_BATCH = 16
_NEW_TOKENS = 8
_DENOISING_STEPS = 4
# Texts of this many characters may all be cut to the model's limit.
_LONG_CHARS = 300
_LABELS = ["travel", "cooking"]


@attrs.frozen
class Workload:
    """With no `function`, the plugin that knows the model chooses one."""

    samples: list[Any]
    batch_sizes: list[int]
    function: Callable[[list[Any]], Any] | None = None


def workload_for(model: Any, task: str, samples: list[Any], is_judged: bool = False) -> Workload:
    """Samples that a quality `is_judged` on are neither repeated nor added to, and pictures get all their steps."""
    if is_judged and task in (tasks.TEXT_TO_IMAGE, tasks.UNCONDITIONAL):
        return Workload(samples, [1], lambda prompts: _draw(model, task, prompts, zlib.crc32(repr(prompts).encode())))
    if tasks.INPUTS[task] in ("text", "pair") and not is_judged:
        samples = _with_another_length(_in_batches_of_two_lengths(samples))
    if task in (tasks.EMBEDDING, tasks.RANKING):
        return Workload(samples, [1, _BATCH])
    if task in (tasks.TEXT_TO_IMAGE, tasks.UNCONDITIONAL):
        return Workload(
            samples, [1, 2], lambda prompts: _draw(model, task, prompts, 0, num_inference_steps=_DENOISING_STEPS)
        )
    if tasks.INPUTS[task] == "text":
        samples = [_shortened(model, text) for text in samples]
    if task == tasks.GENERATION:
        return Workload(samples, [1, 4], lambda prompts: _continue(model, prompts))
    if task == tasks.TRANSCRIPTION and model.model.can_generate():
        return Workload(samples, [1, 2], lambda clips: model(clips, batch_size=len(clips), max_new_tokens=_NEW_TOKENS))
    if tasks.INPUTS[task] == "audio" or task == "object-detection":
        return Workload(samples, [1])  # padding changes what these answer, so they run one item at a time
    if task == "zero-shot-classification":
        return Workload(samples, [1, 8], lambda texts: model(texts, _LABELS, batch_size=len(texts) * len(_LABELS)))
    if task == "fill-mask":
        mask = model.tokenizer.mask_token
        samples = [text if mask in text else f"{text} {mask}" for text in samples]
    return Workload(samples, [1, _BATCH])


def _in_batches_of_two_lengths(samples: list[Any]) -> list[Any]:
    """Few texts would fill each batch alike, and a length that never varies is compiled in."""
    if len(samples) >= 4 * _BATCH:
        return samples
    by_length = sorted(samples, key=lambda sample: len(str(sample)))
    shorter = by_length[: max(1, len(samples) // 2)]
    whole_batches = len(samples) + -len(samples) % _BATCH
    return [*islice(cycle(samples), whole_batches), *islice(cycle(shorter), _BATCH)]


def _with_another_length(samples: list[Any]) -> list[Any]:
    """A server gets texts of any length, even if the samples all make as many tokens."""
    lengths = [len(str(sample)) for sample in samples]
    if min(lengths) < _LONG_CHARS and max(lengths) > 2 * min(lengths) + 30:
        return samples
    text = "Good morning." if min(lengths) > 60 else "Good morning. " * 24
    other = text if isinstance(samples[0], str) else ("Good morning.", text)
    return [*samples[:_BATCH], *[other] * _BATCH, *samples[_BATCH:]]


def _shortened(pipeline: Any, text: str) -> str:
    """Cut to what the model takes, with room left for special tokens, a template and a short answer."""
    tokenizer = pipeline.tokenizer
    positions = getattr(pipeline.model.config, "max_position_embeddings", None) or tokenizer.model_max_length
    limit = min(tokenizer.model_max_length, positions) * 3 // 4
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return text if len(ids) <= limit else str(tokenizer.decode(ids[:limit]))


def _continue(pipeline: Any, prompts: list[str]) -> Any:
    tokenizer, is_chat = pipeline.tokenizer, bool(pipeline.tokenizer.chat_template)
    if is_chat:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompts, add_special_tokens=not is_chat, padding=True, padding_side="left", return_tensors="pt")
    return pipeline.model.generate(
        inputs["input_ids"].to(pipeline.device),
        attention_mask=inputs["attention_mask"].to(pipeline.device),
        do_sample=False,
        min_new_tokens=_NEW_TOKENS,
        max_new_tokens=_NEW_TOKENS,
        pad_token_id=tokenizer.pad_token_id,
    )


def _draw(pipeline: Any, task: str, prompts: list[str], seed: int, **steps: int) -> Any:
    what = {"prompt": prompts} if task == tasks.TEXT_TO_IMAGE else {"batch_size": len(prompts)}
    generator = torch.Generator().manual_seed(seed)
    return pipeline(**what, **steps, generator=generator, output_type="np").images
