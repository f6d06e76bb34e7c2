"""Models and backends that these tests, and the process that one starts, share."""

import pytest
import torch
from torch import nn

from aitune.plugin import CudaGraphs, Precision, Transformed
from aitune.torch import backend as backends

WIDTH = 2048
TABLE_BYTES = 4 * WIDTH * WIDTH
OPTIONS = [f"option {number}" for number in range(12)]

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def quick_aot():
    """Optimising the code that calls the kernels is most of a small model's compilation."""
    settings = {"aot_inductor.compile_wrapper_opt_level": "O0"}
    return backends.TorchInductorAotBackend(freezing=True, inductor_configs=settings)


def replayed(backend):
    return CudaGraphs(Transformed(backend, [Precision(torch.float16)]))


def weights(generator, *shape):
    return nn.Parameter((torch.rand(shape, generator=generator) - 0.5) * (12 / shape[-1]) ** 0.5)


class Encoder(nn.Module):
    """Quick to compile, with a table that is large enough for one leaked copy to show."""

    def __init__(self, seed):
        super().__init__()
        generator, self.head = torch.Generator().manual_seed(seed), nn.Linear(WIDTH, 16, bias=False)
        self.table, self.head.weight = weights(generator, WIDTH, WIDTH), weights(generator, 16, WIDTH)
        self.eval()

    def forward(self, x, option="option 0"):
        y = self.head(x @ self.table)
        return y if option == "option 0" else y + OPTIONS.index(option)


class Pipeline:
    def __init__(self, seed, device):
        self.encoder, self.decoder = Encoder(seed).to(device), nn.Linear(16, 16, bias=False).eval()
        self.decoder.weight = weights(torch.Generator().manual_seed(seed), 16, 16)
        self.decoder.to(device)

    def __call__(self, x):
        return self.decoder(self.encoder(x))
