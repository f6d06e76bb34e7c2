"""The ways to run a full-size model: eager, its peers, tuned, and loaded."""

from __future__ import annotations

import itertools
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import aitune.torch as ait
from aitune._checkpoint import load as loading
from aitune.plugin import QuantizedLayer
from benchmarks import large_models
from benchmarks.floor import bytes_read
from benchmarks.forward import error_of, one_at_a_time
from benchmarks.worker import Contestant, timed, wait
from benchmarks.workloads import ready

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
CALLS: dict[str, dict[str, Any]] = {
    "sdxl": {"num_inference_steps": 20},
    "sd3": {"num_inference_steps": 20},
    "flux": {"num_inference_steps": 4, "guidance_scale": 0.0},
    "wan": {"num_inference_steps": 10, "num_frames": 33},
}
IMAGE_SIZES, VIDEO_SIZES = [(1024, 1024), (768, 1344)], [(480, 832), (624, 624)]
TINY_SIZES = [(64, 64), (32, 96)]
TUNING_STEPS, NEW_TOKENS, STEP_SECONDS = 4, 64, 2.0
_REPEATED = ("TransformerBlock", "ResnetBlock2D")


def _prompt(seed: int) -> str:
    return " ".join(random.Random(seed).choices(large_models.WORDS, k=12))


def _compile_whole(denoiser: torch.nn.Module) -> None:
    compiled = torch.compile(denoiser.forward, mode="reduce-overhead", dynamic=False)

    def forward(*args: Any, **kwargs: Any) -> Any:
        """A pipeline may still hold one result when it asks for the next, which would overwrite it."""
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(torch.Tensor, torch.clone, compiled(*args, **kwargs))

    denoiser.forward = forward


def _compile_blocks(denoiser: torch.nn.Module) -> None:
    torch._dynamo.config.recompile_limit = 256  # a U-Net has more widths of one class than the default allows
    for part in denoiser.modules():
        if type(part).__name__.endswith(_REPEATED):
            part.compile(dynamic=False)


def _loaded(model: torch.nn.Module, path: str, facts: dict[str, Any]) -> tuple[Any, float]:
    """The wrapper, and the moment at which its weights had been read."""
    os.environ["CXX"] = os.environ["CC"] = "/no/compiler"
    real, moments = loading.load_weights, [time.perf_counter()]

    def load_weights(*args: Any) -> None:
        real(*args)
        wait()
        moments.append(time.perf_counter())

    with mock.patch.object(loading, "load_weights", load_weights):
        fast = ait.load(model, path)
    facts["reading_s"] = moments[1] - moments[0]
    return fast, moments[1]


def _first_answer(call: Callable[[], Any], since: float, facts: dict[str, Any]) -> None:
    timed(call)
    facts["first_answer_s"] = time.perf_counter() - since
    facts["imported_compiler"] = "torch._inductor.compile_fx" in sys.modules


def pipeline(model: str, way: str, path: str, tiny: bool, sizes: int, **tune_options: Any) -> Contestant:
    """One call draws a picture at each size. The checkpoint holds the denoiser alone, to fit on the disk."""
    with large_models.made_on(DEVICE, DTYPE):
        pipe = large_models.PIPELINES[model](tiny)
    for part in pipe.to(DEVICE, DTYPE).components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipe.set_progress_bar_config(disable=True)
    name = "unet" if "unet" in pipe.components else "transformer"
    shapes = (TINY_SIZES if tiny else VIDEO_SIZES if "num_frames" in CALLS[model] else IMAGE_SIZES)[:sizes]

    def draw(prompts: list[str], **options: Any) -> list[torch.Tensor]:
        options = {**CALLS[model], "output_type": "pt", "generator": torch.Generator(DEVICE).manual_seed(0), **options}
        return [pipe(prompt=prompts, height=height, width=width, **options)[0] for height, width in shapes]

    def call(**options: Any) -> list[torch.Tensor]:
        return draw([_prompt(0)], **options)

    def step_ms() -> float:
        """The median step of the denoising loop, summed over the sizes."""
        ends: list[list[float]] = []

        def note(_: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            wait()
            if step == 0:
                ends.append([])
            ends[-1].append(time.perf_counter())
            return tensors

        with one_at_a_time():
            end = time.perf_counter() + STEP_SECONDS
            while time.perf_counter() < end:
                call(callback_on_step_end=note, output_type="latent")
        steps = [[b - a for a, b in itertools.pairwise(run)] for run in ends]
        return 1e3 * sum(statistics.median(itertools.chain(*steps[size::sizes])) for size in range(sizes))

    # cuDNN's search is the peers' best setting. AITune is at its defaults.
    torch.backends.cudnn.benchmark = way in ("whole", "blocks")
    # A load is timed in a process that has run nothing yet.
    denoiser, facts, expected = getattr(pipe, name), {}, None if way == "loaded" else call()
    start = time.perf_counter()
    if way == "whole":
        _compile_whole(denoiser)
    elif way == "blocks":
        _compile_blocks(denoiser)
    elif way == "ours":
        ait.optimize(
            pipe,
            [_prompt(1), _prompt(2)],
            inference_function=lambda prompts: draw(prompts, num_inference_steps=TUNING_STEPS),
            batch_sizes=[1],
            **tune_options,
        )
    elif way == "loaded":
        fast, since = _loaded(denoiser, path, facts)
        setattr(pipe, name, fast)
        _first_answer(call, since, facts)
        with mock.patch.object(pipe, name, denoiser):
            expected = call()
    tuned = pipe if way in ("ours", "loaded") else None
    contestant = ready(call, start, lambda: error_of(expected, call()), tuned, 1)
    contestant.facts |= facts
    contestant.extras["step_ms"] = step_ms
    if way == "ours":
        contestant.extras["save"] = lambda: timed(lambda: ait.save(getattr(pipe, name), path))
    return contestant


def _admitting(bits: int) -> ait.Quality:
    """A budget that weights of `bits` bits hold, and no smaller ones."""

    def evaluate(model: torch.nn.Module) -> float:
        # Layers that a score does not depend on are left alone.
        answer = float(model(torch.tensor([[3, 4]], device=DEVICE)).logits[0, -1, 0].tanh())
        return answer / 10 - sum(layer.bits < bits for layer in model.modules() if isinstance(layer, QuantizedLayer))

    return ait.Quality(evaluate=evaluate, max_drop=0.5, free_weights=True)


def language_model(way: str, path: str, tiny: bool, bits: int | None = None, **tune_options: Any) -> Contestant:
    with large_models.made_on(DEVICE, DTYPE):
        model = fast = large_models.qwen(tiny)
    samples, prompt = (torch.randint(3, model.config.vocab_size, (rows, 32), device=DEVICE) for rows in (2, 1))

    def generate(target: Any, ids: torch.Tensor, **options: Any) -> Any:
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, **options}
        return target.generate(ids, attention_mask=torch.ones_like(ids), **options)

    def call() -> Any:
        return generate(fast, prompt)

    def error() -> float:
        """Its logits against one eager pass over the tokens that it chose."""
        result = generate(fast, prompt, return_dict_in_generate=True, output_logits=True)
        expected = model(result.sequences[:, :-1], logits_to_keep=NEW_TOKENS).logits[0]
        return error_of(expected, torch.cat(result.logits))

    start, facts = time.perf_counter(), {}
    if way == "static":
        model.generation_config.cache_implementation = "static"
    elif way == "ours":
        tune_options["quality"] = _admitting(bits) if bits else None
        fast = ait.optimize(
            model, samples, inference_function=lambda ids: generate(model, ids, max_new_tokens=16), **tune_options
        )
    elif way == "loaded":
        fast, since = _loaded(model, path, facts)
        _first_answer(call, since, facts)
    contestant = ready(call, start, error, None if fast is model else fast, 1)
    contestant.facts |= facts
    if way == "ours":
        contestant.extras["save"] = lambda: timed(lambda: ait.save(fast, path))
        cache = generate(fast, prompt, return_dict_in_generate=True).past_key_values
        contestant.facts["bytes_read"] = bytes_read(model, cache, NEW_TOKENS)
    return contestant
