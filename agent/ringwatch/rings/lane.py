"""This node's lanes: their probe counters and faults, and the status, findings and profile that follow.

A lane is one backend on one rail. The participant records each ring here, and the snapshot reads it.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.backends import BackendSpec, Timing
from ringwatch.model.catalogue import ring as causes
from ringwatch.model.faults import Fault, LaneState, LeafState
from ringwatch.model.findings import Finding
from ringwatch.model.rings import (
    AdmissionOverride,
    Hop,
    Lane,
    LaneProfile,
    Obstacle,
    Report,
    Result,
    Ring,
    SkipReason,
)
from ringwatch.model.snapshot import LaneStatus, ProbeRecord, State
from ringwatch.model.text import first_few
from ringwatch.rings.blame.flaky import loss_rate
from ringwatch.rings.blame.judge import bandwidth
from ringwatch.rings.blame.state import FaultState, finding_of
from ringwatch.rings.blame.witnesses import note_reached
from ringwatch.rings.interfaces import Prober
from ringwatch.rings.speed.rule import PortSpeed

log = logging.getLogger(__name__)

HISTORY = 10  # probes
NOT_PROBED = Obstacle(SkipReason.NO_PARTNER, "no ring has reached this lane lately")
GONE = Obstacle(SkipReason.NO_DEVICE, "the rail has gone")
RAILS_SHOWN = 8

# The skips that this node's own worker causes, each with the cause of its finding.
WORKER_ERRORS = {
    SkipReason.WORKER_FAILED: causes.PROBE_WORKER_FAILED,
    SkipReason.SOCKET_FALLBACK: causes.SOCKET_FALLBACK,
}
LASTING_ERRORS = 2  # a single one can be a port that dropped, or a pause, just as the worker started
ERROR_ROUNDS = 3  # the errors are forgotten after this many rounds in which the lane cannot be probed

# A restarted agent may take a while to see its GPUs, and a lane's faults must stay up meanwhile.
# A lane that is missing for longer loses its faults, but keeps the list of members that it has reached.
UNLISTED_SECONDS = 300
UNLISTED = Obstacle(SkipReason.NO_READINGS, "the lane has not shown up since the agent started")


class ProbeCounters:
    """Counts one lane's probes and skips, and keeps the latest of each. A `LaneRecord` owns it."""

    def __init__(self) -> None:
        self.results = dict.fromkeys(Result, 0)
        self.skips: dict[SkipReason, int] = {}
        self.history: deque[ProbeRecord] = deque(maxlen=HISTORY)
        self.latest: ProbeRecord | None = None  # the latest probe that was not skipped
        self.latest_hops: list[Hop] = []
        self.latest_report: Report | None = None
        self.last_logged_failure: ProbeRecord | None = None
        self.last_success: float | None = None
        self.last_skip: Obstacle | None = None  # since `latest`
        self.was_blocked = False  # whether that skip was for the lane's own obstacle
        self._worker_errors: deque[Obstacle] = deque(maxlen=LASTING_ERRORS)
        self._skips_since_error = 0

    @property
    def worker_error(self) -> Obstacle | None:
        """The latest error of this lane's worker, or None if a worker has run properly since."""
        return self._worker_errors[-1] if self._worker_errors else None

    @property
    def lasting_worker_error(self) -> Obstacle | None:
        return self.worker_error if len(self._worker_errors) == LASTING_ERRORS else None

    def forget_worker_errors(self) -> None:
        self._worker_errors.clear()

    def add_probe(self, lane: Lane, probe: ProbeRecord, me: str) -> None:
        ring, hops = probe.ring, probe.ring.hops_of(me)
        self.history.appendleft(probe)
        self.latest_report = probe.report or self.latest_report
        if probe.result.failed and probe.report and probe.report.log_tail:
            self.last_logged_failure = probe
        if hops and me not in ring.left_out:
            self._worker_errors.clear()
        if probe.result is Result.SKIPPED:
            self.add_skip(lane, why_skipped(ring, me))
            return
        self.results[probe.result] += 1
        if self.latest is None or self.latest.result is not probe.result:
            details = "; ".join(ring.describe(hop) for hop in hops if hop.result is probe.result)
            log.info("%s: %s: %s", lane, probe.result, details)
        self.latest, self.latest_hops, self.last_skip = probe, hops, None
        if probe.result is Result.OK:
            self.last_success = probe.time

    def add_skip(self, lane: Lane, obstacle: Obstacle) -> None:
        self.results[Result.SKIPPED] += 1
        self.skips[obstacle.reason] = self.skips.get(obstacle.reason, 0) + 1
        if self.last_skip is None or self.last_skip.reason is not obstacle.reason:
            log.info("%s: skipped (%s): %s", lane, obstacle.reason, obstacle.detail)
        self.last_skip, self.was_blocked = obstacle, lane.obstacle is not None
        if obstacle.reason in WORKER_ERRORS:
            self._worker_errors.append(obstacle)
            self._skips_since_error = 0
        elif lane.obstacle:
            # While a job has the node, no probe runs to clear the errors, perhaps for weeks.
            self._skips_since_error += 1
            if self._skips_since_error >= ERROR_ROUNDS:
                self._worker_errors.clear()


def why_skipped(ring: Ring, me: str) -> Obstacle:
    if me in ring.left_out:
        return ring.left_out[me]
    others = "; ".join(
        f"{ring.node(name)}: {obstacle.detail or obstacle.reason}" for name, obstacle in ring.left_out.items()
    )
    if ring.hops_of(me):
        return Obstacle(SkipReason.PARTNER_LEFT, others)
    return Obstacle(
        SkipReason.NO_PARTNER, others or "the other members are on another fabric or NCCL version"
    )


class OwnRing(NamedTuple):
    """A ring that this node was in. `me` is this node's member name in it."""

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
        """Whether this is a passed ring of two, in which a slow port would slow both hops alike."""
        return self.result is Result.OK and len(self.hops) == len(self.ring.hops)

    def describe(self) -> str:
        """Describe this node's worst hop."""
        return next(self.ring.describe(hop) for hop in self.hops if hop.result is self.result)


class LaneRecord:
    """One lane's counters and fault state. The participant, the scheduler and retests write to it."""

    def __init__(
        self, saved: LaneState, spec: BackendSpec, timing: Timing, wall: Callable[[], float]
    ) -> None:
        self.fault_state = FaultState(saved, spec, timing.interval)
        self.speed = PortSpeed(saved)
        self.reached = False  # a scheduled ring has included it since the scheduler's last catch-up
        self._spec = spec
        self._timing = timing
        self._wall = wall
        self._was_down: bool | None = None
        self._counters = ProbeCounters()
        self.requested: OwnRing | None = None  # the latest preflight ring, whoever asked for it
        self.failure: OwnRing | None = None  # the latest failed ring that no partner's fault explains

    @property
    def lane(self) -> Lane:
        return self.fault_state.saved.lane

    @lane.setter
    def lane(self, lane: Lane) -> None:
        self.fault_state.saved.lane = lane
        if lane.is_down != self._was_down:
            self._was_down = lane.is_down
            self.fault_state.note_port(self._wall(), is_down=lane.is_down)

    @property
    def is_unused(self) -> bool:
        """Whether the port seems not to be meant for this backend. Its checks go on, in case that changes."""
        return self.lane.optional and self.fault_state.passes_nowhere

    def add_scheduled(self, ring: Ring, me: str, report: Report | None) -> None:
        self.count(ring, me, report)
        self.speed.note_ring(ring, me, report)
        self.fault_state.note_ring(ring, me, self._wall())

    def add_requested(self, ring: Ring, me: str, report: Report | None) -> None:
        """Count a requested ring. It raises no suspicion, because preflight checks a failure itself."""
        if (own := OwnRing(ring, me)).result is not Result.SKIPPED:
            self.requested = own
            self.speed.note_ring(ring, me, report)
            self.count(ring, me, report)

    def add_obstacle(self, obstacle: Obstacle, me: str) -> None:
        """Count a round in which the lane could not take part."""
        if obstacle.reason is SkipReason.PORT_DOWN:
            hop = Hop(sender=me, receiver="", result=Result.DOWN, error=obstacle.detail)
            self.count(Ring(hops=(hop,)), me)
        else:
            self.skip(obstacle)

    def count(self, ring: Ring, me: str, report: Report | None = None) -> None:
        """Count a ring that this node was in: scheduled, requested or part of its own check."""
        probe = ProbeRecord(time=self._wall(), result=ring.result_of(me), ring=ring, report=report)
        self._counters.add_probe(self.lane, probe, me)
        note_reached(self.fault_state.saved, ring, me)
        if probe.result.failed and set(ring.faulted) <= {me}:
            self.failure = OwnRing(ring, me)

    def skip(self, obstacle: Obstacle) -> None:
        self._counters.add_skip(self.lane, obstacle)

    def profile(self, cluster_size: int, shown: Lane | None = None) -> LaneProfile:
        """Describe the lane to peers. `shown` is the lane as it is under an admission override."""
        lane, fault_state = shown or self.lane, self.fault_state
        obstacle, now = lane.obstacle or self._counters.lasting_worker_error, self._wall()
        return LaneProfile(
            fabric=lane.fabric,
            obstacle=obstacle.reason if obstacle else None,
            mtu=lane.mtu,
            faulted=fault_state.faulted,
            quarantined=fault_state.quarantined,
            loss_rate=loss_rate(fault_state.saved, cluster_size),
            has_passed=fault_state.saved.has_passed,
            cut_off=fault_state.is_cut_off,
            stranded=fault_state.is_stranded,
            unused=self.is_unused,
            rates=self.speed.usual_rates,
            link_rate=self.speed.link_rate,
            troubled=fault_state.is_troubled(now),
            dark_for=fault_state.outage.dark_for(now),
        )

    def findings(self) -> list[Finding]:
        """Return the lane's findings. `never_passed` adds `rail_never_passed`, once for the whole node."""
        lane, fault_state = self.lane, self.fault_state
        found = [finding_of(fault, lane) for fault in fault_state.faults]
        if error := self._counters.lasting_worker_error:
            cause = WORKER_ERRORS[error.reason]
            found.append(cause.found(f"{lane}: {error.detail}", lane.device, port=lane.port))
        # A port that never had a GID is unused, or is given its addresses inside pods.
        if lane.obstacle and lane.obstacle.reason is SkipReason.NO_GID and fault_state.saved.has_passed:
            evidence = f"{lane}: {lane.obstacle.detail}"
            found.append(causes.ROCE_GID_LOST.found(evidence, lane.device, port=lane.port))
        return found

    def clear(self, cause: str) -> None:
        """Forget the faults behind findings of this cause. A link that is still broken fails again."""
        lane, fault_state, error = self.lane, self.fault_state, self._counters.worker_error

        def cause_of(fault: Fault) -> str:
            is_set_up = fault is fault_state.never_passed
            return causes.RAIL_NEVER_PASSED.name if is_set_up else finding_of(fault, lane).cause

        fault_state.forget(lambda fault: cause_of(fault) == cause)
        if error and WORKER_ERRORS[error.reason].name == cause:
            self._counters.forget_worker_errors()
        if cause == causes.ROCE_GID_LOST.name:
            fault_state.saved.has_passed, fault_state.saved.reached = False, []

    def status(self) -> LaneStatus:
        counters = self._counters
        latest = counters.latest if counters.latest and self._is_fresh(counters.latest.time) else None
        state, why_unknown = self._state(latest)
        measured = counters.latest_hops if latest and latest.result in (Result.OK, Result.SLOW) else []
        report = counters.latest_report if latest else None
        return LaneStatus(
            backend=self.lane.backend,
            rail=self.lane.rail,
            device=self.lane.device,
            port=self.lane.port,
            has_passed=self.fault_state.saved.has_passed,
            state=state,
            why_unknown=why_unknown,
            faults=tuple(self.fault_state.faults),
            results=dict(counters.results),
            skips=dict(counters.skips),
            bandwidth_bytes_per_second=bandwidth(measured, self._spec),
            latency_seconds=max((hop.latency for hop in measured if hop.latency), default=None),
            last_success=counters.last_success,
            transport=report.transport if report else "",
            gpudirect=report.gpudirect if report else None,
            history=tuple(counters.history),
            last_logged_failure=counters.last_logged_failure,
        )

    def _state(self, latest: ProbeRecord | None) -> tuple[State, Obstacle | None]:
        fault_state = self.fault_state
        if fault_state.faults:
            return State.FAULTY, None
        if fault_state.never_passed:
            return State.UNKNOWN, Obstacle(SkipReason.NEVER_PASSED, fault_state.never_passed.evidence)
        if self.lane.is_down:
            return State.SUSPECT, None
        if obstacle := self.lane.obstacle or self._counters.worker_error:
            return State.UNKNOWN, obstacle
        if fault_state.wants_check:
            return State.SUSPECT, None
        # A recent pass still counts after a failure for which a check has blamed a partner.
        if self._is_fresh(self._counters.last_success) or (latest and latest.result is Result.SLOW):
            return State.OK, None
        last_skip = None if self._counters.was_blocked else self._counters.last_skip  # that obstacle has gone
        return State.UNKNOWN, last_skip or NOT_PROBED

    def _is_fresh(self, time: float | None) -> bool:
        return time is not None and abs(self._wall() - time) <= self._timing.stale


def never_passed(records: Sequence[LaneRecord]) -> list[Finding]:
    """Return one warning for all of the node's lanes that fail with members they have never reached."""
    broken = {record.lane.rail for record in records if record.fault_state.faults}
    reported = [
        (record.lane, fault)
        for record in records
        if (fault := record.fault_state.never_passed) and record.lane.rail not in broken
    ]
    if not reported:
        return []
    lane, fault = reported[0]
    rails = list(dict.fromkeys(each.rail for each, _ in reported if each.rail != lane.rail))
    found = finding_of(replace(fault, never_worked=True), lane)
    likewise = f"{found.evidence}; likewise on {first_few(rails, RAILS_SHOWN)}"
    return [causes.RAIL_NEVER_PASSED.found(likewise) if rails else found]


class Lanes:
    """One backend's lane records, which follow the lanes that its prober lists. `RingService` owns it."""

    def __init__(self, prober: Prober, remembered: Iterable[LaneState], wall: Callable[[], float]) -> None:
        self.prober = prober
        self.spec = prober.spec
        self.timing = prober.timing
        self.wall = wall
        self.without_gpus: list[Lanes] = []  # a backend on GPUs also consults these backends' lanes
        own = (saved for saved in remembered if saved.lane.backend == self.spec.name)
        self._records = {saved.lane.rail: self._record(saved) for saved in own}
        self._forget_at = wall() + UNLISTED_SECONDS

    def records(self) -> dict[str, LaneRecord]:
        """Bring the records up to date with the prober's lanes, and return them by rail."""
        lanes = self.prober.lanes()
        if any(
            rail not in self._records or self._records[rail].lane.slot != lanes[rail].slot for rail in lanes
        ):
            self._follow_cards(lanes)
        for rail, lane in lanes.items():
            self._records[rail].lane = lane
        for rail in self._records.keys() - lanes.keys():
            record = self._records[rail]
            record.lane = replace(record.lane, obstacle=UNLISTED)
            if self.wall() > self._forget_at:
                record.fault_state.forget(lambda _fault: True)
        return {
            rail: each for rail, each in self._records.items() if rail in lanes or each.fault_state.faults
        }

    def in_use(self) -> dict[str, LaneRecord]:
        """Return the records that operators see, which leaves out unused lanes."""
        return {rail: each for rail, each in self.records().items() if not each.is_unused}

    def shown(self, override: AdmissionOverride) -> dict[str, Lane]:
        """Return each record's lane as it is under the admission override."""
        overridden = self.prober.lanes(override)
        return {rail: overridden.get(rail, record.lane) for rail, record in self.records().items()}

    def leaf_by_cheaper_lanes(self, rail: str) -> LeafState:
        records = (each.in_use().get(rail) for each in self.without_gpus)
        found = {record.fault_state.leaf_for_other_lanes for record in records if record}
        return next(
            (leaf for leaf in (LeafState.FAILED, LeafState.DOUBTED, LeafState.WORKS) if leaf in found),
            LeafState.UNKNOWN,
        )

    def start_afresh(self) -> None:
        self._records = {}

    def saved_states(self) -> list[LaneState]:
        return [record.fault_state.saved for record in self._records.values()]

    def _follow_cards(self, lanes: Mapping[str, Lane]) -> None:
        """Match records to lanes by card, so that a renamed rail keeps its faults and its history."""
        left, given = dict(self._records), dict[str, LaneRecord]()
        for is_same in (_is_same_card, _is_same_rail):
            for rail in lanes.keys() - given.keys():
                names = (name for name, each in left.items() if is_same(each.lane, lanes[rail]))
                if old := next(names, None):
                    given[rail] = left.pop(old)
        fresh = {rail: self._record(LaneState(lane=lanes[rail])) for rail in lanes if rail not in given}
        self._records = left | {rail: given.get(rail) or fresh[rail] for rail in lanes}

    def _record(self, saved: LaneState) -> LaneRecord:
        return LaneRecord(saved, self.spec, self.timing, self.wall)


def _is_same_card(old: Lane, new: Lane) -> bool:
    """Compare by slot, or by device if the record comes from a state file that has no slots."""
    return old.slot == new.slot if old.slot else old.device == new.device


def _is_same_rail(old: Lane, new: Lane) -> bool:
    """Compare by rail, for a card that was replaced or moved to another slot."""
    return old.rail == new.rail
