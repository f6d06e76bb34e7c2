"""The quick look at a module's lists and dicts misses nothing that a comparison would see."""

import collections
import types

import pytest

from aitune._runtime.snapshots import Snapshots
from aitune._spec.attributes import snapshot


def watching(table):
    snapshots = Snapshots([{"other": 1}, table], [{"other": 1}, snapshot(table)])
    assert snapshots.are_current() and snapshots.are_current()
    return snapshots


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
@pytest.mark.parametrize(
    ("items", "edit"),
    [
        ({}, lambda table: table.update({"a": 1})),
        ({}, lambda table: table.setdefault("a")),
        ({"a": 1}, lambda table: table.update(a=2)),
        ({"a": 1}, lambda table: table.setdefault("b")),
        ({"a": 1}, lambda table: table.popitem()),
        ({"a": 1}, lambda table: table.clear()),
    ],
)
def test_any_edit_of_a_dict_is_seen_until_it_is_undone(cls, items, edit):
    table = cls(items)
    snapshots = watching(table)
    for _ in range(2):
        edit(table)
        assert not snapshots.are_current() and not snapshots.are_current()
        table.clear()
        table.update(items)
        assert snapshots.are_current()


@pytest.mark.parametrize("items", [[], [1]])
def test_a_list_that_grows_is_seen(items):
    table = list(items)
    snapshots = watching(table)
    table.append(2)
    assert not snapshots.are_current()


@pytest.mark.parametrize("cls", [types.SimpleNamespace, type("Settings", (), {})])
def test_an_assignment_is_seen_after_python_has_specialised_it(cls):
    settings = cls()
    settings.scale = 1
    snapshots = watching(vars(settings))
    for scale in [1, 2] * 200:
        settings.scale = scale
        assert snapshots.are_current() == (scale == 1)
