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
AGAIN = "AITune, five more times"
EXACT, FEWER_STEPS, NO_LOOKUP = "AITune, exact", "AITune, exact, with steps:", "AITune, without prompt lookup"
BY_BLOCKS, SHALLOW, DEEP = "AITune, block by block", "4 blocks", "48 blocks"


def _entries(model: str, batch: int, device: str) -> Callable[..., Entry]:
    def entry(name: str, builder: str, stage: int, extras: tuple[str, ...] = (), **arguments: Any) -> Entry:
        arguments |= {"model": model, "batch": batch, "device": device}
        return Entry(f"{model}, batch {batch}", name, f"forward:{builder}", arguments, stage, extras)

    return entry


def gpu(folder: Path) -> list[Entry]:
    """The six cases. A tuning of ten seconds has the host alone, since it would spend them waiting for the others.

    AITune and `max-autotune` both measure as they build, so they build apart, on a host as busy.
    """
    cases = list(itertools.product(("ResNet-50", "BERT-base", "ViT-B/16"), (1, 32)))
    tuning, loading, autotuning = range(len(cases) + 1, len(cases) + 4)
    entries = []
    for index, (model, batch) in enumerate(cases):
        entry, path = _entries(model, batch, "cuda"), f"{folder}/{index}.ait"
        entries += [
            entry(EAGER, "eager", 0, ("flops",)),
            entry(QUICK, "optimized", 1 + index, time_budget_s=10),
            entry(OURS, "optimized", tuning, ("kernels",), save_to=path),
            entry(LOADED, "loaded", loading, path=path),
            entry(COMPILED[0], "compiled", tuning, mode=None),
            entry(COMPILED[1], "compiled", autotuning, mode="reduce-overhead"),
            entry(FP16_COMPILED[0], "compiled", autotuning, ("kernels",), mode="reduce-overhead", half=True),
            entry(FP16_COMPILED[1], "compiled", autotuning, mode="max-autotune", half=True),
        ]
    return entries


def against_fp16(folder: Path) -> list[Entry]:
    """The six cases with only their strongest peer, which leaves its builds a quiet host."""
    return [entry for entry in gpu(folder) if entry.name in (OURS, FP16_COMPILED[0])]


def aftermath(folder: Path) -> list[Entry]:
    """The memory that tuning leaves held, on the three larger cases; and the last of them, tuned again and again."""
    entries = []
    for model in ("ResNet-50", "BERT-base", "ViT-B/16"):
        entry, path = _entries(model, 32, "cuda"), folder / f"aftermath-{len(entries)}"
        entries += [
            entry(EAGER, "eager", 0),
            entry(OURS, "optimized", 0, save_to=f"{path}.ait", cache=f"{path}-cache"),
            entry(LOADED, "loaded", 1, path=f"{path}.ait"),
        ]
    return [*entries, entry(AGAIN, "retuned", 1, ("repeats",), cache=f"{path}-cache")]


def families(folder: Path) -> list[Entry]:
    """Architectures that the rewrites were not written on."""
    entries = []
    for model, batch in (("MobileNetV2", 32), ("ConvNeXt-T backbone", 4), ("Whisper-base encoder", 4), ("U-Net", 8)):
        entry = _entries(model, batch, "cuda")
        entries += [
            entry(EAGER, "eager", 0),
            entry(OURS, "optimized", 0, ("kernels",)),
            entry(FP16_COMPILED[0], "compiled", 0, ("kernels",), mode="reduce-overhead", half=True),
        ]
    return entries


def choice(folder: Path) -> list[Entry]:
    """One model, tuned again and again."""
    entry = _entries("pretrained MiniLM, 16 tokens", 1, "cpu")
    cache = str(folder / "cache")
    return [entry(OURS, "optimized", 0, cache=cache), entry(AGAIN, "retuned", 1, ("repeats",), cache=cache)]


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
            entry(OURS, "optimized", 0),
            entry(EAGER, "eager", 1),
            entry(CPU_PEERS[1], "compiled", 1, mode=None),
            entry(CPU_PEERS[2], "compiled", 1, mode=None, freezing=True),
            entry(CPU_PEERS[3], "onnx_runtime", 1),
            entry(CPU_PEERS[4], "openvino", 1),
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


_ON_A_GPU = (gpu, against_fp16, aftermath, families, generation, speech, quantized, workloads)
SUITES = {suite.__name__: suite for suite in (*_ON_A_GPU, cpu, quality, choice, costs, blocks)}
NEEDS_NO_GPU = ("cpu", "quality", "choice", "costs", "blocks")
