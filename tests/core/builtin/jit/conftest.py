import pytest

import aitune.torch as ait
from aitune._builtin.jit.switch import reset
from aitune.torch import jit
from support import Snapshot, forced


@pytest.fixture(autouse=True)
def switched_off_afterwards():
    ait.jit_config.strategy = forced(Snapshot())
    yield
    jit.stop()
    reset()
    ait.jit_config.__init__()
