import pytest

from quality_support import quantizations_of


@pytest.fixture(autouse=True)
def no_installed_quantizations():
    """Each backend's own tests try its quantisations, which take a while to build."""
    with quantizations_of():
        yield
