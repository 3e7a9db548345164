"""Builds and runs all parts of one agent's rings. Start here to follow a ring."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import cast

from msgspec.structs import replace

from ringwatch import __version__
from ringwatch.model.acceptance import AcceptanceTask
from ringwatch.model.backends import RDMA
from ringwatch.model.faults import LaneState, LeafState
from ringwatch.model.findings import Finding
from ringwatch.model.health import Fitness
from ringwatch.model.node import Location, NodeConfig, Switch
from ringwatch.model.protocol import (
    Answer,
    Finish,
    Introduce,
    Introduction,
    PeerError,
    ProbeRequest,
    Reply,
    ReportFailure,
    Request,
    TaskRequest,
    TaskStatus,
)
from ringwatch.model.rings import AdmissionOverride, Member, Profile
from ringwatch.model.snapshot import LaneStatus
from ringwatch.rings.blame.failing_peers import FailureReports
from ringwatch.rings.coordinator import Coordinator
from ringwatch.rings.interfaces import Cluster, Health, PeerClient, Prober
from ringwatch.rings.lane import LaneRecord, Lanes, never_passed
from ringwatch.rings.members import OwnGroup, PeerTable
from ringwatch.rings.participant import Participant
from ringwatch.rings.peers import (
    ASKED_AT_ONCE,
    MIN_SAMPLE,
    PartnerFinder,
    PartnerQuery,
    PeerConfigSample,
    Refusals,
)
from ringwatch.rings.preflight.member import TaskRunner
from ringwatch.rings.preflight.run import PreflightRun, TargetResolver
from ringwatch.rings.preflight.tasks import TaskClient
from ringwatch.rings.retest import Retester, RetestScheduler
from ringwatch.rings.scheduler import RoundScheduler
from ringwatch.rings.speed.checker import SpeedChecker

NEIGHBOUR_TIMEOUT = 2
SAMPLE = 32
SETTLING_SECONDS = 2  # a node hears its switches one after another


class RingService:
    """The rings as the rest of the agent sees them.

    The daemon runs it, updates it and reads its lanes for each snapshot. The server passes it the peers'
    requests. It is also the `PeerClient` of its own parts, so that it sees every reply.
    """

    def __init__(
        self,
        *,
        node: str,
        cluster: Cluster,
        network: PeerClient,
        probers: Sequence[Prober],
        health: Health,
        assess: Callable[[], Awaitable[Fitness]],
        remembered: Sequence[LaneState],
        max_bytes: int,
        wall: Callable[[], float],
        rng: random.Random,
        changed: Callable[[], None],
        peers_lag: float = 0,
    ) -> None:
        """`peers_lag` is how many seconds a peer can take to notice a change on its own node."""
        self._node = node
        self._all_groups = cluster
        self.cluster = cluster = OwnGroup(cluster)
        self._network = network
        self._wall = wall
        self._changed = changed
        self._lanes = {prober.spec.name: Lanes(prober, remembered, wall) for prober in probers}
        self._rng = rng
        self._peer_table = PeerTable(self.cluster, self, self.profile)
        self._failure_reports = FailureReports()
        self._has_moved = asyncio.Event()
        self._peer_sample = PeerConfigSample(node, cluster, wall, peers_lag)
        self._refusals = Refusals(self._all_groups)
        self.config = NodeConfig()
        self.failing: dict[str, bool] = {}
        self.critical: tuple[str, ...] = ()
        self.participant = Participant(
            self._lanes, self.profile, self._peer_sample.meet, max_bytes, self._ring_ended
        )
        self._nodes: dict[str, str] = {}  # each member's node name, so that a silent one still has one
        self._task_client = TaskClient(self, rng)
        self._tasks = TaskRunner(
            lanes=self._lanes,
            peer_table=self._peer_table,
            network=self,
            profile=self.profile,
            health=health,
            assess=assess,
            rng=rng,
            changed=self._ring_ended,
        )
        self._rounds: list[RoundScheduler] = []
        self._retests: list[RetestScheduler] = []
        self.speed_checkers: list[SpeedChecker] = []
        for lanes in self._lanes.values():
            if lanes.spec.on_gpus:
                lanes.without_gpus = [each for each in self._lanes.values() if not each.spec.on_gpus]
            coordinator = Coordinator(self, cluster, lanes.spec, lanes.timing, self.profile, rng)
            finder = PartnerFinder(self._peer_table, lanes.timing.control, rng)
            self._rounds.append(RoundScheduler(lanes, cluster, coordinator, finder, rng, changed))
            self._retests.append(RetestScheduler(lanes, Retester(lanes, coordinator, finder), changed))
            if lanes.spec.has_trains:
                self.speed_checkers.append(SpeedChecker(lanes, coordinator, finder, changed))

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for rounds, retests in zip(self._rounds, self._retests, strict=True):
                    tasks.create_task(rounds.run())
                    tasks.create_task(retests.run())
                for checker in self.speed_checkers:
                    tasks.create_task(checker.run())
                tasks.create_task(self._keep_meeting_leaves())
                await self._keep_asking_refusers()
        finally:
            await self.close()

    async def close(self) -> None:
        await asyncio.gather(self._tasks.close(), self.participant.close())

    async def answer(self, request: Request) -> object:
        """Answer a peer's request. Raise PeerError if it is out of order or invalid."""
        if isinstance(request, TaskRequest):
            return await self._tasks.answer(request)
        if isinstance(request, Introduce):
            return self._peer_table.answer(request)
        if isinstance(request, ReportFailure):
            if request.member not in self.cluster.members:
                return []
            now = asyncio.get_running_loop().time()
            return self._failure_reports.report(request.topic, request.member, request.age, now)
        if isinstance(request, Finish):
            for ring in request.outcomes.values():
                self._learn_names(ring.nodes)
        return await self.participant.answer(request)

    def preflight(self, request: ProbeRequest) -> PreflightRun:
        if request.soak_seconds and not request.nodes:
            request = replace(request, nodes=(self.cluster.me.name,))
        return PreflightRun(request, self._all_groups.members, self._nodes, self._task_client)

    def serve_acceptance(self, run: Callable[[AcceptanceTask], Awaitable[TaskStatus]]) -> None:
        """Have `run` do the tasks of `ringwatch accept`, under the same leases as a preflight's."""
        self._tasks.acceptance = run

    def resolver(self, override: AdmissionOverride) -> TargetResolver:
        """Return a resolver, with which `ringwatch accept` finds members by name and sends them tasks."""
        return TargetResolver(self._all_groups.members, self._nodes, self._task_client, override)

    def clear(self, finding: Finding) -> None:
        for record in self._records():
            if finding.device in ("", record.lane.device) and finding.port in (None, record.lane.port):
                record.clear(finding.cause)

    def start_afresh(self) -> None:
        """Forget the lanes' faults, and the members that they have reached."""
        for lanes in self._lanes.values():
            lanes.start_afresh()

    def update_node(
        self, config: NodeConfig, leaves: Mapping[str, str], switches: Mapping[str, Switch] | None = None
    ) -> None:
        """Take in the node's new config, and its subnets and switches by rail, after the probers' lanes.

        The health rules read the result, so call this before them and `update_health` after them.
        """
        if config != self.config:
            self._peer_sample.note_own(config)
        before = self.place
        self.config, self.cluster.leaves, self.cluster.switches = config, dict(leaves), dict(switches or {})
        if self.place != before:
            self._has_moved.set()
        self.lanes_changed()

    def update_health(self, *, critical: Iterable[str], failing: Mapping[str, bool]) -> None:
        """Set the `critical` causes and the `failing` rails that this agent's profile shows to peers."""
        self.critical, self.failing = tuple(dict.fromkeys(critical)), dict(failing)

    def lanes_changed(self) -> None:
        for retests in self._retests:
            retests.wake()

    async def call(self, member: Member, request: Request, reply: type[Reply], timeout: float) -> Reply:
        """Call a member, and learn from its reply. A call to this agent itself skips the network."""
        if member.name == self.cluster.me.name:
            return cast(Reply, await self.answer(request))
        try:
            answer = await self._network.call(member, request, reply, timeout)
        except PeerError as error:
            self._refusals.note(member.name, error)
            raise
        self._refusals.note(member.name, None)
        profile = answer.profile if isinstance(answer, Answer | Introduction) else answer
        if isinstance(profile, Profile):
            self._learn_names({member.name: profile.node})
            self._peer_table.learn(member.name, profile)
            self._peer_sample.meet(profile)
        return answer

    def profile(self, override: AdmissionOverride | None = None) -> Profile:
        size, place, lanes = len(self.cluster.members), self.place, {}
        for backend, each in self._lanes.items():
            shown = each.shown(override) if override else {}
            lanes[backend] = {
                rail: record.profile(size, shown.get(rail)) for rail, record in each.records().items()
            }
        return Profile(
            node=self._node,
            version=__version__,
            domains=place.domains,
            switches=place.switches,
            lanes=lanes,
            config=self.config,
            group=place.group,
            failing=self.failing,
            critical=self.critical,
        )

    def leaf_mates(self, rail: str) -> list[str]:
        """Return the other members that are known to share this node's leaf on the rail."""
        return list(self._peer_table.leaf_mates(rail))

    def leaf_of(self, member: str, rail: str) -> str:
        """Return a member's leaf on the rail. It is known for leaf mates, and for members met lately."""
        return self._peer_table.leaf_of(member, rail)

    def leaves(self) -> dict[str, LeafState]:
        """Return the state of each rail's leaf, from the cheapest lane whose checks have shown one."""
        found: dict[str, LeafState] = {}
        for record in sorted(self._records(), key=self._cost):
            if (leaf := record.fault_state.leaf) is not LeafState.UNKNOWN or record.fault_state.is_open:
                found.setdefault(record.lane.rail, leaf)
        return found

    def note_silence(self, rail: str, is_silent: bool) -> None:
        """Start a check when all heartbeats on the rail have stopped, or note that one is back."""
        records = sorted((record for record in self._records() if record.lane.rail == rail), key=self._cost)
        for record in records:
            if record.fault_state.note_silence(
                self._wall(), is_silent=is_silent, checks=record is records[0]
            ):
                for retests in self._retests:
                    retests.hurry(record)
        self.lanes_changed()

    def note_loss(self, rail: str) -> None:
        """Note that most heartbeats on the rail have stopped, so that failing peers can find this node."""
        for record in self._records():
            if record.lane.rail == rail:
                record.fault_state.outage.note_sign(self._wall())
        self.lanes_changed()

    async def ask_neighbours(self, rail: str) -> list[Profile | None]:
        """Fetch the profiles of the nearest members on the rail, with None for each that does not answer."""
        finder = PartnerFinder(self._peer_table, NEIGHBOUR_TIMEOUT, self._rng)
        await PartnerQuery(finder).find_neighbours(rail)
        table = self._peer_table
        if self.place.domain(rail) and not table.leaf_mates(rail) and table.unsearched():
            return []  # the real neighbours may be among the members that have never answered
        return await self.ask(table.topology(rail).neighbours(self.cluster.me.name))

    async def ask_sample(self, size: int = SAMPLE) -> list[Profile | None]:
        """Fetch the profiles of random members of this agent's group."""
        others = [name for name in self.cluster.members if name != self.cluster.me.name]
        return await self.ask(self._rng.sample(others, min(size, len(others))))

    async def ask(self, names: Iterable[str]) -> list[Profile | None]:
        """Fetch the profiles of members, with None for each that does not answer."""
        return await asyncio.gather(*(self._peer_table.ask(name, NEIGHBOUR_TIMEOUT) for name in names))

    @property
    def place(self) -> Location:
        return self.cluster.place

    @property
    def members(self) -> int:
        return len(self.cluster.members)

    def node_names(self) -> dict[str, str]:
        """Return the node names of the members that this agent has met, by member."""
        return dict(self._nodes)

    def peer_configs(self) -> dict[str, NodeConfig]:
        return self._peer_sample.sample()

    def peers_met(self) -> list[NodeConfig]:
        """Return the configs of the peers met lately, even if they are too few for `peer_configs`."""
        return list(self._peer_sample.recent().values())

    def isolated_rails(self) -> tuple[str, ...]:
        """Return the rails on which most peers are cut off.

        When all spines fail, the last leaf finds no witnesses, and rings among its own nodes still pass.
        """
        own = {record.lane.rail for record in self._records()}
        return tuple(sorted(own & self._peer_sample.mostly_cut_off()))

    def slots_without_rdma(self) -> set[str]:
        """Return the slots of the ports on which RDMA has been tried, and has passed for no node."""
        records = self._lanes[RDMA.name].records().values() if RDMA.name in self._lanes else ()
        return {record.lane.slot for record in records if record.fault_state.passes_nowhere}

    def statuses(self) -> tuple[LaneStatus, ...]:
        return tuple(record.status() for record in self._records())

    def findings(self) -> list[Finding]:
        records = self._records()
        of_lanes = [finding for record in records for finding in record.findings()]
        return [*of_lanes, *never_passed(records), *self._refusals.findings()]

    def saved_states(self) -> list[LaneState]:
        return [saved for lanes in self._lanes.values() for saved in lanes.saved_states()]

    @property
    def _shortest_interval(self) -> float:
        return min((each.timing.interval for each in self._lanes.values()), default=RDMA.default_interval)

    def _cost(self, record: LaneRecord) -> tuple[bool, bool, float]:
        """Sort a rail's lanes by how soon a check can run and fail."""
        lanes = self._lanes[record.lane.backend]
        return lanes.spec.on_gpus, record.lane.obstacle is not None, lanes.timing.timeout

    async def _keep_meeting_leaves(self) -> None:
        while True:
            self._has_moved.clear()
            await self._peer_table.meet_leaves(NEIGHBOUR_TIMEOUT)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(self._shortest_interval, RDMA.default_interval)):
                    await self._has_moved.wait()
                    await asyncio.sleep(SETTLING_SECONDS)

    async def _keep_asking_refusers(self) -> None:
        """Call refusing peers each round, to learn soon how many they are and when they stop.

        First ask a sample, since the partners of the first few rings are too few to compare with.
        """
        await asyncio.sleep(self._shortest_interval)
        await self.ask_sample(MIN_SAMPLE)
        self._changed()
        while True:
            await asyncio.sleep(self._shortest_interval)
            if refusers := self._refusals.refusers():
                await asyncio.gather(self.ask_sample(ASKED_AT_ONCE), self.ask(refusers[:ASKED_AT_ONCE]))
                self._changed()

    def _learn_names(self, nodes: Mapping[str, str]) -> None:
        members = self._all_groups.members
        self._nodes.update((name, node) for name, node in nodes.items() if name in members)
        if len(self._nodes) > 2 * len(members):  # members have come and gone
            self._nodes = {name: node for name, node in self._nodes.items() if name in members}

    def _ring_ended(self) -> None:
        self.lanes_changed()
        self._changed()

    def _records(self) -> list[LaneRecord]:
        return [record for lanes in self._lanes.values() for record in lanes.in_use().values()]
