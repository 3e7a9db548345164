"""One `ringwatch accept`, on the agent that received it: leads the nodes through each part in turn."""

import asyncio
import contextlib
import random
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator

from ringwatch.acceptance import dcgm, gpu_load, inventory
from ringwatch.acceptance.bandwidth import LoadPort, PairResult, PortVerdict, RailTest, Refusal, rail_tests
from ringwatch.acceptance.turn import rails_turn
from ringwatch.model.acceptance import (
    LONGEST_RAIL_LOAD,
    MAX_PEERS,
    WAITING_FOR_TURN,
    AcceptanceTask,
    Conclude,
    Diagnose,
    Inspect,
    LoadEnd,
    LoadGpus,
    NodeAcceptance,
    OfferLoad,
    Part,
    PartName,
    Ports,
    RunLoad,
    Survey,
    graded,
    not_tested,
    worst,
)
from ringwatch.model.backends import MIB, RDMA, TCP
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.findings import Component
from ringwatch.model.network import BYTES_PER_GIGABIT
from ringwatch.model.node import RailConfig
from ringwatch.model.protocol import (
    FLOW_LABELS,
    AcceptRequest,
    Grade,
    NodeResult,
    PeerError,
    ProbeRequest,
    Progress,
    TaskStatus,
)
from ringwatch.model.rings import AdmissionOverride, Obstacle, Plan, Profile, SkipReason
from ringwatch.model.text import counted, natural_key, rail_and_device
from ringwatch.rings.preflight.run import UnknownNodeError
from ringwatch.rings.service import RingService

OTHERS_ASKED = 32  # of each sort: leaf mates, neighbours by name, and any
SHORTEST_RAIL_LOAD = 0.5
TRIES, RETRY_PAUSE = 4, 1
# These pass by themselves, so they are worth a retry.
TRANSIENT_SKIPS = (SkipReason.BUSY, SkipReason.LOADED, SkipReason.STARVED, SkipReason.PARTNER_LEFT)
OTHERS_SHARE, OTHERS_BYTES = 0.25, 16 * MIB  # what a port may carry besides the load, with its headers
OF_GPUS = (PartName.GPU_LOAD, PartName.DCGM)


class AcceptanceRun:
    """Runs one request. The server makes it, and polls its progress.

    Members that were not named serve as peers to compare with, and as partners while they are idle.
    """

    def __init__(self, request: AcceptRequest, rings: RingService) -> None:
        self._request = request
        self._rings = rings
        self._id = secrets.token_hex(8)
        self._resolver = rings.resolver(AdmissionOverride())
        self._named: list[str] = []
        self._profiles: dict[str, Profile] = {}  # of the other members too, as are the ports
        self._ports: dict[str, Ports] = {}
        self._parts: dict[str, dict[PartName, Part]] = defaultdict(dict)
        self._failed_rails: dict[str, set[str]] = defaultdict(set)
        self._progress: Callable[[], Progress] = Progress

    @property
    def progress(self) -> Progress:
        return self._progress()

    async def run(self) -> list[NodeAcceptance]:
        """Return each node's result. Raise UnknownNodeError for an unknown name."""
        self._profiles, absent = await self._resolver.take(self._request.nodes)
        self._named = list(self._profiles)
        await asyncio.gather(*map(self._survey, self._named))
        await self._survey_other_members()
        await self._inspect()
        if idle := len(self._idle()):
            self._progress = lambda: Progress(idle, 0, WAITING_FOR_TURN)
            async with rails_turn(self._id, self._resolver.members, self._send):
                await self._run_rings()  # within the turn, as another test's load would block them
                await self._load_rails()
        seconds = self._request.duration_seconds
        with_gpus = [name for name in self._idle() if self._ports[name].has_gpus]
        await self._on_each(PartName.GPU_LOAD, with_gpus, lambda _: LoadGpus(seconds))
        self._compare_gpu_loads(with_gpus)
        await self._on_each(PartName.DCGM, with_gpus, lambda _: Diagnose(dcgm.level_for(seconds)))
        await self._on_each(
            PartName.HEALTH, self._named, lambda name: Conclude(self._id, self._all_parts(name)[:-1])
        )
        results = [*map(self._result, self._named), *(_silent(node, why) for node, why in absent)]
        return sorted(results, key=lambda result: natural_key(result.node))

    async def _send(self, name: str, task: AcceptanceTask) -> TaskStatus:
        return await self._resolver.task_client.send(self._resolver.members[name], task)

    async def _survey(self, name: str) -> None:
        why = "its agent gave no result"
        try:
            ports = (await self._send(name, Survey())).ports
        except PeerError as error:
            ports, why = None, str(error)
        self._ports[name] = ports or Ports(rails={}, has_gpus=True, obstacle=Obstacle(SkipReason.SILENT, why))

    async def _survey_other_members(self) -> None:
        """Survey some members that were not named, to serve as peers and as partners."""
        everyone = sorted(self._resolver.members, key=natural_key)
        others = {name for name in everyone if name not in self._profiles}
        mates = [
            mate for ports in self._ports.values() for each in ports.rails.values() for mate in each.mates
        ]
        first = everyone.index(self._named[0]) if self._named else 0
        nearest = [name for _, name in sorted(enumerate(everyone), key=lambda each: abs(each[0] - first))]
        chosen: list[str] = []
        for names in (mates, nearest, random.sample(everyone, len(everyone))):
            new = [name for name in dict.fromkeys(names) if name in others and name not in chosen]
            chosen += new[:OTHERS_ASKED]
        if chosen and self._named:
            met = (await self._resolver.take(chosen)).present
            self._profiles |= met
            await asyncio.gather(*map(self._survey, met))

    def _idle(self) -> list[str]:
        return [name for name in self._named if not self._ports[name].obstacle]

    def _kind(self, name: str) -> tuple[str | None, str]:
        return self._profiles[name].group, inventory.kind_of(self._profiles[name].config)

    def _by_kind(self, names: Iterable[str]) -> dict[tuple[str | None, str], list[str]]:
        kinds = defaultdict(list)
        for name in names:
            kinds[self._kind(name)].append(name)
        return kinds

    async def _inspect(self) -> None:
        """Have each node compare itself with other named nodes of its kind, filled up with other members."""
        named, others = self._by_kind(self._named), self._by_kind(self._profiles.keys() - self._named)

        def task(name: str) -> Inspect:
            alike = named[self._kind(name)]
            chosen = random.sample(alike, min(len(alike), MAX_PEERS + 1)) + others[self._kind(name)]
            return Inspect(self._id, [each for each in chosen if each != name][:MAX_PEERS])

        await self._on_each(PartName.INVENTORY, self._named, task)

    async def _on_each(
        self, part: PartName, names: Collection[str], task: Callable[[str], AcceptanceTask]
    ) -> None:
        done: list[str] = []
        self._progress = lambda: Progress(len(names), len(done), part)

        async def run(name: str) -> None:
            try:
                parts = (await self._send(name, task(name))).parts
            except PeerError as error:
                parts = (not_tested(part, str(error)),)
            self._parts[name] |= {each.name: each for each in parts}
            done.append(name)

        await asyncio.gather(*map(run, names))

    async def _run_rings(self) -> None:
        idle = self._idle()
        preflight = self._rings.preflight(ProbeRequest(nodes=tuple(idle)))
        self._progress = lambda: Progress(len(idle), preflight.progress.done, PartName.RINGS)
        with contextlib.suppress(UnknownNodeError):  # a member has left since
            results = {each.node: each for each in await preflight.run()}
            for name in idle:
                if result := results.get(self._profiles[name].node):
                    self._parts[name][PartName.RINGS] = _rings_part(result)
                    self._failed_rails[name] = {
                        lane.rail for lane in result.lanes if lane.grade is Grade.FAULTY
                    }

    async def _load_rails(self) -> None:
        ports = {name: list(self._ports_of(name)) for name in self._profiles}
        subjects = [port for name in self._idle() for port in ports[name]]
        everyone = (port for each in ports.values() for port in each)
        tests = rail_tests(subjects, everyone, self._load_pair)
        self._progress = lambda: Progress(len(subjects), sum(test.done for test in tests), PartName.BANDWIDTH)
        verdicts: dict[LoadPort, PortVerdict] = {}
        for of_test in await asyncio.gather(*map(RailTest.run, tests)):
            verdicts |= of_test
        for name in self._idle():
            own = [verdicts[port] for port in ports[name]]
            self._parts[name][PartName.BANDWIDTH] = _bandwidth_part(own, ports[name])

    def _ports_of(self, name: str) -> Iterator[LoadPort]:
        profile, survey = self._profiles[name], self._ports[name]
        for rail, port in survey.rails.items():
            config = (profile.config.rails or {}).get(rail, RailConfig())
            backend = next((each.name for each in (RDMA, TCP) if profile.lane(each.name, rail)), "")
            lane, obstacle = profile.lane(backend, rail), ""
            if lane is None and config.extra:
                continue
            if survey.obstacle:
                obstacle = survey.obstacle.detail or survey.obstacle.reason
            elif lane is None:
                obstacle = "the agent runs neither `rdma` nor `tcp` rings on it"
            elif rail in self._failed_rails[name] or (lane.faulted and name not in self._parts):
                obstacle = "its rings fail"
            yield LoadPort(
                member=name,
                node=profile.node,
                rail=rail,
                device=port.device,
                number=port.port,
                backend=backend,
                fabric=f"{profile.group} {lane.fabric if lane else ''}",
                kind=inventory.kind_of(profile.config),
                leaf=profile.place.domain(rail),
                rate=config.gigabits * BYTES_PER_GIGABIT if config.gigabits else None,
                obstacle=obstacle,
            )

    async def _load_pair(self, one: LoadPort, other: LoadPort) -> PairResult | Refusal:
        for _ in range(TRIES - 1):
            result = await self._load_once((one, other))
            if isinstance(result, PairResult) or result.obstacle.reason not in TRANSIENT_SKIPS:
                return result
            await asyncio.sleep(RETRY_PAUSE)
        return await self._load_once((one, other))

    async def _load_once(self, pair: tuple[LoadPort, LoadPort]) -> PairResult | Refusal:
        load, rail = secrets.token_hex(8), pair[0].rail
        seconds = min(max(self._request.duration_seconds / 4, SHORTEST_RAIL_LOAD), LONGEST_RAIL_LOAD)

        async def on_both(task: Callable[[int], AcceptanceTask]) -> list[TaskStatus]:
            return await asyncio.gather(
                *(self._load_step(port, task(rank)) for rank, port in enumerate(pair))
            )

        def call_off() -> Awaitable[list[TaskStatus]]:
            return on_both(lambda _: RunLoad(load, None))

        try:
            replies = await on_both(lambda _: OfferLoad(load, pair[0].backend, rail, seconds))
        except asyncio.CancelledError:
            await call_off()
            raise
        offers = [each.offers.offers[rail] for each in replies if each.offers and rail in each.offers.offers]
        if len(offers) == len(pair):
            seed, label = random.getrandbits(48), random.randrange(1, FLOW_LABELS)
            replies = await on_both(
                lambda rank: RunLoad(load, Plan(rank=rank, offers=offers, seed=seed, flow_label=label))
            )
        else:
            await call_off()
        for port, reply in zip(pair, replies, strict=True):
            refused = reply.offers.obstacles.get(rail) if reply.offers else None
            if obstacle := reply.load.obstacle if reply.load else refused:
                return Refusal(port, obstacle)
        return _trial(pair, [each.load or LoadEnd(error="its agent gave no result") for each in replies])

    async def _load_step(self, port: LoadPort, task: AcceptanceTask) -> TaskStatus:
        try:
            return await self._send(port.member, task)
        except PeerError as error:
            return TaskStatus(load=LoadEnd(obstacle=Obstacle(SkipReason.SILENT, str(error))))

    def _compare_gpu_loads(self, names: Iterable[str]) -> None:
        alike: dict[object, dict[str, Part]] = defaultdict(dict)
        for name in names:
            if part := self._parts[name].get(PartName.GPU_LOAD):
                alike[self._kind(name), self._profiles[name].config.gpus][name] = part
        for parts in alike.values():
            for name, part in gpu_load.among_peers(parts).items():
                self._parts[name][PartName.GPU_LOAD] = part

    def _all_parts(self, name: str) -> tuple[Part, ...]:
        """List every part that the node should have. One that has no result was not tested."""
        ports = self._ports[name]
        why = ports.obstacle or "its agent gave no result"
        wanted = (each for each in PartName if ports.has_gpus or each not in OF_GPUS)
        return tuple(self._parts[name].get(each) or not_tested(each, why) for each in wanted)

    def _result(self, name: str) -> NodeAcceptance:
        profile, parts = self._profiles[name], self._all_parts(name)
        return NodeAcceptance(
            node=profile.node,
            outcome=worst(parts),
            kind=inventory.kind_of(profile.config),
            inventory=inventory.described(profile.config),
            parts=parts,
        )


def _silent(node: str, why: Obstacle) -> NodeAcceptance:
    parts = tuple(not_tested(each, why) for each in PartName)
    return NodeAcceptance(node=node, outcome=worst(parts), parts=parts)


def _trial(pair: tuple[LoadPort, LoadPort], ends: list[LoadEnd]) -> PairResult:
    doubt, own_bytes = "", sum(end.sent_bytes for end in ends)
    error = next(filter(None, (end.error for end in ends)), "")
    for port, end in zip(pair, ends, strict=True):
        if end.starved:
            doubt = f"{port.node} was short of CPU, so the link may be faster than it seemed"
        elif not error and end.port_bytes > own_bytes * (1 + OTHERS_SHARE) + OTHERS_BYTES:
            doubt = f"the port of {port.node} carried other traffic too"
    return PairResult(0 if error else min(end.sent for end in ends), error, doubt)


def _rings_part(result: NodeResult) -> Part:
    """Take the rings from a preflight's result. The health part has the node's other findings and doubts."""
    findings = [
        each for each in result.findings if CATALOGUE.get(each.cause, each).component is Component.RING
    ]
    gaps = [
        each.detail or each.reason for each in result.obstacles if each.reason is not SkipReason.NO_READINGS
    ]
    for lane in result.lanes:
        if lane.grade is not Grade.PASSED:
            why = lane.failed_hop or lane.grade
            if lane.obstacle:
                why = lane.obstacle.detail or lane.obstacle.reason
            gaps.append(f"{lane.backend} on {rail_and_device(lane.rail, lane.device or lane.rail)}: {why}")
    passed = sum(lane.grade is Grade.PASSED for lane in result.lanes)
    gaps = gaps or ([] if passed else ["no ring ran"])
    return graded(PartName.RINGS, f"{counted(passed, 'ring')} passed" if passed else "", findings, gaps)


def _bandwidth_part(verdicts: list[PortVerdict], ports: list[LoadPort]) -> Part:
    measurements = [each.measurement for each in verdicts if each.measurement]
    backends = " and ".join(sorted({port.backend for port in ports if port.backend}))
    summary = f"filled {counted(len(measurements), 'rail')} with {backends}" if measurements else ""
    if measurements and not all(port.leaf for port in ports):
        summary += "; its leaves are not known, so its partners may have shared them"
    gaps = [each.gap for each in verdicts if each.gap] if ports else ["it has no rail"]
    return graded(
        PartName.BANDWIDTH, summary, filter(None, (each.finding for each in verdicts)), gaps, measurements
    )
