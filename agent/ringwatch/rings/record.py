"""One lane of this node, as operators and peers get to see it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.backends import Backend, Timing
from ringwatch.model.catalogue import ring as causes
from ringwatch.model.faults import Fault, LaneMemory
from ringwatch.model.findings import Finding
from ringwatch.model.rings import Hop, Lane, LaneProfile, Obstacle, Report, Result, Ring, Skip
from ringwatch.model.snapshot import LaneStatus, Probe, State
from ringwatch.model.wording import first_few
from ringwatch.rings.blame import losses, reach
from ringwatch.rings.blame.evidence import finding_of
from ringwatch.rings.blame.standing import Standing
from ringwatch.rings.judge import bandwidth
from ringwatch.rings.tally import Tally

RAILS_SHOWN = 8
NOT_PROBED = Obstacle(Skip.NO_PARTNER, "no ring has reached this lane lately")
TROUBLE_CAUSES = {
    Skip.WORKER_FAILED: causes.PROBE_WORKER_FAILED,
    Skip.SOCKET_FALLBACK: causes.SOCKET_FALLBACK,
}


class OwnRing(NamedTuple):
    """A ring that this node was in, and the name by which it speaks of this node."""

    ring: Ring
    me: str

    @property
    def result(self) -> Result:
        return self.ring.result_of(self.me)

    @property
    def hops(self) -> list[Hop]:
        return self.ring.hops_of(self.me)

    @property
    def may_hide_slowness(self) -> bool:
        """In a ring of two, a slow port slows both hops alike."""
        return self.result is Result.OK and len(self.hops) == len(self.ring.hops)

    def describe(self) -> str:
        """Its worst hop."""
        return next(self.ring.describe(hop) for hop in self.hops if hop.result is self.result)


class LaneRecord:
    def __init__(
        self, memory: LaneMemory, backend: Backend, timing: Timing, wall: Callable[[], float]
    ) -> None:
        self.standing = Standing(memory, backend, timing.interval)
        self.reached = False  # by a scheduled ring, since the last look for lanes that were missed
        self._backend = backend
        self._timing = timing
        self._wall = wall
        self._tally = Tally()
        self.requested: OwnRing | None = None  # the latest ring on request, whoever asked
        self.failure: OwnRing | None = None  # the latest ring of any kind that no partner's fault explains

    @property
    def lane(self) -> Lane:
        return self.standing.memory.lane

    @lane.setter
    def lane(self, lane: Lane) -> None:
        self.standing.memory.lane = lane

    @property
    def is_unused(self) -> bool:
        """Whether the port is taken not to be meant for this. Its checks go on, in case that changes."""
        return self.lane.optional and self.standing.passes_nowhere

    def add_scheduled(self, ring: Ring, me: str, report: Report | None) -> None:
        self.count(ring, me, report)
        self.standing.note_ring(ring, me, self._wall())

    def add_requested(self, ring: Ring, me: str, report: Report | None) -> None:
        """It makes no suspect: whoever asked for it has a failure checked."""
        if (own := OwnRing(ring, me)).result is not Result.SKIPPED:
            self.requested = own
            self.count(ring, me, report)

    def add_obstacle(self, obstacle: Obstacle, me: str) -> None:
        """Count a round in which the lane could not take part."""
        if obstacle.reason is Skip.PORT_DOWN:
            hop = Hop(sender=me, receiver="", result=Result.DOWN, error=obstacle.detail)
            self.count(Ring(hops=(hop,)), me)
        else:
            self.skip(obstacle)

    def count(self, ring: Ring, me: str, report: Report | None = None) -> None:
        """Count a ring that this node was in, scheduled or part of its own check."""
        probe = Probe(time=self._wall(), result=ring.result_of(me), ring=ring, report=report)
        self._tally.add_probe(self.lane, probe, me)
        reach.note(self.standing.memory, ring, me)
        if probe.result.failed and set(ring.faulted) <= {me}:
            self.failure = OwnRing(ring, me)

    def skip(self, obstacle: Obstacle) -> None:
        self._tally.add_skip(self.lane, obstacle)

    def profile(self, cluster_size: int, shown: Lane | None = None) -> LaneProfile:
        """`shown` is the lane under a waiver."""
        lane, standing = shown or self.lane, self.standing
        obstacle = lane.obstacle or self._tally.lasting_trouble
        return LaneProfile(
            fabric=lane.fabric,
            obstacle=obstacle.reason if obstacle else None,
            mtu=lane.mtu,
            faulted=standing.faulted,
            sidelined=standing.sidelined,
            loss_rate=losses.rate(standing.memory, cluster_size),
            has_passed=standing.memory.has_passed,
            cut_off=standing.is_cut_off,
            stranded=standing.is_stranded,
            unused=self.is_unused,
        )

    def findings(self) -> list[Finding]:
        """Without `rail_never_passed`, of which a node has one for all of its lanes."""
        lane, standing = self.lane, self.standing
        found = [finding_of(fault, lane) for fault in standing.faults]
        if trouble := self._tally.lasting_trouble:
            cause = TROUBLE_CAUSES[trouble.reason]
            found.append(cause.found(f"{lane}: {trouble.detail}", lane.device, port=lane.port))
        # A port that never had a GID is unused, or is given its addresses inside pods.
        if lane.obstacle and lane.obstacle.reason is Skip.NO_GID and standing.memory.has_passed:
            evidence = f"{lane}: {lane.obstacle.detail}"
            found.append(causes.ROCE_GID_LOST.found(evidence, lane.device, port=lane.port))
        return found

    def clear(self, cause: str) -> None:
        """Forget what gives findings of this cause. What is still broken fails its next ring."""
        lane, standing, trouble = self.lane, self.standing, self._tally.trouble

        def cause_of(fault: Fault) -> str:
            is_set_up = fault is standing.never_passed
            return causes.RAIL_NEVER_PASSED.name if is_set_up else finding_of(fault, lane).cause

        standing.forget(lambda fault: cause_of(fault) == cause)
        if trouble and TROUBLE_CAUSES[trouble.reason].name == cause:
            self._tally.forget_troubles()
        if cause == causes.ROCE_GID_LOST.name:
            standing.memory.has_passed, standing.memory.reached = False, []

    def status(self) -> LaneStatus:
        tally = self._tally
        latest = tally.latest if tally.latest and self._is_fresh(tally.latest.time) else None
        state, why_unknown = self._state(latest)
        measured = tally.latest_hops if latest and latest.result in (Result.OK, Result.SLOW) else []
        report = tally.latest_report if latest else None
        return LaneStatus(
            backend=self.lane.backend,
            rail=self.lane.rail,
            device=self.lane.device,
            port=self.lane.port,
            has_passed=self.standing.memory.has_passed,
            state=state,
            why_unknown=why_unknown,
            faults=tuple(self.standing.faults),
            results=dict(tally.results),
            skips=dict(tally.skips),
            bandwidth_bytes_per_second=bandwidth(measured, self._backend),
            latency_seconds=max((hop.latency for hop in measured if hop.latency), default=None),
            last_success=tally.last_success,
            transport=report.transport if report else "",
            gpudirect=report.gpudirect if report else None,
            history=tuple(tally.history),
            last_logged_failure=tally.last_logged_failure,
        )

    def _state(self, latest: Probe | None) -> tuple[State, Obstacle | None]:
        standing = self.standing
        if standing.faults:
            return State.FAULTY, None
        if standing.never_passed:
            return State.UNKNOWN, Obstacle(Skip.NEVER_PASSED, standing.never_passed.evidence)
        obstacle = self.lane.obstacle or self._tally.trouble
        if obstacle:
            return (State.SUSPECT, None) if obstacle.reason is Skip.PORT_DOWN else (State.UNKNOWN, obstacle)
        if standing.wants_check:
            return State.SUSPECT, None
        # A failure that a check has put down to a partner takes nothing from a recent pass.
        if self._is_fresh(self._tally.last_success) or (latest and latest.result is Result.SLOW):
            return State.OK, None
        last_skip = None if self._tally.was_blocked else self._tally.last_skip  # that obstacle has gone
        return State.UNKNOWN, last_skip or NOT_PROBED

    def _is_fresh(self, time: float | None) -> bool:
        return time is not None and abs(self._wall() - time) <= self._timing.stale


def never_passed(records: Sequence[LaneRecord]) -> list[Finding]:
    """One warning for all of a node's lanes that fail with members that they have never reached."""
    broken = {record.lane.rail for record in records if record.standing.faults}
    told = [
        (record.lane, fault)
        for record in records
        if (fault := record.standing.never_passed) and record.lane.rail not in broken
    ]
    if not told:
        return []
    lane, fault = told[0]
    rails = list(dict.fromkeys(each.rail for each, _ in told if each.rail != lane.rail))
    found = finding_of(replace(fault, never_worked=True), lane)
    likewise = f"{found.evidence}; likewise on {first_few(rails, RAILS_SHOWN)}"
    return [causes.RAIL_NEVER_PASSED.found(likewise) if rails else found]
