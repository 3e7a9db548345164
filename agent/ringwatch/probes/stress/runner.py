"""Admits the loads of `ringwatch accept`, and keeps the agent's own probes out of their way."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ringwatch.isolation import Worker
from ringwatch.model.rings import AdmissionOverride, Obstacle, SkipReason
from ringwatch.model.snapshot import Readings
from ringwatch.probes.admission import UNDER_LOAD, GpuAdmission, Holds, stuck_obstacle

T = TypeVar("T")

# It skips the idle time, since an operator has asked. Every allocation counts, also the caller's own.
ON_REQUEST = AdmissionOverride()
SCHEDULER_PAUSE = 30  # seconds between queries during a load; the node's own sources miss some allocations


class LoadRunner:
    """Runs one load at a time, while the node is idle. `ProbeManager` owns it, and acceptance calls it.

    Meanwhile the node declines the rings that the load would slow, so that they raise no false fault.
    """

    def __init__(
        self,
        admission: GpuAdmission,
        holds: Holds,
        stop_probes: Callable[[Obstacle, bool], Awaitable[None]],
        changed: Callable[[], None],
    ) -> None:
        self.admission = admission
        self.has_gpus = True  # until the readings show that it has none
        self._holds = holds
        self._stop_probes = stop_probes
        self._changed = changed
        self._task: asyncio.Task[object] | None = None
        self._ended_by: Obstacle | None = None
        self._last_worker: Worker | None = None

    def update(self, readings: Readings) -> None:
        on_bus = bool(readings.pci.gpus) if readings.pci else None
        self.has_gpus = bool(readings.gpu.every or on_bus) if readings.gpu else on_bus is not False

    def obstacle(self) -> Obstacle | None:
        """Return why no load may start, by the latest readings. A running load does not count."""
        if stuck := stuck_obstacle(self.unkillable_workers()):
            return stuck
        if self._holds.active():
            return self._holds.obstacle()
        if self.has_gpus:
            return self.admission.obstacle(ON_REQUEST)
        return _owned(self.admission.allocations.owner(ON_REQUEST))

    async def run(self, load: Callable[[], Awaitable[T]], *, on_rail: bool = False) -> T | Obstacle:
        """Run a load, which must watch for jobs itself. Return its result, or why it has none."""
        if obstacle := self.obstacle() or (UNDER_LOAD if self._task else None):
            return obstacle
        self._holds.is_under_load, self._holds.is_rail_loaded, self._ended_by = True, on_rail, None
        self._changed()
        task = self._task = asyncio.create_task(self._alone(load))
        task.add_done_callback(self._release)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            await self.interrupt(Obstacle(SkipReason.PARTNER_LEFT, "it was called off"))
            raise
        return self._ended_by if self._ended_by and task.cancelled() else task.result()

    async def guard(self, worker: Worker) -> Obstacle:
        """Return as soon as a job arrives, while a worker runs that uses no GPU."""
        if self.has_gpus:
            return await self.admission.watch((), worker.pid, ON_REQUEST)
        return Obstacle(SkipReason.GPU_OWNED, await self.admission.allocations.watch(ON_REQUEST))

    def note_stopped(self, worker: Worker | None) -> None:
        self._last_worker = worker

    async def interrupt(self, reason: Obstacle) -> None:
        """End the load, and return once its worker is gone or has outlived SIGKILL."""
        if task := self._task:
            self._end(reason)
            await asyncio.wait([task])

    def unkillable_workers(self) -> list[int]:
        return [self._last_worker.pid] if self._last_worker and self._last_worker.alive else []

    def _end(self, reason: Obstacle) -> None:
        if self._task and not self._ended_by:  # a second cancellation would cut its clean-up short
            self._ended_by = reason
            self._task.cancel()

    def _release(self, _task: object) -> None:
        self._task, self._holds.is_under_load, self._holds.is_rail_loaded = None, False, False
        self._changed()

    async def _alone(self, load: Callable[[], Awaitable[T]]) -> T | Obstacle:
        await self._stop_probes(UNDER_LOAD, self._holds.is_rail_loaded)
        if obstacle := await self._confirm_idle():
            return obstacle
        asking = asyncio.create_task(self._keep_asking_scheduler())
        try:
            return await load()
        finally:
            asking.cancel()

    async def _confirm_idle(self) -> Obstacle | None:
        if self.has_gpus:
            return await self.admission.confirm_idle(ON_REQUEST)
        return _owned(await self.admission.allocations.confirm_free(ON_REQUEST))

    async def _keep_asking_scheduler(self) -> None:
        while True:
            await asyncio.sleep(SCHEDULER_PAUSE)
            if obstacle := _owned(await self.admission.allocations.ask_scheduler(ON_REQUEST)):
                self._end(obstacle)


def _owned(owner: str | None) -> Obstacle | None:
    return Obstacle(SkipReason.GPU_OWNED, owner) if owner else None
