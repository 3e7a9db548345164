"""Keeps probes off GPUs that a scheduler has given away, however idle they look."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from ringwatch.model.owners import Owner, OwnersReading
from ringwatch.sensors.base import SensorError

ReadOwners = Callable[[], Awaitable[OwnersReading]]

POLL_INTERVAL = 0.2  # the kubelet has no watch, and one rate limit for all of its clients
POLL_TIMEOUT = 0.75


class Allocations:
    def __init__(self, read: ReadOwners, now: Callable[[], float]) -> None:
        self._read = read
        self._now = now
        self._latest_reading: OwnersReading | None = None
        self._owners: Sequence[Owner] = ()
        self._doubt: str | None = "the GPUs' owners have not been read yet"
        self.free_since = 0.0

    def owner(self, besides: str = "") -> str | None:
        """Why the GPUs are not free. The allocation of the job `besides` does not count."""
        others = (each for each in self._owners if each.name != besides)
        return self._doubt or next(
            (f"{each} has {each.uuid or 'an allocation here'}" for each in others), None
        )

    def observe(self, reading: OwnersReading | None) -> None:
        """Take in the collector's reading. One that was seen before says nothing about the present."""
        if reading is None:
            self._note(doubt="the GPUs' owners cannot be read")
        elif reading is not self._latest_reading:
            self._note(reading.owners)
        self._latest_reading = reading

    async def look(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                self._note((await self._read()).owners)
        except TimeoutError:
            self._note(doubt=f"the GPUs' owners could not be read within {timeout:g} s")
        except SensorError as error:
            self._note(doubt=f"the GPUs' owners cannot be read: {error}")

    async def watch(self, besides: str = "") -> str:
        """Return as soon as there is an owner."""
        while True:
            await self.look(POLL_TIMEOUT)
            if owner := self.owner(besides):
                return owner
            await asyncio.sleep(POLL_INTERVAL)

    def _note(self, owners: Sequence[Owner] = (), doubt: str | None = None) -> None:
        if self.owner() and not (owners or doubt):
            self.free_since = self._now()
        self._owners, self._doubt = owners, doubt
