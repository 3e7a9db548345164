"""One probe on request, as the agent that was asked runs it: who rings with whom, and what they report."""

import asyncio
import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Coroutine, Iterator, Mapping, Sequence

from ringwatch.model.fitness import Fitness
from ringwatch.model.preflight import LaneResult, NodeResult, Order, Progress
from ringwatch.model.rings import Member, Obstacle, Profile, Ring, Skip, Waiver
from ringwatch.rings.blame.witnesses import natural_key
from ringwatch.rings.preflight.comparison import UsualLanes, with_unexplained_failures
from ringwatch.rings.preflight.courier import Courier
from ringwatch.rings.preflight.roll_call import RollCall
from ringwatch.rings.preflight.verdict import with_fitness
from ringwatch.rings.protocol import LARGEST_RING, Assess, Lead, Settle, Soak
from ringwatch.rings.surroundings import PeerError

ASSESS_TIMEOUT = 10
NO_LANES = Obstacle(Skip.NO_DEVICE, "it runs no rings; see its `backend`, `peers` and `rails` settings")


class Campaign:
    def __init__(
        self, order: Order, members: Mapping[str, Member], nodes: dict[str, str], courier: Courier
    ) -> None:
        self._order = order
        self._members = members
        self._courier = courier
        self._waiver = Waiver(order.job)
        self._roll_call = RollCall(members, nodes, courier, self._waiver)
        self._profiles: dict[str, Profile] = {}
        self._parts: dict[str, dict[str, NodeResult]] = defaultdict(dict)  # by member, then backend
        self._awaited: dict[str, set[str]] = {}  # each member's backends that have yet to report
        self._nodes = 0

    @property
    def progress(self) -> Progress:
        return Progress(self._nodes, self._nodes - sum(map(bool, self._awaited.values())))

    async def run(self) -> list[NodeResult]:
        """Raises UnknownNodeError."""
        order = self._order
        self._profiles, absent = await self._roll_call.take(order.nodes)
        self._nodes = len(self._profiles) + len(absent)
        self._awaited = {name: set(self._backends_of(name)) for name in self._profiles}
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(order.soak_seconds + order.timeout_seconds),
                asyncio.TaskGroup() as tasks,
            ):
                for job in self._jobs():
                    tasks.create_task(job)
        usual = UsualLanes(() if order.soak_seconds else self._profiles.values())
        # Last, so that it covers what the rings have found, and also if they have run out of time.
        verdicts = await asyncio.gather(*map(self._assess, self._profiles))
        results = [
            with_fitness(self._result(name, usual.lacked_by(profile)), verdict)
            for (name, profile), verdict in zip(self._profiles.items(), verdicts, strict=True)
        ]
        results += [NodeResult(node=node, obstacles=(why,), fit=None) for node, why in absent]
        return sorted(results, key=lambda result: natural_key(result.node))

    async def _assess(self, name: str) -> Fitness:
        try:
            async with asyncio.timeout(ASSESS_TIMEOUT):
                return (await self._courier.send(self._members[name], Assess())).fitness or Fitness()
        except (PeerError, TimeoutError) as error:
            return Fitness(doubts=(f"its agent did not say if the node is fit: {str(error) or 'timed out'}",))

    def _backends_of(self, name: str) -> list[str]:
        if self._order.soak_seconds and self._lacking(name):
            return []  # a soak that cannot pass must not clear anything
        has = [backend for backend, lanes in self._profiles[name].lanes.items() if lanes]
        return [backend for backend in has if backend in self._order.backends or not self._order.backends]

    def _lacking(self, name: str) -> list[str]:
        return [backend for backend in self._order.backends if not self._profiles[name].lanes.get(backend)]

    def _jobs(self) -> Iterator[Coroutine[None, None, None]]:
        if seconds := self._order.soak_seconds:
            for name in self._profiles:
                if backends := self._backends_of(name):
                    soak = Soak(waiver=self._waiver, backends=backends, seconds=seconds)
                    yield self._collect(name, backends, soak)
            return
        for backend in sorted(set().union(*self._awaited.values())):
            for names in self._rings(backend):
                yield self._ring_and_settle(backend, names)

    def _rings(self, backend: str) -> Iterator[list[str]]:
        """Equal orders give equal rings, so that the prologs of one job share theirs."""
        by_group = defaultdict(list)
        for name, profile in self._profiles.items():
            if backend in self._awaited[name]:
                lanes = profile.lanes[backend].values()
                # One that has a fault would only make its partners check themselves.
                if any(lane.sidelined for lane in lanes) or all(lane.obstacle for lane in lanes):
                    yield [name]
                else:
                    by_group[profile.group].append(name)
        for names in by_group.values():
            # Even sizes leave few rings of two, and strides take nodes from different switches.
            names.sort(key=lambda name: (sorted(self._profiles[name].domains.items()), natural_key(name)))
            count = math.ceil(len(names) / LARGEST_RING)
            yield from (names[start::count] for start in range(count))

    async def _ring_and_settle(self, backend: str, names: list[str]) -> None:
        rings: dict[str, Ring] = {}
        sharers = Counter(rail for name in names for rail in self._profiles[name].lanes[backend])
        if rails := sorted(rail for rail, count in sharers.items() if count > 1):
            lead = Lead(waiver=self._waiver, backend=backend, members=names, rails=rails)
            with contextlib.suppress(PeerError):  # without its leader, each finds partners by itself
                rings = (await self._courier.send(self._members[names[0]], lead)).rings
        async with asyncio.TaskGroup() as tasks:
            for name in names:
                settle = Settle(waiver=self._waiver, backend=backend, guest=name, rings=rings)
                tasks.create_task(self._collect(name, [backend], settle))
        results = {name: self._parts[name][backend] for name in names}
        for name, result in with_unexplained_failures(results, rings).items():
            self._parts[name][backend] = result

    async def _collect(self, name: str, backends: Sequence[str], errand: Settle | Soak) -> None:
        try:
            part = (await self._courier.send(self._members[name], errand)).result
            why = Obstacle(Skip.OTHER, "its agent gave no result")
        except PeerError as error:
            part, why = None, Obstacle(Skip.SILENT, str(error))
        self._parts[name][backends[0]] = part or NodeResult(node=name, obstacles=(why,))
        self._awaited[name].difference_update(backends)

    def _result(self, name: str, lacked: Sequence[LaneResult]) -> NodeResult:
        parts, backends = self._parts[name].values(), self._backends_of(name)
        obstacles = [obstacle for part in parts for obstacle in part.obstacles]
        obstacles += [
            Obstacle(Skip.NO_DEVICE, f"it does not run {each} rings") for each in self._lacking(name)
        ]
        if not backends and not obstacles:
            obstacles.append(NO_LANES)
        for backend in sorted(self._awaited[name]):
            late = f"its {backend} rings were not done within {self._order.timeout_seconds:g} s"
            obstacles.append(Obstacle(Skip.BUSY, late))
        lanes = [lane for part in parts for lane in part.lanes]
        if backends:  # otherwise an obstacle says it all
            lanes += [lane for lane in lacked if lane.backend in backends or not self._order.backends]
        return NodeResult(
            node=self._profiles[name].node,
            lanes=tuple(sorted(lanes, key=lambda lane: (lane.backend, natural_key(lane.rail)))),
            findings=tuple(finding for part in parts for finding in part.findings),
            obstacles=tuple(dict.fromkeys(obstacles)),
            cleared=tuple(finding for part in parts for finding in part.cleared),
        )
