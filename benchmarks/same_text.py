"""Pretrained generators through their pipelines, at the defaults: is the greedy text eager's, and from tuned code?"""

from __future__ import annotations

import argparse
import copy
import io
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import soundfile
import soxr
import torch
import transformers as hf

import aitune.torch as ait
from benchmarks import samples
from benchmarks.results_file import RESULTS, read_cases, write_results

_TUNING, _UNSEEN, _THREADS, _NEW_TOKENS = 2, 8, 8, 32
_QUESTIONS = [
    "Hello!",
    "Name three rivers in Europe, and say which sea each of them flows into.",
    "Why is the sky blue?",
    "What should I see on a weekend in Lisbon?",
    "How long do I boil an egg?",
    "Tell me a short story about a lighthouse keeper.",
    "Explain what a prime number is, and give two examples.",
    "Which is heavier, a litre of water or a litre of oil?",
    "Write a polite note to my neighbour about the dog that barks at night.",
    "What do bees do in winter?",
]


def _chats() -> list[Any]:
    return [[{"role": "user", "content": question}] for question in _QUESTIONS]


def _chats_about_pictures() -> list[Any]:
    ask = {"type": "text", "text": "Describe this picture."}
    crops = samples.crops(_TUNING + _UNSEEN)
    return [[{"role": "user", "content": [{"type": "image", "image": crop}, ask]}] for crop in crops]


def _clips() -> list[Any]:
    def spoken(text: str) -> dict[str, Any]:
        wav = subprocess.run(["espeak-ng", "--stdout", text], capture_output=True, check=True).stdout
        sound, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
        return {"raw": soxr.resample(sound, rate, 16000), "sampling_rate": 16000}

    return [spoken(question) for question in _QUESTIONS]


@dataclass(frozen=True)
class Case:
    task: str
    make_inputs: Callable[[], list[Any]]
    text: Callable[[Any], str]

    def build(self, name: str) -> Any:
        """In fp32, since a near-tie in half precision may fall either way."""
        greedy = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "num_beams": 1}
        options = greedy if self.task == "text-generation" else {"generate_kwargs": greedy}
        pipe = hf.pipeline(self.task, name, device="cpu", dtype=torch.float32, **options)
        if self.task == "image-text-to-text":  # one tile a picture, not 17
            pipe.processor.image_processor.do_image_splitting = False
        return pipe


def _reply(result: Any) -> str:
    return result[0]["generated_text"][-1]["content"]


CASES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Case("text-generation", _chats, _reply),
    "HuggingFaceTB/SmolVLM-256M-Instruct": Case("image-text-to-text", _chats_about_pictures, _reply),
    "openai/whisper-tiny": Case("automatic-speech-recognition", _clips, lambda result: result["text"]),
}


def _answers(case: Case, pipe: Any, inputs: list[Any], threads: int = 1) -> tuple[list[str], float]:
    inputs, start = copy.deepcopy(inputs), time.perf_counter()  # pipelines edit their arguments
    with ThreadPoolExecutor(threads) as pool:
        results = list((pool.map if threads > 1 else map)(pipe, inputs))
    return [case.text(result) for result in results], time.perf_counter() - start


def _measure(name: str, case: Case, folder: Path) -> dict[str, Any]:
    inputs = case.make_inputs()
    seen, unseen, pipe = inputs[:_TUNING], inputs[_TUNING:], case.build(name)
    _answers(case, pipe, seen)
    expected, eager_s = _answers(case, pipe, unseen)

    def compared(pipe: Any, threads: int = 1) -> dict[str, Any]:
        before = ait.stats(pipe)
        texts, seconds = _answers(case, pipe, unseen, threads)
        counts = {count: ait.stats(pipe)[count] - before[count] for count in ("tuned", "fallback")}
        same = sum(text == wanted for text, wanted in zip(texts, expected, strict=True))
        return {"same": same, "answers": len(texts), "seconds": seconds, **counts}

    ait.optimize(pipe, seen)
    ways = {"alone": compared(pipe), f"{_THREADS} threads": compared(pipe, _THREADS)}
    ait.save(pipe, folder / "tuned.ait")
    ways["loaded"] = compared(ait.load(case.build(name), folder / "tuned.ait"))
    reasons, tuning_s = ait.stats(pipe)["reasons"], ait.get_report(pipe).seconds
    return {"eager_s": eager_s, "tuning_s": tuning_s, "ways": ways, "reasons": reasons, "texts": expected}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.same_text", description=__doc__)
    parser.add_argument("--only", default="", help="a part of a model's name; the results of the others are kept")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    for name, case in CASES.items():
        if options.only in name:
            with tempfile.TemporaryDirectory() as folder:
                ait.config.cache_dir = Path(folder)
                result = _measure(name, case, Path(folder))
            print(name, result, flush=True)
            cases = read_cases(options.results, "same_text") | {name: result}
            write_results(options.results, "same_text", cases, on_gpu=False)


if __name__ == "__main__":
    main()
