"""The rules on the state of ports, interfaces and bonds: down, flapping, slow, unresponsive or failed.

A link that was never up may have no cable, and is not reported.
"""

from collections import Counter
from collections.abc import Iterator

from ringwatch.health.rule import Facts, Findings, Key, RuleHistory, Undecided, Values, rule
from ringwatch.health.rules.links import Link, Links
from ringwatch.model.catalogue import network as causes
from ringwatch.model.findings import Component, Severity
from ringwatch.model.health import device_names
from ringwatch.model.network import BOND_KINDS, BYTES_PER_GIGABIT, HealthReporter, Interface, RdmaPort


def _ports_up(facts: Facts) -> Values:
    return ((link.key("up"), 1) for link in Links(facts).port_links() if link.up)


def _interfaces_up(facts: Facts) -> Values:
    return ((link.key("up"), 1) for link in Links(facts).interface_links() if link.up)


@rule(causes.IB_PORT_DOWN, peaks=_ports_up)
def ib_port_down(facts: Facts, history: RuleHistory) -> Findings:
    links = Links(facts)
    yield from links.unread_ports()
    for link in links.port_links():
        if not (port := link.port) or not _was_up(link, history):
            continue
        if port.up is None or (link.training and not port.up) or _is_ahead_of_interface(port, link.interface):
            yield Undecided(link.place)
        elif not port.up and not _awaits_subnet_manager(port):
            switched_off = link.interface and not link.interface.enabled and port.link_layer == "Ethernet"
            why = f", as {port.netdev} is switched off" if switched_off else ""
            yield link.found(causes.IB_PORT_DOWN, f"was active, and is now {_states(port)}{why}")


@rule(causes.NO_SUBNET_MANAGER, peaks=_ports_up)
def no_subnet_manager(facts: Facts, history: RuleHistory) -> Findings:
    links = Links(facts)
    yield from links.unread_ports()
    for link in links.port_links():
        if not (port := link.port) or port.up is None or link.training:
            yield Undecided(link.place)
        elif _awaits_subnet_manager(port):
            yield link.found(
                causes.NO_SUBNET_MANAGER,
                f"has a link, but stays {_states(port)}",
                severity=Severity.CRITICAL if _was_up(link, history) else None,
            )


@rule(causes.NETDEV_DOWN, peaks=_interfaces_up)
def netdev_down(facts: Facts, history: RuleHistory) -> Findings:
    if facts.readings.netdev is None:
        yield Undecided()
    links = Links(facts)
    for link in links.interface_links():
        interface = link.interface
        if not interface or interface.up or not _was_up(link, history) or links.is_member(interface):
            continue
        if link.training:
            yield Undecided(link.place)
        else:
            state = "has no carrier" if interface.enabled else "is switched off"
            yield link.found(causes.NETDEV_DOWN, f"was up, and now {state}")


def _was_up(link: Link, history: RuleHistory) -> bool:
    return link.key("up") in history.peaks


def _is_ahead_of_interface(port: RdmaPort, interface: Interface | None) -> bool:
    """Detect a RoCE port that is down while its interface was last read as up.

    The interface's next reading will show whether a pod has taken it.
    """
    if port.up or port.link_layer != "Ethernet" or interface is None:
        return False
    return interface.up and bool(port.pci_address) and interface.pci_address == port.pci_address


def _awaits_subnet_manager(port: RdmaPort) -> bool:
    return port.link_layer == "InfiniBand" and port.state in ("INIT", "ARMED")


def _states(port: RdmaPort) -> str:
    return f"{port.state} ({port.physical_state})" if port.physical_state else port.state


def _bond_sizes(facts: Facts) -> Values:
    return (((bond.name, "members"), len(members)) for bond, members in _bonds(facts))


@rule(causes.BOND_DEGRADED, peaks=_bond_sizes)
def bond_degraded(facts: Facts, history: RuleHistory) -> Findings:
    """Report a bond that works with only some of its members. One that has none left is down."""
    if facts.readings.netdev is None:
        yield Undecided()
    # Where each member has an RDMA port of its own, `ib_port_down` reports its cable.
    ports = facts.readings.ports
    ports_down = {port.pci_address for port in ports if port.up is False and port.pci_address}
    for bond, members in _bonds(facts):
        if not bond.up:
            continue
        troubles = {member.name: trouble for member in members if (trouble := _trouble(member))}
        left = f"{len(members) - len(troubles)} of {len(members)}"
        for member in members:
            if member.name in troubles and member.pci_address not in ports_down:
                evidence = f"{member.name} {troubles[member.name]}, which leaves {bond.name} {left} members"
                yield causes.BOND_DEGRADED.found(evidence, member.name)
        if len(members) < (most := history.peaks.get((bond.name, "members"), 0)):
            yield causes.BOND_DEGRADED.found(
                f"{bond.name} had {most:.0f} members, and now has {len(members)}", bond.name
            )


def _bonds(facts: Facts) -> Iterator[tuple[Interface, list[Interface]]]:
    interfaces = facts.readings.interfaces
    for bond in interfaces:
        if bond.kind in BOND_KINDS:
            yield bond, [each for each in interfaces if each.master == bond.name]


def _trouble(member: Interface) -> str:
    if not member.up or member.bond_state == "down":
        return "is down"
    return "has a link but is outside the LACP aggregate" if member.bond_state == "unaggregated" else ""


FLAP_WINDOW = 3600
MIN_DROPS = 3
PHYSICAL_DROPS = "link_down_events_phy"


def _drop_totals(facts: Facts) -> Values:
    return (each for link in Links(facts).cables() for each in drop_counters(link))


@rule(causes.PORT_FLAPPING, counters=_drop_totals, window=FLAP_WINDOW)
def port_flapping(facts: Facts, history: RuleHistory) -> Findings:
    """Report a link that keeps dropping. Counters see the short drops between two readings."""
    links = Links(facts)
    yield from links.unread()
    for link in links.cables():
        drops = max((history.increase_of(key) for key, _ in drop_counters(link)), default=0)
        if drops >= MIN_DROPS:
            yield link.found(causes.PORT_FLAPPING, f"has dropped its link {drops:.0f} times within an hour")


def drop_counters(link: Link) -> Iterator[tuple[Key, int | None]]:
    """Yield the counters of a link's drops. All count the same drops; any may be absent or saturated."""
    port, interface = link.port, link.interface
    if port and port.link_layer != "Ethernet":
        yield link.key("link_downed"), port.counters.get("link_downed")
        # IPoIB also loses its carrier when the subnet manager changes, so it is only a fallback.
        if "link_downed" in port.counters and "link_downed" not in port.saturated_counters:
            return
    if PHYSICAL_DROPS in link.ethtool:
        # mlx5 also drops the carrier for each change of its MTU, rings or queues, as a boot script makes.
        yield link.interface_key(PHYSICAL_DROPS), link.ethtool[PHYSICAL_DROPS]
    elif interface:
        yield link.interface_key("carrier"), interface.carrier_drops
    elif port and port.link_layer == "Ethernet":
        yield link.key("link_downed"), port.counters.get("link_downed")


def _rates(facts: Facts) -> Values:
    return ((link.key("rate"), _rate(port)) for link, port in _unbonded(Links(facts)))


@rule(causes.PORT_SLOW, peaks=_rates)
def port_slow(facts: Facts, history: RuleHistory) -> Findings:
    """Report a port that has trained at a lower rate, as happens when a cable has a bad lane."""
    links = Links(facts)
    yield from links.unread_ports()
    ports = _unbonded(links)
    for link, port in ports:
        key, rate = link.key("rate"), _rate(port)
        if rate is None:
            if port.up is not False:
                yield Undecided(link.place)
        elif rate < (best := history.peaks.get(key, rate)):
            yield link.found(causes.PORT_SLOW, f"runs at {_gigabits(rate)}, but has run at {_gigabits(best)}")
        elif key not in history.dismissed:
            rates = (_rate(other) for _, other in ports if _are_siblings(port, other))
            votes = Counter(filter(None, rates))
            usual, count = votes.most_common(1)[0] if votes else (rate, 0)
            if rate < usual and count > votes[rate]:
                yield link.found(
                    causes.PORT_SLOW,
                    f"runs at {_gigabits(rate)}, but {count} ports of its model at {_gigabits(usual)}",
                    severity=Severity.INFO if votes[rate] > 1 else None,
                )


def _unbonded(links: Links) -> list[tuple[Link, RdmaPort]]:
    """List the ports that are no bonds. A bond's rate may follow its number of members."""
    return [(link, link.port) for link in links.port_links() if link.port and not link.is_bond]


def _rate(port: RdmaPort) -> float | None:
    return port.rate_bytes_per_second if port.up else None  # a down port shows some default


def _are_siblings(one: RdmaPort, other: RdmaPort) -> bool:
    """Match ports by model and fabric, since storage and front-end cards are slower by design."""
    kinds = {(port.model, port.link_layer, port.subnet_prefix) for port in (one, other)}
    return bool(one.model) and len(kinds) == 1


def _gigabits(rate: float) -> str:
    return f"{rate / BYTES_PER_GIGABIT:g} Gb/s"


@rule(causes.PORT_UNRESPONSIVE)
def port_unresponsive(facts: Facts, history: RuleHistory) -> Findings:
    rdma, netdev = facts.readings.rdma, facts.readings.netdev
    silent = dict.fromkeys([*rdma.stalled, *rdma.blocked]) if rdma else {}
    for device in silent:
        files = ", ".join(rdma.blocked.get(device, ())) if rdma else ""
        yield causes.PORT_UNRESPONSIVE.found(
            f"{device} does not answer a read of {files or 'its files'}", device
        )

    if netdev and netdev.stalled:
        addresses = {each.pci_address for each in netdev.interfaces if each.name == netdev.stalled} - {""}
        if not any(part.pci_address in addresses for part in facts.parts if part.device in silent):
            yield causes.PORT_UNRESPONSIVE.found(
                f"{netdev.stalled} does not answer a request for its statistics, as by `ethtool -S`",
                netdev.stalled,
                component=Component.NETDEV,
            )

    for finding in history.previous.values():
        if finding.component is Component.RDMA and rdma is None:
            yield Undecided(finding.device)
        elif finding.component is Component.NETDEV and netdev is None:
            # The stuck request holds the kernel's network lock, so the whole collector fails from then on.
            yield finding


FIRMWARE_WINDOW = 3600


def _firmware_error_totals(facts: Facts) -> Values:
    reporters = facts.readings.rdma.reporters if facts.readings.rdma else None
    return ((_key(facts, each), each.errors) for each in reporters or ())


@rule(causes.NIC_HEALTH_ERROR, counters=_firmware_error_totals, window=FIRMWARE_WINDOW, collector="rdma")
def nic_health_error(facts: Facts, history: RuleHistory) -> Findings:
    """Report what a card's firmware reports to devlink. What its driver logs is `nic_firmware_fault`."""
    rdma = facts.readings.rdma
    if rdma is None or rdma.reporters is None:
        yield Undecided()
        return
    yield from map(Undecided, rdma.stalled)
    for each in rdma.reporters:
        device, name = key = _key(facts, each)
        # The error state alone proves nothing: `fw` never leaves it, and `fw_fatal` can keep it through a
        # reload.
        works = any(port.up for port in rdma.ports if port.pci_address == each.pci_address)
        if each.name == "fw_fatal" and not each.healthy and not works:
            evidence = f"devlink's reporter {name} is in error"
            yield causes.NIC_HEALTH_ERROR.found(evidence, device, severity=Severity.CRITICAL)
        elif increase := history.increase_of(key):
            evidence = (
                f"the error count of devlink's reporter {name} has risen by {increase:.0f} within an hour"
            )
            yield causes.NIC_HEALTH_ERROR.found(evidence, device)


def _key(facts: Facts, reporter: HealthReporter) -> Key:
    address = reporter.pci_address
    return device_names(facts.parts).get(address, address), f"{reporter.name} of pci/{address}"
