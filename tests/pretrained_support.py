"""Tiny models in folders, `aitune tune` on them with a cheap backend, and servers on loopback."""

import contextlib
import json
import socket
import string
import threading
import time
from unittest import mock

import torch

import aitune
from aitune._builtin.cli import main
from aitune.plugin import plugin_manager
from aitune.torch.backend import TorchEagerBackend
from support import forced

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *string.digits, "."]
WORDS += [f"##{word}" for word in WORDS[5:]]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def bert(folder, head="Model", **config):
    import transformers as hf

    config = hf.BertConfig(vocab_size=len(WORDS), initializer_range=0.3, **SIZES, **config)
    getattr(hf, f"Bert{head}")(config).save_pretrained(folder)
    hf.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}, model_max_length=256).save_pretrained(folder)


def embedder(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    bert(folder / "base")
    model = SentenceTransformer(str(folder / "base"), device="cpu")
    model.extend([Dense(32, 16), Normalize()])
    model.save_pretrained(str(folder), create_model_card=False)


def byte_tokenizer(**special):
    """One token for each byte, so that a character can span several."""
    import transformers as hf
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def chat_model(folder):
    import transformers as hf

    tokenizer = byte_tokenizer(eos_token="</s>", chat_template=TEMPLATE)
    config = hf.LlamaConfig(
        vocab_size=257, eos_token_id=256, max_position_embeddings=1 << 17, initializer_range=0.3, **SIZES
    )
    model = hf.LlamaForCausalLM(config)
    model.lm_head.weight.data[256] = 0  # so that it never ends by itself
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def vision_model(folder):
    import transformers as hf

    config = hf.ViTConfig(image_size=16, patch_size=8, num_labels=5, initializer_range=0.3, **SIZES)
    hf.ViTForImageClassification(config).save_pretrained(folder)
    hf.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)


def detector(folder):
    import transformers as hf

    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 16))}
    config = hf.DetrConfig(backbone_config=backbone, d_model=32, num_queries=3, **sizes)
    hf.DetrForObjectDetection(config).save_pretrained(folder)
    hf.DetrImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 96}).save_pretrained(folder)


def wav2vec2(folder, head, **config):
    import transformers as hf

    front = {"conv_dim": (8, 8), "conv_stride": (20, 20), "conv_kernel": (20, 20), "num_conv_pos_embeddings": 16}
    getattr(hf, f"Wav2Vec2{head}")(hf.Wav2Vec2Config(**config, **front, **SIZES)).save_pretrained(folder)
    hf.Wav2Vec2FeatureExtractor().save_pretrained(folder)


def ctc_model(folder):
    import transformers as hf

    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
    wav2vec2(folder, "ForCTC", vocab_size=len(letters))
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)


def speech_model(folder):
    """Whisper's own tokenizer and settings, which are a small download, around a model with a window of 2 seconds."""
    import transformers as hf

    name, halves = "openai/whisper-tiny", ("encoder", "decoder")
    sizes = {f"{half}_{key}": size for half in halves for key, size in (("layers", 1), ("attention_heads", 2))}
    config = hf.WhisperConfig.from_pretrained(name, d_model=32, max_source_positions=100, init_std=0.3, **sizes)
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig.from_pretrained(name, max_new_tokens=12)
    model.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    hf.WhisperFeatureExtractor(chunk_length=2).save_pretrained(folder)


def text_to_image(folder):
    import diffusers
    import transformers as hf
    from pipelines import latent_diffusion

    parts = latent_diffusion()[0].components
    sizes = {**SIZES, "hidden_size": 8, "bos_token_id": 0, "eos_token_id": 256, "max_position_embeddings": 16}
    parts["text_encoder"] = hf.CLIPTextModel(hf.CLIPTextConfig(vocab_size=257, **sizes))
    parts["tokenizer"] = byte_tokenizer(pad_token="</s>", model_max_length=16)
    diffusers.StableDiffusionPipeline(**parts, requires_safety_checker=False).save_pretrained(folder)


MODELS = {
    "embedder": embedder,
    "reranker": lambda folder: bert(folder, "ForSequenceClassification", num_labels=1),
    "classifier": lambda folder: bert(folder, "ForSequenceClassification", num_labels=3),
    "entailment": lambda folder: bert(
        folder, "ForSequenceClassification", id2label={0: "no", 1: "entailment"}, label2id={"no": 0, "entailment": 1}
    ),
    "tagger": lambda folder: bert(folder, "ForTokenClassification", num_labels=3),
    "filler": lambda folder: bert(folder, "ForMaskedLM"),
    "chat": chat_model,
    "vision": vision_model,
    "detector": detector,
    "audio": lambda folder: wav2vec2(folder, "ForSequenceClassification", num_labels=3),
    "ctc": ctc_model,
    "speech": speech_model,
    "painter": text_to_image,
}


def save_model(name, folder):
    torch.manual_seed(0)
    MODELS[name](folder)
    return folder


def aitune_tune(*arguments, backend=TorchEagerBackend):
    """Runs the command in this process, and returns its exit status. `backend` wins if it is correct."""

    class Choice:
        @aitune.hookimpl(tryfirst=True)
        def aitune_select_strategy(self):
            return forced(backend())

    plugin = Choice()
    plugin_manager().register(plugin)
    try:
        return main(["tune", *map(str, arguments)])
    finally:
        plugin_manager().unregister(plugin)


def tune_into(folder, model, *arguments):
    """For fixtures that outlive a test, and so have none of its isolation."""
    with mock.patch.dict("os.environ", AITUNE_CACHE_DIR=str(folder / "cache"), AITUNE_PROGRESS="0"):
        assert aitune_tune(model, "--output", folder / "tuned.ait", *arguments) == 0
    return folder / "tuned.ait"


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def served_here(checkpoint, **settings):
    """The URL of the real application under uvicorn, in a thread, which spares a process's imports."""
    import uvicorn

    from aitune_serve.app import create_app
    from aitune_serve.settings import Settings

    app = create_app(Settings(checkpoint, **{"max_batch_size": 4, **settings}))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def client_of(url, api_key="none"):
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, http_client=direct)
