"""`Recipe`: a candidate as data. Plugins offer stacks of backends, which are taken apart here and nowhere else."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from aitune._backend.backend import Backend
from aitune._backend.transforms import Transform, Transformed

Wrap = Callable[[Backend], Backend]


@attrs.frozen(eq=False)
class Recipe:
    """A backend and what goes around it, from the inside out. The scheduling fields are its `Candidate`'s."""

    backend: Backend
    shared_code: Wrap | None = None
    transforms: tuple[Transform, ...] = ()
    cuda_graphs: Wrap | None = None
    group: str | None = None
    min_seconds: float = 0.0
    builds_alone: bool = False
    named: bool = False  # by the user, so its own default tolerance applies
    offered: Backend | None = None  # the stack that it was read from, while it is unchanged
    batch_size: int | None = None  # it is built and timed for this size alone

    def changed(self, **parts: Any) -> Recipe:
        return attrs.evolve(self, offered=None, **parts)

    def stack(self) -> Backend:
        if self.offered is not None:
            return self.offered
        backend = self.backend
        if self.shared_code:
            backend = self.shared_code(backend)
        if self.transforms:
            backend = Transformed(backend, self.transforms)
        if self.cuda_graphs:
            backend = self.cuda_graphs(backend)
        return backend

    @property
    def precisions(self) -> list[str]:
        """The lower precisions that it runs in."""
        own = self.backend.transforms if isinstance(self.backend, Transformed) else []
        return [transform.describe() for transform in (*self.transforms, *own) if transform.lowers_precision]


def _read_transformed(stack: Transformed) -> Recipe:
    if not stack.transforms:
        return Recipe(stack)
    return Recipe(stack.backend, transforms=tuple(stack.transforms))


readers: dict[type, Callable[[Any], Recipe]] = {Transformed: _read_transformed}
"""How to take each class of wrapper apart. A subclass may do anything, so it counts as a backend of its own."""


def recipe_of(stack: Backend, **fields: Any) -> Recipe:
    return attrs.evolve(readers.get(type(stack), Recipe)(stack), offered=stack, **fields)
