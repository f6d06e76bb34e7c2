"""The entry point."""

from __future__ import annotations

import threading

import attrs

from aitune import hookimpl
from aitune.errors import JobError
from aitune.plugin import Job, run_job_locally
from aitune_ray.settings import cluster_address, config


@hookimpl
def aitune_run_job(job: Job, cancelled: threading.Event) -> bool | None:
    if not (address := cluster_address()):
        return None
    from aitune_ray.hosts import needs_of

    options = {
        "job": attrs.asdict(job, filter=lambda field, _: field.name != "folder"),
        "needs": needs_of(job),
        "settings": attrs.asdict(attrs.evolve(config, address=address)),
    }
    # Ray's driver is a local job itself. Ray ends a driver whose cluster dies, and this process may have its own Ray.
    try:
        return run_job_locally(Job("aitune_ray.driver:drive", job.folder, job.inputs, job.outputs, options), cancelled)
    except JobError as error:
        raise JobError(str(error).removeprefix("JobError: "), transient=error.transient) from None
