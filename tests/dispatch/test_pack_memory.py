"""Packs lie together, and each gives its memory back."""

import mmap
import sys
import weakref
from pathlib import Path

import pytest

from tests.dispatch.soak import resident_bytes
from zenjit.dispatch.machine import system
from zenjit.dispatch.runtime import pack_memory, results

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not Path("/sys/kernel/mm/transparent_hugepage").exists() or system.is_rationed(),
    reason="it needs Linux's huge pages",
)
NBYTES = 20 * mmap.PAGESIZE - 64


def filled(count):
    pack_memory._open.clear()
    packs = [pack_memory.empty(NBYTES) for _ in range(count)]
    for n, pack in enumerate(packs):
        pack[:] = n % 251
    return packs


def test_packs_follow_one_another_from_a_huge_page():
    starts = [pack.ctypes.data for pack in filled(3)]
    assert starts[0] % results.HUGE_PAGE == 0
    assert [start - starts[0] for start in starts] == [n * 20 * mmap.PAGESIZE for n in range(3)]


def test_a_few_survivors_keep_their_bytes_and_no_more_memory():
    before = resident_bytes()
    packs = filled(1000)  # more than one region
    assert resident_bytes() - before > 900 * NBYTES
    views = [pack[1:] for pack in packs[::25]]
    regions = [weakref.ref(pack.base.region) for pack in packs]
    del packs
    assert resident_bytes() - before < 40 * NBYTES + 3 * results.HUGE_PAGE
    assert all((view == 25 * n % 251).all() for n, view in enumerate(views))
    del views
    assert {region() for region in regions} == {None, *pack_memory._open}


def test_a_small_pack_takes_no_huge_page():
    pack_memory._open.clear()
    assert pack_memory.empty(4096).ctypes.data % 64 == 0 and not pack_memory._open
