"""Work that outlasts a call. It goes on only while somebody keeps asking after it."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Hashable
from typing import Generic, NamedTuple, TypeVar

from ringwatch.rings.surroundings import PeerError

log = logging.getLogger(__name__)

T = TypeVar("T")

MOST_RUNNING = 64
MOST_TICKETS = 8192
CLOSE_TIMEOUT = 0.3  # to tell the peers; their leases cover what this does not


class _Claim(NamedTuple, Generic[T]):
    task: asyncio.Task[T]
    lease: asyncio.TimerHandle


class Errands(Generic[T]):
    """Each caller holds a ticket. Callers who want the same thing at the same time share the work."""

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._claims: dict[str, _Claim[T]] = {}
        self._running: dict[asyncio.Task[T], Hashable] = {}

    def begin(self, ticket: str, what: Hashable, work: Callable[[], Coroutine[None, None, T]]) -> None:
        if ticket in self._claims:
            return
        same = (task for task, each in self._running.items() if each == what)
        task = next((each for each in same if not each.done() and not each.cancelling()), None)
        if len(self._claims) >= MOST_TICKETS or (task is None and len(self._running) >= MOST_RUNNING):
            raise PeerError("it is busy with too many probes on request")
        if task is None:
            task = asyncio.create_task(work())
            self._running[task] = what
            task.add_done_callback(self._ended)
        self._renew(ticket, task)

    async def result(self, ticket: str, wait: float) -> T | None:
        """None if the work is not done within `wait`."""
        if (claim := self._claims.get(ticket)) is None:
            raise PeerError("it does not know this probe: it has restarted, or was not asked for too long")
        task = claim.task
        self._renew(ticket, task)
        await asyncio.wait([task], timeout=wait)
        if not task.done():
            return None
        if task.cancelled():
            raise PeerError("the probe was called off")
        if error := task.exception():
            raise PeerError(f"internal error: {error!r}")
        return task.result()

    def dismiss(self, ticket: str) -> None:
        if claim := self._claims.pop(ticket, None):
            claim.lease.cancel()
            if not claim.task.done() and all(each.task is not claim.task for each in self._claims.values()):
                claim.task.cancel()

    async def close(self) -> None:
        for ticket in list(self._claims):
            self.dismiss(ticket)
        if self._running:
            await asyncio.wait(self._running, timeout=CLOSE_TIMEOUT)

    def _renew(self, ticket: str, task: asyncio.Task[T]) -> None:
        if claim := self._claims.get(ticket):
            claim.lease.cancel()
        lease = asyncio.get_running_loop().call_later(self._lease_seconds, self.dismiss, ticket)
        self._claims[ticket] = _Claim(task, lease)

    def _ended(self, task: asyncio.Task[T]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("internal error in a probe on request", exc_info=error)
