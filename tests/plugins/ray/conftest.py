import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import aitune_ray
from support import ROOT

HERE = Path(__file__).parent


def confined(home):
    """The environment in which Ray talks to nothing but loopback."""
    # With usage statistics off, Ray still asks three clouds' metadata servers where it runs, unless this file exists.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").mkdir()
    (home / ".ray" / "auth_token").write_text(secrets.token_hex(32))  # for tests that run before any cluster too
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # it would report that they are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: it binds loopback, and seeks no outside route
        "RAY_AUTH_MODE": "token",
        "RAY_enable_metrics_collection": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_memory_monitor_refresh_ms": "0",  # other tests share the host's memory
        "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0",  # or one node's replica would get every request
        "ORT_DISABLE_TELEMETRY": "1",
        "RAY_ADDRESS": "",
    }


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """Folders that each hold the distribution `ray_jobs`, by version."""
    folders = {}
    for version in ("1.0", "2.0", "3.0"):
        folders[version] = folder = tmp_path_factory.mktemp("release")
        (folder / "ray_jobs.py").write_text((HERE / "ray_jobs.py").read_text())
        (folder / f"ray_jobs-{version}.dist-info").mkdir()
        (folder / f"ray_jobs-{version}.dist-info" / "METADATA").write_text(f"Name: ray_jobs\nVersion: {version}\n")
    return folders


@pytest.fixture(scope="session")
def ray_environment():
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # a short path, since sockets go under it
        yield confined(Path(home))


@pytest.fixture(scope="session")
def running_cluster(releases, ray_environment):
    """The address of two nodes, with ray_jobs 1.0 and 2.0."""
    told = Path(ray_environment["HOME"], "address")
    shared = [str(ROOT / "examples"), *filter(None, [os.environ.get("PYTHONPATH")])]
    paths = [os.pathsep.join([str(releases[version]), *shared]) for version in ("1.0", "2.0")]
    command = [sys.executable, HERE / "cluster.py", told, *paths]
    with subprocess.Popen(command, env={**os.environ, **ray_environment}, stdin=subprocess.PIPE) as process:
        while not (told.exists() and told.read_text().endswith("\n")):
            assert process.poll() is None, "the cluster did not start"
            time.sleep(0.1)
        yield told.read_text().strip()


@pytest.fixture(autouse=True)
def _confined(ray_environment, monkeypatch):
    for name, value in ray_environment.items():
        monkeypatch.setenv(name, value)
    yield
    aitune_ray.config.__init__()


@pytest.fixture
def cluster(running_cluster, releases, monkeypatch):
    monkeypatch.setenv("AITUNE_RAY_ADDRESS", running_cluster)
    monkeypatch.syspath_prepend(releases["1.0"])
    return running_cluster
