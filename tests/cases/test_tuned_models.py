"""A tuned model's life on each real backend: tuned twice, failing, saved, loaded, copied and deleted.

The tests share one cache folder and two sets of weights, so each backend compiles as little as it can.
"""

import contextlib
import copy
import ctypes
import errno
import gc
import json
import os
import shutil
import weakref
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from cases.subjects import OPTIONS, TABLE_BYTES, WIDTH, Encoder, Pipeline, on_each_device, quick_aot, replayed
from torch import nn

import aitune
import aitune.torch as ait
from aitune.errors import IncompatibleHostError
from aitune.plugin import Tolerance
from aitune.torch import backend as backends
from aitune.torch.tune_strategy import FirstWinsStrategy
from backend_support import assert_serves, jobs_here
from support import forced, graphs, run_python, served, tuned

pytestmark = pytest.mark.slow

LIMIT, SIZES = 5e-2, [2]


KINDS = {
    "jit": ("cpu", lambda: backends.TorchInductorJitBackend(freezing=True)),
    "aot": ("cpu", quick_aot),
    "onnxruntime": ("cpu", lambda: backends.ONNXRuntimeBackend()),
    "torchao": ("cpu", lambda: backends.TorchAOBackend(quantization="int8wo")),
    "eager-fp16-replayed": ("cuda", lambda: replayed(backends.TorchEagerBackend())),
    "jit-fp16-replayed": ("cuda", lambda: replayed(backends.TorchInductorJitBackend(freezing=True))),
    "aot-fp16-replayed": ("cuda", lambda: replayed(backends.TorchInductorAotBackend(freezing=True))),
    "torchao-replayed": ("cuda", lambda: backends.TorchAOBackend(quantization="int8wo", compile=False)),
}
WITH_FILES = ("aot", "onnxruntime", "aot-fp16-replayed")


def over(names):
    marks = {"cpu": [], "cuda": [pytest.mark.gpu]}
    return pytest.mark.parametrize("kind", [pytest.param(n, marks=marks[KINDS[n][0]]) for n in names], indirect=True)


class Kind:
    """One backend on one device."""

    def __init__(self, name, folder):
        self.name, self.folder, (self.device, self.backend) = name, folder, KINDS[name]

    def model(self, seed=0):
        return Encoder(seed).to(self.device)

    def input(self, *rows):
        return torch.randn(*(rows or SIZES), WIDTH, device=self.device)

    def tune(self, model, x=None):
        return tuned(model, self.input() if x is None else x, self.backend(), batch_sizes=SIZES)

    def checkpoint(self, seed=0):
        path = self.folder / f"{self.name}-{seed}.ait"
        return path if path.exists() else ait.save(self.tune(self.model(seed)), path)

    def assert_serves(self, fast, seed=0, x=None):
        assert_serves(fast, self.model(seed), self.input() if x is None else x, limit=LIMIT)


def kinds_on(device, folder):
    return [Kind(name, folder) for name in KINDS if KINDS[name][0] == device]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def _one_cache(isolated, shared, monkeypatch):
    monkeypatch.setenv("AITUNE_CACHE_DIR", str(shared / "cache"))


@pytest.fixture
def kind(request, shared):
    kind = Kind(request.param, shared)
    with jobs_here() if kind.device == "cpu" else contextlib.nullcontext():
        yield kind


@over(KINDS)
def test_a_second_model_of_the_class_and_then_the_first_again(kind):
    first, second = kind.tune(kind.model(0)), kind.tune(kind.model(1))
    kind.assert_serves(first, 0)
    kind.assert_serves(second, 1)
    ait.tune(first, kind.input(), batch_sizes=SIZES)
    kind.assert_serves(first, 0)
    kind.assert_serves(second, 1)
    for seed, fast in enumerate((first, second)):  # which spares later tests a tuning
        ait.save(fast, kind.folder / f"{kind.name}-{seed}.ait")


@over(["onnxruntime"])  # AOTInductor's files are kept by the same code, and cost another compilation
def test_one_model_at_two_shapes_shares_a_cache_folder(kind):
    flat, deep = kind.tune(kind.model()), kind.tune(kind.model(), kind.input(2, 3))
    kind.assert_serves(flat)
    kind.assert_serves(deep, x=kind.input(2, 3))


class Fault:
    """Once armed, the innermost runner raises after its work, through every layer of the stack above it."""

    armed = False

    @aitune.hookimpl(wrapper=True)
    def aitune_infer(self):
        run = yield

        def failing(tensors):
            result = run(tensors)
            if self.armed:
                self.armed = False
                raise RuntimeError("the hundredth call")
            return result

        return failing


@over(KINDS)
def test_the_original_answers_from_the_call_that_fails_on(kind, register, warned):
    fault, model = register(Fault()), kind.model()
    fast = kind.tune(model)
    for call in range(1, 111):
        x, fault.armed = kind.input(), call == 100
        Tolerance(LIMIT if call < 100 else 1e-5).check(model(x), fast(x))
        assert torch.is_grad_enabled()
    assert served(fast) == (99, 11) and warned().count("the hundredth call") == 1
    ait.tune(fast, kind.input(), batch_sizes=SIZES)
    kind.assert_serves(fast)


@over(KINDS)
@torch.no_grad()
def test_an_edit_through_data_shows_on_the_next_call_and_can_be_undone(kind):
    model = kind.model()
    fast, x, update = kind.tune(model), kind.input(), 0.05 * torch.randn_like(model.head.weight)
    model.head.weight.data += update
    Tolerance(LIMIT).check(model(x), fast(x))
    model.head.weight.data -= update
    kind.assert_serves(fast)


@over(KINDS)
@torch.no_grad()
def test_no_backend_overflows_where_eager_is_finite(kind):
    model = kind.model()
    fast, x = kind.tune(model), kind.input() * 1e6
    Tolerance(LIMIT).check(model(x), fast(x))
    kind.assert_serves(fast)


class Stateful(nn.Module):
    """Every kind of state at once, around a child that has none."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.norm, self.dropout = encoder, nn.BatchNorm1d(WIDTH), nn.Dropout()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count += 1
        return self.encoder(self.dropout(self.norm(x.add_(1)))) + self.count


@over(KINDS)
def test_state_around_a_tuned_child_stays_as_it_was(kind):
    def random_state():
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if kind.device == "cuda" else [])]

    model, data = Stateful(kind.model()).to(kind.device), kind.input()
    twin, before = copy.deepcopy(model), [data.clone(), random_state()]
    model.encoder = ait.Module(model.encoder, strategy=forced(kind.backend()))
    fast = ait.Module(model, strategy=forced(kind.backend()))
    ait.tune(fast, data, batch_sizes=SIZES)
    torch.testing.assert_close([data, random_state()], before, atol=0, rtol=0)
    torch.testing.assert_close(fast.state_dict(), twin.state_dict(), atol=0, rtol=0)
    assert [part.training for part in fast.modules()] == [part.training for part in twin.modules()]
    answers, states = [], []
    for module in (twin, fast):
        torch.manual_seed(1)
        x = data.clone()
        with torch.no_grad():
            answers.append([module(x) - count for count in (1, 2)])
        states.append([x, module.state_dict()])
    Tolerance(LIMIT).check(*answers)
    torch.testing.assert_close(*states)
    assert served(model.encoder) == (2, 0)


@over(KINDS)
def test_options_that_were_not_tuned_get_the_originals_answer(kind):
    model = kind.model()
    fast, x = kind.tune(model), kind.input()
    with torch.no_grad():
        for option in OPTIONS * 2:
            Tolerance(LIMIT).check(model(x, option), fast(x, option))
    assert served(fast) == (2, 22)


@over(KINDS)
def test_save_pretrained_and_deepcopy_keep_the_original_weights(kind):
    from transformers import PretrainedConfig, PreTrainedModel

    class Host(PreTrainedModel):
        config_class = PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.encoder = Encoder(seed=2)
            self.post_init()

    host = Host(PretrainedConfig())
    host.encoder = kind.tune(kind.model())
    kind.assert_serves(host.encoder)
    host.save_pretrained("saved")
    model, x = kind.model(), kind.input()
    for twin in (Host.from_pretrained("saved").to(kind.device), copy.deepcopy(host)):
        torch.testing.assert_close(twin.encoder.state_dict(), model.state_dict(), atol=0, rtol=0)
        torch.testing.assert_close(twin.encoder(x), model(x))
        nn.init.zeros_(twin.encoder.head.weight)
    kind.assert_serves(host.encoder)


@on_each_device
def test_part_of_a_pipeline_loads_in_a_new_process(device, shared):
    """One process for all backends, since starting it costs more than any load."""
    paths = []
    for kind in kinds_on(device, shared):
        pipeline = Pipeline(0, device)
        pipeline.encoder = ait.Module(pipeline.encoder, strategy=forced(kind.backend()))
        ait.tune(pipeline, kind.input(), batch_sizes=SIZES)
        paths.append(ait.save(pipeline, kind.name))
    code = f"""
        import sys, torch, aitune.torch as ait
        from backend_support import assert_serves
        from cases.subjects import WIDTH, Pipeline

        for path in sys.argv[1:]:
            print(path)
            loaded, x = ait.load(Pipeline(1, "{device}"), path), torch.randn(2, WIDTH, device="{device}")
            assert_serves(loaded, Pipeline(0, "{device}"), x, limit={LIMIT})
            assert not isinstance(loaded.decoder, ait.Module)
    """
    done = run_python(code, *paths, env={"AITUNE_CACHE_DIR": "empty"})
    assert all(str(path) in done.stdout for path in paths)


def copied(path, to="m.ait"):
    return Path(shutil.copy(path, to)).absolute()


@over(WITH_FILES)
def test_a_newer_archive_loads_while_the_older_ones_code_serves(kind):
    older = ait.load(kind.model(2), copied(kind.checkpoint(0)))
    newer = ait.load(kind.model(2), copied(kind.checkpoint(1)))
    kind.assert_serves(older, 0)
    kind.assert_serves(newer, 1)


@over(WITH_FILES)
def test_saving_over_the_checkpoint_that_serves_spares_it_and_the_users_file(kind):
    path = copied(kind.checkpoint(0))
    loaded = ait.load(kind.model(2), path)
    Path("m/notes.txt").write_text("mine")
    ait.save(kind.tune(kind.model(1)), path)
    kind.assert_serves(loaded, 0)
    kind.assert_serves(ait.load(kind.model(2), path), 1)
    kind.assert_serves(ait.load(kind.model(2), ait.save(loaded, "again")), 0)
    assert Path("m/notes.txt").read_text() == "mine"


@over(WITH_FILES)
def test_code_from_a_read_only_folder_serves(kind, monkeypatch):
    Path("locked").mkdir()
    path = copied(kind.checkpoint(), "locked/m.ait")

    def refusing(mkdir):  # permissions do not stop root, who runs CI
        def refuse(folder, *args, **kwargs):
            if Path(folder).is_relative_to(path.parent):
                raise OSError(errno.EROFS, "Read-only file system")
            mkdir(folder, *args, **kwargs)

        return refuse

    for owner in (os, Path):
        monkeypatch.setattr(owner, "mkdir", refusing(owner.mkdir))
    kind.assert_serves(ait.load(kind.model(2), path))
    assert os.listdir("locked") == ["m.ait"]


def with_manifest(path, edit):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile("edited.ait", "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, edit(data.decode()) if name == "manifest.json" else data)
    return Path("edited.ait").absolute()


@over(KINDS)
def test_only_native_code_is_refused_on_other_hardware(kind):
    def elsewhere(text):
        manifest = json.loads(text)
        if kind.device == "cuda":
            manifest["host"]["gpu_architecture"] = "sm_35"
        else:
            manifest["host"]["cpu_features"].append("avx1024")
        return json.dumps(manifest)

    path = with_manifest(kind.checkpoint(), elsewhere)
    if kind.name.startswith("aot"):
        with pytest.raises(IncompatibleHostError, match=r"(sm_35|avx1024).*allow_untuned=True"):
            ait.load(kind.model(2), path)
    else:
        kind.assert_serves(ait.load(kind.model(2), path))


@over(name for name in KINDS if not name.startswith("eager"))
def test_a_checkpoint_names_the_plugin_that_it_needs(kind):
    path = with_manifest(kind.checkpoint(), lambda text: text.replace('"aitune-backend-', '"aitune-backend-absent-'))
    with pytest.raises(IncompatibleHostError, match=r"needs aitune-backend-absent-.*allow_untuned=True"):
        ait.load(kind.model(2), path)


class LastWins(FirstWinsStrategy):
    """Builds and measures every candidate each time, and keeps the last whoever wins a timing."""

    cacheable = False

    def _choose(self, contest):
        outcomes = contest.in_turn(self.backends)
        return contest.award([next(outcomes) for _ in self.backends][-1])


class Builds:
    """Weak references to every backend that is activated, the inner ones of a stack too."""

    def __init__(self):
        self.references = []

    @aitune.hookimpl(wrapper=True)
    def aitune_infer(self, backend):
        self.references.append(weakref.ref(backend))
        return (yield)


def bytes_held(device):
    gc.collect()
    gc.collect()  # what the finalisers of the first let go
    if device == "cuda":
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


@on_each_device
def test_memory_returns_after_ten_models_and_their_losers(device, shared, register):
    a, b, c, d = kinds_on(device, shared)
    builds, weights = register(Builds()), []

    def tune_and_delete(*pairs):
        for loser, winner in pairs:
            strategy = LastWins([loser.backend(), winner.backend()]).enable_performance_validation(False)
            fast = ait.optimize(winner.model(), winner.input(), strategy=strategy, batch_sizes=SIZES)
            assert [trial.status for trial in graphs(fast)[0].trials] == ["slower", "selected"]
            winner.assert_serves(fast)
            weights.append(weakref.ref(fast.table))
            del fast
        return bytes_held(device)

    before = tune_and_delete((a, b), (c, d))  # each library's first use takes memory for good
    after = tune_and_delete(*[(b, a), (d, c), (a, b), (c, d)] * 2)
    assert len(builds.references) >= 20 and [alive for ref in builds.references if (alive := ref())] == []
    assert len(weights) == 10 and all(weight() is None for weight in weights)
    # Each backend won twice and lost twice, so a leak is at least two tables, in fp16 on a GPU.
    assert after - before < (0.5 if device == "cuda" else 1.5) * TABLE_BYTES
