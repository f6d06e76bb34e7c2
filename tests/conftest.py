import gc
import logging
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

import aitune.torch as ait
from aitune._builtin.local_jobs.plugin import server
from aitune.plugin import plugin_manager

settings.register_profile(
    "seeded", derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Or importing onnxruntime and openvino would contact their makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

# Or the warnings that a test sees would depend on the host's disk.
os.environ["AITUNE_CACHE_MIN_FREE_BYTES"] = "0"

# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need it to raise.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The libraries make millions of objects that all stay, and Python would keep looking through them.
gc.set_threshold(100_000, 20, 100)

if not torch.cuda.is_available():
    # Triton reads this when it is imported, and then runs kernels with NumPy.
    os.environ.setdefault("TRITON_INTERPRET", "1")

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores already.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def jobs_start_warm():
    with server.kept():  # or each test would start its own
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own folder, cache and seed, and the default settings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AITUNE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("AITUNE_PROGRESS", "0")
    torch.manual_seed(0)
    # Some libraries set the root logger's level when they are first used.
    logging.root.setLevel(logging.WARNING)
    logging.getLogger("aitune").setLevel(logging.NOTSET)
    yield
    ait.config.__init__()


@pytest.fixture
def register():
    """Registers plugin objects for the length of one test."""
    plugins = []

    def add(plugin):
        plugin_manager().register(plugin)
        plugins.append(plugin)
        return plugin

    yield add
    for plugin in plugins:
        plugin_manager().unregister(plugin)


@pytest.fixture
def warned(caplog):
    """Returns the warnings that AITune has logged so far, as one text."""
    return lambda: "\n".join(r.getMessage() for r in caplog.records if r.name == "aitune" and r.levelname == "WARNING")


@pytest.fixture(autouse=True)
def idle_host(request, monkeypatch):
    """The tests' own processes fill the cores, which would keep every search out of the cache."""
    if not request.node.get_closest_marker("busy_host"):
        monkeypatch.setattr("aitune._search.load._waited_seconds", dict)
