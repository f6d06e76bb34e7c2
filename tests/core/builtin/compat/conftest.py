import pytest

import aitune.torch as ait
from aitune._builtin.telemetry import hardware
from aitune.torch import jit


@pytest.fixture(autouse=True)
def switched_off_afterwards():
    yield
    jit.stop()
    ait.jit_config.__init__()
    hardware.switch(None)
