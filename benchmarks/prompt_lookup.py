"""A pretrained chat model on the CPU, with prompt lookup and without, on answers that copy and on free text."""

from __future__ import annotations

import argparse
import collections
import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import aitune.torch as ait
from benchmarks.results_file import RESULTS, write_results
from benchmarks.suites import EAGER, NO_LOOKUP, OURS

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 80
_PASSAGES = [
    "The ferry to the island leaves at a quarter past seven, and the crossing takes about fifty minutes in calm "
    "weather. Bicycles travel free, but cars must be booked a day ahead. In winter the last boat back leaves before "
    "dusk, so walkers should allow time for the path around the northern cliffs.",
    "Our library lends up to twelve books at a time for three weeks. Loans can be renewed twice online, unless another "
    "reader has reserved the title. Books that come back late cost ten cents a day, and a card is blocked once its "
    "fees reach five dollars. Children under sixteen pay no fees at all.",
]
_CODE = """def mean_of_valid(readings, low, high):
    valid = [value for value in readings if low <= value <= high]
    if not valid:
        raise ValueError("no reading lies between the limits")
    return sum(valid) / len(valid)"""
CASES = {
    "Copying from the prompt": [
        *(f"Correct any spelling mistakes in this text, and change nothing else:\n\n{text}" for text in _PASSAGES),
        f"Rewrite this function with `samples` as the name of its first argument:\n\n```python\n{_CODE}\n```",
    ],
    "Free text": [
        "Tell me a short story about a lighthouse keeper.",
        "Why is the sky blue?",
        "What should I see on a weekend in Lisbon?",
    ],
}
_SAMPLES = ["Hello!", "Name three rivers in Europe, and say which sea each of them flows into."]


def _answer(model: Any, tokenizer: Any, question: str, **options: Any) -> list[int]:
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return model.generate(**prompt, **{"max_new_tokens": NEW_TOKENS, "do_sample": False, **options})[0].tolist()


def _measure(rounds: int) -> dict[str, Any]:
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def sample(questions: list[str]) -> list[list[int]]:
        return [_answer(model, tokenizer, question, max_new_tokens=8) for question in questions]

    fast = ait.optimize(model, _SAMPLES, inference_function=sample, batch_sizes=[1])
    report = ait.get_report(fast)
    print(report)
    # A processor of the caller's turns the lookup off.
    idle = hf.LogitsProcessorList([lambda _, scores: scores])
    ways = {
        EAGER: functools.partial(_answer, model, tokenizer),
        NO_LOOKUP: functools.partial(_answer, fast, tokenizer, logits_processor=idle),
        OURS: functools.partial(_answer, fast, tokenizer),
    }
    cases = {}
    for title, questions in CASES.items():
        expected = [ways[EAGER](question) for question in questions]
        for question in questions:  # the first call at each length is checked
            ways[NO_LOOKUP](question)
        seconds, same = collections.Counter[str](), collections.Counter[str]()
        for question, tokens in [*zip(questions, expected, strict=True)] * rounds:
            for name, way in ways.items():
                start = time.perf_counter()
                same[name] += way(question) == tokens
                seconds[name] += time.perf_counter() - start
        calls = rounds * len(questions)
        cases[title] = {name: {"ms": 1e3 * seconds[name] / calls, "same_text": same[name] / calls} for name in ways}
        winners = [trial.candidate for _, graph in report.graphs() for trial in graph.selected]
        cases[title][OURS] |= {"winners": winners, "tuning_s": report.seconds, "stats": ait.stats(fast)}
    return cases


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prompt_lookup", description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ait.config.cache_dir = Path(folder)
        write_results(options.results, "prompt_lookup", _measure(options.rounds), on_gpu=False)


if __name__ == "__main__":
    main()
