"""Whole workloads, called as their users call them: a diffusion pipeline and a stream of sentences."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import aitune.torch as ait
from benchmarks.arena import Entry
from benchmarks.forward import error_of, kernels
from benchmarks.worker import Contestant, timed

OURS, FP8, EAGER = "AITune", "AITune, fp8 admitted", "eager"
DIFFUSION = "DiT-XL/2 at 512 px, bf16, 4 images, 20 steps"
STREAM = "BERT-base, 1,000 batches of mixed length"

DEVICE = "cuda"
DIT = {"sample_size": 64, "out_channels": 8}  # the defaults are DiT-XL/2's
VAE = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
IMAGES, STEPS, FP8_TOLERANCE = 4, 20, 0.1
BERT: dict[str, int] = {}
BATCHES, BATCH_SIZES, LENGTHS = 1000, (4, 8, 16), (8, 128)


def suite(folder: Path) -> list[Entry]:
    """All build side by side."""
    return [
        Entry(DIFFUSION, OURS, "workloads:diffusion", {"way": "ours"}, extras=("kernels",)),
        Entry(DIFFUSION, FP8, "workloads:diffusion", {"way": "ours", "tolerance": FP8_TOLERANCE}, extras=("kernels",)),
        Entry(DIFFUSION, EAGER, "workloads:diffusion", {"way": "eager"}),
        Entry(DIFFUSION, "torch.compile", "workloads:diffusion", {"way": "default"}),
        Entry(DIFFUSION, "torch.compile, reduce-overhead", "workloads:diffusion", {"way": "reduce-overhead"}),
        Entry(STREAM, OURS, "workloads:stream", {"way": "ours"}),
        Entry(STREAM, "fp16, torch.compile(dynamic=True)", "workloads:stream", {"way": "dynamic"}),
    ]


def ready(call: Callable[[], Any], start: float, error: Callable[[], float], tuned: Any, repeats: int) -> Contestant:
    """Warm `call` up. With `tuned`, the facts say what won, and how the calls so far were served."""
    first = timed(call)
    for _ in range(repeats):  # CUDA graph trees record on the third call
        timed(call)
    facts: dict[str, Any] = {"build_s": time.perf_counter() - start, "first_call_s": first, "error": error()}
    if tuned is not None:
        report = ait.get_report(tuned)
        print(report)
        facts["winners"] = {module.name: [t.candidate for t in graph.selected] for module, graph in report.graphs()}
        facts["notes"] = {module.name: [t.notes for t in graph.selected] for module, graph in report.graphs()}
        facts["tuning_s"], facts["phases"] = report.seconds, _phases(report)
        facts["stats"] = ait.stats(tuned)
    return Contestant(call, facts, {"kernels": lambda: kernels(call)})


def _phases(report: Any) -> dict[str, dict[str, float]]:
    """Where the tuning's seconds went. Compile jobs overlap."""
    spent = {"all modules": report.phases}
    spent |= {f"{module.name} {g.name}: {t.candidate}": t.seconds for module, g in report.graphs() for t in g.trials}
    return {name: {phase: round(s, 1) for phase, s in own.items()} for name, own in spent.items() if own}


def diffusion(way: str, **tune_options: Any) -> Contestant:
    import diffusers

    torch.manual_seed(0)
    with torch.device(DEVICE):
        denoiser = diffusers.DiTTransformer2DModel(**DIT)
        levels = len(VAE["block_out_channels"])  # type: ignore[arg-type]
        vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * levels, up_block_types=("UpDecoderBlock2D",) * levels, **VAE
        )
    pipe = diffusers.DiTPipeline(denoiser.eval(), vae.eval(), diffusers.DDIMScheduler()).to(DEVICE, torch.bfloat16)
    pipe.set_progress_bar_config(disable=True)

    def draw(labels: torch.Tensor) -> torch.Tensor:
        generator = torch.Generator(DEVICE).manual_seed(0)
        images: torch.Tensor = pipe(labels.tolist(), generator=generator, num_inference_steps=STEPS, output_type="pt")[
            0
        ]
        return images

    samples, labels = torch.randint(1000, (2, IMAGES))
    expected, start = draw(labels), time.perf_counter()
    if way == "ours":
        ait.optimize(pipe, samples, inference_function=draw, batch_sizes=[IMAGES], **tune_options)
    elif way != "eager":
        pipe.transformer = torch.compile(pipe.transformer, mode=way)
    return ready(
        lambda: draw(labels), start, lambda: error_of(expected, draw(labels)), pipe if way == "ours" else None, 0
    )


def _batches(count: int, seed: int) -> list[dict[str, torch.Tensor]]:
    """Each is padded to its longest sentence, as a tokenizer leaves it."""
    rng, batches = random.Random(seed), []
    for _ in range(count):
        longest = rng.randint(*LENGTHS)
        lengths = [longest, *(rng.randint(longest // 2, longest) for _ in range(rng.choice(BATCH_SIZES) - 1))]
        mask = (torch.arange(longest) < torch.tensor(lengths)[:, None]).long()
        ids = torch.randint(1000, 30000, mask.shape) * mask
        batches.append({"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE)})
    return batches


def stream(way: str, **tune_options: Any) -> Contestant:
    """One call is the whole stream. `first_call_s` is the first pass, in which every shape is new."""
    import transformers as hf

    torch.manual_seed(0)
    model = hf.BertModel(hf.BertConfig(**BERT)).eval().to(DEVICE)
    samples, batches = _batches(16, seed=0), _batches(BATCHES, seed=1)
    expected, start = [model(**batch) for batch in batches[:8]], time.perf_counter()
    if way == "ours":
        fast = ait.optimize(model, [hf.BatchEncoding(batch) for batch in samples], **tune_options)
    else:
        fast = torch.compile(model.half(), dynamic=True)
        fast(**samples[0])

    def call() -> None:
        for batch in batches:
            fast(**batch)

    def error() -> float:
        return max(error_of(answer, fast(**batch)) for answer, batch in zip(expected, batches, strict=False))

    contestant = ready(call, start, error, fast if way == "ours" else None, 0)
    contestant.facts["shapes"] = len({batch["input_ids"].shape for batch in batches})
    return contestant
