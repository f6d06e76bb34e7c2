"""A third party's quantisation, which is quick to build, and models to try it on."""

import contextlib
import copy

import torch
from torch import nn

import aitune.torch as ait
from aitune import hookimpl
from aitune.plugin import Backend, Quantization, plugin_manager
from aitune.torch.backend import TorchEagerBackend
from aitune.torch.tune_strategy import OneBackendStrategy
from support import forced


class Rounded(Backend):
    """Runs a copy whose linear layers have weights of `bits` bits, but for those in `keep`."""

    backend_id = "tests.rounded"

    def __init__(self, bits, keep=(), ms=None):
        self.bits, self.keep, self.ms = bits, tuple(keep), ms

    def build(self, module, graph_spec, data, device, cache_dir):
        self.module = copy.deepcopy(module)
        for name, layer in self.module.named_modules():
            if isinstance(layer, nn.Linear) and name not in self.keep:
                scale = layer.weight.abs().amax(1, keepdim=True).clamp(min=1e-9) / (2 ** (self.bits - 1) - 1)
                layer.weight = nn.Parameter((layer.weight / scale).round() * scale)
        if self.ms:
            self.module.ms = self.ms
        return self

    def infer(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def describe(self):
        return f"int{self.bits}"

    def save_state(self, folder):
        return {"bits": self.bits, "keep": self.keep}

    @classmethod
    def load_state(cls, state, folder, module, graph_spec, device):
        return cls(**state).build(module, graph_spec, [], device, folder)


class Offers:
    """Offers `Rounded` with each number of bits, at the milliseconds a call that `ms` gives for it."""

    def __init__(self, *bits, ms=None):
        self.bits, self.ms = bits, ms or {}

    @hookimpl
    def aitune_backends(self):
        return [Rounded]

    @hookimpl
    def aitune_quantizations(self):
        return [
            Quantization(lambda keep, bits=bits: Rounded(bits, keep, self.ms.get(bits)), priority=100 - rank)
            for rank, bits in enumerate(self.bits)
        ]


@contextlib.contextmanager
def quantizations_of(*kept):
    """Leaves out the installed plugins that quantise, but for those in the packages `kept`."""
    manager = plugin_manager()
    others = [
        (hook.plugin, hook.plugin_name)
        for hook in manager.hook.aitune_quantizations.get_hookimpls()
        if not hook.function.__module__.startswith(kept)
    ]
    for plugin, _ in others:
        manager.unregister(plugin)
    try:
        yield
    finally:
        for plugin, name in others:
            manager.register(plugin, name)


class Classifier(nn.Module):
    """With a `clock`, a call takes `ms` milliseconds on it."""

    def __init__(self, clock=None, width=32):
        super().__init__()
        hidden = [part for _ in range(3) for part in (nn.Linear(width, width), nn.Tanh())]
        self.layers, self.clock, self.ms = nn.Sequential(*hidden, nn.Linear(width, 4, bias=False)), clock, 10
        for layer in self.layers[::2]:
            nn.init.orthogonal_(layer.weight)
        self.eval()

    def forward(self, x):
        if self.clock:
            self.clock.now += self.ms / 1e3
        return self.layers(x)


def within(quality, model, dataset, clock=None, **options):
    """Without a `clock` nothing is timed, so the first candidate that holds the budget is kept."""
    eager = TorchEagerBackend()
    strategy = OneBackendStrategy(eager, profiling_config=clock.config()) if clock else forced(eager)
    fast = ait.optimize(model, dataset, strategy=strategy, quality=quality, **options)
    return fast, ait.get_report(fast).quality


def agreement(model, fast, inputs):
    with torch.no_grad():
        return float((model(inputs).argmax(-1) == fast(inputs).argmax(-1)).float().mean())
