"""Who competes on which case."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.arena import Entry

OURS, QUICK, LOADED, EAGER = "AITune", "AITune in 10 s", "AITune, loaded", "eager"
COMPILED = ("torch.compile", "torch.compile, reduce-overhead")
FP16_COMPILED = ("fp16, reduce-overhead", "fp16, max-autotune")
CPU_PEERS = (EAGER, COMPILED[0], "torch.compile, freezing", "ONNX Runtime", "OpenVINO")
AGREEMENT = 0.99
AGAIN, UNCHECKED = "AITune, five more times", "AITune, with and without its checks"
EXACT, FEWER_STEPS, NO_LOOKUP = "AITune, exact", "AITune, exact, with steps:", "AITune, without prompt lookup"
BY_BLOCKS, SHALLOW, DEEP = "AITune, block by block", "4 blocks", "48 blocks"


def _entries(model: str, batch: int, device: str) -> Callable[..., Entry]:
    def entry(name: str, builder: str, stage: int, extras: tuple[str, ...] = (), **arguments: Any) -> Entry:
        arguments |= {"model": model, "batch": batch, "device": device}
        return Entry(f"{model}, batch {batch}", name, builder, arguments, stage, extras)

    return entry


def gpu(folder: Path) -> list[Entry]:
    """The six cases. A tuning of ten seconds has the host alone, since it would spend them waiting for the others.

    AITune, `cudnn.benchmark` and `max-autotune` all measure as they build, so they build apart.
    """
    cases = list(itertools.product(("ResNet-50", "BERT-base", "ViT-B/16"), (1, 32)))
    tuning, loading, compiling, autotuning = range(len(cases) + 1, len(cases) + 5)
    entries = []
    for index, (model, batch) in enumerate(cases):
        entry, path, cache = _entries(model, batch, "cuda"), f"{folder}/{index}.ait", f"{folder}/{index}-cache"
        entries += [
            entry(EAGER, "forward:eager", 0, ("flops",)),
            entry(QUICK, "forward:optimized", 1 + index, time_budget_s=10),
            entry(OURS, "forward:optimized", tuning, ("kernels",), save_to=path, cache=cache),
            entry(LOADED, "forward:loaded", loading, path=path),
            entry(UNCHECKED, "guards:with_and_without", autotuning, ("checks",), path=path),
            entry(COMPILED[0], "forward:compiled", compiling, mode=None),
            entry(COMPILED[1], "forward:compiled", compiling, mode="reduce-overhead"),
            entry(FP16_COMPILED[0], "forward:compiled", compiling, mode="reduce-overhead", half=True),
            entry(FP16_COMPILED[1], "forward:compiled", autotuning, mode="max-autotune", half=True),
        ]
    return [*entries, entry(AGAIN, "forward:retuned", autotuning, ("repeats",), cache=cache)]


def families(folder: Path) -> list[Entry]:
    """Architectures that the rewrites were not written on."""
    entries = []
    for model, batch in (("MobileNetV2", 32), ("ConvNeXt-T backbone", 4), ("Whisper-base encoder", 4), ("U-Net", 8)):
        entry = _entries(model, batch, "cuda")
        entries += [
            entry(EAGER, "forward:eager", 0),
            entry(OURS, "forward:optimized", 0, ("kernels",)),
            entry(FP16_COMPILED[0], "forward:compiled", 0, ("kernels",), mode="reduce-overhead", half=True),
        ]
    return entries


def choice(folder: Path) -> list[Entry]:
    """One model, tuned again and again."""
    entry = _entries("pretrained MiniLM, 16 tokens", 1, "cpu")
    cache = str(folder / "cache")
    return [
        entry(OURS, "forward:optimized", 0, cache=cache),
        entry(AGAIN, "forward:retuned", 1, ("repeats",), cache=cache),
    ]


def cpu(folder: Path) -> list[Entry]:
    """Pretrained models, on shapes that have different winners."""
    entries = []
    for model, batch in (
        ("pretrained MiniLM, 16 tokens", 1),
        ("pretrained MiniLM, 64 tokens", 16),
        ("pretrained ResNet-50", 1),
    ):
        entry = _entries(model, batch, "cpu")
        entries += [
            entry(OURS, "forward:optimized", 0),
            entry(EAGER, "forward:eager", 1),
            entry(CPU_PEERS[1], "forward:compiled", 1, mode=None),
            entry(CPU_PEERS[2], "forward:compiled", 1, mode=None, freezing=True),
            entry(CPU_PEERS[3], "forward:onnx_runtime", 1),
            entry(CPU_PEERS[4], "forward:openvino", 1),
        ]
    return entries


def costs(folder: Path) -> list[Entry]:
    """What AITune itself costs: a call, the import, and saving and loading."""
    entries = [Entry("Linear(100, 10)", name, "costs:call", {"wrapped": name == OURS}) for name in (EAGER, OURS)]
    entries += [Entry("import", name, "costs:importing", {"ours": name == OURS}) for name in ("torch", OURS)]
    for stage, megabytes in enumerate((400, 4000)):
        for step, name in enumerate(("save", "load")):
            arguments = {"megabytes": megabytes, "folder": str(folder / str(megabytes))}
            entries.append(Entry(f"{megabytes} MB", name, f"costs:{name}", arguments, 1 + 2 * stage + step))
    return entries


def workloads(folder: Path) -> list[Entry]:
    from benchmarks.workloads import suite

    return suite(folder)


def quality(folder: Path) -> list[Entry]:
    from benchmarks.quality import suite

    return suite(folder)


def generation(folder: Path) -> list[Entry]:
    from benchmarks.generation import suite

    return suite(folder)


def speech(folder: Path) -> list[Entry]:
    from benchmarks.generation import speech_suite

    return speech_suite(folder)


def quantized(folder: Path) -> list[Entry]:
    from benchmarks.generation import quantized_suite

    return quantized_suite(folder)


def blocks(folder: Path) -> list[Entry]:
    from benchmarks.blocks import suite

    return suite(folder)


_ON_A_GPU = (gpu, families, generation, speech, quantized, workloads)
SUITES = {suite.__name__: suite for suite in (*_ON_A_GPU, cpu, quality, choice, costs, blocks)}
NEEDS_NO_GPU = ("cpu", "quality", "choice", "costs", "blocks")
