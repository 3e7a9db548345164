"""A row for each lane, with its recent rounds and who took part in them."""

from typing import NamedTuple

from ringwatch.model.faults import Fault
from ringwatch.model.findings import ranked
from ringwatch.model.rings import Lane, Obstacle, Result, Ring
from ringwatch.model.snapshot import LaneStatus, Probe, Snapshot, State
from ringwatch.rings.blame.evidence import finding_of
from ringwatch.web.overview import units
from ringwatch.web.overview.order import naturally
from ringwatch.web.overview.status import Level, Status

LEVELS = {
    State.OK: Level.OK,
    State.SUSPECT: Level.UNKNOWN,  # a failed hop may be the partner's doing
    State.FAULTY: Level.CRITICAL,
    State.UNKNOWN: Level.UNKNOWN,
}
BEING_CHECKED = "checking whose fault a bad hop was"


class Round(NamedTuple):
    """One ring that the lane was in, scheduled or part of a check."""

    time: float
    age: str
    result: Result
    partners: tuple[str, ...]  # the nodes that it received from and sent to
    notes: tuple[str, ...]  # its hops that failed, and who was left out


class LaneRow(NamedTuple):
    backend: str
    rail: str
    device: str
    status: Status  # its text is the lane's state
    faults: tuple[str, ...]  # "node/down", "path/slow with gpu07"
    bandwidth: str
    latency: str
    passed: int
    failed: int
    partners: tuple[str, ...]  # in the latest round that had any
    rounds: tuple[Round, ...]  # oldest first


def lane_rows(snapshot: Snapshot) -> list[LaneRow]:
    lanes = sorted(snapshot.lanes, key=lambda lane: (naturally(lane.rail), lane.backend))
    return [_row(lane, snapshot) for lane in lanes]


def local_ring_status(snapshot: Snapshot) -> Status | None:
    """Of the ring among the node's own GPUs, if it has one."""
    if (ring := snapshot.local_ring) is None:
        return None
    passed = f"passed {units.ago(ring.last_success, snapshot.time)}" if ring.state is State.OK else ""
    return Status(LEVELS[ring.state], ring.state, _told(ring.why_unknown) if ring.why_unknown else passed)


def _row(lane: LaneStatus, snapshot: Snapshot) -> LaneRow:
    rounds = [_round(probe, snapshot) for probe in lane.history]
    return LaneRow(
        backend=lane.backend,
        rail=lane.rail,
        device=lane.device,
        status=_status(lane),
        faults=tuple(map(_named, lane.faults)),
        bandwidth=units.bandwidth(lane.bandwidth_bytes_per_second),
        latency=units.latency(lane.latency_seconds),
        passed=lane.results.get(Result.OK, 0),
        failed=sum(count for result, count in lane.results.items() if result.failed),
        partners=next((each.partners for each in rounds if each.partners), ()),
        rounds=tuple(reversed(rounds)),
    )


def _status(lane: LaneStatus) -> Status:
    if lane.faults:
        place = Lane(backend=lane.backend, rail=lane.rail, device=lane.device)
        gravest = ranked(finding_of(fault, place) for fault in lane.faults)[0]
        return Status(Level(gravest.severity), lane.state, ", ".join(map(_named, lane.faults)))
    why = _told(lane.why_unknown) if lane.why_unknown else ""
    return Status(LEVELS[lane.state], lane.state, BEING_CHECKED if lane.state is State.SUSPECT else why)


def _round(probe: Probe, snapshot: Snapshot) -> Round:
    ring, me = probe.ring, snapshot.member
    failures = (ring.describe(hop) for hop in ring.hops_of(me) if hop.result.failed)
    absences = (f"{ring.node(name)} was left out: {_told(why)}" for name, why in ring.left_out.items())
    age = units.ago(probe.time, snapshot.time)
    return Round(probe.time, age, probe.result, _partners(ring, me), (*failures, *absences))


def _partners(ring: Ring, me: str) -> tuple[str, ...]:
    senders = [hop.sender for hop in ring.hops if hop.receiver == me]
    receivers = [hop.receiver for hop in ring.hops if hop.sender == me and hop.receiver]
    return tuple(map(ring.node, dict.fromkeys([*senders, *receivers])))


def _named(fault: Fault) -> str:
    return f"{fault.scope}/{fault.kind}" + (f" with {fault.peer}" if fault.peer else "")


def _told(obstacle: Obstacle) -> str:
    return obstacle.detail or obstacle.reason.replace("_", " ")
