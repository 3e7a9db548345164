"""Everything that one agent does about rings, put together."""

import asyncio
import random
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

from msgspec.structs import replace

from ringwatch import __version__
from ringwatch.model.faults import LaneMemory
from ringwatch.model.findings import Finding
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
from ringwatch.rings.record import LaneRecord
from ringwatch.rings.rounds import Rounds
from ringwatch.rings.surroundings import Cluster, Health, Network, Prober
from ringwatch.rings.survey import Survey, Surveyor
from ringwatch.rings.trial_runner import TrialRunner

Reply = TypeVar("Reply")

NEIGHBOUR_TIMEOUT = 2


class RingService:
    def __init__(
        self,
        *,
        node: str,
        cluster: Cluster,
        network: Network,
        probers: Sequence[Prober],
        health: Health,
        remembered: Sequence[LaneMemory],
        max_bytes: int,
        wall: Callable[[], float],
        rng: random.Random,
        changed: Callable[[], None],
    ) -> None:
        self._node = node
        self._all_groups = cluster
        self._cluster = cluster = Group(cluster)
        self._network = network
        self._changed = changed
        self._lanes = {prober.backend.name: Lanes(prober, remembered, wall) for prober in probers}
        self._directory = Directory(self._cluster, network)
        self._acquaintances = Acquaintances(node, cluster, wall)
        self.traits = Traits()
        self.failing: dict[str, bool] = {}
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
                await asyncio.Future()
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

    def clear(self, cause: str, device: str) -> None:
        for record in self._records():
            if record.lane.device == device:
                record.clear(cause)

    def lanes_changed(self) -> None:
        for checker in self._checkers:
            checker.wake()

    async def call(self, member: Member, request: Request, reply: type[Reply], timeout: float) -> Reply:
        """The network as coordinators see it, with a short cut to this agent itself."""
        if member.name == self._cluster.me.name:
            return cast(Reply, await self.answer(request))
        answer = await self._network.call(member, request, reply, timeout)
        if isinstance(answer, Answer):
            self._learn_names({member.name: answer.profile.node})
            self._directory.learn(member.name, answer.profile)
            self._acquaintances.meet(answer.profile)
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

    @property
    def members(self) -> int:
        return len(self._cluster.members)

    def node_names(self) -> dict[str, str]:
        """By member, for those that it has met."""
        return dict(self._nodes)

    def peers_traits(self) -> dict[str, Traits]:
        return self._acquaintances.sample()

    def statuses(self) -> tuple[LaneStatus, ...]:
        return tuple(record.status() for record in self._records())

    def findings(self) -> list[Finding]:
        return [finding for record in self._records() for finding in record.findings()]

    def memories(self) -> list[LaneMemory]:
        return [memory for lanes in self._lanes.values() for memory in lanes.memories()]

    def _learn_names(self, nodes: Mapping[str, str]) -> None:
        members = self._all_groups.members
        self._nodes.update((name, node) for name, node in nodes.items() if name in members)
        if len(self._nodes) > 2 * len(members):  # members have come and gone
            self._nodes = {name: node for name, node in self._nodes.items() if name in members}

    def _ring_ended(self) -> None:
        self.lanes_changed()
        self._changed()

    def _records(self) -> list[LaneRecord]:
        return [record for lanes in self._lanes.values() for record in lanes.records().values()]
