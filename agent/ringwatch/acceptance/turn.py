"""Lets only one acceptance test at a time load the rails, so that no leaf carries two pairs.

A hash picks the member that grants the turn. A turn expires unless it is renewed, so a leader that dies
blocks no other test.
"""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from ringwatch.model.acceptance import AskTurn
from ringwatch.model.protocol import PeerError, TaskStatus

LEASE_SECONDS = 30
ASK_PAUSE = 2


class TurnKeeper:
    """Gives the turn to one run. Every member has one."""

    def __init__(self) -> None:
        self._run, self._until = "", 0.0

    def answer(self, task: AskTurn) -> bool:
        now = asyncio.get_running_loop().time()
        if task.run != self._run and now < self._until:
            return False
        self._run, self._until = task.run, 0 if task.is_done else now + LEASE_SECONDS
        return True


@contextlib.asynccontextmanager
async def rails_turn(
    run: str, members: Iterable[str], send: Callable[[str, AskTurn], Awaitable[TaskStatus]]
) -> AsyncIterator[None]:
    """Wait for the turn, and keep it meanwhile. A keeper that does not answer is replaced by the next."""
    keepers = sorted(members, key=lambda name: (zlib.crc32(name.encode()), name))

    async def ask(*, is_done: bool = False) -> bool:
        while keepers:
            try:
                return (await send(keepers[-1], AskTurn(run, is_done))).has_turn
            except PeerError:
                keepers.pop()
        return True

    async def renew() -> None:
        while True:
            await asyncio.sleep(ASK_PAUSE)
            await ask()

    while not await ask():  # noqa: ASYNC110 - the keeper is another agent
        await asyncio.sleep(ASK_PAUSE)
    renewing = asyncio.create_task(renew())
    try:
        yield
    finally:
        renewing.cancel()
        await ask(is_done=True)
