"""`ait.optimize(pipe, inputs)` covers batched calls as well as single items."""

import pytest
import torch
import transformers as hf
from generators import build
from tokenizers import Tokenizer, models, pre_tokenizers

from support import ExportedProgram, Snapshot, served, small_bert, tuned

SAMPLES, TEXTS = ["w1 w2", "w3 w4 w5"], ["w3 w4 w9 w9", "w1", "w7 w8"]


def tokenizer(**options):
    words = ["<p>", "<s>", "</s>", *(f"w{index}" for index in range(61))]
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="w0"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", **options)


def classifier(**options):
    model = hf.BertForSequenceClassification(small_bert().config).eval()
    return hf.pipeline("text-classification", model, tokenizer=tokenizer(**options), device="cpu")


def test_generation_in_batches():
    words = tokenizer(pad_token="<p>", padding_side="left")
    options = {"max_new_tokens": 5, "do_sample": False, "device": "cpu"}
    pipe = hf.pipeline("text-generation", build("llama"), tokenizer=words, **options)
    expected = pipe(TEXTS, batch_size=3), pipe(TEXTS[0])
    tuned(pipe, SAMPLES, Snapshot())
    assert (pipe(TEXTS, batch_size=3), pipe(TEXTS[0])) == expected and served(pipe) == (2, 0)


@pytest.mark.slow
def test_classification_in_batches():
    pipe = classifier(pad_token="<p>")
    expected = [result["score"] for result in pipe(TEXTS, batch_size=3)]
    tuned(pipe, SAMPLES, ExportedProgram())
    assert [result["score"] for result in pipe(TEXTS, batch_size=3)] == pytest.approx(expected, abs=1e-5)
    assert pipe(TEXTS[0])[0]["score"] == pytest.approx(expected[0], abs=1e-5) and served(pipe) == (2, 0)


def test_a_pipeline_that_cannot_batch_is_tuned_for_single_items():
    pipe = classifier()
    with pytest.raises(ValueError, match="pad_token"):
        pipe(TEXTS, batch_size=3)
    tuned(pipe, SAMPLES, Snapshot())
    pipe(TEXTS)
    assert served(pipe) == (3, 0)


def test_pairs_of_texts():
    pipe, pairs = classifier(pad_token="<p>"), [{"text": text, "text_pair": "w5 w6"} for text in TEXTS]
    expected = pipe(pairs)
    tuned(pipe, pairs[:2], Snapshot())
    assert pipe(pairs) == expected and served(pipe) == (3, 0)


def test_chat_messages():
    words = tokenizer(pad_token="<p>", padding_side="left")
    words.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    options = {"max_new_tokens": 5, "do_sample": False, "device": "cpu"}
    pipe = hf.pipeline("text-generation", build("llama"), tokenizer=words, **options)
    chats = [[{"role": "system", "content": "w1"}, {"role": "user", "content": text}] for text in TEXTS]
    expected = pipe(chats[2])
    tuned(pipe, chats[:2], Snapshot())
    assert pipe(chats[2]) == expected and served(pipe) == (1, 0)


def test_clips_with_their_sampling_rate():
    sizes = {"conv_dim": (8,), "conv_stride": (5,), "conv_kernel": (10,), "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, **sizes)
    model = hf.Wav2Vec2ForSequenceClassification(config).eval()
    pipe = hf.pipeline("audio-classification", model, feature_extractor=hf.Wav2Vec2FeatureExtractor(), device="cpu")
    clips = [{"raw": torch.randn(length).numpy(), "sampling_rate": 16000} for length in (400, 600, 500)]
    expected = pipe(dict(clips[2]))
    tuned(pipe, clips[:2], Snapshot())
    assert pipe(dict(clips[2])) == expected and served(pipe) == (1, 0)
    assert all(clip.keys() == {"raw", "sampling_rate"} for clip in clips)


def test_a_rerankers_pairs():
    from sentence_transformers import CrossEncoder

    config = small_bert().config
    config.num_labels = 1
    hf.BertForSequenceClassification(config).save_pretrained("reranker")
    tokenizer(pad_token="<p>").save_pretrained("reranker")
    model, pairs = CrossEncoder("reranker", device="cpu"), [("w1 w2", text) for text in TEXTS]
    expected = model.predict(pairs)
    fast = tuned(model, pairs, Snapshot())
    assert fast.predict(pairs) == pytest.approx(expected, abs=1e-6) and served(fast)[0] == 1
