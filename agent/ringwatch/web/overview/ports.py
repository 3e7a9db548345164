"""A row for each RDMA port, and for each interface that is not already an RDMA port's."""

from collections.abc import Mapping
from typing import NamedTuple

from ringwatch.model.netdev import Interface
from ringwatch.model.rdma import RdmaPort
from ringwatch.model.snapshot import Snapshot
from ringwatch.web.metrics import rdma_counters
from ringwatch.web.overview import units
from ringwatch.web.overview.order import naturally
from ringwatch.web.overview.status import OK, Level, Status, unknown, with_findings
from ringwatch.web.overview.units import ABSENT

FABRICS = {"Ethernet": "RoCE", "InfiniBand": "InfiniBand"}


class PortRow(NamedTuple):
    name: str  # mlx5_0, mlx5_0/2 for a second port, or eth0
    status: Status
    rail: str = ABSENT
    kind: str = ABSENT  # InfiniBand, RoCE, bond, interface and so on
    link: str = ABSENT  # what the port says of itself, which is "up" behind a dead switch too
    rate: str = ABSENT
    interface: str = ABSENT  # of an RDMA port
    cable: str = ABSENT  # the switch and port that the settings name
    errors: tuple[str, ...] = ()  # the counters above zero, largest first: "symbol_error 12"


def port_rows(snapshot: Snapshot) -> list[PortRow]:
    rdma, netdev = snapshot.readings.rdma, snapshot.readings.netdev
    ports = rdma.ports if rdma else ()
    taken = {port.netdev for port in ports}
    interfaces = [each for each in (netdev.interfaces if netdev else ()) if each.name not in taken]
    stalled = rdma.stalled if rdma else ()
    read = {*(port.device for port in ports), *taken, *(each.name for each in interfaces), *stalled}
    missing = dict.fromkeys(rail.device for rail in snapshot.rails if rail.device not in read)
    cards = [
        *(_of_port(port, snapshot) for port in ports),
        *(_named(device, unknown("the device does not answer"), snapshot) for device in stalled),
        *(_named(device, unknown("there is no fresh reading"), snapshot) for device in missing),
    ]
    groups = cards, [_of_interface(each, snapshot) for each in interfaces]
    return [row for rows in groups for row in sorted(rows, key=lambda row: naturally(row.name))]


def _of_port(port: RdmaPort, snapshot: Snapshot) -> PortRow:
    own = unknown("its state cannot be read") if port.up is None else _status(up=port.up)
    down = f"{port.state.lower() or 'down'} ({port.physical_state})".removesuffix(" ()")
    return _named(port.device, own, snapshot, port)._replace(
        name=port.device if port.port == 1 else f"{port.device}/{port.port}",
        kind=FABRICS.get(port.link_layer, "RDMA"),
        link={True: "up", False: down, None: ABSENT}[port.up],
        rate=units.link_rate(port.rate_bytes_per_second if port.up else None),
        interface=port.netdev or ABSENT,
        errors=_errors(rdma_counters.errors(port, every=False)),
    )


def _of_interface(interface: Interface, snapshot: Snapshot) -> PortRow:
    errors = {"receive_errors": interface.receive_errors, "transmit_errors": interface.transmit_errors}
    return _named(interface.name, _status(up=interface.up), snapshot)._replace(
        kind=interface.kind or "interface",
        link="up" if interface.up else "down",
        errors=_errors({name: count or 0 for name, count in errors.items()}),
    )


def _named(device: str, own: Status, snapshot: Snapshot, port: RdmaPort | None = None) -> PortRow:
    """What is known of a device without reading it."""
    names = (device, port.netdev) if port else (device,)

    def is_its(number: int | None) -> bool:
        return port is None or number in (None, port.port)

    rails = (rail.name for rail in snapshot.rails if rail.device in names and is_its(rail.port))
    own_cables = (each for each in snapshot.cables if each.device in names and is_its(each.port))
    cables = (f"{each.switch} {each.switch_port}".strip() for each in own_cables)
    status = with_findings(own, (each for each in snapshot.findings if is_its(each.port)), *names)
    return PortRow(device, status, rail=next(rails, ABSENT), cable=next(cables, ABSENT))


def _status(*, up: bool) -> Status:
    """Only a finding makes a fault of a port that is down: many were never cabled."""
    return OK if up else Status(Level.INFO, "down")


def _errors(counters: Mapping[str, int]) -> tuple[str, ...]:
    largest_first = sorted(counters.items(), key=lambda counter: -counter[1])
    return tuple(f"{name} {count:,}" for name, count in largest_first if count)
