"""Gives errands to members and waits for them, over a bounded number of connections."""

import asyncio
import contextlib
import random
from typing import TypeVar

from ringwatch.model.rings import Member, Profile, Waiver
from ringwatch.rings.protocol import Begin, Dismiss, Errand, Hello, Poll, Request, Tidings
from ringwatch.rings.surroundings import Network, PeerError

Reply = TypeVar("Reply")

CALLS_AT_ONCE = 256  # and as many polls: a process often has only 1,024 file descriptors
CALL_TIMEOUT = 4
POLL_CYCLE = 4  # in which every errand is asked after
MISSED_POLLS = 3
LEASE_SECONDS = 20


class Courier:
    def __init__(self, network: Network, rng: random.Random) -> None:
        self._network = network
        self._rng = rng
        self._calls = asyncio.Semaphore(CALLS_AT_ONCE)
        self._polls = asyncio.Semaphore(CALLS_AT_ONCE)  # apart, so that no new errand queues behind them
        self._awaited = 0

    async def greet(self, member: Member, waiver: Waiver) -> Profile:
        return await self._call(member, Hello(waiver), Profile)

    async def send(self, member: Member, errand: Errand) -> Tidings:
        """Return once the errand is done, or raise PeerError. Cancelling this calls it off."""
        ticket = f"{self._rng.getrandbits(64):016x}"
        self._awaited += 1
        try:
            tidings = await self._call(member, Begin(ticket, errand), Tidings)
            while not tidings.done:
                tidings = await self._poll(member, ticket)
        except asyncio.CancelledError:
            with contextlib.suppress(PeerError):
                await self._call(member, Dismiss(ticket), type(None))
            raise
        finally:
            self._awaited -= 1
        return tidings

    async def _poll(self, member: Member, ticket: str) -> Tidings:
        """One lost call must not end a long soak."""
        for _ in range(MISSED_POLLS - 1):
            with contextlib.suppress(PeerError):
                return await self._poll_once(member, ticket)
            await asyncio.sleep(self._rng.random())
        return await self._poll_once(member, ticket)

    async def _poll_once(self, member: Member, ticket: str) -> Tidings:
        async with self._polls:
            wait = POLL_CYCLE * min(CALLS_AT_ONCE / self._awaited, 1)
            return await self._network.call(member, Poll(ticket, wait), Tidings, wait + CALL_TIMEOUT)

    async def _call(self, member: Member, request: Request, reply: type[Reply]) -> Reply:
        async with self._calls:
            return await self._network.call(member, request, reply, CALL_TIMEOUT)
