"""Places and lifts holds, and answers only when the devices are in the state that was asked for."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from ringwatch.health.stuck_workers import PATIENCE
from ringwatch.model.rings import Obstacle, Skip
from ringwatch.probes.holds import Holds
from ringwatch.probes.station import ProbeStation
from ringwatch.rings.surroundings import PeerError
from ringwatch.sensors.machine import Machine
from ringwatch.state import StateKeeper
from ringwatch.web.hold_messages import HoldReply, HoldRequest, ReleaseRequest

log = logging.getLogger(__name__)

MOST_HOLDS = 256
POLL_INTERVAL = 0.05


class HoldDesk:
    def __init__(
        self,
        holds: Holds,
        station: ProbeStation,
        machine: Machine,
        commit: Callable[[], Awaitable[None]],
        state: StateKeeper,
    ) -> None:
        """`commit` publishes and saves the agent's state."""
        self._holds = holds
        self._station = station
        self._machine = machine
        self._commit = commit
        self._state = state

    async def hold(self, request: HoldRequest) -> HoldReply:
        if len(self._holds.active().keys() | {request.name}) > MOST_HOLDS:
            raise PeerError(f"it has {MOST_HOLDS} holds already")
        self._holds.place(request.name, request.seconds, keep_readings=request.keep_readings)
        obstacle = self._holds.obstacle() or Obstacle(Skip.HELD)
        log.info("%s", obstacle.detail)
        await self._station.interrupt(obstacle)
        if self._holds.stop_readings:
            await self._machine.release_gpus()
        await self._commit()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE):
                while self._survivors():  # noqa: ASYNC110 - rare, and they have no common event
                    await asyncio.sleep(POLL_INTERVAL)
        stuck = [f"the {what} worker, process {pid}" for pid, what in self._survivors().items()]
        return HoldReply(self._holds.active(), stuck, self._state.error)

    async def release(self, request: ReleaseRequest) -> HoldReply:
        self._holds.release(request.name)
        log.info("the hold %s is released", request.name)
        await self._commit()
        return HoldReply(self._holds.active(), unsaved=self._state.error)

    def _survivors(self) -> dict[int, str]:
        return self._station.survivors() | (self._machine.survivors() if self._holds.stop_readings else {})
