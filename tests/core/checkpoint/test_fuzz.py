"""Any archive loads or gets a `CheckpointError`, under a cap on memory."""

import contextlib
import json
import resource
import zipfile

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aitune.torch as ait
from aitune._builtin.cli import main
from aitune.errors import CheckpointError
from support import mlp

pytestmark = pytest.mark.slow

REMOVED = object()
ODD = [
    REMOVED,
    None,
    True,
    0,
    -1,
    10**12,
    1.5,
    "",
    "x",
    "../x",
    "cuda:7",
    "meta",
    "int8",
    [],
    {},
    [[]],
    [10**12],
    ["x"],
]


@pytest.fixture(autouse=True)
def capped_memory(saved):
    saved.loads()
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (1 << 30), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, limits)


def loads_or_is_refused(saved):
    """Returns the loaded model, if any. A refused one is as it was or, if a backend's own load failed, whole."""
    model = mlp()
    before = model(saved.x)
    assert main(["show", str(saved.path)]) in (0, 1)
    try:
        return ait.load(model, saved.path)
    except CheckpointError as error:
        message = str(error)
    assert saved.path.name in message or "cannot run here" in message
    assert any(torch.equal(model(saved.x), answer) for answer in (before, saved.model(saved.x)))
    return None


def places(value, path=()):
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, part in parts:
        yield (*path, key)
        if key != "cpu_features":
            yield from places(part, (*path, key))


def test_any_value_anywhere_in_the_manifest(saved):
    @settings(max_examples=400)
    @given(st.sampled_from(list(places(json.loads(saved.members["manifest.json"])))), st.sampled_from(ODD))
    def check(path, value):
        def edit(holder):
            for key in path[:-1]:
                holder = holder[key]
            holder.__delitem__(path[-1]) if value is REMOVED else holder.__setitem__(path[-1], value)

        saved.rewrite(edit)
        # A backend's settings decide its answers, and checkpoints are trusted.
        if (loaded := loads_or_is_refused(saved)) is not None and "state" not in path:
            torch.testing.assert_close(loaded(saved.x), saved.model(saved.x))

    check()


def test_any_bytes_anywhere_in_the_archive(saved):
    whole = saved.path.read_bytes()
    saved.sums.unlink()
    # Half of the edits go to the zip's own records, which are a small part of it.
    offsets = st.integers(0, len(whole) - 1) | st.integers(0, 80) | st.integers(len(whole) - 200, len(whole) - 1)

    @settings(max_examples=300)
    @given(offsets, st.binary(max_size=8), st.booleans())
    def check(offset, data, overwrite):
        saved.path.write_bytes(whole[:offset] + data + whole[offset + (len(data) if overwrite else 1) :])
        if (loaded := loads_or_is_refused(saved)) is not None:
            assert torch.equal(loaded(saved.x), saved.model(saved.x))

    check()


@pytest.mark.parametrize(
    "text", [b"[" * 200 + b"]" * 200, b"[" * 10**6, b" " * (40 << 20), b"1" * 10**6, b"\xff", b"7"], ids=len
)
def test_a_manifest_beyond_the_limits(saved, text):
    with zipfile.ZipFile(saved.path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", text)
    with contextlib.suppress(FileNotFoundError):
        saved.sums.unlink()
    saved.refused("not a checkpoint", CheckpointError)
