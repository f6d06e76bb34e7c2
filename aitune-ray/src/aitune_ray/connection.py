"""Joining the cluster, or saying quickly why not."""

from __future__ import annotations

import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from urllib.parse import urlsplit

from aitune.errors import JobError

_WAY_OUT = "Check AITUNE_RAY_ADDRESS or aitune_ray.config.address, or unset them to compile on this host."


def _endpoint(address: str) -> tuple[str, int]:
    """Ray itself would take "local" as the order to start a cluster."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme in ("", "ray") and parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise JobError(
        f"{address!r} is no Ray address, such as ray://host:10001, host:6379 or auto. {_WAY_OUT}", transient=True
    )


def _join(address: str, endpoint: tuple[str, int] | None) -> None:
    if endpoint:
        socket.create_connection(endpoint).close()  # Ray takes minutes to give up on a closed port
    # Under `uv run`, Ray would upload the job's folder and start workers through uv. It reads this on import.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    import ray

    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)


def connect(address: str, timeout_s: float) -> None:
    """After a failure the process must end, since a thread may still be trying."""
    joining = ThreadPoolExecutor(1).submit(_join, address, None if address == "auto" else _endpoint(address))
    cause = joining.exception() if wait([joining], timeout_s).done else f"no answer in {timeout_s:g} s"
    if cause is not None:
        raise JobError(f"the Ray cluster at {address} cannot be reached ({cause}). {_WAY_OUT}", transient=True)
