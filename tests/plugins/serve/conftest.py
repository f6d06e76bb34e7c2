import functools

import pytest

from pretrained_support import save_model, tune_into


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: save_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory, folder_of):
    """What `aitune tune` writes for a tiny model, made once."""
    return functools.cache(lambda name, *more: tune_into(tmp_path_factory.mktemp("tuned"), folder_of(name), *more))
