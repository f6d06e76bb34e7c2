"""Each target's figure, from the suites' results."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.floor import floor_ms
from benchmarks.suites import (
    AGAIN,
    AGREEMENT,
    BY_BLOCKS,
    COMPILED,
    CPU_PEERS,
    DEEP,
    EAGER,
    EXACT,
    FP16_COMPILED,
    LOADED,
    NO_LOOKUP,
    OURS,
    QUICK,
    SHALLOW,
    UNCHECKED,
)

Case = dict[str, dict[str, Any]]


@dataclass
class Row:
    what: str
    measured: float | None
    must: float
    aim: float | None = None
    at_most: bool = False
    unit: str = "×"

    def _reaches(self, goal: float) -> bool:
        assert self.measured is not None
        return self.measured <= goal if self.at_most else self.measured >= goal

    @property
    def figure(self) -> str:
        return "" if self.measured is None else f"{self.measured:.2f}{self.unit}"

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        if not self._reaches(self.must):
            return "MISSED"
        return "aim met" if self.aim and self._reaches(self.aim) else "met"


def best(case: Case, names: Iterable[str]) -> float:
    """The milliseconds of the fastest of `names` that built."""
    return min(case[name]["ms"] for name in names if "ms" in case.get(name, ()))


def gains(cases: dict[str, Case], peers: Iterable[str], ours: str = OURS) -> list[float]:
    return [best(case, peers) / case[ours]["ms"] for case in cases.values()]


def peers_of(case: Case) -> list[str]:
    return [name for name in case if name != EAGER and not name.startswith(OURS)]


def _ratios(cases: dict[str, Case], figure: str, ours: str, peer: str) -> list[float]:
    return [case[ours][figure] / case[peer][figure] for case in cases.values() if figure in case[peer]]


def _own_mb(case: Case, name: str) -> float:
    """Without the CUDA context and libraries, which the eager process holds too."""
    return case[name]["held_mb"] - (case[EAGER]["held_mb"] - case[EAGER]["torch_held_mb"])


def _gpu(cases: dict[str, Case]) -> Iterator[Row]:
    mean, strongest = statistics.geometric_mean, gains(cases, FP16_COMPILED)
    yield Row("Six GPU cases against fp16 `torch.compile`", mean(strongest), 1.5, 2)
    yield Row("The worst of them against it", min(strongest), 1)
    yield Row("Six GPU cases against eager", mean(gains(cases, [EAGER])), 7)
    yield Row("Six GPU cases against `torch.compile`", mean(gains(cases, COMPILED)), 3.8, 5)
    yield Row("Six GPU cases against eager, with `time_budget_s=10`", mean(gains(cases, [EAGER], QUICK)), 4, 5.5)
    building = _ratios(cases, "build_s", OURS, FP16_COMPILED[1])
    yield Row("Time to tune, against the fp16 `max-autotune` build (the worst case)", max(building), 1, 0.3, True)
    loading = _ratios(cases, "first_answer_s", LOADED, COMPILED[0])
    yield Row("From `ait.load` to an answer, against a cold `torch.compile` (the worst)", max(loading), 0.2, 0.05, True)
    held = [_own_mb(case, OURS) / _own_mb(case, LOADED) for case in cases.values()]
    yield Row("GPU memory held after tuning, against the winner loaded alone (the worst)", max(held), 1.1, None, True)
    yield from _choice(cases, "GPU")
    checks = [case[UNCHECKED]["checks"] for case in cases.values()]
    cost = mean(ms["defaults"] / ms["no guard"] for ms in checks)
    yield Row("Six GPU cases with `guard_non_finite`, against without", cost, 1.03, None, True)


def _choice(cases: dict[str, Case], device: str = "CPU") -> Iterator[Row]:
    for runs in (case[AGAIN].get("repeats") for case in cases.values() if AGAIN in case):
        if not runs:
            yield Row(f"Five {device} tunings: the winner, and the reported speed-up", None, 1.1, None, True)
            continue
        names = set.intersection(*(set(run["latencies"]) for run in runs))
        typical = {name: statistics.median(run["latencies"][name] for run in runs) for name in names}
        regret = max(typical[run["winner"]] / min(typical.values()) for run in runs)
        yield Row(
            f"Five {device} tunings: the winner's latency against the best candidate's (the worst)",
            regret,
            1.03,
            None,
            True,
        )
        drift = [run["reported_speedup"] / run["timed_speedup"] for run in runs]
        worst = max(max(ratio, 1 / ratio) for ratio in drift)
        yield Row(
            f"Five {device} tunings: reported and independent speed-up, larger over smaller", worst, 1.1, None, True
        )


def _gain_in(cases: dict[str, Case], title: str) -> float | None:
    """Against eager only where the case has no other peer."""
    case = cases.get(title, {})
    peers = [name for name in peers_of(case) or case.keys() & {EAGER} if "ms" in case[name]]
    return best(case, peers) / case[OURS]["ms"] if peers and "ms" in case[OURS] else None


def _speech(cases: dict[str, Case]) -> Iterator[Row]:
    one, many = (_gain_in(cases, title) for title in cases)
    yield Row("Whisper against transformers' compiled static cache", one, 2.43)
    yield Row("The same, with 16 clips", many, 1.4)


def _generation(cases: dict[str, Case]) -> Iterator[Row]:
    gain = functools.partial(_gain_in, cases)
    yield Row("Generation against transformers' compiled static cache", gain("batch 1, 32-token prompt"), 2.5, 3.2)
    yield Row("The same, sampling", gain("batch 1, sampling"), 2.5, 3.2)
    yield Row("The same, with a 4,096-token prompt", gain("batch 1, 4,096-token prompt"), 2, 3)
    yield Row("The same, with 32 prompts of 512 tokens", gain("batch 32, 512-token prompts"), 2, 3)
    yield Row("The same, for a vision-language model", gain("LLaVA 1.5 B, one picture"), 1.5, 2.5)
    yield Row("`generate` with 4 beams, against eager", gain("4 beams"), 3, 6)
    yield Row("`generate` on a hybrid model, against eager", gain("LFM2 1.2 B, a hybrid"), 3, 6)
    yield Row("`generate` from 16 threads, against the same calls in turn", gain("16 threads, 32-token prompts"), 5, 10)


def _workloads(cases: dict[str, Case]) -> Iterator[Row]:
    diffusion, stream = cases.values()

    def gain(case: Case, ours: str = OURS) -> float | None:
        return best(case, peers_of(case)) / case[ours]["ms"] if "ms" in case[ours] else None

    yield Row("A diffusion pipeline against `torch.compile` on its denoiser", gain(diffusion), 1, 1.5)
    yield Row("The same, with a tolerance that admits fp8", gain(diffusion, "AITune, fp8 admitted"), 1.2, 1.5)
    yield Row("BERT on mixed lengths seen before, against fp16 `torch.compile(dynamic=True)`", gain(stream), 1.5)


def _cpu(cases: dict[str, Case]) -> Iterator[Row]:
    yield Row("Three CPU cases against the best peer of each (the worst)", min(gains(cases, CPU_PEERS)), 0.95, 1.1)


def _quality(cases: dict[str, Case]) -> Iterator[Row]:
    """A peer in fp32 holds the agreement too, so it is the one to beat where no int8 does."""
    for title, case in cases.items():
        model = title.partition(",")[0]
        holding = [name for name in peers_of(case) if case[name].get("agreement", 0) >= AGREEMENT]
        gain = best(case, holding) / case[OURS]["ms"] if holding and "ms" in case[OURS] else None
        yield Row(f"{model} at 99% agreement, against the fastest hand-made model that holds it", gain, 0.97, 1.15)
        changed = (1 - case[OURS]["agreement"]) / (1 - AGREEMENT) if "agreement" in case[OURS] else None
        yield Row(f"{model}: labels that changed on unseen samples, against the budget", changed, 1, None, True)


def _step_reuse(model: str, cases: dict[str, Case]) -> Iterator[Row]:
    (case,) = cases.values()
    holds = statistics.fmean(case[OURS]["psnr"]) >= case[OURS]["quality"]["at_least"]
    gain = case[EXACT]["ms"] / case[OURS]["ms"] if holds else 0.0
    yield Row(f"{model} on unseen seeds, against our exact winner", gain, 2, 3.5)


def _quantized(cases: dict[str, Case]) -> Iterator[Row]:
    (case,) = cases.values()
    for name in sorted(case.keys() - {OURS}):
        gain = case[OURS]["ms"] / case[name]["ms"] if "ms" in case[name] and "ms" in case[OURS] else None
        yield Row(f"Qwen3 8 B with {name.partition(', ')[2]}, against our own bf16", gain, 1.5, 2.5)


def _prompt_lookup(cases: dict[str, Case]) -> Iterator[Row]:
    copying, free = (case[NO_LOOKUP]["ms"] / case[OURS]["ms"] for case in cases.values())
    yield Row("Prompt lookup against generation without it, copying from the prompt", copying, 1.5, 2.4)
    yield Row("The same on free text", free, 0.97, 1)


def _costs(cases: dict[str, Case]) -> Iterator[Row]:
    call, importing, small, large = cases.values()
    overhead = call[OURS]["ms"] / call[EAGER]["ms"]
    yield Row("`Linear(100, 10)` through the wrapper, against the bare call", overhead, 1.7, 1.3, True)
    start = importing[OURS]["ms"] / importing["torch"]["ms"]
    yield Row("`import torch, aitune.torch` against `import torch`", start, 1.25, 1.05, True)
    for step in ("save", "load"):
        yield Row(f"Peak memory to {step} 4 GB, against the model's size", large[step]["memory_ratio"], 1.3, None, True)
        growth = large[step]["seconds"] / small[step]["seconds"] / 10
        yield Row(f"Seconds a megabyte to {step} 4 GB, against 400 MB", growth, 1.25, None, True)


def _first_pass(cases: dict[str, Any], device: str) -> Iterator[Row]:
    for when, runs in (("tuning", cases.values()), ("`ait.load`", [case["loaded"] for case in cases.values()])):
        worst = max(run["first_s"] / run["second_s"] for run in runs)
        yield Row(f"Fresh text on a {device} after {when}: first pass over second (the worst)", worst, 1.15, 1.03, True)


def _traffic_cpu(cases: dict[str, Any]) -> Iterator[Row]:
    yield from _first_pass(cases, "CPU")
    for use, case in cases.items():
        gain = case["eager_s"] / case["first_s"]
        yield Row(f"Fresh text, on a CPU from the first request, against eager ({use})", gain, 1, 1.3)
    claims = [case[host] for case in cases.values() for host in ("idle", "busy") if host in case]
    ratios = [claim["reported"] / claim["measured"] for claim in claims if claim["reliable"]]
    worst = max((max(ratio, 1 / ratio) for ratio in ratios), default=None)
    yield Row("`report.speedup`, if reliable, and an independent timing: larger over smaller", worst, 1.15, 1.05, True)


def _traffic_gpu(cases: dict[str, Any]) -> Iterator[Row]:
    yield from _first_pass(cases, "GPU")
    (case,) = (case["all_cores"] for case in cases.values())
    yield Row("BERT from 16 threads, against the same calls in turn", case["in_turn_s"] / case["threads_s"], 0.9, 1)
    yield Row("The same through `ait.batched`", case["in_turn_s"] / case["batched_s"], 4, 8)


def _serving(device: str, must: float, aim: float, cases: dict[str, Case]) -> Iterator[Row]:
    gain = min(case["aitune serve"]["speedup"] for case in cases.values())
    yield Row(f"`aitune serve` on a {device}, 32 clients, against a plain FastAPI route", gain, must, aim)


def _blocks(cases: dict[str, Case]) -> Iterator[Row]:
    deep, ours = cases[DEEP], cases[DEEP][OURS]
    growth = deep[BY_BLOCKS]["candidate_s"] / cases[SHALLOW][BY_BLOCKS]["candidate_s"]
    yield Row("The block-wise build on a CPU: 48 blocks against 4", growth, 1.5, None, True)
    serves = any("block by block" in winner for winners in ours["winners"].values() for winner in winners)
    gain = deep[EAGER]["ms"] / ours["ms"] if serves else 0.0
    yield Row("48 blocks, served block by block after a minute's tuning, against eager", gain, 1)


def _large(cases: dict[str, Case]) -> Iterator[Row]:
    steps = []
    for title, case in cases.items():
        ours, eager, loaded = (case.get(name, {}) for name in (OURS, EAGER, LOADED))

        def ratio(top: dict[str, Any], bottom: dict[str, Any], figure: str) -> float | None:
            return top[figure] / bottom[figure] if figure in top and figure in bottom else None

        if peers := [case[name] for name in peers_of(case) if "step_ms" in case[name]]:
            fastest = min(peers, key=lambda peer: peer["step_ms"])
            steps.append(ratio(fastest, ours, "step_ms"))
            yield Row(f"{title}: a denoising step against the best compile", steps[-1], 1, 1.25)
        yield Row(f"{title}: tuning", ours.get("tuning_s"), 120, 45, True, " s")
        yield Row(f"{title}: from the loaded weights to an answer", loaded.get("first_answer_s"), 15, 3, True, " s")
        yield Row(f"{title}: peak memory while tuning, against eager", ratio(ours, eager, "peak_mb"), 1.3, 1.1, True)
        yield Row(f"{title}: memory held, against eager", ratio(ours, eager, "held_mb"), 1.1, 1.02, True)
    if len(measured := [step for step in steps if step]) > 1:
        yield Row("All denoisers against the best compile", statistics.geometric_mean(measured), 1.05, 1.25)


def _floor(results: dict[str, Any]) -> Iterator[Row]:
    ours = results["cases"].get("Qwen3 8 B, batch 1", {}).get(OURS, {})
    floor = floor_ms(results, ours)
    yield Row("Qwen3 8 B: reading its weights once a token, against `generate`", floor and floor / ours["ms"], 0.8, 0.9)


def rows(results: dict[str, dict[str, Any]]) -> list[Row]:
    readers: dict[str, Callable[[Any], Iterator[Row]]] = {
        "gpu": _gpu,
        "generation": _generation,
        "speech": _speech,
        "prompt_lookup": _prompt_lookup,
        "workloads": _workloads,
        "cpu": _cpu,
        "quality": _quality,
        "step_reuse": functools.partial(_step_reuse, "A pretrained DDPM at 40 dB"),
        "trained_dit": functools.partial(_step_reuse, "A trained DiT at 30 dB"),
        "quantized": _quantized,
        "traffic_cpu": _traffic_cpu,
        "traffic_gpu": _traffic_gpu,
        "serving_cpu": functools.partial(_serving, "CPU", 2, 3),
        "serving_cuda": functools.partial(_serving, "GPU", 10, 30),
        "choice": _choice,
        "costs": _costs,
        "blocks": _blocks,
        "large": _large,
    }
    found = [row for suite, read in readers.items() if suite in results for row in read(results[suite]["cases"])]
    return [*found, *_floor(results["generation"])] if "generation" in results else found
