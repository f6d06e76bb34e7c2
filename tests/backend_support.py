"""What the tests of the ONNX Runtime and TensorRT backends share."""

import contextlib
import importlib
import json
from pathlib import Path

import pytest
import torch

import aitune
import aitune.torch as ait
from aitune._base.output import _redirecting
from aitune.plugin import Tolerance, plugin_manager
from aitune.torch.backend import TorchEagerBackend
from support import served, tuned


class JobsHere:
    """Runs compile jobs in the test's process, which spares each one the import of torch and the exporter."""

    @aitune.hookimpl
    def aitune_run_job(self, job):
        module, _, function = job.entry.partition(":")
        # Exporters patch torch, so a job waits for other jobs, and for any step of the tuning, which holds this lock.
        with _redirecting, pytest.MonkeyPatch.context() as patch:
            patch.chdir(job.folder)  # as in a child
            getattr(importlib.import_module(module), function)(job.folder, **json.loads(json.dumps(job.options)))
        return True


@contextlib.contextmanager
def jobs_here():
    plugin = JobsHere()
    plugin_manager().register(plugin)
    try:
        yield
    finally:
        plugin_manager().unregister(plugin)


def built_directly(backend, model, dataset, **options):
    """`backend`, built for the one graph that `dataset` gives, with no check of its answers."""
    recorded = []

    class Records(TorchEagerBackend):
        def build(self, module, graph_spec, data, device, cache_dir):
            recorded.extend([graph_spec, data, device])
            return super().build(module, graph_spec, data, device, cache_dir)

    tuned(model, dataset, Records(), **options)
    return backend.build(model, *recorded, Path("built"))


def assert_serves(wrapper, model, *args, limit=1e-4, **kwargs):
    """Tuned code, not the original, gives the original's answer: on first sight of these shapes, and again."""
    tuned, fallback = served(wrapper)
    with torch.no_grad():
        for _ in range(2):
            Tolerance(limit).check(model(*args, **kwargs), wrapper(*args, **kwargs))
    assert served(wrapper) == (tuned + 2, fallback), ait.stats(wrapper)


def convnet():
    nn = torch.nn
    features = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(8, 4)).eval()


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.first, self.second = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        self.head = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.second(self.first(x).relu()))


class Outlier(torch.nn.Module):
    """The layer `sensitive` ignores a huge feature of its input, beside which int8 rounds the others to zero."""

    def __init__(self):
        super().__init__()
        self.first, self.sensitive, self.last = (torch.nn.Linear(64, 64, bias=False) for _ in range(3))
        self.register_buffer("gain", torch.tensor([3000.0] + [1.0] * 63))
        self.sensitive.weight.data[:, 0] = 0
        self.eval()

    def forward(self, x):
        return self.last(self.sensitive(self.first(x).tanh() * self.gain).relu())


@contextlib.contextmanager
def quantizations_only_from(name):
    """Without the other plugins that offer quantisations."""
    manager = plugin_manager()
    others = [one for one in manager.hook.aitune_quantizations.get_hookimpls() if name not in one.plugin_name]
    for one in others:
        manager.unregister(one.plugin)
    try:
        yield
    finally:
        for one in others:
            manager.register(one.plugin, one.plugin_name)
