import socket

import pytest
import torch

import aitune_ray
from aitune._backend.job_pool import run_jobs
from aitune.errors import JobError
from aitune.plugin import Job
from aitune_ray.hosts import mismatches, needs_of
from support import run_python

pytestmark = pytest.mark.slow


def failure(tmp_path):
    (outcome,) = run_jobs([Job("builtins:print", tmp_path, (), ())])
    assert isinstance(outcome.error, JobError)
    return str(outcome.error)


def test_with_no_address_jobs_stay_here_and_ray_is_never_imported():
    run_python("""
        import pathlib, sys
        from aitune._backend.job_pool import run_jobs
        from aitune.plugin import Job

        assert run_jobs([Job("builtins:print", pathlib.Path.cwd(), (), ())])[0].error is None
        assert "aitune_ray.plugin" in sys.modules and not {"ray", "aitune_ray.hosts"} & sys.modules.keys()
    """)


@pytest.mark.parametrize(
    ("scheme", "listens", "cause"),
    [("", False, "refused"), ("ray://", False, "refused"), ("", True, "no answer in 2 s")],
)
def test_a_cluster_that_cannot_be_reached_is_a_clear_error(scheme, listens, cause, tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        if listens:
            reserved.listen()
        aitune_ray.config.address = address = f"{scheme}127.0.0.1:{reserved.getsockname()[1]}"
        aitune_ray.config.connect_timeout_s = 2
        message = failure(tmp_path)
    assert message.startswith(f"the Ray cluster at {address} cannot be reached")
    assert cause in message and "AITUNE_RAY_ADDRESS" in message


@pytest.mark.parametrize("address", ["local", "127.0.0.1:port"])
def test_a_malformed_address_is_named(address, tmp_path, monkeypatch):
    monkeypatch.setenv("AITUNE_RAY_ADDRESS", address)
    assert failure(tmp_path).startswith(f"{address!r} is no Ray address")


def test_settings_are_checked():
    with pytest.raises(AttributeError, match="adress"):
        aitune_ray.config.adress = "auto"
    with pytest.raises(ValueError, match="retries"):
        aitune_ray.config.retries = -1


def test_a_worker_needs_the_jobs_runtime_and_the_same_hardware(tmp_path):
    needs = needs_of(Job("aitune_backend_onnxruntime.job:compile_model", tmp_path, (), ()))
    assert {"aitune-core", "aitune-backend-onnxruntime", "onnxruntime", "torch"} <= needs["versions"].keys()
    assert mismatches(needs, "cpu") == []
    other = {**needs, "hardware": {**needs["hardware"], "the CPU feature avx99": "present", "the GPU": "H100"}}
    assert mismatches(other, "cpu") == ["the CPU feature avx99 is absent, not present", "the GPU is absent, not H100"]
    assert mismatches({**needs, "versions": {"torch": "1.0"}}, "cpu")[0].startswith(f"torch is {torch.__version__[:4]}")
    assert mismatches({**needs, "modules": ["my_operators"]}, "cpu") == ["it cannot import my_operators"]
