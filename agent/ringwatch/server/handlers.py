"""The handlers of the commands that take one request: `history`, `silence`, `hold`, `clear` and others."""

import asyncio
import contextlib
import logging
import math
import shutil
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ringwatch import isolation
from ringwatch.api.messages import (
    ClearReply,
    ClearRequest,
    EmptyRequest,
    HistoryReply,
    HistoryRequest,
    HoldReply,
    HoldRequest,
    NodeActivity,
    NvidiaSmiReply,
    PrologReply,
    PrologRequest,
    ReleaseRequest,
    SilenceReply,
    SilenceRequest,
)
from ringwatch.blocking import ThreadRunner
from ringwatch.collectors.manager import CollectorManager
from ringwatch.drain.node import AgentNode
from ringwatch.drain.service import DrainService, NoSchedulerError
from ringwatch.health.monitor import STUCK_AFTER
from ringwatch.history.parts import part_faults, serial_of
from ringwatch.history.recorder import Silencer
from ringwatch.history.store import History
from ringwatch.model.findings import Finding
from ringwatch.model.history import Event, EventKind
from ringwatch.model.protocol import PeerError
from ringwatch.model.rings import Obstacle, SkipReason
from ringwatch.model.snapshot import Snapshot
from ringwatch.probes.admission import Holds
from ringwatch.probes.manager import ProbeManager
from ringwatch.state import StateKeeper
from ringwatch.views.report import node_activity

log = logging.getLogger(__name__)

# Seconds to wait for a save. `history --cluster` waits 2 s for a node, and `silence` 30.
READ_WAIT, SILENCE_WAIT = 1, 20
LASTING = EventKind.FINDING, EventKind.XID, EventKind.KERNEL


@dataclass
class HistoryHandler:
    """Handles `ringwatch history` and `silence`. It saves before it replies, and reports a failed save."""

    history: History
    silencer: Silencer
    snapshot: Callable[[], Snapshot]
    publish: Callable[[], Awaitable[None]]

    async def read(self, request: HistoryRequest) -> HistoryReply:
        snapshot = self.snapshot()
        if not self.history.loaded.is_set():
            raise PeerError(self.history.error or "the history has not been read yet")
        events = [each for each in self.history.events() if _overlaps(each, request)]
        latest = events[max(len(events) - request.limit, 0) :]
        return HistoryReply(
            node=snapshot.node,
            events=latest if request.kernel_lines else [replace(each, kernel_lines=()) for each in latest],
            left_out=len(events) - len(latest),
            parts=part_faults(events),
            installed=sorted(set(filter(None, map(serial_of, snapshot.parts)))),
            leaves=sorted({rail.domain for rail in snapshot.rails} - {""}),
            unsaved=await self.history.save(READ_WAIT),
        )

    def activity(self) -> NodeActivity:
        return node_activity(self.snapshot(), self.history.events())

    async def silence(self, request: SilenceRequest) -> SilenceReply:
        if request.seconds is None:
            self.silencer.end()
            log.info("asked to end the silence")
        else:
            self.silencer.place(request.seconds, request.reason)
            log.info("silenced for %g s: %s", request.seconds, request.reason)
        await self.publish()
        unsaved = await self.history.save(SILENCE_WAIT)
        return SilenceReply(self.snapshot().node, self.silencer.active(), unsaved)


def _overlaps(event: Event, request: HistoryRequest) -> bool:
    """Whether the event touches the time asked for. A finding lasts from its start to its end."""
    end = math.inf if event.is_open else (event.kind in LASTING and event.until) or event.time
    is_late_enough = request.since is None or end >= request.since
    return is_late_enough and (request.until is None or event.time <= request.until)


NVIDIA_SMI_TIMEOUT = 20
SEARCH_TIMEOUT = 2


@dataclass
class NvidiaSmiHandler:
    """Runs `nvidia-smi -q` for `ringwatch bundle`, one at a time, since it hangs when the driver does."""

    is_held: Callable[[], bool]
    _worker: isolation.Worker | None = None
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    _threads: ThreadRunner = field(default_factory=ThreadRunner)

    async def query(self, _request: EmptyRequest) -> NvidiaSmiReply:
        try:
            async with asyncio.timeout(NVIDIA_SMI_TIMEOUT), self._lock:
                return NvidiaSmiReply(output=await self._output())
        except TimeoutError:
            return NvidiaSmiReply(error=f"it did not answer within {NVIDIA_SMI_TIMEOUT} s")
        except (OSError, isolation.WorkerError) as error:
            return NvidiaSmiReply(error=str(error))

    async def stop(self) -> None:
        """Stop a running `nvidia-smi`, because a hold has been placed."""
        if self._worker:
            await self._worker.stop()

    async def _output(self) -> str:
        if self._worker and self._worker.alive:
            raise isolation.WorkerError("an earlier one is stuck in the driver")
        program = await self._threads.run("nvidia-smi", lambda: shutil.which("nvidia-smi"), SEARCH_TIMEOUT)
        if not program:
            raise isolation.WorkerError("it is not on the agent's PATH")
        if self.is_held():
            raise isolation.WorkerError("a hold keeps the agent off the GPUs")
        # It exits with an error when one GPU is lost, and what it prints then matters most.
        script = '"$0" -q 2>&1 || echo "nvidia-smi exited with status $?"'
        self._worker = await isolation.Worker.start(["/bin/sh", "-c", script, program])
        try:
            return await self._worker.output()
        finally:
            await self._worker.stop()


@dataclass
class ClearHandler:
    """Handles `ringwatch clear`: clears findings, and reports those that come straight back."""

    clearers: Sequence[Callable[[Finding], None]]  # each makes one part of the agent forget a finding
    findings: Callable[[], Sequence[Finding]]
    commit: Callable[[], Awaitable[None]]  # judges the node and saves it

    async def clear(self, request: ClearRequest) -> ClearReply:
        before = list(filter(request.matches, self.findings()))
        for finding in before:
            log.info("asked to clear %s: %s", finding.cause, finding.evidence)
            for forget in self.clearers:
                forget(finding)
        await self.commit()
        same_cause = [finding for finding in self.findings() if finding.cause == request.cause]
        remaining = list(filter(request.matches, same_cause))
        still_found = {finding.place for finding in remaining}
        return ClearReply(
            cleared=[finding for finding in before if finding.place not in still_found],
            remaining=remaining,
            elsewhere=[each.place or "the node" for each in same_cause if not request.matches(each)],
        )


MAX_HOLDS = 256
POLL_INTERVAL = 0.05


@dataclass
class HoldHandler:
    """Handles `ringwatch hold` and `release`. It answers a hold once the devices are closed."""

    holds: Holds
    probes: ProbeManager
    collectors: CollectorManager
    commit: Callable[[], Awaitable[None]]  # publishes and saves the agent's state
    state: StateKeeper
    nvidia_smi: NvidiaSmiHandler

    async def hold(self, request: HoldRequest) -> HoldReply:
        if len(self.holds.active().keys() | {request.name}) > MAX_HOLDS:
            raise PeerError(f"it has {MAX_HOLDS} holds already")
        self.holds.place(request.name, request.seconds, keep_readings=request.keep_readings)
        obstacle = self.holds.obstacle() or Obstacle(SkipReason.HELD)
        log.info("%s", obstacle.detail)
        await self.probes.interrupt(obstacle)
        if self.holds.stop_readings:
            await asyncio.gather(self.collectors.release_gpus(), self.nvidia_smi.stop())
        await self.commit()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STUCK_AFTER):
                while self._unkillable_workers():  # noqa: ASYNC110 - rare, and they have no common event
                    await asyncio.sleep(POLL_INTERVAL)
        stuck = [f"the {what} worker, process {pid}" for pid, what in self._unkillable_workers().items()]
        return HoldReply(self.holds.active(), stuck, self.state.error)

    async def release(self, request: ReleaseRequest) -> HoldReply:
        self.holds.release(request.name)
        log.info("the hold %s is released", request.name)
        await self.commit()
        return HoldReply(self.holds.active(), unsaved=self.state.error)

    def _unkillable_workers(self) -> dict[int, str]:
        return self.probes.unkillable_workers() | (
            self.collectors.unkillable_workers() if self.holds.stop_readings else {}
        )


PROLOG_TIMEOUT = 25  # the command waits 30 s


@dataclass
class PrologHandler:
    """Handles `ringwatch probe --prolog`. The prolog may fail only after the node has been drained.

    The agent drains only for a fault that it has found itself, and only if the cap has room.
    """

    service: DrainService
    node: AgentNode

    async def answer(self, request: PrologRequest) -> PrologReply:
        member = self.node.snapshot.member if self.node.snapshot else self.node.settings.node
        if not request.found:
            return PrologReply(member=member, refusal="it has no fault")
        if self.node.settings.drain == "kubernetes":
            return PrologReply(member=member, refusal="its agent has `drain: kubernetes`")
        try:
            async with asyncio.timeout(PROLOG_TIMEOUT):
                found = await self.node.confirmed(request.found)
                refusal = await self.service.drain_for_prolog(request.node, found)
                return PrologReply(member=member, refusal=refusal)
        except TimeoutError:
            return PrologReply(member=member, refusal=f"Slurm did not answer within {PROLOG_TIMEOUT} s")
        except NoSchedulerError as error:
            return PrologReply(member=member, refusal=str(error), has_slurm=False)
