"""Judges this node for the drain: which faults call for one, and whether the node may be resumed."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ringwatch.cluster.conditions import (
    FABRIC_COMPONENTS,
    AskNeighbours,
    FabricJudge,
    critical,
    findings_by_rail,
)
from ringwatch.config.settings import Settings
from ringwatch.drain.decision import NodeHealth
from ringwatch.model.backends import BACKENDS, NCCL
from ringwatch.model.drain import DrainCause
from ringwatch.model.findings import Component, Severity
from ringwatch.model.health import Fitness
from ringwatch.model.protocol import Grade, LaneResult, NodeResult, ProbeRequest
from ringwatch.model.rings import SkipReason
from ringwatch.model.snapshot import Snapshot, State

# In collect intervals. By then each peer has read its own hardware, and can say that it shares the fault.
PEERS_LAG = 2
LOCAL_RING_ROUNDS = 4  # in NCCL intervals: the rings with peers go first
MIN_LOCAL_RING_WAIT = 600
# A ring on GPUs may be skipped for these, which no repair of the node changes.
HARMLESS_SKIPS = SkipReason.NO_PARTNER, SkipReason.PARTNER_LEFT, SkipReason.NO_LIBRARY


@dataclass(kw_only=True)
class AgentNode:
    """The `LocalNode` of a real agent. It works from the latest snapshot, which the agent sets."""

    settings: Settings
    members: Callable[[], int]
    ask_neighbours: AskNeighbours
    assess: Callable[[], Awaitable[Fitness]]
    probe: Callable[[ProbeRequest], Awaitable[Sequence[NodeResult]]]
    run_local_ring_soon: Callable[[], None]
    snapshot: Snapshot | None = None
    _first_seen: dict[DrainCause, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._fabric = FabricJudge(self.settings.fabric_condition_delay)

    def health(self) -> NodeHealth | None:
        if not (snapshot := self.snapshot):
            return None
        faults = (each for each in snapshot.findings if each.severity is not Severity.INFO)
        return NodeHealth(
            fit=snapshot.fitness.fit,
            findings=frozenset(map(DrainCause.of, faults)),
            own=tuple(map(DrainCause.of, snapshot.fitness.own)),
            is_silenced=snapshot.silence is not None,
        )

    async def due(self) -> list[DrainCause]:
        """Return the faults that would set a node condition. A port's fault counts only after its delay."""
        if not (snapshot := self.snapshot):
            return []
        rails = list(findings_by_rail(snapshot))
        neighbours = dict(zip(rails, await asyncio.gather(*map(self.ask_neighbours, rails)), strict=True))
        now = asyncio.get_running_loop().time()
        found = map(DrainCause.of, critical(snapshot.findings))
        self._first_seen = {each: self._first_seen.get(each, now) for each in found}
        alone = self._fabric.own_findings(snapshot, neighbours, now)
        own = (
            each for each in snapshot.fitness.own if each.component not in FABRIC_COMPONENTS or each in alone
        )
        latest = now - PEERS_LAG * self.settings.collect_interval
        return [each for each in map(DrainCause.of, own) if self._first_seen.get(each, now) <= latest]

    async def still_own(self, due: Sequence[DrainCause]) -> list[DrainCause]:
        own = set(map(DrainCause.of, (await self.assess()).own))
        return [each for each in due if each in own]

    async def confirmed(self, found: Sequence[DrainCause]) -> list[DrainCause]:
        """Return those of a prolog's findings that the agent has too, and that other nodes do not share."""
        own = await self.still_own(found)
        findings = self.snapshot.findings if self.snapshot else ()
        warnings = {DrainCause.of(each) for each in findings if each.severity is Severity.WARNING}
        return own + [each for each in found if each in warnings and each.component is Component.RING]

    async def examine(self, drained_for: Sequence[DrainCause]) -> str:
        assert self.snapshot, "a node that was never judged is not ready"
        gpus = len(self.snapshot.known_gpus.gpus)
        components = {each.component for each in drained_for}
        is_about_gpus = Component.GPU in components or (gpus and Component.NODE in components)
        if is_about_gpus and gpus > 1 and (failure := await self._local_ring()):
            return f"the ring inside the node has not passed: {failure}"
        me = (self.snapshot.member,)
        (probed,) = await self.probe(ProbeRequest(nodes=me))
        soak = ProbeRequest(nodes=me, backends=_enough_to_soak(probed), soak_seconds=self.settings.drain_soak)
        (result,) = await self.probe(soak)
        if not result.has_passed or result.findings:
            return next(_flaws(result), "the node is not known to be fit")
        passed = (lane for lane in (*probed.lanes, *result.lanes) if lane.grade is Grade.PASSED)
        if is_about_gpus and gpus < 2 and not any(BACKENDS[lane.backend].on_gpus for lane in passed):
            return "no ring has used the GPU"
        return ""

    async def _local_ring(self) -> str:
        """Wait for a new run of the local ring. Return why it has not passed, or ""."""
        loop, start = asyncio.get_running_loop(), time.time()
        rounds = LOCAL_RING_ROUNDS * self.settings.timing(NCCL).interval
        deadline = loop.time() + self.settings.gpu_idle_time + max(rounds, MIN_LOCAL_RING_WAIT)
        before = self.snapshot.local_ring if self.snapshot else None
        self.run_local_ring_soon()
        while before and self.snapshot and (ring := self.snapshot.local_ring):
            if ring.state is State.OK and (ring.last_success or 0) >= start:
                return ""
            if ring.results["failed"] > before.results["failed"]:
                return "it has failed"
            if ring.results["skipped"] > before.results["skipped"] or loop.time() > deadline:
                why = ring.why_unknown
                return (why.detail or why.reason) if why else "it could not run"
            await asyncio.sleep(min(self.settings.collect_interval, 1))
        return "it is turned off, by `backend` or `local_ring_interval`"


def _enough_to_soak(probed: NodeResult) -> tuple[str, ...]:
    """Return the backends to soak with: those without GPUs if they cover every rail, or else () for all.

    A ring on GPUs needs an idle partner. A full cluster has none, so the soak must not wait for one.
    """
    on_hosts = [lane for lane in probed.lanes if not BACKENDS[lane.backend].on_gpus]
    rails = {lane.rail for lane in on_hosts}

    def is_covered(lane: LaneResult) -> bool:
        is_harmless = (
            lane.grade is Grade.NOT_PROBED and lane.obstacle and lane.obstacle.reason in HARMLESS_SKIPS
        )
        return lane.rail in rails and not lane.failed_hop and bool(lane.grade is Grade.PASSED or is_harmless)

    if probed.obstacles or not all(is_covered(lane) for lane in probed.lanes if lane not in on_hosts):
        return ()
    return tuple(sorted({lane.backend for lane in on_hosts}))


def _flaws(result: NodeResult) -> Iterator[str]:
    yield from (str(DrainCause.of(each)) for each in result.findings)
    for lane in result.lanes:
        if lane.grade is not Grade.PASSED:
            why = (lane.obstacle.detail or lane.obstacle.reason) if lane.obstacle else lane.failed_hop
            yield f"{lane.backend} on {lane.rail}: {why or lane.grade}"
    yield from (each.detail or each.reason for each in result.obstacles)
