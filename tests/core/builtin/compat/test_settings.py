"""Settings and environment variables."""

import logging
import shutil

import pytest
import torch
from generators import build
from pipelines import Pipeline, latent_diffusion
from torch import nn

import aitune.torch as ait
from aitune._runtime.module import state_of
from aitune.errors import CheckpointError
from support import Snapshot, mlp, served, tuned

X = torch.randn(2, 8)


@pytest.mark.parametrize(("stored", "kept"), [(1, range(2, 13)), (float("inf"), [30])])
def test_more_stored_samples_reach_the_backend(stored, kept):
    seen = set()

    class Counting(Snapshot):
        def build(self, module, graph_spec, data, device, cache_dir):
            seen.update(args[0][0, 0].item() for args, _ in data)
            return super().build(module, graph_spec, data, device, cache_dir)

    ait.config.max_num_samples_stored = stored
    tuned(mlp(), [torch.full((8,), float(value)) for value in range(30)], Counting(), batch_sizes=[1])
    assert len(seen) in kept


@pytest.mark.parametrize("name", ["min_num_samples", "max_num_samples_stored"])
def test_a_count_under_one_is_refused(name):
    with pytest.raises(ValueError, match=name):
        setattr(ait.config, name, 0)


@pytest.mark.parametrize("device", ["meta", "cpu", "cuda"])
def test_few_samples_suffice_and_the_weights_stay_for_eager(device):
    assert (ait.config.min_num_samples, ait.config.device_after_tuning) == (100, "meta")
    ait.config.min_num_samples, ait.config.device_after_tuning = 1000, device
    fast = tuned(mlp(), X, Snapshot())
    torch.testing.assert_close(fast(X)[0], fast(X[0]))
    assert served(fast) == (1, 1)


def test_the_integrations_follow_their_variables(monkeypatch):
    assert ait.config.enable_transformers_integration and not ait.config.enable_diffusers_integration
    assert state_of(ait.Module(build("llama"))).step
    monkeypatch.setenv("AITUNE_TRANSFORMERS_INTEGRATION", "0")
    monkeypatch.setenv("AITUNE_DIFFUSERS_INTEGRATION", "yes")
    ait.config.__init__()
    assert not ait.config.enable_transformers_integration and ait.config.enable_diffusers_integration
    assert not state_of(ait.Module(build("llama"))).step


def test_a_diffusers_pipeline_needs_no_integration():
    ait.config.enable_diffusers_integration = False
    pipe, generate = latent_diffusion()
    info = ait.inspect(pipe, torch.randn(1, 4, 8), generate, number_of_iterations=1, warmup_iterations=0)
    assert "unet" in [entry.name for entry in info.get_modules()]


def test_a_save_can_leave_no_unpacked_folder(tmp_path):
    fast, storage = tuned(mlp(), X), ait.LocalTorchStorage("kept", True, True, True, "256")
    ait.save(fast, "m.ait", ait.LocalTorchStorage("kept"))
    assert (tmp_path / "kept/m").is_dir()
    ait.save(fast, "m.ait", storage)
    assert sorted(path.name for path in (tmp_path / "kept").iterdir()) == ["m.ait", "m_sha256_sums.txt"]
    assert torch.equal(ait.load(mlp(), "m.ait", storage)(X), fast(X))


def test_a_storage_can_refuse_to_overwrite(warned):
    storage = ait.LocalTorchStorage(compress_checkpoint=False, overwrite_checkpoint_on_tune=False, sha_type="512")
    before = (path := ait.save(tuned(mlp(), X), "m", storage)).read_bytes()
    with pytest.raises(CheckpointError, match="overwrite_checkpoint_on_tune"):
        ait.save(tuned(mlp(), X), "m", storage)
    assert path.read_bytes() == before and "sha_type='512' is ignored" in warned()


@pytest.mark.parametrize("quiet", [False, True])
def test_a_load_can_silence_other_libraries(quiet, register, caplog):
    from aitune import hookimpl

    other = logging.getLogger("another.library")

    class Noisy:
        @hookimpl
        def aitune_load_backend(self):
            other.warning("loading")

    path = ait.save(tuned(mlp(), X), "m")
    register(Noisy())
    ait.load(mlp(), path, disable_external_logging=quiet)
    other.warning("afterwards")
    assert caplog.messages == (["afterwards"] if quiet else ["loading", "afterwards"])


def test_a_full_disk_is_warned_of_once(monkeypatch, tmp_path, warned):
    tuned(mlp(), X)
    assert not warned()
    monkeypatch.setenv("AITUNE_CACHE_MIN_FREE_BYTES", str(2 * shutil.disk_usage(tmp_path).total))
    for _ in range(2):
        tuned(mlp(), X)
    assert warned().count("GiB free") == 1


def test_a_limit_that_is_no_number_is_named(monkeypatch, warned):
    monkeypatch.setenv("AITUNE_CACHE_MIN_FREE_BYTES", "5G")
    tuned(mlp(), X)
    assert "whole number of bytes, not '5G'" in warned()


def test_inspect_logs_its_search_when_asked(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "aitune")
    options = {"number_of_iterations": 1, "warmup_iterations": 0, "max_depth": 1}
    ait.inspect(Pipeline(), X, **options)
    assert not caplog.text
    monkeypatch.setenv("AITUNE_INSPECT_DEBUG", "1")
    ait.inspect(Pipeline(), X, **options)
    assert "net (Slow) at depth 0: timed in 3 calls" in caplog.text
    assert "unused (Slow) at depth 0: not called" in caplog.text
    assert "vae.decoder.linear (Linear) at depth 2: outside" in caplog.text


def test_inspect_raises_what_it_would_skip_when_asked(monkeypatch):
    monkeypatch.setenv("AITUNE_INSPECT_DEBUG_RAISE", "1")
    with pytest.raises(ValueError, match="expected 4D input"):
        ait.inspect(nn.BatchNorm2d(3).eval(), torch.randn(3, 4, 4))
