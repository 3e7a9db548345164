"""Runs the agent's look at an interpreter's Paddle once."""

import asyncio

from ringwatch.config.settings import Settings
from ringwatch.probes.backends.library import PaddleLibrary


async def inspected(python, **settings):
    changed = asyncio.Event()
    library = PaddleLibrary(Settings(python=str(python), **settings), changed.set)
    library.wanted.set()
    running = asyncio.create_task(library.run())
    await changed.wait()
    running.cancel()
    return library
