"""Handles the commands that take longer than one request may: `ringwatch probe` and `ringwatch accept`."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ringwatch.acceptance.run import AcceptanceRun
from ringwatch.api.messages import AcceptReply, ProbeId, ProbeReply
from ringwatch.model.backends import BACKENDS
from ringwatch.model.protocol import AcceptRequest, ProbeRequest, Progress
from ringwatch.rings.preflight.run import PreflightRun, UnknownNodeError
from ringwatch.rings.preflight.tasks import LeasedTasks
from ringwatch.rings.service import RingService

log = logging.getLogger(__name__)

Reply = TypeVar("Reply", ProbeReply, AcceptReply)

LEASE_SECONDS = 10
POLL_WAIT = 0.5


class _RunHandler(Generic[Reply]):
    """Starts runs in the background, and cancels one when its caller stops polling."""

    def __init__(self, reply: type[Reply]) -> None:
        self._reply: type[Reply] = reply
        self._tasks: LeasedTasks[Reply] = LeasedTasks(LEASE_SECONDS)
        self._running: dict[str, PreflightRun | AcceptanceRun] = {}

    async def run(self) -> None:
        """Wait until the agent stops, and then cancel the remaining runs."""
        try:
            await asyncio.Future()
        finally:
            await self._tasks.close()

    async def poll(self, polled: ProbeId) -> Reply:
        if reply := await self._tasks.result(polled.id, POLL_WAIT):
            return reply
        run = self._running.get(polled.id)
        return self._reply(id=polled.id, progress=run.progress if run else Progress())

    async def cancel(self, polled: ProbeId) -> None:
        self._tasks.dismiss(polled.id)

    def _start(self, run: PreflightRun | AcceptanceRun) -> Reply:
        run_id = secrets.token_hex(16)
        self._tasks.begin(run_id, run_id, lambda: self._run_to_its_end(run_id, run))
        return self._reply(id=run_id)

    async def _run_to_its_end(self, run_id: str, run: PreflightRun | AcceptanceRun) -> Reply:
        self._running[run_id] = run
        try:
            nodes: list[Any] = await run.run()
        except UnknownNodeError as error:
            return self._reply(id=run_id, refusal=str(error))
        finally:
            del self._running[run_id]
        return self._reply(id=run_id, progress=run.progress, nodes=nodes)


class ProbeHandler(_RunHandler[ProbeReply]):
    def __init__(self, preflight: Callable[[ProbeRequest], PreflightRun]) -> None:
        super().__init__(ProbeReply)
        self._preflight = preflight

    async def begin(self, request: ProbeRequest) -> ProbeReply:
        if unknown := [name for name in request.backends if name not in BACKENDS]:
            return ProbeReply(refusal=f"the agent has no backend {unknown[0]}; it has {', '.join(BACKENDS)}")
        verb = "soak" if request.soak_seconds else "probe"
        log.info("asked to %s %s nodes", verb, len(request.nodes) or "all")
        return self._start(self._preflight(request))


class AcceptHandler(_RunHandler[AcceptReply]):
    def __init__(self, rings: RingService) -> None:
        super().__init__(AcceptReply)
        self._rings = rings

    async def begin(self, request: AcceptRequest) -> AcceptReply:
        log.info("asked to test %s nodes for acceptance", len(request.nodes) or "all")
        return self._start(AcceptanceRun(request, self._rings))
