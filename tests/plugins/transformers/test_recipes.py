"""Each object takes its own kind of sample, and fresh input runs on tuned code."""

import numpy as np
import pytest
import transformers as hf
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer

import aitune.torch as ait
from pretrained_support import save_model
from support import Snapshot, forced, served

TEXTS = ["a cat.", "the river rose in the night.", "rain", "two ships left the harbour at dawn."]
FRESH = ["seven geese.", "a teacher opened the gate.", "it snows."]


def close(actual, expected):
    """Pipelines answer with lists and dicts of numbers and text."""
    if isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(close(actual[key], expected[key]) for key in expected)
    if isinstance(expected, (list, np.ndarray)):
        return len(actual) == len(expected) and all(map(close, actual, expected))
    return actual == pytest.approx(expected, abs=1e-4)


def check(obj, samples, *calls, **options):
    expected = [call(obj) for call in calls]
    fast = ait.optimize(obj, samples, strategy=forced(Snapshot()), **options)
    for call, answer in zip(calls, expected, strict=True):
        before = served(fast)[0]
        assert len(answer) and close(call(fast), answer) and served(fast)[0] > before
    assert served(fast)[1] == 0


def pipeline(task, name, folder, **options):
    return hf.pipeline(task, str(save_model(name, folder / name)), device="cpu", **options)


def test_embedding_with_and_without_a_prompt(tmp_path):
    model = SentenceTransformer(str(save_model("embedder", tmp_path / "model")), device="cpu")
    check(model, TEXTS, lambda m: m.encode(FRESH), lambda m: m.encode(FRESH, prompt="query "))


def test_two_sentences_leave_the_length_free(tmp_path):
    model = SentenceTransformer(str(save_model("embedder", tmp_path / "model")), device="cpu")
    check(model, TEXTS[:2], lambda m: m.encode(FRESH))


def test_reranking(tmp_path):
    model = CrossEncoder(str(save_model("reranker", tmp_path / "model")), device="cpu")
    pairs, fresh = [("where", text) for text in TEXTS], [("who", text) for text in FRESH]
    check(model, pairs, lambda m: m.predict(fresh), lambda m: m.rank("when", FRESH))


def test_named_entities(tmp_path):
    check(pipeline("token-classification", "tagger", tmp_path), TEXTS, lambda pipe: pipe(FRESH))


def test_zero_shot_classes(tmp_path):
    pipe = pipeline("zero-shot-classification", "entailment", tmp_path)
    options = {"inference_function": lambda texts: pipe(texts, candidate_labels=["sport", "weather"])}
    check(pipe, TEXTS, lambda pipe: pipe(FRESH, candidate_labels=["art", "animals", "work"]), **options)


def test_text_pairs(tmp_path):
    pairs, fresh = ([{"text": text, "text_pair": "so."} for text in texts] for texts in (TEXTS, FRESH))
    check(pipeline("text-classification", "classifier", tmp_path), pairs, lambda pipe: pipe(fresh))


def test_audio(tmp_path):
    def clip(length):
        return {"raw": np.random.default_rng(length).standard_normal(length, np.float32), "sampling_rate": 16000}

    pipe = pipeline("audio-classification", "audio", tmp_path)
    check(pipe, [clip(8000), clip(12000)], lambda pipe: pipe([clip(10000)]))


def test_chat(tmp_path):
    pipe = pipeline("text-generation", "chat", tmp_path, max_new_tokens=6, do_sample=False)
    chats = [[{"role": "user", "content": text}] for text in (*TEXTS, FRESH[0])]
    check(pipe, chats[:-1], lambda pipe: pipe(chats[-1]))


def test_detection_on_pictures_of_differing_sizes(tmp_path):
    def picture(height, width):
        return Image.fromarray(np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8))

    pipe = pipeline("object-detection", "detector", tmp_path)
    pictures = [picture(40, 60), picture(70, 40), picture(30, 70)]
    check(
        pipe, pictures, lambda pipe: pipe(picture(45, 80), threshold=0), lambda pipe: pipe(picture(50, 40), threshold=0)
    )
