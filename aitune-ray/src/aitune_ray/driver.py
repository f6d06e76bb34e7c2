"""One job's way to a matching worker and back. It runs in a child process, whose output is the job's `build.log`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from aitune.errors import JobError
from aitune_ray.connection import connect
from aitune_ray.settings import RayConfig


def drive(folder: Path, job: dict[str, Any], needs: dict[str, Any], settings: dict[str, Any]) -> None:
    config = RayConfig(**settings)
    connect(str(config.address), config.connect_timeout_s)
    import ray

    from aitune_ray.placement import Placement

    placement = Placement(needs, job["device"], config.cpus_per_job)
    # Ray's memory monitor kills a worker with an error that is no `RayActorError`.
    lost = (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError)
    for attempt in range(1, config.retries + 2):
        try:
            with placement.worker() as worker:
                return _run(worker, folder, job)
        except lost as error:
            print(f"The Ray worker was lost, on attempt {attempt}: {error}")
    raise JobError(
        f"the job lost its Ray worker on every attempt ({config.retries + 1}); it may be out of memory", transient=True
    )


def _run(worker: Any, folder: Path, job: dict[str, Any]) -> None:
    import ray

    from aitune_ray.worker import CHUNK

    for name in job["inputs"]:
        with (folder / name).open("rb") as file:
            while True:  # at least once, for an empty file
                ray.get(worker.append.remote(name, chunk := file.read(CHUNK)))
                if len(chunk) < CHUNK:
                    break
    ray.get(worker.start.remote(job))
    ended, error = False, None
    while not ended:
        printed, ended, error = ray.get(worker.poll.remote())
        sys.stdout.buffer.write(printed)
    if error is not None:
        raise JobError(error)
    for name in job["outputs"]:
        chunk = ray.get(worker.read.remote(name, 0))
        if chunk is None:
            raise JobError(f"the job ended without writing {name}")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as target:
            while target.write(chunk) == CHUNK:
                chunk = ray.get(worker.read.remote(name, target.tell()))
