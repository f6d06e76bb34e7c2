"""Huge pages for the weights that ONNX Runtime packs.

A small batch reads every weight once, and on 4 kB pages much of that time goes into translating addresses.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_HUGE = 2 << 20
_PAGES = _HUGE // mmap.PAGESIZE
_MAX_STRETCHES = 1 << 15  # a mapping of over 64 GB is someone's reservation, and slow to look through
# Linux 6.1 and later. It acts once, and leaves no advice behind for whoever gets the memory next.
_MADV_COLLAPSE = 25


@contextlib.contextmanager
def huge_pages() -> Iterator[None]:
    """Move the memory that the block fills onto huge pages, where the system gives them on request."""
    libc = _libc()
    if libc is None:
        yield
        return
    libc.malloc_trim(0)  # so that freed memory counts as new when it is used again
    before = _resident(libc)
    yield
    for start, pages in _resident(libc).items():
        # Only full stretches, so that the process does not grow.
        if pages == _PAGES and before.get(start, 0) < _PAGES // 2:
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(_HUGE), _MADV_COLLAPSE)  # a refusal changes nothing


def _libc() -> ctypes.CDLL | None:
    """glibc, on a Linux that waits to be asked for huge pages of the usual size."""
    try:
        on_request = "[madvise]" in (_SETTINGS / "enabled").read_text()
        usual = int((_SETTINGS / "hpage_pmd_size").read_text()) == _HUGE
        return ctypes.CDLL("libc.so.6") if on_request and usual and Path("/proc/self/maps").exists() else None
    except OSError:
        return None


def _resident(libc: ctypes.CDLL) -> dict[int, int]:
    """How many pages are in memory, for each aligned stretch of the process's private memory."""
    counts: dict[int, int] = {}
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _, _, _, *name = line.split()
        low, high = (int(address, 16) for address in span.split(b"-"))
        starts = range(low + -low % _HUGE, high - _HUGE + 1, _HUGE)
        if access != b"rw-p" or name not in ([], [b"[heap]"]) or not 0 < len(starts) <= _MAX_STRETCHES:
            continue
        flags = np.zeros((len(starts), _PAGES), np.uint8)
        size = ctypes.c_size_t(len(starts) * _HUGE)
        if libc.mincore(ctypes.c_void_p(starts[0]), size, ctypes.c_void_p(flags.ctypes.data)) == 0:
            counts.update(zip(starts, (flags & 1).sum(axis=1).tolist(), strict=True))
    return counts
