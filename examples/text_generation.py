"""Faster `generate` for distilgpt2. Run `python text_generation.py tune`, then `python text_generation.py load`."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aitune.torch as ait

NAME = "distilbert/distilgpt2"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SAMPLES = ["The meaning of life is", "In a small town by the sea, there lived"]
PROMPTS = ["My favourite thing about winter is", "Scientists have found", "A"]

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")


def build():
    return AutoModelForCausalLM.from_pretrained(NAME).to(DEVICE)


def complete(model, prompts):
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    return model.generate(**batch, max_new_tokens=12, pad_token_id=tokenizer.pad_token_id)


def tune(**options):
    model = build()
    # Below 1e-4, no lower precision is tried, so the greedy tokens stay eager's.
    options = {"tolerance": 9e-5, **options}
    fast = ait.optimize(model, SAMPLES, inference_function=lambda prompts: complete(model, prompts), **options)
    ait.save(fast, "distilgpt2.ait")


def load():
    model = build()
    expected = complete(model, PROMPTS)
    fast = ait.load(model, "distilgpt2.ait")
    tokens = complete(fast, PROMPTS)
    for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
        print(repr(text))
    print("The same tokens as eager's:", torch.equal(tokens, expected), ait.stats(fast))
    return expected, tokens, ait.stats(fast)


if __name__ == "__main__":
    load() if sys.argv[1:] == ["load"] else tune()
