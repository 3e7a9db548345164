"""Gives errands to members and waits for them, over a bounded number of connections."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Callable, Coroutine, Hashable
from typing import Generic, NamedTuple, TypeVar

from ringwatch.model.protocol import Begin, Dismiss, Hello, PeerError, Poll, Request, Task, TaskStatus
from ringwatch.model.rings import AdmissionOverride, Member, Profile
from ringwatch.rings.interfaces import PeerClient

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_RUNNING = 64
MAX_TICKETS = 8192
CLOSE_TIMEOUT = 0.3  # to tell the peers; their leases cover what this does not

Reply = TypeVar("Reply")

CALLS_AT_ONCE = 256  # and as many polls: a process often has only 1,024 file descriptors
CALL_TIMEOUT = 4
POLL_CYCLE = 4  # in which every errand is asked after
MISSED_POLLS = 3
LEASE_SECONDS = 20


# MERGED: Work that outlasts a call. It goes on only while somebody keeps asking after it.


class _Lease(NamedTuple, Generic[T]):
    task: asyncio.Task[T]
    lease: asyncio.TimerHandle


class LeasedTasks(Generic[T]):
    """Each caller holds a ticket. Callers who want the same thing at the same time share the work."""

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._claims: dict[str, _Lease[T]] = {}
        self._running: dict[asyncio.Task[T], Hashable] = {}

    def begin(self, task_id: str, what: Hashable, work: Callable[[], Coroutine[None, None, T]]) -> None:
        if task_id in self._claims:
            return
        same = (task for task, each in self._running.items() if each == what)
        task = next((each for each in same if not each.done() and not each.cancelling()), None)
        if len(self._claims) >= MAX_TICKETS or (task is None and len(self._running) >= MAX_RUNNING):
            raise PeerError("it is busy with too many probes on request")
        if task is None:
            task = asyncio.create_task(work())
            self._running[task] = what
            task.add_done_callback(self._ended)
        self._renew(task_id, task)

    async def result(self, task_id: str, wait: float) -> T | None:
        """None if the work is not done within `wait`."""
        if (claim := self._claims.get(task_id)) is None:
            raise PeerError("it does not know this probe: it has restarted, or was not asked for too long")
        task = claim.task
        self._renew(task_id, task)
        await asyncio.wait([task], timeout=wait)
        if not task.done():
            return None
        if task.cancelled():
            raise PeerError("the probe was called off")
        if error := task.exception():
            raise PeerError(f"internal error: {error!r}")
        return task.result()

    def dismiss(self, task_id: str) -> None:
        if claim := self._claims.pop(task_id, None):
            claim.lease.cancel()
            if not claim.task.done() and all(each.task is not claim.task for each in self._claims.values()):
                claim.task.cancel()

    async def close(self) -> None:
        for task_id in list(self._claims):
            self.dismiss(task_id)
        if self._running:
            await asyncio.wait(self._running, timeout=CLOSE_TIMEOUT)

    def _renew(self, task_id: str, task: asyncio.Task[T]) -> None:
        if claim := self._claims.get(task_id):
            claim.lease.cancel()
        lease = asyncio.get_running_loop().call_later(self._lease_seconds, self.dismiss, task_id)
        self._claims[task_id] = _Lease(task, lease)

    def _ended(self, task: asyncio.Task[T]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("internal error in a probe on request", exc_info=error)


class TaskClient:
    def __init__(self, network: PeerClient, rng: random.Random) -> None:
        self._network = network
        self._rng = rng
        self._calls = asyncio.Semaphore(CALLS_AT_ONCE)
        self._polls = asyncio.Semaphore(CALLS_AT_ONCE)  # apart, so that no new errand queues behind them
        self._awaited = 0

    async def greet(self, member: Member, override: AdmissionOverride) -> Profile:
        return await self._call(member, Hello(override), Profile)

    async def send(self, member: Member, task: Task) -> TaskStatus:
        """Return once the errand is done, or raise PeerError. Cancelling this calls it off."""
        task_id = f"{self._rng.getrandbits(64):016x}"
        self._awaited += 1
        try:
            task_status = await self._call(member, Begin(task_id, task), TaskStatus)
            while not task_status.done:
                task_status = await self._poll(member, task_id)
        except asyncio.CancelledError:
            with contextlib.suppress(PeerError):
                await self._call(member, Dismiss(task_id), type(None))
            raise
        finally:
            self._awaited -= 1
        return task_status

    async def _poll(self, member: Member, task_id: str) -> TaskStatus:
        """One lost call must not end a long soak."""
        for _ in range(MISSED_POLLS - 1):
            with contextlib.suppress(PeerError):
                return await self._poll_once(member, task_id)
            await asyncio.sleep(self._rng.random())
        return await self._poll_once(member, task_id)

    async def _poll_once(self, member: Member, task_id: str) -> TaskStatus:
        async with self._polls:
            wait = POLL_CYCLE * min(CALLS_AT_ONCE / self._awaited, 1)
            return await self._network.call(member, Poll(task_id, wait), TaskStatus, wait + CALL_TIMEOUT)

    async def _call(self, member: Member, request: Request, reply: type[Reply]) -> Reply:
        async with self._calls:
            return await self._network.call(member, request, reply, CALL_TIMEOUT)
