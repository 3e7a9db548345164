"""Background tasks that an HTTP request starts and later polls: the serving side and the client.

A task is cancelled when its last caller stops polling.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import Callable, Coroutine, Hashable
from typing import Generic, NamedTuple, TypeVar

from ringwatch.model.protocol import Begin, Dismiss, Hello, PeerError, Poll, Reply, Request, Task, TaskStatus
from ringwatch.model.rings import AdmissionOverride, Member, Profile
from ringwatch.rings.interfaces import PeerClient

log = logging.getLogger(__name__)

T = TypeVar("T")

LEASE_SECONDS = 20
MAX_RUNNING = 64
MAX_LEASES = 8192
CLOSE_TIMEOUT = 0.3  # for calling off open rings at shutdown; the peers' leases cover the rest

CALLS_AT_ONCE = 256  # and as many polls: a process often has only 1,024 file descriptors
CALL_TIMEOUT = 4
POLL_CYCLE = 4  # seconds in which every task is polled once
MISSED_POLLS = 3


class _TaskLease(NamedTuple, Generic[T]):
    task: asyncio.Task[T]
    timer: asyncio.TimerHandle


class LeasedTasks(Generic[T]):
    """Runs tasks for as long as a caller polls them.

    Each caller has its own task ID and lease. Callers that ask for the same work at the same time share one
    task.
    """

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._leases: dict[str, _TaskLease[T]] = {}
        self._running: dict[asyncio.Task[T], Hashable] = {}

    def begin(self, task_id: str, what: Hashable, work: Callable[[], Coroutine[None, None, T]]) -> None:
        if task_id in self._leases:
            return
        same = (task for task, each in self._running.items() if each == what)
        task = next((each for each in same if not each.done() and not each.cancelling()), None)
        if len(self._leases) >= MAX_LEASES or (task is None and len(self._running) >= MAX_RUNNING):
            raise PeerError("it is busy with too many probes on request")
        if task is None:
            task = asyncio.create_task(work())
            self._running[task] = what
            task.add_done_callback(self._ended)
        self._renew(task_id, task)

    async def result(self, task_id: str, wait: float) -> T | None:
        """Renew the lease, and return the result, or None if it is not ready within `wait` seconds."""
        if (lease := self._leases.get(task_id)) is None:
            raise PeerError("it does not know this probe: it has restarted, or was not asked for too long")
        task = lease.task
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
        if lease := self._leases.pop(task_id, None):
            lease.timer.cancel()
            if not lease.task.done() and all(each.task is not lease.task for each in self._leases.values()):
                lease.task.cancel()

    async def close(self) -> None:
        for task_id in list(self._leases):
            self.dismiss(task_id)
        if self._running:
            await asyncio.wait(self._running, timeout=CLOSE_TIMEOUT)

    def _renew(self, task_id: str, task: asyncio.Task[T]) -> None:
        if lease := self._leases.get(task_id):
            lease.timer.cancel()
        timer = asyncio.get_running_loop().call_later(self._lease_seconds, self.dismiss, task_id)
        self._leases[task_id] = _TaskLease(task, timer)

    def _ended(self, task: asyncio.Task[T]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("internal error in a probe on request", exc_info=error)


class TaskClient:
    """Sends preflight tasks to members and polls them, over a bounded number of connections."""

    def __init__(self, network: PeerClient, rng: random.Random) -> None:
        self._network = network
        self._rng = rng
        self._calls = asyncio.Semaphore(CALLS_AT_ONCE)
        self._polls = asyncio.Semaphore(CALLS_AT_ONCE)  # separate, so that no new task waits for polls
        self._awaited = 0

    async def greet(self, member: Member, override: AdmissionOverride) -> Profile:
        return await self._call(member, Hello(override), Profile)

    async def send(self, member: Member, task: Task) -> TaskStatus:
        """Run a task on a member, and return its result or raise PeerError.

        Cancelling this cancels the task.
        """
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
        """Poll with retries, so that one lost call does not end a long soak."""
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
