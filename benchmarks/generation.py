"""`generate` on one model. It is tuned once, for the first case, and the other cases load that checkpoint."""

from __future__ import annotations

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import aitune.torch as ait
from benchmarks.arena import Entry
from benchmarks.forward import error_of
from benchmarks.worker import Contestant
from benchmarks.workloads import EAGER, OURS, ready

STATIC, IN_TURN = "static cache, compiled by transformers", "the same calls to AITune, in turn"
DEVICE, NEW_TOKENS = "cuda", 64
LLAMA = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 16384,
}
SAMPLING = {"do_sample": True, "top_p": 0.9, "top_k": 50, "temperature": 0.7, "repetition_penalty": 1.1}
CASES: dict[str, dict[str, Any]] = {
    "batch 1, 32-token prompt": {},
    "batch 1, sampling": {"sampling": True},
    "batch 1, 4,096-token prompt": {"length": 4096},
    "batch 32, 512-token prompts": {"batch": 32, "length": 512},
}
THREADS = "16 threads, 32-token prompts"


def suite(folder: Path) -> list[Entry]:
    """The peers are built before tuning starts to measure."""

    def entry(case: str, name: str, way: str, **arguments: Any) -> Entry:
        arguments |= {"way": way, "path": str(folder / "generation.ait")}
        return Entry(case, name, "generation:llama", arguments, 1 if way == "loaded" else 0)

    entries = []
    for case, arguments in CASES.items():
        entries += [entry(case, OURS, "loaded" if entries else "ours", **arguments)]
        entries += [entry(case, STATIC, "static", **arguments)]
    entries.insert(2, entry(entries[0].case, EAGER, "eager"))
    return [*entries, entry(THREADS, OURS, "loaded", calls=16, threads=16), entry(THREADS, IN_TURN, "loaded", calls=16)]


def llama(
    way: str,
    path: str,
    batch: int = 1,
    length: int = 32,
    sampling: bool = False,
    calls: int = 1,
    threads: int = 0,
    **tune_options: Any,
) -> Contestant:
    import transformers as hf

    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**LLAMA), dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    if way == "static":
        model.generation_config.cache_implementation = "static"
    samples = torch.randint(3, model.config.vocab_size, (2, 32), device=DEVICE)
    prompts = torch.randint(3, model.config.vocab_size, (calls, batch, length), device=DEVICE)

    def generate(target: Any, ids: torch.Tensor, **options: Any) -> Any:
        options |= SAMPLING if sampling else {"do_sample": False}
        return target.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, **options)

    start, fast = time.perf_counter(), model
    if way == "ours":
        fast = ait.optimize(model, samples, inference_function=functools.partial(generate, model), **tune_options)
    elif way == "loaded":
        fast = ait.load(model, path)
    answer = functools.partial(generate, fast)
    answer(prompts[0])  # CUDA graphs are captured only before other threads start

    def call() -> list[Any]:
        if not threads:
            return list(map(answer, prompts))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(answer, prompts))

    def error() -> float:
        """One caller's logits against one eager pass over the tokens that it chose."""
        result = answer(prompts[0], return_dict_in_generate=True, output_logits=True)
        expected = model(result.sequences[:1, :-1], logits_to_keep=NEW_TOKENS).logits[0]
        return error_of(expected, torch.stack([logits[0] for logits in result.logits]))

    contestant = ready(call, start, error, fast if way == "ours" else None, 1)
    if way == "ours":
        ait.save(fast, path)
    elif way == "loaded":
        contestant.facts["stats"] = ait.stats(fast)
    return contestant
