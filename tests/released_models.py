"""The models of the released checkpoints. Run it on a release to write them: `python tests/released_models.py DIR`."""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import aitune.torch as ait
from aitune.plugin import Precision, Transformed
from aitune.torch.backend import ONNXRuntimeBackend, TorchEagerBackend
from support import mlp, tuned

PROMPTS = {
    "input_ids": torch.tensor([[5, 9, 2, 7], [3, 3, 8, 1]]),
    "attention_mask": torch.ones(2, 4, dtype=torch.long),
}
LENGTHS = {"max_new_tokens": 6, "min_new_tokens": 6}


class Blocks:
    """A pipeline of identical blocks, which share one build."""

    def __init__(self):
        self.blocks = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).eval() for _ in range(2)]

    def __call__(self, x):
        return self.blocks[1](self.blocks[0](x))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, pad_token_id=0, initializer_range=0.5, **sizes)).eval()


if __name__ == "__main__":
    torch.manual_seed(0)
    folder, x = Path(sys.argv[1]).absolute(), torch.randn(4, 8)
    ait.save(tuned(mlp(), x), folder / "eager.ait")
    narrow = Transformed(TorchEagerBackend(), [Precision(torch.float16)])
    ait.save(tuned(mlp(), x, narrow), folder / "transformed.ait")
    ait.save(tuned(mlp(), x, ONNXRuntimeBackend()), folder / "onnxruntime.ait")
    ait.save(tuned(Blocks(), x, ONNXRuntimeBackend()), folder / "shared_code.ait")
    ait.save(tuned(llama(), PROMPTS), folder / "generate.ait")
    (folder / "wrapper.pickle").write_bytes(pickle.dumps(ait.Module(mlp(), name="kept")))
