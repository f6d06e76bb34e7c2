"""`generate`. Each model is tuned once, for its first case, and its other cases load that checkpoint."""

from __future__ import annotations

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import aitune.torch as ait
from benchmarks.arena import Entry
from benchmarks.floor import bytes_read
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
LFM2 = {**LLAMA, "vocab_size": 65536, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
CLIP = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
PICTURE_SIZE, PATCH_SIZE, IMAGE_TOKEN = 336, 14, 2
SAMPLING = {"do_sample": True, "top_p": 0.9, "top_k": 50, "temperature": 0.7, "repetition_penalty": 1.1}
# Each case's peers, and its arguments.
CASES: dict[str, tuple[list[str], dict[str, Any]]] = {
    "batch 1, 32-token prompt": (["static", "eager"], {}),
    "batch 1, sampling": (["static"], {"options": SAMPLING}),
    "batch 1, 4,096-token prompt": (["static"], {"length": 4096}),
    "batch 32, 512-token prompts": (["static"], {"batch": 32, "length": 512}),
    "4 beams": (["eager"], {"options": {"num_beams": 4}}),
    "LFM2 1.2 B, a hybrid": (["eager"], {"family": "lfm2"}),
    "LLaVA 1.5 B, one picture": (["static"], {"family": "llava"}),
}
WHISPER = {"vocab_size": 51866, "num_mel_bins": 128, "d_model": 1280, "encoder_layers": 32, "decoder_layers": 4}
WHISPER |= {f"{side}_attention_heads": 20 for side in ("encoder", "decoder")}
WHISPER |= {f"{side}_ffn_dim": 5120 for side in ("encoder", "decoder")}
SPEECH = {"Whisper large-v3-turbo, batch 1": 1, "Whisper large-v3-turbo, batch 16": 16}
LONG_SAMPLE = 512
THREADS = "16 threads, 32-token prompts"


def suite(folder: Path) -> list[Entry]:
    """Tuning comes first. The rest are built in two stages, since they would not all fit in 80 GB."""

    def entry(case: str, name: str, way: str, family: str = "llama", **arguments: Any) -> Entry:
        arguments |= {"way": way, "family": family, "path": str(folder / f"{family}.ait")}
        return Entry(
            case, name, "generation:generator", arguments, 0 if way == "ours" else 2 if family == "llama" else 1
        )

    entries: list[Entry] = []
    for case, (peers, arguments) in CASES.items():
        is_first = not entries or "family" in arguments
        entries += [entry(case, OURS, "ours" if is_first else "loaded", **arguments)]
        entries += [entry(case, {"static": STATIC, "eager": EAGER}[peer], peer, **arguments) for peer in peers]
    entries += [entry(THREADS, OURS, "loaded", calls=16, threads=16), entry(THREADS, IN_TURN, "loaded", calls=16)]
    qwen = {"way": "ours", "path": "", "tiny": False}
    return [*entries, Entry("Qwen3 8 B, batch 1", OURS, "large_contestants:language_model", qwen)]


def speech_suite(folder: Path) -> list[Entry]:
    """Apart from the other tunings, since Whisper's encoder and decode step need all the cores."""

    def entry(case: str, name: str, way: str) -> Entry:
        arguments = {"way": way, "path": str(folder / "whisper.ait"), "batch": SPEECH[case]}
        return Entry(case, name, "generation:transcriber", arguments, 1 if way == "loaded" else 0)

    one, many = SPEECH
    peers = [entry(case, STATIC, "static") for case in SPEECH]
    return [entry(one, OURS, "ours"), entry(many, OURS, "loaded"), *peers]


def quantized_suite(folder: Path) -> list[Entry]:
    """Random weights have no quality to judge, so each contestant's budget admits its own format.

    A tuning times its kernels as it builds, so each has the card to itself.
    """

    def entry(name: str, stage: int, **arguments: Any) -> Entry:
        arguments |= {"way": "ours", "path": "", "tiny": False}
        return Entry("Qwen3 8 B, batch 1", name, "large_contestants:language_model", arguments, stage)

    return [entry(OURS, 0), entry(f"{OURS}, int8 weights", 1, bits=8), entry(f"{OURS}, int4 weights", 2, bits=4)]


def _build(family: str) -> Any:
    import transformers as hf

    torch.manual_seed(0)
    if family == "whisper":
        with torch.device(DEVICE):
            return hf.AutoModelForSpeechSeq2Seq.from_config(hf.WhisperConfig(**WHISPER), dtype=torch.float16).eval()
    config, loader = hf.Lfm2Config(**LFM2) if family == "lfm2" else hf.LlamaConfig(**LLAMA), hf.AutoModelForCausalLM
    if family == "llava":
        vision = hf.CLIPVisionConfig(**CLIP, image_size=PICTURE_SIZE, patch_size=PATCH_SIZE)
        config = hf.LlavaConfig(vision_config=vision, text_config=config, image_token_index=IMAGE_TOKEN)
        loader = hf.AutoModelForImageTextToText
    with torch.device(DEVICE):
        model = loader.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    model.generation_config.do_sample = False
    return model


def generator(
    way: str,
    family: str,
    path: str,
    batch: int = 1,
    length: int = 32,
    options: dict[str, Any] | None = None,
    calls: int = 1,
    threads: int = 0,
    **tune_options: Any,
) -> Contestant:
    model = _build(family)
    if way == "static":
        model.generation_config.cache_implementation = "static"
    vocabulary = model.config.get_text_config().vocab_size
    samples = torch.randint(3, vocabulary, (2, 32), device=DEVICE)
    prompts = torch.randint(3, vocabulary, (calls, batch, length), device=DEVICE)
    picture = torch.randn(1, 3, PICTURE_SIZE, PICTURE_SIZE, device=DEVICE, dtype=torch.bfloat16)

    def pictures(rows: int) -> dict[str, torch.Tensor]:
        return {"pixel_values": picture.repeat(rows, 1, 1, 1)} if family == "llava" else {}

    def generate(target: Any, ids: torch.Tensor, **own: Any) -> Any:
        if family == "llava":
            ids = torch.nn.functional.pad(ids, ((PICTURE_SIZE // PATCH_SIZE) ** 2, 0), value=IMAGE_TOKEN)
            own["suppress_tokens"] = [IMAGE_TOKEN]  # random weights may choose it
        own = {"max_new_tokens": NEW_TOKENS, **pictures(len(ids)), **(options or {}), **own}
        return target.generate(ids, attention_mask=torch.ones_like(ids), **own)

    def typical(ids: torch.Tensor) -> Any:
        """A model with several cases is also shown sampling, from a longer prompt."""
        if family == "llama":
            generate(model, ids.repeat(1, LONG_SAMPLE // ids.shape[1]), **SAMPLING, max_new_tokens=4)
        return generate(model, ids)

    start, fast = time.perf_counter(), model
    if way == "ours":
        fast = ait.optimize(model, samples, inference_function=typical, **tune_options)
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
        result = answer(prompts[0], return_dict_in_generate=True, output_logits=True, num_beams=1)
        expected = model(result.sequences[:1, :-1], **pictures(1), logits_to_keep=NEW_TOKENS).logits[0]
        return error_of(expected, torch.stack([logits[0] for logits in result.logits]))

    contestant = ready(call, start, error, fast if way == "ours" else None, 1)
    if fast is not model and calls == max(1, threads):
        cache = answer(prompts[0], return_dict_in_generate=True).past_key_values
        contestant.facts["bytes_read"] = bytes_read(model, cache, NEW_TOKENS, calls)
    return _contestant(way, fast, path, contestant)


def transcriber(way: str, path: str, batch: int, **tune_options: Any) -> Contestant:
    model = _build("whisper")
    samples, clips = torch.randn(2 + batch, WHISPER["num_mel_bins"], 3000).to(DEVICE, model.dtype).split([2, batch])

    def hear(target: Any, audio: torch.Tensor, count: int = NEW_TOKENS, **own: Any) -> Any:
        return target.generate(audio, max_new_tokens=count, min_new_tokens=count, do_sample=False, **own)

    start, fast = time.perf_counter(), model
    if way == "static":
        model.generation_config.cache_implementation = "static"
        for layer in model.model.encoder.layers:
            layer.compile()
    elif way == "ours":
        fast = ait.optimize(model, samples, inference_function=lambda audio: hear(model, audio, 16), **tune_options)
    else:
        fast = ait.load(model, path)

    def error() -> float:
        result = hear(fast, clips, return_dict_in_generate=True, output_logits=True)
        expected = _build("whisper")(clips, decoder_input_ids=result.sequences[:, :-1]).logits[0, -NEW_TOKENS:]
        return error_of(expected, torch.stack([logits[0] for logits in result.logits]))

    contestant = ready(lambda: hear(fast, clips), start, error, fast if way == "ours" else None, 1)
    if fast is not model:
        cache = hear(fast, clips, return_dict_in_generate=True).past_key_values
        contestant.facts["bytes_read"] = bytes_read(model, cache, NEW_TOKENS)
    return _contestant(way, fast, path, contestant)


def _contestant(way: str, fast: Any, path: str, contestant: Contestant) -> Contestant:
    if way == "ours":
        ait.save(fast, path)
    elif way == "loaded":
        contestant.facts["stats"] = ait.stats(fast)
    return contestant
