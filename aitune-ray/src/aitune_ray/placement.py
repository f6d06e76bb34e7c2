"""Finding a free worker that matches the tuning host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import ray

from aitune.errors import JobError
from aitune_ray import hosts, worker

_RECHECK_S = 2.0


class Placement:
    """Ray picks a node that has room. One that turns out to differ from the tuning host is never picked again."""

    def __init__(self, needs: dict[str, Any], device: str, cpus: int) -> None:
        for module in (hosts, worker):
            ray.cloudpickle.register_pickle_by_value(module)
        self._actor: Any = ray.remote(worker.Worker)
        self._needs, self._device = needs, device
        kind, _, index = device.partition(":")
        # Ray numbers a job's GPUs from 0, and an export for cuda:1 needs a GPU of that name.
        self._resources = {"CPU": cpus, "GPU": int(index or 0) + 1 if kind == "cuda" else 0}
        self._refused: dict[str, list[str]] = {}

    @contextlib.contextmanager
    def worker(self) -> Iterator[Any]:
        while True:
            self._require_a_node()
            actor = self._actor.options(
                num_cpus=self._resources["CPU"],
                num_gpus=self._resources["GPU"],
                label_selector={"ray.io/node-id": f"!in({','.join(self._refused)})"} if self._refused else None,
            ).remote()
            try:
                answer = actor.introduce.remote(self._needs, self._device)
                while not ray.wait([answer], timeout=_RECHECK_S)[0]:
                    self._require_a_node()  # Ray would wait for ever for one that has left
                node, differences = ray.get(answer)
                if not differences:
                    print(f"The job runs on the Ray node {node}.")
                    yield actor
                    return
                print(f"The Ray node {node} does not match this host: {'; '.join(differences)}.")
                self._refused[node] = differences
            finally:
                ray.kill(actor)

    def _require_a_node(self) -> None:
        large = [
            node
            for node in ray.nodes()
            if node["Alive"] and all(node["Resources"].get(name, 0) >= n for name, n in self._resources.items())
        ]
        if not large:
            wanted = " and ".join(f"{count} {name}" for name, count in self._resources.items() if count)
            raise JobError(f"no node of the Ray cluster has the {wanted} that the job needs", transient=True)
        if all(node["NodeID"] in self._refused for node in large):
            told = {f"on {node['NodeManagerHostname']}, {'; '.join(self._refused[node['NodeID']])}" for node in large}
            raise JobError(f"no Ray worker matches this host: {'; '.join(sorted(told))}", transient=True)
