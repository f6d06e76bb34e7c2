"""How the block-wise build grows with a model's depth, and what serves a deep model after a short tuning."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import aitune.torch as ait
from aitune.plugin import Blockwise
from aitune.torch.backend import TorchInductorAotBackend
from aitune.torch.tune_strategy import OneBackendStrategy
from benchmarks.arena import Entry
from benchmarks.forward import error_of, winner_at
from benchmarks.suites import BY_BLOCKS, DEEP, EAGER, OURS, SHALLOW
from benchmarks.worker import Contestant
from benchmarks.workloads import ready

SHORT_BUDGET_S = 60
QWEN = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 32}
TOKENS = 32


def suite(folder: Path) -> list[Entry]:
    """A host's first compilation also prepares a header that later ones reuse, so the first build does not count."""

    def entry(case: str, name: str, way: str, layers: int, **options: Any) -> Entry:
        return Entry(case, name, "blocks:qwen", {"way": way, "layers": layers, **options})

    return [
        entry(SHALLOW, f"{BY_BLOCKS}, warming the host", "blocks", 4),
        entry(SHALLOW, BY_BLOCKS, "blocks", 4),
        entry(SHALLOW, EAGER, "eager", 4),
        entry(DEEP, BY_BLOCKS, "blocks", 48),
        entry(DEEP, OURS, "ours", 48, time_budget_s=SHORT_BUDGET_S),
        entry(DEEP, EAGER, "eager", 48),
    ]


def qwen(way: str, layers: int, **options: Any) -> Contestant:
    torch.manual_seed(0)
    config = hf.Qwen3Config(num_hidden_layers=layers, num_key_value_heads=2, use_cache=False, **QWEN)
    model = hf.Qwen3Model(config).eval()
    samples, ids = torch.randint(config.vocab_size, (4, TOKENS)), torch.randint(config.vocab_size, (1, TOKENS))
    if way == "blocks":
        backend = Blockwise(TorchInductorAotBackend())
        options["strategy"] = OneBackendStrategy(backend).enable_performance_validation(False)
    expected, start = model(ids), time.perf_counter()
    fast = model if way == "eager" else ait.optimize(model, samples, **options)
    tuned = None if way == "eager" else fast
    contestant = ready(lambda: fast(ids), start, lambda: error_of(expected, fast(ids)), tuned, 1)
    if way == "blocks":  # without the checks and timings, which are calls of the model
        contestant.facts["candidate_s"] = winner_at(ait.get_report(fast), 1).build_seconds
    return contestant
