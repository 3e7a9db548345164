"""Gives free memory back to the system.

asyncio allocates 256 KiB for each read and keeps a few bytes of it. That leaves ever more holes in the heap,
and glibc by itself releases only what is free at the heap's end.
"""

import asyncio
import ctypes

TRIM_INTERVAL = 30


async def keep_trimming() -> None:
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # musl has none
    while trim:
        await asyncio.sleep(TRIM_INTERVAL)
        trim(ctypes.c_size_t(0))
