"""Each refusal names its cause, and leaves the model as it was."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune._builtin.cli import main
from aitune.errors import CheckpointError, IncompatibleHostError
from support import mlp, served


def backend_of(manifest):
    return manifest["wrappers"][0]["graphs"][0]["routes"][0]["backend"]


@pytest.mark.parametrize("keep", [0, 0.5, 0.99])
def test_a_truncated_file(saved, keep):
    os.truncate(saved.path, int(keep * saved.path.stat().st_size))
    saved.refused("truncated", CheckpointError)


@pytest.mark.parametrize("with_sums", [True, False])
@pytest.mark.parametrize("unpacked", [True, False])
def test_one_flipped_byte(saved, with_sums, unpacked):
    data = bytearray(saved.path.read_bytes())
    data[data.index(saved.members["weights/00000.safetensors"][-64:])] ^= 1
    saved.path.write_bytes(data)
    if not with_sums:
        saved.sums.unlink()
    if not unpacked:
        shutil.rmtree(saved.folder)
    saved.refused("damaged", CheckpointError)


def test_a_sums_file_that_disagrees(saved):
    saved.sums.write_text(f"{'0' * 64}  m.ait\n")
    saved.refused(r"does not match the sha256 checksum in m_sha256_sums\.txt", CheckpointError)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_sums_file_that_went_through_windows_is_read(saved, encoding):
    saved.sums.write_text(saved.sums.read_text().upper().replace("  ", " *"), encoding, newline="\r\n")
    assert saved.loads()


def test_a_renamed_or_resized_layer(saved):
    renamed = nn.Sequential()
    for name, layer in zip(("0", "1", "head"), mlp(), strict=True):
        renamed.add_module(name, layer)
    saved.refused(r"the model has no '2.weight'.*the checkpoint has no 'head.weight'", CheckpointError, renamed)
    saved.refused(r"'0.weight' has the shape \[16, 9\]", CheckpointError, mlp(9))


def another_gpu(manifest):
    backend_of(manifest)["requires"]["same_gpu"], manifest["host"]["gpu_architecture"] = True, "sm_35"


def an_absent_feature(manifest):
    backend_of(manifest)["requires"]["native"] = True
    manifest["host"]["cpu_features"].append("avx1024")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (another_gpu, "sm_35"),
        (an_absent_feature, "lacks the features avx1024"),
        (lambda m: backend_of(m).update(id="acme.backend"), "no installed plugin has the backend 'acme.backend'"),
        (lambda m: backend_of(m)["requires"]["packages"].update({"aitune-backend-acme": None}), "aitune-backend-acme"),
        (lambda m: backend_of(m)["requires"]["packages"].update(torch="1.0"), r"built with torch 1\.0"),
    ],
)
def test_tuned_code_that_cannot_run_here(saved, edit, message, warned):
    saved.rewrite(edit)
    saved.refused(f"{message}.*allow_untuned=True", IncompatibleHostError)
    assert main(["verify", str(saved.path)]) == 3
    loaded = ait.load(mlp(), saved.path, allow_untuned=True)
    assert torch.equal(loaded(saved.x), saved.model(saved.x)) and served(loaded) == (0, 1) and "untuned" in warned()


def test_a_later_format(saved):
    saved.rewrite(lambda manifest: manifest.update(format=99))
    saved.refused("format 99.*Upgrade", CheckpointError)


@pytest.mark.parametrize("name", ["../../../escaped", "weights/../../../../escaped", "{tmp}/escaped"])
def test_a_member_that_leaves_the_folder(saved, name, tmp_path):
    saved.rewrite(add={name.format(tmp=tmp_path): b"x"})
    saved.refused("leaves its folder", CheckpointError)
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.slow
@pytest.mark.parametrize(("declared", "message"), [(10, "but declares 10"), (80 << 20, "times its own size")])
def test_an_archive_that_unpacks_to_far_more(saved, declared, message):
    shutil.rmtree(saved.folder)
    saved.rewrite(lambda m: m["files"]["big"].update(size=declared), {"big": bytes(80 << 20)}, zipfile.ZIP_DEFLATED)
    saved.refused(message, CheckpointError)
    assert not saved.folder.exists()


def test_a_missing_file_is_named_where_it_was_sought():
    with pytest.raises(FileNotFoundError, match=str(Path("checkpoints/absent.ait").absolute())):
        ait.load(mlp(), "absent.ait")


def test_a_device_map_is_checked(saved):
    for device_map, message in (({"absent": "cpu"}, "absent"), ({"": "cuda:99"}, "cuda:99")):
        with pytest.raises(ValueError, match=message):
            saved.loads(device_map=device_map)
    assert saved.loads(device_map={"Sequential": "cpu"})
