"""A member's side of preflight: runs the tasks that other agents, or this one, send to it."""

import asyncio
import functools
import logging
import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from ringwatch.model.acceptance import AcceptanceTask
from ringwatch.model.health import Fitness
from ringwatch.model.protocol import (
    Assess,
    Begin,
    Dismiss,
    Hello,
    Invite,
    Lead,
    NodeResult,
    PeerError,
    Poll,
    Reply,
    Request,
    Settle,
    Soak,
    Task,
    TaskRequest,
    TaskStatus,
)
from ringwatch.model.rings import AdmissionOverride, Member, Profile
from ringwatch.rings.coordinator import Coordinator
from ringwatch.rings.interfaces import Health, PeerClient
from ringwatch.rings.lane import Lanes
from ringwatch.rings.members import PeerTable
from ringwatch.rings.peers import PartnerFinder
from ringwatch.rings.preflight.grading import LaneGrader
from ringwatch.rings.preflight.soak import Soaker
from ringwatch.rings.preflight.tasks import LEASE_SECONDS, LeasedTasks

log = logging.getLogger(__name__)

FIRST_WAIT = 0.02  # a node whose rings passed answers within this, and needs no second call
UNDER_WAY = TaskStatus(done=False)


@dataclass
class OverridingClient:
    """One task's `PeerClient`, which adds the admission override to each Hello and Invite."""

    network: PeerClient
    override: AdmissionOverride

    async def call(self, member: Member, request: Request, reply: type[Reply], timeout: float) -> Reply:
        if isinstance(request, Hello | Invite):
            request = replace(request, override=self.override)
        # Shielded, so that a ring on this agent ends by Finish as on a peer, and not in mid-step.
        return await asyncio.shield(self.network.call(member, request, reply, timeout))


@dataclass(kw_only=True)
class TaskRunner:
    """Runs the Lead, Settle, Soak and Assess tasks. `RingService` passes it the task requests."""

    lanes: Mapping[str, Lanes]
    peer_table: PeerTable
    network: PeerClient
    profile: Callable[[], Profile]
    health: Health
    assess: Callable[[], Awaitable[Fitness]]
    rng: random.Random
    changed: Callable[[], None]
    acceptance: Callable[[AcceptanceTask], Awaitable[TaskStatus]] | None = None  # runs those tasks
    _tasks: LeasedTasks[TaskStatus] = field(default_factory=lambda: LeasedTasks(LEASE_SECONDS))

    async def answer(self, request: TaskRequest) -> TaskStatus | None:
        match request:
            case Begin(task_id, task):
                if not self._can_run(task):
                    raise PeerError("it does not run these rings")
                # Soaks and loads are not shared: a caller that joined late would get less time.
                what = task_id if isinstance(task, Soak | AcceptanceTask) else msgspec.json.encode(task)
                self._tasks.begin(task_id, what, functools.partial(self._run, task))
                return await self._tasks.result(task_id, FIRST_WAIT) or UNDER_WAY
            case Poll(task_id, wait):
                return await self._tasks.result(task_id, wait) or UNDER_WAY
            case Dismiss(task_id):
                self._tasks.dismiss(task_id)
                return None

    async def close(self) -> None:
        await self._tasks.close()

    def _can_run(self, task: Task) -> bool:
        if isinstance(task, Assess):
            return True
        if isinstance(task, AcceptanceTask):
            return self.acceptance is not None
        backends = task.backends if isinstance(task, Soak) else [task.backend]
        return bool(backends) and self.lanes.keys() >= set(backends)

    async def _run(self, task: Task) -> TaskStatus:
        if isinstance(task, Assess):
            return TaskStatus(fitness=await self.assess())
        if isinstance(task, AcceptanceTask):
            assert self.acceptance
            return await self.acceptance(task)
        network = OverridingClient(self.network, task.override)
        try:
            match task:
                case Lead():
                    return await self._lead(task, network)
                case Settle():
                    return TaskStatus(result=await self._settle(task, network))
                case Soak():
                    return TaskStatus(result=await self._soak(task, network))
        finally:
            self.changed()

    async def _lead(self, lead: Lead, network: PeerClient) -> TaskStatus:
        listed = self.peer_table.cluster.members
        members = [listed[name] for name in lead.members if name in listed]
        return TaskStatus(rings=await self._coordinator(lead.backend, network).run(members, lead.rails))

    async def _settle(self, settle: Settle, network: PeerClient) -> NodeResult:
        grader = self._grader(settle.backend, settle.override, network)
        graded = list(map(grader.with_open_faults, await grader.grade_lanes(settle.rings, settle.guest)))
        return NodeResult(
            node=self.profile().node,
            lanes=tuple(each.result for each in graded),
            findings=self.health.prepared(finding for each in graded for finding in each.findings),
        )

    async def _soak(self, soak: Soak, network: PeerClient) -> NodeResult:
        graders = [self._grader(name, soak.override, network) for name in dict.fromkeys(soak.backends)]
        log.info("a soak of %g s begins", soak.seconds)
        try:
            result = await Soaker(self.profile().node, graders, self.health).run(soak.seconds)
        except asyncio.CancelledError:
            log.info("the soak is called off")
            raise
        self.health.record_soak(soak.seconds, result)
        log.info("the soak has %s", "passed" if result.has_passed and not result.findings else "not passed")
        return result

    def _coordinator(self, backend: str, network: PeerClient) -> Coordinator:
        lanes = self.lanes[backend]
        return Coordinator(network, self.peer_table.cluster, lanes.spec, lanes.timing, self.profile, self.rng)

    def _grader(self, backend: str, override: AdmissionOverride, network: PeerClient) -> LaneGrader:
        lanes = self.lanes[backend]
        finder = PartnerFinder(self.peer_table, lanes.timing.control, self.rng, network)
        return LaneGrader(lanes, override, self._coordinator(backend, network), finder)
