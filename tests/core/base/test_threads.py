"""When a thread may capture a CUDA graph."""

import threading
from concurrent.futures import ThreadPoolExecutor

from aitune._base import threads
from aitune._base.threads import CaptureTurns, holding_new_threads


def test_an_older_thread_that_calls_another_module_holds_captures_back():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        mine, theirs = CaptureTurns(), CaptureTurns()
        assert mine.is_alone()
        pool.submit(theirs.note_caller).result()
        assert not mine.is_alone()
    assert mine.is_alone()


def test_a_new_thread_is_not_taken_for_one_that_has_ended():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        turns = CaptureTurns()
    with ThreadPoolExecutor(1) as pool:  # its thread usually gets the same id
        pool.submit(int).result()
        assert not turns.is_alone()


def test_a_thread_that_starts_during_a_capture_waits_for_its_end():
    has_run = threading.Event()
    with ThreadPoolExecutor(1) as pool, holding_new_threads():
        with holding_new_threads():
            pool.submit(has_run.set)
        assert not has_run.wait(0.2)
    assert has_run.is_set() and threading.getprofile() is None


def test_captured_code_may_wait_for_a_thread_of_its_own(monkeypatch):
    monkeypatch.setattr(threads, "_HOLD_SECONDS", 0.05)
    with holding_new_threads(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(int, "7").result(timeout=30) == 7


def test_a_profiler_sees_all_of_a_thread_that_was_held():
    seen = []
    threading.setprofile(profiler := lambda frame, event, _: seen.append((event, frame.f_code.co_name)))
    try:
        with holding_new_threads():
            (thread := threading.Thread(target=lambda: None)).start()
        thread.join()
        assert threading.getprofile() is profiler
    finally:
        threading.setprofile(None)
    assert seen[:2] == [("call", "run"), ("call", "<lambda>")]
