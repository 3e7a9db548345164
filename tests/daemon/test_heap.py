"""Holes in the heap, which only a trim gives back."""

import asyncio
import os

from benchmarks.meters import memory_mib
from ringwatch.daemon import process
from tests.labs.support import until

PIECE_BYTES, PIECES, KEEP_ONE_IN = 1 << 16, 1024, 16


async def test_memory_between_pieces_in_use_is_given_back(monkeypatch):
    monkeypatch.setattr(process, "TRIM_INTERVAL", 0.01)
    pieces = [b"x" * PIECE_BYTES for _ in range(PIECES)]
    pieces = pieces[::-KEEP_ONE_IN]
    goal = memory_mib("Anonymous", os.getpid()) - PIECES * PIECE_BYTES / 2 / 2**20
    trimming = asyncio.create_task(process.keep_trimming())
    await until(lambda: memory_mib("Anonymous", os.getpid()) < goal, "half of it to be given back")
    trimming.cancel()
    assert pieces == [b"x" * PIECE_BYTES] * (PIECES // KEEP_ONE_IN)
