"""Each way to install runs the main job outside the checkout.

The environments are new, and borrow other people's packages from this one, so pip has only ours to install.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from pretrained_support import client_of, save_model
from support import ROOT

pytestmark = pytest.mark.slow

MEMBERS = sorted(path.parent.name for path in ROOT.glob("aitune-*/pyproject.toml"))
MAIN_JOB = """
import torch, aitune, aitune.torch as ait
from aitune.plugin import plugin_manager
model, x = torch.nn.Linear(8, 4).eval(), torch.randn(2, 8)
loaded = ait.load(torch.nn.Linear(8, 4), ait.save(ait.optimize(model, x, time_budget_s={budget}), "m"))
torch.testing.assert_close(loaded(x), model(x), atol=2e-2, rtol=2e-2)
print(aitune.__file__, ait.get_report(loaded), *dict(plugin_manager().list_name_plugin()))
"""


def run(*command, **options):
    return completed(*command, **options).stdout


def completed(*command, **options):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment = {**outside, **options.pop("env", {})}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin/python"
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "aitune" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))

    def pip(self, *arguments):
        run(self.python, "-m", "pip", *arguments)

    def install(self, *what):
        self.pip("install", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile", *what)

    def runs_the_main_job(self):
        shown = run(self.python, "-c", MAIN_JOB.format(budget=4))
        assert shown.startswith(str(self.folder)) and "TorchInductor" in shown and "ONNXRuntime" in shown
        assert "usage: aitune" in run(self.folder / "bin/aitune", "--help")

    def tunes_and_serves(self):
        aitune, model = self.folder / "bin/aitune", save_model("embedder", self.folder / "model")
        run(aitune, "tune", model, "--output", "m.ait", "--time-budget", "4")
        shutil.rmtree(model)
        outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [aitune, "serve", "m.ait", "--port", "0"]
        with subprocess.Popen(command, env=outside, stdout=subprocess.PIPE, text=True) as server:
            try:
                answer = client_of(server.stdout.readline().split()[-1]).embeddings.create(model="m", input="a cat")
            finally:
                server.terminate()
        assert sum(value**2 for value in answer.data[0].embedding) == pytest.approx(1, abs=1e-3)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree as a repository of its own."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in MEMBERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "all"]):
        run("git", *command, cwd=folder)
    return folder


def test_pip_install_of_a_checkout(environment, checkout):
    environment.install(f"{checkout}[serve]")
    environment.runs_the_main_job()


def test_pip_install_of_a_git_url(environment, checkout):
    environment.install(f"git+{checkout.as_uri()}")
    environment.runs_the_main_job()


def test_the_root_wheel_built_from_its_sdist(environment, checkout, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", checkout)
    environment.install(*tmp_path.glob("dist/*.whl"))
    environment.runs_the_main_job()


def test_each_members_wheel_with_the_core_alone(environment, checkout, tmp_path):
    wheels = {}
    for member in MEMBERS:
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / member, cwd=checkout / member)
        (wheels[member],) = (tmp_path / member).iterdir()
        names = zipfile.ZipFile(wheels[member]).namelist()
        assert {"py.typed", "LICENSE"} <= {Path(name).name for name in names}
    environment.install(wheels.pop("aitune-core"))
    alone = "import torch, aitune.torch as ait; ait.optimize(torch.nn.ReLU(), torch.ones(1, 1))"
    with pytest.raises(AssertionError, match=r"No strategy is installed.*aitune-strategies"):
        run(environment.python, "-c", alone)
    for member, wheel in wheels.items():
        environment.install("--target", tmp_path / "alone", "--no-deps", wheel)
        shown = run(environment.folder / "bin/aitune", "info", env={"PYTHONPATH": str(tmp_path / "alone")})
        assert [name for name in wheels if f"  {name} " in shown] == [member] and "failed to load" not in shown
        shutil.rmtree(tmp_path / "alone")
    environment.install(*wheels.values())
    environment.runs_the_main_job()
    environment.tunes_and_serves()


def test_the_quickstart_without_a_network_says_so_and_prints_nothing_like_an_error(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    done = completed(sys.executable, ROOT / "examples/quickstart.py", "--time-budget-s=4", env=offline)
    assert "random weights" in done.stdout and done.stdout.count("Unseen input") == 3
    assert not re.search("Failed|Warning|deprecated", done.stderr)
