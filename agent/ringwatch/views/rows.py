"""The rows for GPUs, ports, lanes and jobs, which the page, the commands and the demo show.

Cells are finished text that may quote drivers and peers. Whoever shows a cell must escape it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ringwatch.health.fitness import FROM_A_LEAF
from ringwatch.model.catalogue.gpu import GPU_LOST
from ringwatch.model.catalogue.ring import DOMAIN_FAULT
from ringwatch.model.faults import Fault
from ringwatch.model.findings import Finding, Level, ranked
from ringwatch.model.gpu import Gpu, UnreadableGpu
from ringwatch.model.health import DeviceIdentity
from ringwatch.model.jobs import JobState, JobStatus
from ringwatch.model.network import Interface, RdmaPort, errors
from ringwatch.model.rings import Lane, Obstacle, Result, Ring
from ringwatch.model.snapshot import LaneStatus, ProbeRecord, Snapshot, State
from ringwatch.model.text import first_few, natural_key
from ringwatch.rings.blame.state import finding_of
from ringwatch.views import units
from ringwatch.views.units import ABSENT, utc


class RowStatus(NamedTuple):
    """A device's or lane's state: a level that picks the colour, and words that say the same."""

    level: Level
    text: str  # a word or a cause
    detail: str = ""  # the reason, if the text does not give it


_RANKS = {level: number for number, level in enumerate(Level)}
OK = RowStatus(Level.OK, "ok")
SILENT = RowStatus(Level.UNKNOWN, "silent")


def peer_status(critical: Sequence[str]) -> RowStatus | None:
    """Return the mark of a peer that has critical findings of these causes, or None if it has none."""
    if DOMAIN_FAULT.name in critical and set(critical) <= {DOMAIN_FAULT.name, *FROM_A_LEAF}:
        return RowStatus(Level.WARNING, "its leaf fails")
    return RowStatus(Level.CRITICAL, "faulty", ", ".join(dict.fromkeys(critical))) if critical else None


def rank(level: Level) -> int:
    """Return a sort key that puts the worst level first."""
    return _RANKS[level]


def worst(levels: Iterable[Level]) -> Level:
    return min(levels, key=rank, default=Level.UNKNOWN)


def _unknown(why: str) -> RowStatus:
    return RowStatus(Level.UNKNOWN, "unknown", why)


def _with_findings(own: RowStatus, findings: Iterable[Finding], *names: str) -> RowStatus:
    """Return the status of the device's first finding, or `own` if that is more severe."""
    finding = next((each for each in findings if each.device and each.device in names), None)
    if finding is None:
        return own
    found = RowStatus(Level(finding.severity), finding.cause, own.detail)
    return min(found, own, key=lambda status: rank(status.level))


class GpuRow(NamedTuple):
    number: int | str  # a dash for one that NVML no longer lists
    uuid: str
    model: str
    status: RowStatus
    owners: tuple[str, ...]  # pods and Slurm jobs, or else processes; none if none is known
    temperature: str = ABSENT
    power: str = ABSENT
    memory: str = ABSENT
    utilization: str = ABSENT
    serial: str = ABSENT
    is_lost: bool = False


def _identity(snapshot: Snapshot, *names: str) -> DeviceIdentity | None:
    """Return the device's identity from an earlier reading, since a dead device no longer reports it."""
    return next(
        (each for each in snapshot.parts if {each.device, each.pci_address} & set(names) - {""}), None
    )


def gpu_rows(snapshot: Snapshot) -> list[GpuRow]:
    """Make a row for each GPU, even one that cannot be read now."""
    gpus = (snapshot.readings.gpu or snapshot.known_gpus).every
    rows = [_gpu_row(gpu, snapshot) for gpu in sorted(gpus, key=lambda gpu: gpu.index)]
    listed = {name for gpu in gpus for name in (gpu.uuid, gpu.pci_address)}
    lost = {each.device: each for each in snapshot.findings if each.cause == GPU_LOST.name and each.device}
    unlisted = [finding for device, finding in lost.items() if device not in listed]
    # A GPU that NVML cannot open has a row without a UUID already, so skip that many.
    for finding in unlisted[sum(not gpu.uuid for gpu in gpus) :]:
        part = _identity(snapshot, finding.device)
        status = RowStatus(Level(finding.severity), finding.cause)
        model, serial = (part and part.model) or ABSENT, (part and part.serial) or ABSENT
        rows.append(GpuRow(ABSENT, finding.device, model, status, (), serial=serial, is_lost=True))
    return rows


def _gpu_row(gpu: Gpu | UnreadableGpu, snapshot: Snapshot) -> GpuRow:
    def row(own: RowStatus) -> GpuRow:
        status = _with_findings(own, snapshot.findings, gpu.uuid, gpu.pci_address)
        known = gpu if isinstance(gpu, Gpu) else _identity(snapshot, gpu.uuid, gpu.pci_address)
        model, serial = (known and known.model) or ABSENT, (known and known.serial) or ABSENT
        is_lost = isinstance(gpu, UnreadableGpu) and gpu.lost
        owners = _owners(gpu, snapshot)
        return GpuRow(gpu.index, gpu.uuid, model, status, owners, serial=serial, is_lost=is_lost)

    if snapshot.readings.gpu is None:
        return row(_unknown("there is no fresh reading"))
    if isinstance(gpu, UnreadableGpu):
        return row(_unknown(gpu.error))
    read, processes = row(OK), len(gpu.use.processes or ())
    unnamed = (f"{processes} process{'' if processes == 1 else 'es'}",) if processes else ()
    return read._replace(
        owners=read.owners or unnamed,
        temperature=units.celsius(gpu.temperature_celsius),
        power=units.watts(gpu.power_watts, gpu.power_limit_watts),
        memory=units.memory(gpu.use.memory_used_bytes, gpu.memory_total_bytes),
        utilization=units.percent(gpu.use.utilization_ratio),
    )


def _owners(gpu: Gpu | UnreadableGpu, snapshot: Snapshot) -> tuple[str, ...]:
    """Name the GPU's owners. An allocation that does not list its GPUs may own any of them."""
    named = (
        str(owner) if owner.uuid else f"perhaps {owner}"
        for owner in snapshot.owners
        if owner.uuid in ("", gpu.uuid)
    )
    return tuple(dict.fromkeys(named))


FABRICS = {"Ethernet": "RoCE", "InfiniBand": "InfiniBand"}


class PortRow(NamedTuple):
    name: str  # mlx5_0, mlx5_0/2 for a second port, or eth0
    status: RowStatus
    rail: str = ABSENT
    kind: str = ABSENT  # InfiniBand, RoCE, bond, interface and so on
    link: str = ABSENT  # the port's own state, which is "up" even behind a dead switch
    rate: str = ABSENT
    cable: str = ABSENT  # the switch and port that it sees, or else those in the cabling file
    errors: tuple[str, ...] = ()  # the counters above zero, largest first: "symbol_error 12"
    model: str = ABSENT  # of the card
    firmware: str = ABSENT
    serial: str = ABSENT


def port_rows(snapshot: Snapshot) -> list[PortRow]:
    """Make a row for each RDMA port, and then for each interface that belongs to none of them."""
    rdma, ports = snapshot.readings.rdma, snapshot.readings.ports
    taken = {port.netdev for port in ports}
    interfaces = [each for each in snapshot.readings.interfaces if each.name not in taken]
    stalled = rdma.stalled if rdma else ()
    read = {*(port.device for port in ports), *taken, *(each.name for each in interfaces), *stalled}
    missing = dict.fromkeys(rail.device for rail in snapshot.rails if rail.device not in read)
    cards = [
        *(_of_port(port, snapshot) for port in ports),
        *(_bare_port_row(device, _unknown("the device does not answer"), snapshot) for device in stalled),
        *(_bare_port_row(device, _unknown("there is no fresh reading"), snapshot) for device in missing),
    ]
    groups = cards, [_of_interface(each, snapshot) for each in interfaces]
    return [row for rows in groups for row in sorted(rows, key=lambda row: natural_key(row.name))]


def _of_port(port: RdmaPort, snapshot: Snapshot) -> PortRow:
    own = _unknown("its state cannot be read") if port.up is None else _link_status(up=port.up)
    down = f"{port.state.lower() or 'down'} ({port.physical_state})".removesuffix(" ()")
    return _bare_port_row(port.device, own, snapshot, port)._replace(
        name=port.device if port.port == 1 else f"{port.device}/{port.port}",
        kind=FABRICS.get(port.link_layer, "RDMA"),
        link={True: "up", False: down, None: ABSENT}[port.up],
        rate=units.link_rate(port.rate_bytes_per_second if port.up else None),
        firmware=port.firmware or ABSENT,
        errors=_errors(errors(port, every=False)),
    )


def _of_interface(interface: Interface, snapshot: Snapshot) -> PortRow:
    errors = {"receive_errors": interface.receive_errors, "transmit_errors": interface.transmit_errors}
    return _bare_port_row(interface.name, _link_status(up=interface.up), snapshot)._replace(
        kind=interface.kind or "interface",
        link="up" if interface.up else "down",
        errors=_errors({name: count or 0 for name, count in errors.items()}),
    )


def _bare_port_row(device: str, own: RowStatus, snapshot: Snapshot, port: RdmaPort | None = None) -> PortRow:
    """Make a row of what is known without reading the device: its findings, rail and cable."""
    names = (device, port.netdev) if port else (device,)

    def is_this_port(number: int | None) -> bool:
        return port is None or number in (None, port.port)

    rails = (rail.name for rail in snapshot.rails if rail.device in names and is_this_port(rail.port))
    seen, listed = (
        [
            f"{each.switch} {each.switch_port}".strip()
            for each in cables
            if each.device in names and is_this_port(each.port)
        ]
        for cables in (snapshot.neighbors, snapshot.cables)
    )
    cable = ", ".join(dict.fromkeys(seen or listed[:1])) or ABSENT
    status = _with_findings(own, (each for each in snapshot.findings if is_this_port(each.port)), *names)
    card = port if port and port.model else _identity(snapshot, device)
    model, serial = (card and card.model) or ABSENT, (card and card.serial) or ABSENT
    return PortRow(device, status, rail=next(rails, ABSENT), cable=cable, model=model, serial=serial)


def _link_status(*, up: bool) -> RowStatus:
    """Show a port that is down as no fault, since many were never cabled. A finding overrides this."""
    return OK if up else RowStatus(Level.INFO, "down")


def _errors(counters: Mapping[str, int]) -> tuple[str, ...]:
    largest_first = sorted(counters.items(), key=lambda counter: -counter[1])
    return tuple(f"{name} {count:,}" for name, count in largest_first if count)


LEVELS = {
    State.OK: Level.OK,
    State.SUSPECT: Level.UNKNOWN,  # a failed hop may be the partner's doing
    State.FAULTY: Level.CRITICAL,
    State.UNKNOWN: Level.UNKNOWN,
}
ROUND_LEVELS = {Result.OK: Level.OK, Result.SKIPPED: Level.UNKNOWN, Result.SLOW: Level.WARNING}
OLD_ROUND = 3600  # seconds
BEING_CHECKED = "checking whose fault a bad hop was"


class Round(NamedTuple):
    """One ring that the lane took part in, scheduled or a retest."""

    time: float
    age: str
    result: Result
    partners: tuple[str, ...]  # the nodes that it received from and sent to
    notes: tuple[str, ...]  # its hops that failed, and who was left out
    is_old: bool  # too old to show the lane's current state

    @property
    def level(self) -> Level:
        return ROUND_LEVELS.get(self.result, Level.CRITICAL)


class LaneRow(NamedTuple):
    backend: str
    rail: str
    device: str
    status: RowStatus  # its text is the lane's state
    faults: tuple[str, ...]  # "node/down", "path/slow with gpu07"
    bandwidth: str
    latency: str
    passed: int
    failed: int
    partners: tuple[str, ...]  # in the latest round that had any
    rounds: tuple[Round, ...]  # oldest first


def lane_rows(snapshot: Snapshot) -> list[LaneRow]:
    lanes = sorted(snapshot.lanes, key=lambda lane: (natural_key(lane.rail), lane.backend))
    return [_lane_row(lane, snapshot) for lane in lanes]


def local_ring_status(snapshot: Snapshot) -> RowStatus | None:
    """Return the status of the ring among the node's own GPUs, or None if it runs none."""
    if (ring := snapshot.local_ring) is None:
        return None
    passed = f"passed {units.ago(ring.last_success, snapshot.time)}" if ring.state is State.OK else ""
    return RowStatus(
        LEVELS[ring.state], ring.state, _explanation(ring.why_unknown) if ring.why_unknown else passed
    )


def _lane_row(lane: LaneStatus, snapshot: Snapshot) -> LaneRow:
    # An unknown lane has no current result, and a faulty one's last pass is from before its fault.
    has_stopped = lane.state is State.UNKNOWN or (
        lane.state is not State.OK and any(probe.result is Result.OK for probe in lane.history[:1])
    )
    rounds = [_round(probe, snapshot, has_stopped=has_stopped) for probe in lane.history]
    return LaneRow(
        backend=lane.backend,
        rail=lane.rail,
        device=lane.device,
        status=_lane_status(lane),
        faults=tuple(map(_fault_name, lane.faults)),
        bandwidth=units.bandwidth(lane.bandwidth_bytes_per_second),
        latency=units.latency(lane.latency_seconds),
        passed=lane.results.get(Result.OK, 0),
        failed=sum(count for result, count in lane.results.items() if result.failed),
        partners=next((each.partners for each in rounds if each.partners), ()),
        rounds=tuple(reversed(rounds)),
    )


def _lane_status(lane: LaneStatus) -> RowStatus:
    if lane.faults:
        place = Lane(backend=lane.backend, rail=lane.rail, device=lane.device)
        gravest = ranked(finding_of(fault, place) for fault in lane.faults)[0]
        return RowStatus(Level(gravest.severity), lane.state, ", ".join(map(_fault_name, lane.faults)))
    why = _explanation(lane.why_unknown) if lane.why_unknown else ""
    return RowStatus(LEVELS[lane.state], lane.state, BEING_CHECKED if lane.state is State.SUSPECT else why)


def _round(probe: ProbeRecord, snapshot: Snapshot, *, has_stopped: bool) -> Round:
    ring, me = probe.ring, snapshot.member
    failures = (ring.describe(hop) for hop in ring.hops_of(me) if hop.result.failed)
    absences = (f"{ring.node(name)} was left out: {_explanation(why)}" for name, why in ring.left_out.items())
    age = units.ago(probe.time, snapshot.time)
    is_old = has_stopped or snapshot.time - probe.time > OLD_ROUND
    return Round(probe.time, age, probe.result, _partners(ring, me), (*failures, *absences), is_old)


def _partners(ring: Ring, me: str) -> tuple[str, ...]:
    senders = [hop.sender for hop in ring.hops if hop.receiver == me]
    receivers = [hop.receiver for hop in ring.hops if hop.sender == me and hop.receiver]
    return tuple(map(ring.node, dict.fromkeys([*senders, *receivers])))


def _fault_name(fault: Fault) -> str:
    return f"{fault.scope}/{fault.kind}" + (f" with {fault.peer}" if fault.peer else "")


def _explanation(obstacle: Obstacle) -> str:
    return obstacle.detail or obstacle.reason.replace("_", " ")


NODES_SHOWN = 8
JOB_LEVELS = {
    JobState.RUNNING: Level.OK,
    JobState.IDLE: Level.INFO,
    JobState.WAITING: Level.INFO,
    JobState.STALLED: Level.WARNING,
    JobState.UNKNOWN: Level.UNKNOWN,
}


class JobRow(NamedTuple):
    name: str
    status: RowStatus
    nodes: str
    findings: tuple[str, ...]  # on its nodes and their leaves
    history: tuple[str, ...]  # its last stall, and its end


def job_row(job: JobStatus, nodes_shown: int = NODES_SHOWN) -> JobRow:
    status, history = RowStatus(JOB_LEVELS[job.state], job.state, job.detail), []
    if stall := job.last_stall:
        is_over = job.ended or job.state is not JobState.STALLED
        history.append(f"Stalled at {utc(stall.since)}" + (f": {stall.evidence}" if is_over else ""))
        history += [f"Went on at {utc(stall.until)}"] if stall.went_on and stall.until else []
    if job.ended:
        status = RowStatus(Level.INFO, "ended")
        history.append(f"Last seen at {utc(job.ended)}")
    return JobRow(
        job.name, status, first_few(job.nodes, nodes_shown), tuple(map(str, job.findings)), tuple(history)
    )
