"""The suite fails the backends that it should."""

import threading

import pytest
import torch

from aitune.errors import CheckpointError, CorrectnessCheckError, NotCoveredError
from aitune.testing import BackendConformance
from support import Snapshot


class ReusesItsOutput(Snapshot):
    def infer(self, x, mask):
        result = super().infer(x, mask=mask)
        kept = vars(self).setdefault("kept", {}).setdefault(x.shape, result)
        return {name: kept[name].copy_(value) for name, value in result.items()}


class IgnoresStrides(Snapshot):
    any_layout = True

    def infer(self, x, mask):
        return super().infer(x if x.is_contiguous() else x.flip(-1), mask=mask)


class BelongsToOneThread(Snapshot):
    def infer(self, x, mask):
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("no context on this thread")
        return super().infer(x, mask=mask)


class KnowsTwoLengths(Snapshot):
    def infer(self, x, mask):
        if x.shape[1] not in (5, 12):
            raise NotCoveredError
        return super().infer(x, mask=mask)


class EditsTheModule(Snapshot):
    def build(self, module, *rest):
        module.up.weight.data = module.up.weight.data.t().contiguous().t()
        return super().build(module, *rest)


def run(backend, test, **settings):
    suite = type("Suite", (BackendConformance,), {"make_backend": staticmethod(lambda: backend), **settings})
    suite.setup_class()
    try:
        getattr(suite(), test)()
    finally:
        suite.teardown_class()


@pytest.mark.parametrize(
    ("backend", "test", "message"),
    [
        (Snapshot(lambda r: {k: torch.ones_like(v) for k, v in r.items()}), "test_layouts", "above the tolerance"),
        (ReusesItsOutput(), "test_kept_outputs_survive_later_calls", "overwrote|above the tolerance"),
        (IgnoresStrides(), "test_layouts", "answer was off"),
        (BelongsToOneThread(), "test_threads", "the backend failed"),
        (KnowsTwoLengths(), "test_shapes_inside_the_tuned_range", "does not take this shape"),
        (EditsTheModule(), "test_the_users_module_is_unchanged", "changed the module"),
        (Snapshot(), "test_save_and_load", "lacks save_state"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, Snapshot) else "",
)
def test_a_faulty_backend_fails(backend, test, message):
    with pytest.raises((AssertionError, CorrectnessCheckError, CheckpointError), match=message):
        run(backend, test)


class TestThreeMethodsAndFixedShapesAreEnough(BackendConformance):
    dynamic_shapes = saves = False

    @classmethod
    def make_backend(cls):
        return KnowsTwoLengths()
