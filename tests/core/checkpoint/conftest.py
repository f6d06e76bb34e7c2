import hashlib
import json
import zipfile

import pytest
import torch

import aitune.torch as ait
from support import mlp, tuned


class Saved:
    """A small checkpoint, and ways to tamper with it."""

    def __init__(self, name="m.ait"):
        self.model, self.x = mlp(), torch.randn(2, 8)
        self.fast = tuned(self.model, self.x)
        self.path = ait.save(self.fast, name)
        self.sums = self.path.with_name(f"{self.path.stem}_sha256_sums.txt")
        self.folder = self.path.with_suffix("")
        with zipfile.ZipFile(self.path) as archive:
            self.members = {name: archive.read(name) for name in archive.namelist()}

    def rewrite(self, edit=None, add=None, compression=zipfile.ZIP_STORED):
        """A well-formed archive with an edited manifest or more members, and no sums file."""
        members = {**self.members, **(add or {})}
        manifest = json.loads(members.pop("manifest.json"))
        for name, data in (add or {}).items():
            manifest["files"][name] = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
        if edit:
            edit(manifest)
        with zipfile.ZipFile(self.path, "w", compression) as archive:
            for name, data in {**members, "manifest.json": json.dumps(manifest)}.items():
                archive.writestr(name, data)
        self.sums.unlink(missing_ok=True)

    def loads(self, **options):
        return torch.equal(ait.load(mlp(), self.path, **options)(self.x), self.model(self.x))

    def refused(self, message, error=RuntimeError, model=None):
        model = model or mlp()
        before = {name: value.clone() for name, value in model.state_dict().items()}
        with pytest.raises(error, match=message):
            ait.load(model, self.path)
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.fixture
def saved():
    return Saved()


@pytest.fixture
def save_as():
    return Saved
