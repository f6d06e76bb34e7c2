"""Fresh text and many callers, at the defaults: the first pass against later ones, threads, and the report's word."""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers as hf

import aitune.torch as ait
from benchmarks.forward import error_of
from benchmarks.results_file import RESULTS, read_cases, write_results
from benchmarks.texts import USES, Use
from benchmarks.worker import timed

THREADS, SENTENCES = 16, 512


def _pass_s(call: Callable[[Any], Any], inputs: Sequence[Any]) -> float:
    return timed(lambda: [call(item) is None for item in inputs])


def _in_threads_s(call: Callable[[Any], Any], inputs: Sequence[Any]) -> float:
    with ThreadPoolExecutor(THREADS) as pool:
        shares = [inputs[start::THREADS] for start in range(THREADS)]
        return timed(lambda: list(pool.map(torch.no_grad()(functools.partial(_call_each, call)), shares)))


def _call_each(call: Callable[[Any], Any], inputs: Sequence[Any]) -> None:
    for item in inputs:
        call(item)


def _passes(call: Callable[[Any], Any], inputs: Sequence[Any], tuned: Any) -> dict[str, Any]:
    first = _pass_s(call, inputs)
    return {"first_s": first, "stats": ait.stats(tuned), "second_s": _pass_s(call, inputs)}


def _speedup(tuned: Callable[[Any], Any], eager: Callable[[Any], Any], inputs: Sequence[Any]) -> float:
    """In turns of a tenth of the inputs, with no code of the tuner's."""
    parts = [inputs[start::10] for start in range(10)]
    seconds = [(_pass_s(eager, part), _pass_s(tuned, part)) for part in parts]
    return sum(slow for slow, _ in seconds) / sum(fast for _, fast in seconds)


def _tokens(rng: random.Random, rows: int, longest: int) -> dict[str, torch.Tensor]:
    """Padded to its longest sentence, as a tokenizer leaves it."""
    lengths = [longest, *(rng.randint(longest // 2, longest) for _ in range(rows - 1))]
    mask = (torch.arange(longest) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (torch.randint(1000, 30000, mask.shape) * mask).cuda(), "attention_mask": mask.cuda()}


def _bert() -> Any:
    torch.manual_seed(0)
    return hf.BertModel(hf.BertConfig()).eval().cuda()


def _fresh_tokens(count: int) -> list[dict[str, torch.Tensor]]:
    rng = random.Random(1)
    return [_tokens(rng, rng.randint(1, 32), rng.randint(8, 256)) for _ in range(count)]


def _fresh_texts(use: Use, count: int) -> list[list[Any]]:
    rng = random.Random(1)
    return [use.samples(rng, rng.randint(1, use.batch_size)) for _ in range(count)]


@torch.no_grad()
def _loaded_passes(title: str | None, path: Path, count: int) -> dict[str, Any]:
    if title is None:
        loaded = ait.load(_bert(), path)
        return _passes(lambda batch: loaded(**batch), _fresh_tokens(count), loaded)
    use = USES[title]
    loaded = ait.load(use.build(), path)
    return _passes(functools.partial(use.call, loaded), _fresh_texts(use, count), loaded)


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Where no library has loaded a kernel or cached a plan yet."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def bert_on_a_gpu(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    rng, model = random.Random(0), _bert()
    samples = [hf.BatchEncoding(_tokens(rng, 32, length)) for length in (8, 16, 24, 40, 64, 100, 160, 256)]
    fast = ait.optimize(model, samples)
    ait.save(fast, folder / "bert.ait")
    batches = _fresh_tokens(options.batches)
    singles = [_tokens(rng, 1, rng.randint(8, 64)) for _ in range(SENTENCES)]

    def by_keyword(module: Any) -> Callable[[Any], Any]:
        return lambda batch: module(**batch)

    call, report = by_keyword(fast), ait.get_report(fast)
    result = {"winners": [trial.candidate for _, graph in report.graphs() for trial in graph.selected]}
    result |= _passes(call, batches, fast) | {"eager_s": _pass_s(by_keyword(model), batches)}
    result["error"] = max(error_of(model(**batch), fast(**batch)) for batch in (*batches[:50], *singles[:50]))
    result["loaded"] = _in_new_process(_loaded_passes, None, folder / "bert.ait", options.batches)
    print(result, flush=True)
    merged = by_keyword(ait.batched(fast))
    result["all_cores"] = _many_callers(call, merged, singles)
    # Threads that share a core wake each other without an interrupt, which is slow in a virtual machine.
    psutil.Process().cpu_affinity([0])
    result["one_core"] = _many_callers(call, merged, singles)
    return result


def _many_callers(call: Callable[[Any], Any], merged: Callable[[Any], Any], inputs: Sequence[Any]) -> dict[str, float]:
    """Threads come first, and find only what tuning left ready. Calls in turn count once their shapes have graphs."""
    threads = [_in_threads_s(call, inputs) for _ in range(5)]
    in_turn = [_pass_s(call, inputs) for _ in range(15)][-5:]
    batched = [_in_threads_s(merged, inputs) for _ in range(5)]
    no_model = ait.batched(lambda **batch: batch["attention_mask"])
    floor = [_in_threads_s(lambda batch: no_model(**batch), inputs) for _ in range(5)]
    time.sleep(2)  # until the batching threads have ended, since they keep their cores
    print(threads, in_turn, batched, floor, flush=True)
    times = {"threads_s": threads, "in_turn_s": in_turn, "batched_s": batched, "no_model_s": floor}
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def text_on_a_cpu(title: str, options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    rng, use = random.Random(0), USES[title]
    eager, fast = use.build(), ait.optimize(use.build(), use.samples(rng, 200))
    ait.save(fast, folder / "model.ait")
    report = ait.get_report(fast)
    inputs = _fresh_texts(use, options.batches)
    tuned_call, eager_call = (functools.partial(use.call, obj) for obj in (fast, eager))
    result = {"winners": [trial.candidate for _, graph in report.graphs() for trial in graph.selected]}
    result |= _passes(tuned_call, inputs, fast) | {"eager_s": _pass_s(eager_call, inputs), "tuning_s": report.seconds}
    result["loaded"] = _in_new_process(_loaded_passes, title, folder / "model.ait", options.batches)
    usual = [use.samples(rng, use.batch_size) for _ in range(max(30, 200 // use.batch_size))]
    result["idle"] = _honesty(report, _speedup(tuned_call, eager_call, usual))
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3 * options.busy)]
    try:
        if busy:
            again = ait.optimize(use.build(), use.samples(random.Random(0), 200))
            measured = _speedup(functools.partial(use.call, again), eager_call, usual)
            result["busy"] = _honesty(ait.get_report(again), measured)
    finally:
        for process in busy:
            process.kill()
    print(result, flush=True)
    return result


def _honesty(report: Any, measured: float) -> dict[str, Any]:
    return {"reported": report.speedup, "reliable": report.speedup_is_reliable, "measured": measured}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--batches", type=int, default=1000)
    parser.add_argument("--only", default="", help="only the CPU cases whose name holds this text")
    parser.add_argument("--busy", action="store_true", help="tune each CPU case again, beside three busy processes")
    parser.add_argument("--cache", type=Path, help="keep builds in this folder, for the next run")
    options, on_gpu = parser.parse_args(), torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as name:
        folder, cases = Path(name), read_cases(options.results, "traffic_cpu")
        ait.config.cache_dir = options.cache or folder / "cache"
        if on_gpu:
            write_results(options.results, "traffic_gpu", {"BERT-base": bert_on_a_gpu(options, folder)}, on_gpu)
            return
        for title in USES:
            if options.only in title:
                cases[title] = text_on_a_cpu(title, options, folder)
                write_results(options.results, "traffic_cpu", cases, on_gpu)


if __name__ == "__main__":
    main()
