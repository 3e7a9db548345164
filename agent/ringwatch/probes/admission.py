"""Decides whether a probe may run: holds, the GPU lock, the scheduler's allocations and the GPUs' use.

A job always comes first. If the agent cannot find out whether a GPU is in use, it counts as in use.
"""

import asyncio
import contextlib
import functools
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from ringwatch.collectors.base import CollectorError
from ringwatch.model.backends import MIB
from ringwatch.model.gpu import GpuReading, GpuUse
from ringwatch.model.node import Owner, OwnersReading, SchedulerAnswer
from ringwatch.model.rings import AdmissionOverride, Obstacle, SkipReason
from ringwatch.model.state import Hold

MIN_STEP = 1  # seconds; a smaller step of the wall clock may just be the time between reading two clocks
UNDER_LOAD = Obstacle(SkipReason.BUSY, "`ringwatch accept` is loading the node")


def stuck_obstacle(pids: Sequence[int]) -> Obstacle | None:
    """Return the obstacle for workers that have outlived SIGKILL. No other may start in their place."""
    if not pids:
        return None
    return Obstacle(SkipReason.WORKER_STUCK, f"process {pids[0]} has been killed, and is still there")


class Holds:
    """The operator's holds, which keep the agent off the GPUs and NICs until they expire.

    The server places and releases them, and each prober reads them.
    """

    def __init__(
        self,
        remembered: Mapping[str, Hold],
        wall: Callable[[], float],
        steady: Callable[[], float] | None = None,
    ) -> None:
        """`steady` is a monotonic clock. With it, a hold keeps its length when `wall` is stepped."""
        self._holds = dict(remembered)
        self._wall = wall
        self._steady = steady or wall
        self._offset = wall() - self._steady()
        # Any load of `ringwatch accept` blocks the GPU probes, as a hold does. A rail's load blocks all.
        self.is_under_load = self.is_rail_loaded = False

    def active(self) -> dict[str, Hold]:
        """Return the holds that have not expired, by name. Each job places and releases its own."""
        self._follow_step()
        self._holds = {name: hold for name, hold in self._holds.items() if hold.until > self._wall()}
        return dict(self._holds)

    def place(self, name: str, seconds: float, *, keep_readings: bool) -> None:
        self._follow_step()
        self._holds[name] = Hold(until=self._wall() + seconds, keep_readings=keep_readings)

    def release(self, name: str) -> None:
        self._holds.pop(name, None)

    @property
    def stop_readings(self) -> bool:
        return any(not hold.keep_readings for hold in self.active().values())

    def obstacle(self, *, on_gpus: bool = True) -> Obstacle | None:
        if not (holds := self.active()):
            return UNDER_LOAD if self.is_rail_loaded or (on_gpus and self.is_under_load) else None
        until = datetime.fromtimestamp(max(hold.until for hold in holds.values()), UTC)
        return Obstacle(SkipReason.HELD, f"held by {', '.join(holds)} until {until:%Y-%m-%d %H:%M:%S} UTC")

    def _follow_step(self) -> None:
        if abs(step := self._wall() - self._steady() - self._offset) >= MIN_STEP:
            self._offset += step
            self._holds = {name: replace(hold, until=hold.until + step) for name, hold in self._holds.items()}


TAKEN = Obstacle(SkipReason.BUSY, "another probe has the GPUs")
LOCK_POLL_INTERVAL = 0.1


class GpuLock:
    """Allows one GPU probe at a time.

    Two would slow each other, and double the memory that admission must allow for. A ring with peers takes
    the lock at once or is refused. The local ring can reserve it and wait.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._free_from = -math.inf
        self._reserved = False
        self._last_refusal = -math.inf  # when a reservation last refused a ring with peers

    def take(self) -> Obstacle | None:
        if self._reserved:
            self._last_refusal = self._now()
        if self._reserved or self._now() < self._free_from:
            return TAKEN
        self.keep_for(math.inf)
        return None

    def keep_for(self, seconds: float) -> None:
        self._free_from = self._now() + seconds

    async def wait_until_free(self, seconds: float) -> None:
        """Wait until no probe has run for `seconds`."""
        while self._now() < self._free_from + seconds:  # noqa: ASYNC110 - the lock can also expire
            await asyncio.sleep(LOCK_POLL_INTERVAL)

    @contextlib.asynccontextmanager
    async def reserved(self, rest: float) -> AsyncIterator[None]:
        """Wait for the running probe to end, and refuse all others.

        If the last reservation refused a ring, first leave the lock free for `rest` seconds.
        """
        await asyncio.sleep(max(self._last_refusal + rest - self._now(), 0))
        self._reserved = True
        try:
            await self.wait_until_free(0)
            yield
        finally:
            self._reserved = False


ReadOwners = Callable[[], Awaitable[OwnersReading]]

OWNERS_POLL_INTERVAL = 0.2  # the kubelet has no watch, and one rate limit for all of its clients
OWNERS_POLL_TIMEOUT = 0.75
REFUSAL_TIME = 2  # seconds after which a requested probe asks the scheduler again, if it was refused


class CachedScheduler(Protocol):
    """The latest answer of Slurm's controller and the API server. Asking them again is costly."""

    @property
    def answer(self) -> SchedulerAnswer: ...

    @property
    def age(self) -> float: ...

    async def refresh(self, *, may_reuse: bool = True) -> None: ...


class Allocations:
    """Knows whether a scheduler has allocated the GPUs, however idle they look.

    `GpuAdmission` owns it. The node's own sources, the kubelet and Slurm's cgroups, are cheap to poll but
    miss some allocations. The scheduler misses none, and is asked once before each probe.
    """

    def __init__(self, read: ReadOwners, now: Callable[[], float], scheduler: CachedScheduler | None) -> None:
        self._read = read
        self._now = now
        self._scheduler = scheduler
        self._latest_reading: OwnersReading | None = None
        self._owners: Sequence[Owner] = ()
        self._doubt: str | None = "the GPUs' owners have not been read yet"
        self._was_taken = True
        self.free_since = 0.0

    def owner(self, override: AdmissionOverride | None = None) -> str | None:
        """Return why the GPUs are not free, or None. An allocation to the override's job does not count."""
        # A prolog runs moments after the last job ended, so an older answer must not turn it away.
        is_outdated = override and self._scheduler and self._scheduler.age > REFUSAL_TIME
        return self._owner_on_node(override) or (None if is_outdated else self._owner_in_answer(override))

    def observe(self, reading: OwnersReading | None) -> None:
        """Take in the collector's reading, unless it is the same one as last time."""
        if reading is None:
            self._note(doubt="the GPUs' owners cannot be read")
        elif reading is not self._latest_reading:
            self._note(reading.owners)
        self._latest_reading = reading
        self._note_release()

    async def ask_scheduler(self, override: AdmissionOverride | None = None) -> str | None:
        """Refresh the scheduler's answer, and return why it forbids a probe, or None."""
        if self._scheduler:
            await self._scheduler.refresh(may_reuse=not self._owner_in_answer(override))
            self._note_release()
        return self._owner_in_answer(override)

    async def confirm_free(self, override: AdmissionOverride) -> str | None:
        """Ask the scheduler and the node's own sources, and return an owner or None."""
        if owner := await self.ask_scheduler(override):
            return owner
        await self.look(POLL_TIMEOUT)
        return self.owner(override)

    async def look(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                self._note((await self._read()).owners)
        except TimeoutError:
            self._note(doubt=f"the GPUs' owners could not be read within {timeout:g} s")
        except CollectorError as error:
            self._note(doubt=f"the GPUs' owners cannot be read: {error}")

    async def watch(self, override: AdmissionOverride | None = None) -> str:
        """Poll the node's sources until there is an owner, and return it."""
        while True:
            await self.look(OWNERS_POLL_TIMEOUT)
            if owner := self.owner(override):
                return owner
            await asyncio.sleep(OWNERS_POLL_INTERVAL)

    @property
    def _answer(self) -> SchedulerAnswer:
        return self._scheduler.answer if self._scheduler else SchedulerAnswer()

    def _owner_on_node(self, override: AdmissionOverride | None) -> str | None:
        finished = self._answer.finished
        return self._doubt or _first((each for each in self._owners if each.name not in finished), override)

    def _owner_in_answer(self, override: AdmissionOverride | None) -> str | None:
        return self._answer.error or _first(self._answer.owners, override)

    def _note(self, owners: Sequence[Owner] = (), doubt: str | None = None) -> None:
        self._owners, self._doubt = owners, doubt
        self._note_release()

    def _note_release(self) -> None:
        is_taken = bool(self._owner_on_node(None) or self._answer.owners)
        if self._was_taken and not is_taken:
            self.free_since = self._now()
        self._was_taken = is_taken


def _first(owners: Iterable[Owner], override: AdmissionOverride | None) -> str | None:
    others = (each for each in owners if not override or each.name != override.job)
    return next((f"{each} has {each.uuid or 'an allocation here'}" for each in others), None)


IDLE_MEMORY = 64 * MIB  # an idle GPU shows next to nothing
UNCOUNTED_MEMORY = 256 * MIB  # allowed beyond what NVML lists for a probe; a job's bare context takes more
PROBE_MEMORY = 2048 * MIB  # the most that a probe takes; allowed while NVML does not list it
PROBE_LINGER = 6  # seconds for which NVML may still show a probe that has been killed
READING_LINGER = 30  # the same for the collector's reading, which can take that long to arrive
START_TIME = 2  # seconds for which an admitted probe keeps the lock before its worker starts
POLL_INTERVAL = 0.1
POLL_TIMEOUT = 3  # for every two GPUs of a probe. NVML waits while a CUDA context is created, as jobs do
HOST_PID_NAMESPACE = 0xEFFFFFFC  # its inode number, PROC_PID_INIT_INO in the kernel


@dataclass
class _OwnProbe:
    """A running or recent worker of this agent, whose processes must not be mistaken for a job's."""

    uuids: Collection[str]
    group: int  # the worker's process group; behind a wrapper script, its pid is another
    pids: set[int]
    is_own: Callable[[int], bool] | None = None  # recognises its processes outside that group, such as DCGM's
    ended: float = math.inf

    def claim(self, use: GpuUse) -> None:
        for process in use.processes or ():
            with contextlib.suppress(OSError):
                if os.getpgid(process.pid) == self.group or (self.is_own and self.is_own(process.pid)):
                    self.pids.add(process.pid)


@functools.cache
def sees_host_processes() -> bool:
    """Whether the agent is in the host's PID namespace. NVML lists only its caller's namespace."""
    try:
        return Path("/proc/self/ns/pid").stat().st_ino == HOST_PID_NAMESPACE
    except OSError:
        return False


def owner_of(use: GpuUse, probe_pids: Collection[int] = ()) -> str | None:
    """Return why a GPU is not free, or None. `probe_pids` are this agent's workers that may show on it."""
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
    # Memory alone shows none either: on GH200 it is a NUMA node, in which the kernel keeps its own pages.
    if use.utilization_ratio and (use.memory_used_bytes or 0) > IDLE_MEMORY and not probe_pids:
        return "it is running kernels"
    return None


def _unlisted_owner(use: GpuUse, *, has_probe: bool) -> str | None:
    """Detect a job in another PID namespace by the memory that it uses."""
    if use.memory_used_bytes is None:
        return "NVML cannot tell whether it is in use, unless the agent has the host's PID namespace"
    probes_memory = sum(process.memory_bytes or 0 for process in use.processes or ())
    allowed = probes_memory + UNCOUNTED_MEMORY if probes_memory else PROBE_MEMORY
    if use.memory_used_bytes > (allowed if has_probe else IDLE_MEMORY):
        return f"{use.memory_used_bytes // MIB} MiB of its memory are in use"
    return None


class GpuAdmission:
    """Admits a GPU probe only while all GPUs are idle, and reports when a job appears during one.

    The GPU backends and the local ring share one instance.
    """

    def __init__(
        self,
        read_use: Callable[[], Awaitable[Mapping[str, GpuUse]]],
        read_owners: ReadOwners,
        idle_time: float,
        now: Callable[[], float] = time.monotonic,
        *,
        scheduler: CachedScheduler | None = None,
    ) -> None:
        self._read_use = read_use
        self.allocations = Allocations(read_owners, now, scheduler)
        self.gpu_lock = GpuLock(now)
        self._idle_time = idle_time
        self._now = now
        self._owner: str | None = "the GPUs have not been read yet"
        self._idle_since = 0.0
        self._latest_reading: GpuReading | None = None
        self._probes: list[_OwnProbe] = []
        self._is_fully_idle = False  # free without any allowance for probes

    def obstacle(self, override: AdmissionOverride | None = None) -> Obstacle | None:
        """Return why no probe may run now, or None.

        An override skips the idle time and its own job's allocation, but never a GPU that is in use.
        """
        if owner := self.allocations.owner(override) or self._owner:
            return Obstacle(SkipReason.GPU_OWNED, owner)
        if override:
            return None
        # A job that has crashed is restarted within minutes, and must find its GPUs as it left them.
        if self._now() - max(self._idle_since, self.allocations.free_since) < self._idle_time:
            return Obstacle(
                SkipReason.GPU_OWNED, f"the GPUs have been idle for less than {self._idle_time:g} s"
            )
        return None

    def observe(self, reading: GpuReading | None) -> None:
        """Take in the collector's reading, unless it is the same one as last time."""
        if reading is None or reading.unreadable:
            self._note("not every GPU can be read")
        elif reading is not self._latest_reading:
            self._note(self._first_owner({gpu.uuid: gpu.use for gpu in reading.gpus}, READING_LINGER))
        self._latest_reading = reading

    async def admit(self, override: AdmissionOverride | None = None) -> Obstacle | None:
        """Take the GPU lock if it is free and the GPUs are idle. The probe keeps it until `watch` ends."""
        if refusal := self.gpu_lock.take():
            return refusal
        is_admitted = False
        try:
            obstacle = await self.confirm_idle(override)
            is_admitted = not obstacle
        finally:
            self.gpu_lock.keep_for(START_TIME if is_admitted else 0)
        return obstacle

    async def confirm_idle(self, override: AdmissionOverride | None = None) -> Obstacle | None:
        """Ask NVML, the node's lists of owners and the scheduler, right before a worker starts."""
        if obstacle := await self._confirm_on_node(override):
            return obstacle
        if owner := await self.allocations.ask_scheduler(override):
            return Obstacle(SkipReason.GPU_OWNED, owner)
        return await self._confirm_on_node(override)  # again, since the scheduler can take seconds

    async def _confirm_on_node(self, override: AdmissionOverride | None) -> Obstacle | None:
        """Wait until NVML no longer shows the last probe, which could hide a job, then read the owners."""
        while not (obstacle := await self._look(override, POLL_TIMEOUT)) and not self._is_fully_idle:  # noqa: ASYNC110
            await asyncio.sleep(POLL_INTERVAL)
        if not obstacle:
            await self.allocations.look(POLL_TIMEOUT)
        return obstacle or self.obstacle(override)

    async def _look(self, override: AdmissionOverride | None, timeout: float) -> Obstacle | None:
        try:
            async with asyncio.timeout(timeout):
                self._note(self._first_owner(await self._read_use(), PROBE_LINGER))
        except TimeoutError:
            # This stops the probe, but does not restart the idle time. A real hang fails the collector too.
            return Obstacle(
                SkipReason.NO_READINGS, f"NVML did not say within {timeout:g} s who uses the GPUs"
            )
        except CollectorError as error:
            self._note(f"the GPUs cannot be read: {error}")
        return self.obstacle(override)

    async def watch(
        self,
        uuids: Collection[str],
        pid: int,
        override: AdmissionOverride | None = None,
        is_own: Callable[[int], bool] | None = None,
    ) -> Obstacle:
        """Poll while the worker `pid` runs on `uuids`, and return as soon as any GPU has an owner."""
        probe = _OwnProbe(uuids, group=pid, pids={pid}, is_own=is_own)
        self._probes.append(probe)
        self.gpu_lock.keep_for(math.inf)
        # Poll both at once, since the probe itself can keep NVML from answering for seconds.
        watches = [
            asyncio.create_task(self._watch_use(override, POLL_TIMEOUT * max(len(uuids) / 2, 1))),
            asyncio.create_task(self._watch_allocations(override)),
        ]
        try:
            done, _ = await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
        finally:
            probe.ended = self._now()
            self.gpu_lock.keep_for(0)
            for watch in watches:
                watch.cancel()
        return done.pop().result()

    async def _watch_use(self, override: AdmissionOverride | None, timeout: float) -> Obstacle:
        while not (obstacle := await self._look(override, timeout)):  # noqa: ASYNC110 - NVML has no event for it
            await asyncio.sleep(POLL_INTERVAL)
        return obstacle

    async def _watch_allocations(self, override: AdmissionOverride | None) -> Obstacle:
        return Obstacle(SkipReason.GPU_OWNED, await self.allocations.watch(override))

    def _first_owner(self, uses: Mapping[str, GpuUse], linger: float) -> str | None:
        now = self._now()
        self._probes = [probe for probe in self._probes if probe.ended + READING_LINGER > now]
        self._is_fully_idle = not any(map(owner_of, uses.values()))
        for uuid, use in uses.items():
            probes = [probe for probe in self._probes if uuid in probe.uuids and probe.ended + linger > now]
            for probe in probes:
                probe.claim(use)
            if owner := owner_of(use, [pid for probe in probes for pid in probe.pids]):
                return f"{uuid} is not free: {owner}"
        return None if uses else "NVML lists no GPU"

    def _note(self, owner: str | None) -> None:
        if self._owner and not owner:
            self._idle_since = self._now()
        self._owner = owner
