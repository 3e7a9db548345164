"""Everything that one agent does about rings, put together."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar, cast

from msgspec.structs import replace

from ringwatch import __version__
from ringwatch.model.backends import RDMA
from ringwatch.model.faults import LaneMemory
from ringwatch.model.findings import Finding
from ringwatch.model.fitness import Fitness
from ringwatch.model.place import Place
from ringwatch.model.preflight import Order
from ringwatch.model.rings import Member, Profile, Waiver
from ringwatch.model.snapshot import LaneStatus
from ringwatch.model.traits import Traits
from ringwatch.rings.acquaintances import Acquaintances
from ringwatch.rings.checker import Checker
from ringwatch.rings.coordinator import Coordinator
from ringwatch.rings.directory import Directory
from ringwatch.rings.group import Group
from ringwatch.rings.investigator import Investigator
from ringwatch.rings.lanes import Lanes
from ringwatch.rings.participant import Participant
from ringwatch.rings.preflight.campaign import Campaign
from ringwatch.rings.preflight.courier import Courier
from ringwatch.rings.preflight.runner import ErrandRunner
from ringwatch.rings.protocol import Answer, ErrandRequest, Finish, Request
from ringwatch.rings.record import LaneRecord, never_passed
from ringwatch.rings.refusals import Refusals
from ringwatch.rings.rounds import Rounds
from ringwatch.rings.surroundings import Cluster, Health, Network, PeerError, Prober
from ringwatch.rings.survey import ASKED_AT_ONCE, Survey, Surveyor
from ringwatch.rings.trial_runner import TrialRunner

Reply = TypeVar("Reply")

NEIGHBOUR_TIMEOUT = 2
SAMPLE = 32


class RingService:
    def __init__(
        self,
        *,
        node: str,
        cluster: Cluster,
        network: Network,
        probers: Sequence[Prober],
        health: Health,
        assess: Callable[[], Awaitable[Fitness]],
        remembered: Sequence[LaneMemory],
        max_bytes: int,
        wall: Callable[[], float],
        rng: random.Random,
        changed: Callable[[], None],
        peers_lag: float = 0,
    ) -> None:
        """`peers_lag` is how many seconds a peer can take to notice a change on its own node."""
        self._node = node
        self._all_groups = cluster
        self._cluster = cluster = Group(cluster)
        self._network = network
        self._changed = changed
        self._lanes = {prober.backend.name: Lanes(prober, remembered, wall) for prober in probers}
        self._rng = rng
        self._directory = Directory(self._cluster, self)
        self._acquaintances = Acquaintances(node, cluster, wall, peers_lag)
        self._refusals = Refusals(self._all_groups)
        self.traits = Traits()
        self.failing: dict[str, bool] = {}
        self.critical: tuple[str, ...] = ()
        self.participant = Participant(
            self._lanes, self.profile, self._acquaintances.meet, max_bytes, self._ring_ended
        )
        self._nodes: dict[str, str] = {}  # each member's node name, so that a silent one still has one
        self._courier = Courier(self, rng)
        self._errands = ErrandRunner(
            lanes=self._lanes,
            cluster=cluster,
            directory=self._directory,
            network=self,
            profile=self.profile,
            health=health,
            assess=assess,
            rng=rng,
            changed=self._ring_ended,
        )
        self._rounds: list[Rounds] = []
        self._checkers: list[Checker] = []
        for lanes in self._lanes.values():
            coordinator = Coordinator(self, lanes.prober, self.profile, rng)
            surveyor = Surveyor(cluster, self._directory, lanes.timing.control, rng)
            investigator = Investigator(
                cluster, self._directory, surveyor, TrialRunner(coordinator, cluster, rng)
            )
            self._rounds.append(Rounds(lanes, cluster, coordinator, self._directory, surveyor, rng, changed))
            self._checkers.append(Checker(lanes, investigator, changed))

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for rounds, checker in zip(self._rounds, self._checkers, strict=True):
                    tasks.create_task(rounds.run())
                    tasks.create_task(checker.run())
                await self._keep_asking_refusers()
        finally:
            await self.close()

    async def close(self) -> None:
        await asyncio.gather(self._errands.close(), self.participant.close())

    async def answer(self, request: Request) -> object:
        """A peer's call. Raises PeerError for one that is out of turn or makes no sense."""
        if isinstance(request, ErrandRequest):
            return await self._errands.answer(request)
        if isinstance(request, Finish):
            for ring in request.outcomes.values():
                self._learn_names(ring.nodes)
        return await self.participant.answer(request)

    def campaign(self, order: Order) -> Campaign:
        if order.soak_seconds and not order.nodes:
            order = replace(order, nodes=(self._cluster.me.name,))
        return Campaign(order, self._all_groups.members, self._nodes, self._courier)

    def clear(self, finding: Finding) -> None:
        for record in self._records():
            if finding.device in ("", record.lane.device) and finding.port in (None, record.lane.port):
                record.clear(finding.cause)

    def start_afresh(self) -> None:
        """Forget the lanes' faults, and whom they have reached."""
        for lanes in self._lanes.values():
            lanes.start_afresh()

    def describe_node(self, traits: Traits, leaves: Mapping[str, str]) -> None:
        """Take in what peers are to be told of this node. `leaves` has those that subnets show, by rail."""
        if traits != self.traits:
            self._acquaintances.note_own(traits)
        self.traits, self._cluster.leaves = traits, dict(leaves)

    def lanes_changed(self) -> None:
        for checker in self._checkers:
            checker.wake()

    async def call(self, member: Member, request: Request, reply: type[Reply], timeout: float) -> Reply:
        """The network as coordinators see it, with a short cut to this agent itself."""
        if member.name == self._cluster.me.name:
            return cast(Reply, await self.answer(request))
        try:
            answer = await self._network.call(member, request, reply, timeout)
        except PeerError as error:
            self._refusals.note(member.name, error)
            raise
        self._refusals.note(member.name, None)
        if isinstance(profile := answer.profile if isinstance(answer, Answer) else answer, Profile):
            self._learn_names({member.name: profile.node})
            self._directory.learn(member.name, profile)
            self._acquaintances.meet(profile)
        return answer

    def profile(self, waiver: Waiver | None = None) -> Profile:
        size, lanes = len(self._cluster.members), {}
        for backend, each in self._lanes.items():
            shown = each.shown(waiver) if waiver else {}
            lanes[backend] = {
                rail: record.profile(size, shown.get(rail)) for rail, record in each.records().items()
            }
        return Profile(
            node=self._node,
            version=__version__,
            domains=self._cluster.place.domains,
            lanes=lanes,
            traits=self.traits,
            group=self._cluster.place.group,
            failing=self.failing,
            critical=self.critical,
            runs_errands=True,
        )

    async def ask_neighbours(self, rail: str) -> list[Profile | None]:
        """The profiles of the members that are nearest on the rail. None is one that does not answer."""
        await Survey(self._directory, [], [], NEIGHBOUR_TIMEOUT).find_neighbours(rail)
        me, topology = self._cluster.me.name, self._directory.topology(rail)
        names = topology.neighbours(me)
        if not any(topology.share_domain(me, name) for name in names) and self._directory.strangers():
            return []  # the true ones may be among those that have never answered
        return await asyncio.gather(*(self._directory.ask(name, NEIGHBOUR_TIMEOUT) for name in names))

    async def ask_sample(self, size: int = SAMPLE) -> list[Profile | None]:
        """The profiles of members of its group, drawn by lot."""
        others = [name for name in self._cluster.members if name != self._cluster.me.name]
        names = self._rng.sample(others, min(size, len(others)))
        return await asyncio.gather(*(self._directory.ask(name, NEIGHBOUR_TIMEOUT) for name in names))

    @property
    def place(self) -> Place:
        return self._cluster.place

    @property
    def members(self) -> int:
        return len(self._cluster.members)

    def node_names(self) -> dict[str, str]:
        """By member, for those that it has met."""
        return dict(self._nodes)

    def peers_traits(self) -> dict[str, Traits]:
        return self._acquaintances.sample()

    def peers_met(self) -> list[Traits]:
        """Unlike `peers_traits`, however few they are."""
        return list(self._acquaintances.recent().values())

    def isolated_rails(self) -> tuple[str, ...]:
        """When all spines fail, the last leaf finds no witnesses, and its rings pass among its own nodes."""
        own = {record.lane.rail for record in self._records()}
        return tuple(sorted(own & self._acquaintances.mostly_cut_off()))

    def slots_without_rdma(self) -> set[str]:
        """The ports on which RDMA has been tried, and has passed for no node."""
        records = self._lanes[RDMA.name].records().values() if RDMA.name in self._lanes else ()
        return {record.lane.slot for record in records if record.standing.passes_nowhere}

    def statuses(self) -> tuple[LaneStatus, ...]:
        return tuple(record.status() for record in self._records())

    def findings(self) -> list[Finding]:
        records = self._records()
        of_lanes = [finding for record in records for finding in record.findings()]
        return [*of_lanes, *never_passed(records), *self._refusals.findings()]

    def memories(self) -> list[LaneMemory]:
        return [memory for lanes in self._lanes.values() for memory in lanes.memories()]

    async def _keep_asking_refusers(self) -> None:
        """Find out soon how many peers refuse this agent, and when they stop."""
        intervals = [each.timing.interval for each in self._lanes.values()]
        while True:
            await asyncio.sleep(min(intervals, default=RDMA.default_interval))
            if refusers := self._refusals.refusers():
                asks = (self._directory.ask(name, NEIGHBOUR_TIMEOUT) for name in refusers[:ASKED_AT_ONCE])
                await asyncio.gather(self.ask_sample(ASKED_AT_ONCE), *asks)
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
