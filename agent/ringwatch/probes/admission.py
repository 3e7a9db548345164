"""Decides whether a probe may touch a GPU. A job always comes first, and "cannot tell" counts as a job."""

import asyncio
import contextlib
import functools
import math
import os
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ringwatch.model.backends import MIB
from ringwatch.model.gpu import GpuReading, GpuUse
from ringwatch.model.rings import Obstacle, Skip, Waiver
from ringwatch.probes.allocations import Allocations, ReadOwners, SchedulerView
from ringwatch.probes.turns import Turns
from ringwatch.sensors.base import SensorError

IDLE_MEMORY = 64 * MIB  # an idle card shows next to nothing
UNCOUNTED_MEMORY = 256 * MIB  # beyond what NVML puts down to a probe; a job's bare context takes more
PROBE_MEMORY = 2048 * MIB  # the most that a probe takes, for while NVML does not list it
PROBE_AFTERGLOW = 6  # seconds for which readings may still show a probe that has been killed
READING_AFTERGLOW = 30  # the same for a full reading, which can take that long to arrive
START_TIME = 2  # for which an admitted probe keeps its turn without a worker to watch
POLL_INTERVAL = 0.1
POLL_TIMEOUT = 3  # for each two contexts: making one can hold the driver's lock, which stops jobs as well
HOST_PID_NAMESPACE = 0xEFFFFFFC  # its inode number, PROC_PID_INIT_INO in the kernel


@dataclass
class _OwnProbe:
    uuids: Collection[str]
    group: int  # the worker's process group; behind a wrapper script, its pid is another
    pids: set[int]
    ended: float = math.inf

    def claim(self, use: GpuUse) -> None:
        for process in use.processes or ():
            with contextlib.suppress(OSError):
                if os.getpgid(process.pid) == self.group:
                    self.pids.add(process.pid)


@functools.cache
def sees_host_processes() -> bool:
    """NVML lists only the processes of its caller's PID namespace."""
    try:
        return Path("/proc/self/ns/pid").stat().st_ino == HOST_PID_NAMESPACE
    except OSError:
        return False


def owner_of(use: GpuUse, probe_pids: Collection[int] = ()) -> str | None:
    """Why a GPU is not free, or None. `probe_pids` are this agent's workers that may show on it."""
    if use.mig is None or use.shareable is None or use.processes is None:
        return "NVML cannot tell whether it is in use"
    if use.mig:
        return "it is in MIG mode"
    if not use.shareable:
        return "its compute mode is exclusive or prohibited"
    if others := [process.pid for process in use.processes if process.pid not in probe_pids]:
        return f"process {others[0]} uses it"
    if (graphics := use.graphics_memory_bytes or 0) > IDLE_MEMORY:  # an idle X server takes a few MiB
        return f"graphics processes use {graphics // MIB} MiB of its memory"
    # Utilisation alone shows no job: it can stay at 100% for days after a process was killed in a kernel.
    if not sees_host_processes():
        return _unlisted_owner(use, has_probe=bool(probe_pids))
    # Nor does memory here: where it is a NUMA node, as on GH200, the kernel keeps pages of its own in it.
    if use.utilization_ratio and (use.memory_used_bytes or 0) > IDLE_MEMORY and not probe_pids:
        return "it is running kernels"
    return None


def _unlisted_owner(use: GpuUse, *, has_probe: bool) -> str | None:
    """Finds a job of another PID namespace by its memory."""
    if use.memory_used_bytes is None:
        return "NVML cannot tell whether it is in use, unless the agent has the host's PID namespace"
    probes_memory = sum(process.memory_bytes or 0 for process in use.processes or ())
    allowed = probes_memory + UNCOUNTED_MEMORY if probes_memory else PROBE_MEMORY
    if use.memory_used_bytes > (allowed if has_probe else IDLE_MEMORY):
        return f"{use.memory_used_bytes // MIB} MiB of its memory are in use"
    return None


class GpuAdmission:
    def __init__(
        self,
        read_use: Callable[[], Awaitable[Mapping[str, GpuUse]]],
        read_owners: ReadOwners,
        idle_time: float,
        now: Callable[[], float] = time.monotonic,
        *,
        scheduler: SchedulerView | None = None,
    ) -> None:
        self._read_use = read_use
        self.allocations = Allocations(read_owners, now, scheduler)
        self.turns = Turns(now)
        self._idle_time = idle_time
        self._now = now
        self._owner: str | None = "the GPUs have not been read yet"
        self._idle_since = 0.0
        self._latest_reading: GpuReading | None = None
        self._probes: list[_OwnProbe] = []
        self._spotless = False  # free without any allowance for probes

    def obstacle(self, waiver: Waiver | None = None) -> Obstacle | None:
        """A waiver sets aside the wait and its caller's own allocation, and never a GPU's use."""
        if owner := self.allocations.owner(waiver) or self._owner:
            return Obstacle(Skip.GPU_OWNED, owner)
        if waiver:
            return None
        # A job that has crashed is restarted within minutes, and must find its GPUs as it left them.
        if self._now() - max(self._idle_since, self.allocations.free_since) < self._idle_time:
            return Obstacle(Skip.GPU_OWNED, f"the GPUs have been idle for less than {self._idle_time:g} s")
        return None

    def observe(self, reading: GpuReading | None) -> None:
        """Take in the collector's reading. One that was seen before says nothing about the present."""
        if reading is None or reading.unreadable:
            self._note("not every GPU can be read")
        elif reading is not self._latest_reading:
            self._note(self._first_owner({gpu.uuid: gpu.use for gpu in reading.gpus}, READING_AFTERGLOW))
        self._latest_reading = reading

    async def admit(self, waiver: Waiver | None = None) -> Obstacle | None:
        """Take the turn, if the GPUs are idle and no other probe has it. It lasts until `watch` ends."""
        if refusal := self.turns.take():
            return refusal
        is_admitted = False
        try:
            obstacle = await self.confirm_idle(waiver)
            is_admitted = not obstacle
        finally:
            self.turns.keep_for(START_TIME if is_admitted else 0)
        return obstacle

    async def confirm_idle(self, waiver: Waiver | None = None) -> Obstacle | None:
        """Asks the driver, the node's lists of owners and the scheduler, right before a worker starts."""
        if obstacle := await self._confirm_on_node(waiver):
            return obstacle
        if owner := await self.allocations.ask_scheduler(waiver):
            return Obstacle(Skip.GPU_OWNED, owner)
        return await self._confirm_on_node(waiver)  # again, since the scheduler can take seconds

    async def _confirm_on_node(self, waiver: Waiver | None) -> Obstacle | None:
        """What may be the last probe's traces must fade first, or it could hide a job."""
        while not (obstacle := await self._look(waiver, POLL_TIMEOUT)) and not self._spotless:  # noqa: ASYNC110
            await asyncio.sleep(POLL_INTERVAL)
        if not obstacle:
            await self.allocations.look(POLL_TIMEOUT)
        return obstacle or self.obstacle(waiver)

    async def _look(self, waiver: Waiver | None, timeout: float) -> Obstacle | None:
        try:
            async with asyncio.timeout(timeout):
                self._note(self._first_owner(await self._read_use(), PROBE_AFTERGLOW))
        except TimeoutError:
            # This stops the probe, and leaves the idle time running. A real hang fails the collector too.
            return Obstacle(Skip.NO_READINGS, f"NVML did not say within {timeout:g} s who uses the GPUs")
        except SensorError as error:
            self._note(f"the GPUs cannot be read: {error}")
        return self.obstacle(waiver)

    async def watch(self, uuid: str, pid: int, waiver: Waiver | None = None) -> Obstacle:
        return await self.watch_several([uuid], pid, waiver)

    async def watch_several(self, uuids: Collection[str], pid: int, waiver: Waiver | None = None) -> Obstacle:
        """Runs beside the worker `pid`, and returns as soon as any GPU of the node has an owner."""
        probe = _OwnProbe(uuids, group=pid, pids={pid})
        self._probes.append(probe)
        self.turns.keep_for(math.inf)
        # Side by side, since the probe itself can keep NVML from answering for seconds.
        watches = [
            asyncio.create_task(self._watch_use(waiver, POLL_TIMEOUT * max(len(uuids) / 2, 1))),
            asyncio.create_task(self._watch_allocations(waiver)),
        ]
        try:
            done, _ = await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
        finally:
            probe.ended = self._now()
            self.turns.keep_for(0)
            for watch in watches:
                watch.cancel()
        return done.pop().result()

    async def _watch_use(self, waiver: Waiver | None, timeout: float) -> Obstacle:
        while not (obstacle := await self._look(waiver, timeout)):  # noqa: ASYNC110 - NVML has no event for it
            await asyncio.sleep(POLL_INTERVAL)
        return obstacle

    async def _watch_allocations(self, waiver: Waiver | None) -> Obstacle:
        return Obstacle(Skip.GPU_OWNED, await self.allocations.watch(waiver))

    def _first_owner(self, uses: Mapping[str, GpuUse], afterglow: float) -> str | None:
        now = self._now()
        self._probes = [probe for probe in self._probes if probe.ended + READING_AFTERGLOW > now]
        self._spotless = not any(map(owner_of, uses.values()))
        for uuid, use in uses.items():
            probes = [
                probe for probe in self._probes if uuid in probe.uuids and probe.ended + afterglow > now
            ]
            for probe in probes:
                probe.claim(use)
            if owner := owner_of(use, [pid for probe in probes for pid in probe.pids]):
                return f"{uuid} is not free: {owner}"
        return None if uses else "NVML lists no GPU"

    def _note(self, owner: str | None) -> None:
        if self._owner and not owner:
            self._idle_since = self._now()
        self._owner = owner
