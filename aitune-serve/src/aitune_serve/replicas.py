"""The same application as Ray Serve replicas."""

from __future__ import annotations

import os
import signal
import threading

import ray
from ray import serve

from aitune.errors import AITuneError
from aitune_serve.app import create_app
from aitune_serve.guard import Guard
from aitune_serve.server import announce, warn_if_open
from aitune_serve.settings import Settings

_NAME = "aitune"
_DRAIN_S = 600


def serve_replicas(settings: Settings, host: str, port: int, replicas: int) -> None:
    """Every node needs the checkpoint at the same path. Returns after SIGTERM or Ctrl-C, once the replicas are gone."""
    if not port:
        raise AITuneError("--replicas needs a fixed --port.")
    warn_if_open(settings, host)
    _connect()

    def build() -> Guard:
        return create_app(settings)

    deployment = serve.deployment(
        name=_NAME,
        num_replicas=replicas,
        ray_actor_options={"num_gpus": 1} if (settings.device or "").startswith("cuda") else {},
        # Above the application's own limit, so that it is the one to refuse, in its own words.
        max_ongoing_requests=2 * settings.max_requests,
        max_queued_requests=settings.max_requests,
        graceful_shutdown_timeout_s=_DRAIN_S,
        logging_config={"enable_access_log": False},
    )(serve.ingress(build)())
    serve.start(http_options={"host": host, "port": port})
    try:
        try:
            serve.run(deployment.bind(), name=_NAME)
        except RuntimeError as error:
            raise AITuneError(f"The replicas did not start: {str(error).strip().splitlines()[-1]}") from error
        stopping = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stopping.set())
        announce(settings, host, port)
        stopping.wait()
    finally:
        serve.delete(_NAME)


def _connect() -> None:
    if ray.is_initialized():
        return
    try:
        ray.init(os.environ.get("AITUNE_RAY_ADDRESS") or "auto", log_to_driver=False)
    except ConnectionError as error:
        raise AITuneError(
            "No Ray cluster was found. Start one with `ray start --head`, or name one in AITUNE_RAY_ADDRESS."
        ) from error
