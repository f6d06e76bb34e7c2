"""Collections that leave out the objects from before a search."""

import contextlib
import gc
import weakref

from aitune._base.host import collecting_only_new_objects


class Cycle:
    def __init__(self):
        self.me = self


def test_new_garbage_is_collected_at_once_and_older_garbage_afterwards():
    older = Cycle()
    dead_before, dead_during = weakref.ref(Cycle()), weakref.ref(older)
    with contextlib.suppress(KeyboardInterrupt), collecting_only_new_objects():
        del older
        new = weakref.ref(Cycle())
        gc.collect()
        survivors = [ref() is not None for ref in (dead_before, dead_during, new)]
        raise KeyboardInterrupt
    assert survivors == [False, True, False] and dead_during() is None


def test_what_the_program_has_frozen_stays_so():
    gc.freeze()
    try:
        with collecting_only_new_objects():
            pass
        assert gc.get_freeze_count() > 10_000
    finally:
        gc.unfreeze()
