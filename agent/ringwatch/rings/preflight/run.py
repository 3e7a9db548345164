"""One `ringwatch probe`, on the agent that received it: finds the nodes, forms rings and joins results."""

import asyncio
import contextlib
import difflib
import math
from collections import Counter, defaultdict
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.findings import Finding, Severity
from ringwatch.model.health import Fitness
from ringwatch.model.protocol import (
    LARGEST_RING,
    Assess,
    Grade,
    LaneResult,
    Lead,
    NodeResult,
    PeerError,
    ProbeRequest,
    Progress,
    Settle,
    Soak,
)
from ringwatch.model.rings import AdmissionOverride, Member, Obstacle, Profile, Result, Ring, SkipReason
from ringwatch.model.text import first_few, host_of, natural_key
from ringwatch.rings.preflight.tasks import TaskClient

NAMES_SHOWN = 3
ASSESS_TIMEOUT = 10
NO_LANES = Obstacle(SkipReason.NO_DEVICE, "it runs no rings; see its `backend`, `peers` and `rails` settings")


class Names:
    """Finds members by node name, by their entry in `peers`, or by either without its port or domain."""

    def __init__(self, members: Iterable[str], nodes: Mapping[str, str]) -> None:
        """`nodes` holds the node names that are known, by member."""
        self._exact: dict[str, list[str]] = defaultdict(list)
        self._loose: dict[str, list[str]] = defaultdict(list)
        self._usual = []
        for member in members:
            node, host = nodes.get(member, member).lower(), host_of(member).lower()
            self._usual.append(nodes.get(member, host_of(member)))
            for name in {node, member.lower()}:
                self._exact[name].append(member)
            for name in {host, _short(host), _short(node)}:
                self._loose[name].append(member)

    def find(self, name: str) -> list[str]:
        """Return the members with this name. A host may have several agents."""
        return self._exact.get(name.lower()) or self._loose.get(name.lower(), [])

    def nearest(self, name: str) -> str | None:
        return next(iter(difflib.get_close_matches(name, self._usual, n=1)), None)


def _short(host: str) -> str:
    first = host.partition(".")[0]
    return host if first.isdecimal() or ":" in host else first


class UnknownNodeError(Exception):
    """No member has a name that was asked for. The message is shown to the caller."""


class Targets(NamedTuple):
    present: dict[str, Profile]  # by member
    absent: list[tuple[str, Obstacle]]  # each with the name to show


@dataclass
class TargetResolver:
    """Finds the members that a `PreflightRun` is for, and fetches the profile of each."""

    members: Mapping[str, Member]
    known: dict[str, str]  # the node names that this agent knows, by member; the resolver adds to them
    task_client: TaskClient
    override: AdmissionOverride

    def __post_init__(self) -> None:
        self._nodes = dict(self.known)  # a copy, since other calls change `known` meanwhile
        self._answers: dict[str, Profile | Obstacle] = {}

    async def take(self, wanted: Sequence[str]) -> Targets:
        """Resolve the names, or all members if there are none. Raise UnknownNodeError for an unknown name."""
        while ungreeted := [name for name in self._found(wanted) if name not in self._answers]:
            await self._greet(ungreeted)
        # Only a node itself knows its name, and an address may have passed to another.
        if self._unknown(wanted):
            await self._greet(self.members)
        unknown = self._unknown(wanted)
        nameless = list(filter(self._is_nameless, self._answers))
        if unknown and not nameless:
            guess = Names(self.members, self._nodes).nearest(unknown[0])
            advice = f"did you mean {guess}?" if guess else "`ringwatch status --cluster` lists them"
            raise UnknownNodeError(f"no member is called {first_few(unknown, NAMES_SHOWN)}; {advice}")
        answers = {name: self._answers[name] for name in self._found(wanted)}
        maybe = Obstacle(
            SkipReason.SILENT,
            f"no agent that answers has this name, and {first_few(nameless, NAMES_SHOWN)} did not",
        )
        absent = [(self._shown(name), each) for name, each in answers.items() if isinstance(each, Obstacle)]
        return Targets(
            present={name: each for name, each in answers.items() if isinstance(each, Profile)},
            absent=absent + [(name, maybe) for name in unknown],
        )

    def _found(self, wanted: Sequence[str]) -> list[str]:
        names = Names(self.members, self._nodes)
        return list(
            dict.fromkeys(each for name in wanted for each in names.find(name)) if wanted else self.members
        )

    def _unknown(self, wanted: Sequence[str]) -> list[str]:
        names = Names(self.members, self._nodes)
        return [name for name in dict.fromkeys(wanted) if not names.find(name)]

    def _is_nameless(self, member: str) -> bool:
        """Whether the member is listed by its address and has never answered."""
        return member not in self._nodes and host_of(member) == self.members[member].address

    def _shown(self, member: str) -> str:
        return self._nodes.get(member) or host_of(member)

    async def _greet(self, names: Iterable[str]) -> None:
        await asyncio.gather(*(self._greet_one(name) for name in names if name not in self._answers))

    async def _greet_one(self, name: str) -> None:
        try:
            profile = await self.task_client.greet(self.members[name], self.override)
        except PeerError as error:
            self._answers[name] = Obstacle(SkipReason.SILENT, str(error))
            return
        self._nodes[name] = self.known[name] = profile.node
        in_use = {
            backend: {rail: lane for rail, lane in lanes.items() if not lane.unused}
            for backend, lanes in profile.lanes.items()
        }
        self._answers[name] = replace(profile, lanes=in_use)


def with_unexplained_failures(
    results: Mapping[str, NodeResult], rings: Mapping[str, Ring]
) -> dict[str, NodeResult]:
    """Grade a lane `failed` if its hop failed and no member's check explained that.

    Both ends may pass with witnesses, yet a job on the two would fail. A slow hop that is not slow again
    counts as noise. `results` are those of the rings' members, by member.
    """

    def grades(rail: str) -> set[Grade]:
        return {lane.grade for result in results.values() for lane in result.lanes if lane.rail == rail}

    def regraded(name: str, lane: LaneResult) -> LaneResult:
        result = rings.get(lane.rail, Ring()).result_of(name)
        has_failed = result.failed and result is not Result.SLOW
        if has_failed and not grades(lane.rail) & {Grade.FAULTY, Grade.FAILED}:
            return replace(lane, grade=Grade.FAILED, bandwidth_bytes_per_second=None)
        return lane

    return {
        name: replace(result, lanes=tuple(regraded(name, lane) for lane in result.lanes))
        for name, result in results.items()
    }


class UsualLanes:
    """Finds the lanes that a node lacks and most others have.

    A node cannot see this itself: a NIC that was dead at boot gives no rail, and a GPU driver that did not
    load gives no `nccl` lane.
    """

    def __init__(self, profiles: Iterable[Profile]) -> None:
        self._nodes = Counter[str | None]()
        self._owners = Counter[tuple[str | None, str, str]]()
        for profile in profiles:
            self._nodes[profile.group] += 1
            self._owners.update(
                (profile.group, backend, rail) for backend, rails in profile.lanes.items() for rail in rails
            )

    def lacked_by(self, profile: Profile) -> list[LaneResult]:
        """Return a result for each lane that most nodes of the group have, and this node does not."""
        why = Obstacle(SkipReason.NO_DEVICE, "most of the named nodes have this lane, and this one has not")
        return [
            LaneResult(backend=backend, rail=rail, device="", grade=Grade.NOT_PROBED, obstacle=why)
            for (group, backend, rail), owners in self._owners.items()
            if group == profile.group and 2 * owners > self._nodes[group] and not profile.lane(backend, rail)
        ]


def with_fitness(result: NodeResult, fitness: Fitness) -> NodeResult:
    """Join a node's ring results with its own fitness verdict, so that a broken node never passes.

    Findings that other nodes share become `info`, because anything higher gives exit status 1, on which
    prologs drain.
    """
    shared = {(each.cause, each.place) for each in fitness.shared}
    shared_devices = {each.device for each in fitness.shared} - {each.device for each in fitness.own}
    listed = {(each.cause, each.place) for each in result.findings}
    added = (each for each in (*fitness.own, *fitness.shared) if (each.cause, each.place) not in listed)

    def softened(finding: Finding) -> Finding:
        is_shared = (finding.cause, finding.place) in shared
        return replace(finding, severity=Severity.INFO) if is_shared else finding

    def regraded(lane: LaneResult) -> LaneResult:
        is_shared = lane.grade is Grade.FAULTY and lane.device in shared_devices
        return replace(lane, grade=Grade.FAILED) if is_shared else lane

    # A node that has not passed already says why.
    doubts = fitness.doubts if result.has_passed else ()
    return replace(
        result,
        fit=fitness.fit,
        lanes=tuple(map(regraded, result.lanes)),
        findings=tuple(map(softened, (*result.findings, *added))),
        obstacles=(*result.obstacles, *(Obstacle(SkipReason.NO_READINGS, doubt) for doubt in doubts)),
    )


def _leaves_of(profile: Profile) -> list[tuple[str, tuple[str, ...]]]:
    seen = sorted((rail, (switch.name, *switch.ids)) for rail, switch in profile.switches.items())
    return seen or sorted((rail, (domain,)) for rail, domain in profile.domains.items())


class PreflightRun:
    """Runs one probe request. The server gets it from `RingService.preflight`, and polls its progress."""

    def __init__(
        self,
        request: ProbeRequest,
        members: Mapping[str, Member],
        nodes: dict[str, str],
        task_client: TaskClient,
    ) -> None:
        self._request = request
        self._members = members
        self._task_client = task_client
        self._override = AdmissionOverride(request.job)
        self._resolver = TargetResolver(members, nodes, task_client, self._override)
        self._profiles: dict[str, Profile] = {}
        self._parts: dict[str, dict[str, NodeResult]] = defaultdict(dict)  # by member, then backend
        self._awaited: dict[str, set[str]] = {}  # each member's backends that have yet to report
        self._nodes = 0

    @property
    def progress(self) -> Progress:
        return Progress(self._nodes, self._nodes - sum(map(bool, self._awaited.values())))

    async def run(self) -> list[NodeResult]:
        """Return each node's result. Raise UnknownNodeError for an unknown name."""
        request = self._request
        self._profiles, absent = await self._resolver.take(request.nodes)
        self._nodes = len(self._profiles) + len(absent)
        self._awaited = {name: set(self._backends_of(name)) for name in self._profiles}
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(request.soak_seconds + request.timeout_seconds),
                asyncio.TaskGroup() as tasks,
            ):
                for job in self._jobs():
                    tasks.create_task(job)
        usual = UsualLanes(() if request.soak_seconds else self._profiles.values())
        # Ask for fitness last, so that it covers what the rings found. Ask even if they timed out.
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
                return (await self._task_client.send(self._members[name], Assess())).fitness or Fitness()
        except (PeerError, TimeoutError) as error:
            return Fitness(doubts=(f"its agent did not say if the node is fit: {str(error) or 'timed out'}",))

    def _backends_of(self, name: str) -> list[str]:
        if self._request.soak_seconds and self._lacking(name):
            return []  # a soak that cannot pass must not clear anything
        has = [backend for backend, lanes in self._profiles[name].lanes.items() if lanes]
        return [backend for backend in has if backend in self._request.backends or not self._request.backends]

    def _lacking(self, name: str) -> list[str]:
        return [backend for backend in self._request.backends if not self._profiles[name].lanes.get(backend)]

    def _jobs(self) -> Iterator[Coroutine[None, None, None]]:
        if seconds := self._request.soak_seconds:
            for name in self._profiles:
                if backends := self._backends_of(name):
                    soak = Soak(override=self._override, backends=backends, seconds=seconds)
                    yield self._collect(name, backends, soak)
            return
        for backend in sorted(set().union(*self._awaited.values())):
            for names in self._rings(backend):
                yield self._ring_and_settle(backend, names)

    def _rings(self, backend: str) -> Iterator[list[str]]:
        """Split the nodes into rings.

        Equal requests give equal rings, so that one job's prologs share them.
        """
        by_group = defaultdict(list)
        for name, profile in self._profiles.items():
            if backend in self._awaited[name]:
                lanes = profile.lanes[backend].values()
                # A member with a fault would only make its partners run checks.
                if any(lane.quarantined for lane in lanes) or all(lane.obstacle for lane in lanes):
                    yield [name]
                else:
                    by_group[profile.group].append(name)
        for names in by_group.values():
            # Equal sizes avoid rings of two. Taking every n-th node gives each ring different leaves.
            names.sort(key=lambda name: (_leaves_of(self._profiles[name]), natural_key(name)))
            count = math.ceil(len(names) / LARGEST_RING)
            yield from (names[start::count] for start in range(count))

    async def _ring_and_settle(self, backend: str, names: list[str]) -> None:
        rings: dict[str, Ring] = {}
        sharers = Counter(rail for name in names for rail in self._profiles[name].lanes[backend])
        if rails := sorted(rail for rail, count in sharers.items() if count > 1):
            lead = Lead(override=self._override, backend=backend, members=names, rails=rails)
            with contextlib.suppress(PeerError):  # without its leader, each finds partners by itself
                rings = (await self._task_client.send(self._members[names[0]], lead)).rings
        async with asyncio.TaskGroup() as tasks:
            for name in names:
                settle = Settle(override=self._override, backend=backend, guest=name, rings=rings)
                tasks.create_task(self._collect(name, [backend], settle))
        results = {name: self._parts[name][backend] for name in names}
        for name, result in with_unexplained_failures(results, rings).items():
            self._parts[name][backend] = result

    async def _collect(self, name: str, backends: Sequence[str], task: Settle | Soak) -> None:
        try:
            part = (await self._task_client.send(self._members[name], task)).result
            why = Obstacle(SkipReason.OTHER, "its agent gave no result")
        except PeerError as error:
            part, why = None, Obstacle(SkipReason.SILENT, str(error))
        self._parts[name][backends[0]] = part or NodeResult(node=name, obstacles=(why,))
        self._awaited[name].difference_update(backends)

    def _result(self, name: str, lacked: Sequence[LaneResult]) -> NodeResult:
        parts, backends = self._parts[name].values(), self._backends_of(name)
        obstacles = [obstacle for part in parts for obstacle in part.obstacles]
        obstacles += [
            Obstacle(SkipReason.NO_DEVICE, f"it does not run {each} rings") for each in self._lacking(name)
        ]
        if not backends and not obstacles:
            obstacles.append(NO_LANES)
        for backend in sorted(self._awaited[name]):
            late = f"its {backend} rings were not done within {self._request.timeout_seconds:g} s"
            obstacles.append(Obstacle(SkipReason.BUSY, late))
        lanes = [lane for part in parts for lane in part.lanes]
        if backends:  # otherwise an obstacle already explains why nothing ran
            lanes += [lane for lane in lacked if lane.backend in backends or not self._request.backends]
        return NodeResult(
            node=self._profiles[name].node,
            lanes=tuple(sorted(lanes, key=lambda lane: (lane.backend, natural_key(lane.rail)))),
            findings=tuple(finding for part in parts for finding in part.findings),
            obstacles=tuple(dict.fromkeys(obstacles)),
            cleared=tuple(finding for part in parts for finding in part.cleared),
        )
