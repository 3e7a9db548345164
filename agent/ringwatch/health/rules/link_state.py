"""What a card's firmware reports to devlink. What its driver logs is `nic_firmware_fault`."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ringwatch.health.rule import Facts, Key, RuleHistory, Undecided, Values, Verdicts
from ringwatch.health.rules.links import BOND_KINDS, Link, Links, increase_of
from ringwatch.model.catalogue import network as causes
from ringwatch.model.findings import Component, Severity
from ringwatch.model.health import device_names
from ringwatch.model.network import BYTES_PER_GIGABIT, HealthReporter, Interface, RdmaPort

FLAP_WINDOW = 3600
MIN_DROPS = 3
PHYSICAL_DROPS = "link_down_events_phy"

FIRMWARE_WINDOW = 3600


# MERGED: Ports and interfaces that carry no traffic. One that was never up may have no cable, and is left alone.


def ports_up(facts: Facts) -> Values:
    return _up(Links(facts).port_links())


def interfaces_up(facts: Facts) -> Values:
    return _up(Links(facts).interface_links())


def ib_port_down(facts: Facts, history: RuleHistory) -> Verdicts:
    network = Links(facts)
    yield from network.unread_ports()
    for link in network.port_links():
        if not (port := link.port) or not _was_up(link, history):
            continue
        if port.up is None or (link.training and not port.up) or _is_ahead_of_interface(port, link.interface):
            yield Undecided(link.place)
        elif not port.up and not _awaits_subnet_manager(port):
            switched_off = link.interface and not link.interface.enabled and port.link_layer == "Ethernet"
            why = f", as {port.netdev} is switched off" if switched_off else ""
            yield link.found(causes.IB_PORT_DOWN, f"was active, and is now {_states(port)}{why}")


def no_subnet_manager(facts: Facts, history: RuleHistory) -> Verdicts:
    network = Links(facts)
    yield from network.unread_ports()
    for link in network.port_links():
        if not (port := link.port) or port.up is None or link.training:
            yield Undecided(link.place)
        elif _awaits_subnet_manager(port):
            yield link.found(
                causes.NO_SUBNET_MANAGER,
                f"has a link, but stays {_states(port)}",
                severity=Severity.CRITICAL if _was_up(link, history) else None,
            )


def netdev_down(facts: Facts, history: RuleHistory) -> Verdicts:
    if facts.readings.netdev is None:
        yield Undecided()
    network = Links(facts)
    for link in network.interface_links():
        interface = link.interface
        if not interface or interface.up or not _was_up(link, history) or network.is_member(interface):
            continue
        if link.training:
            yield Undecided(link.place)
        else:
            state = "has no carrier" if interface.enabled else "is switched off"
            yield link.found(causes.NETDEV_DOWN, f"was up, and now {state}")


def _up(links: Iterable[Link]) -> Values:
    return ((link.key("up"), 1) for link in links if link.up)


def _was_up(link: Link, history: RuleHistory) -> bool:
    return link.key("up") in history.peaks


def _is_ahead_of_interface(port: RdmaPort, interface: Interface | None) -> bool:
    """A RoCE port goes down with its card's interface, whose next reading tells whether a pod took it."""
    if port.up or port.link_layer != "Ethernet" or interface is None:
        return False
    return interface.up and bool(port.pci_address) and interface.pci_address == port.pci_address


def _awaits_subnet_manager(port: RdmaPort) -> bool:
    return port.link_layer == "InfiniBand" and port.state in ("INIT", "ARMED")


def _states(port: RdmaPort) -> str:
    return f"{port.state} ({port.physical_state})" if port.physical_state else port.state


# MERGED: Bonds that work with less than all of their members. One that has none left is down, not degraded.


def sizes(facts: Facts) -> Values:
    return (((bond.name, "members"), len(members)) for bond, members in _bonds(facts))


def bond_degraded(facts: Facts, history: RuleHistory) -> Verdicts:
    if facts.readings.netdev is None:
        yield Undecided()
    # Where each member has an RDMA port of its own, `ib_port_down` tells of its cable.
    ports = facts.readings.rdma.ports if facts.readings.rdma else ()
    told = {port.pci_address for port in ports if port.up is False and port.pci_address}
    for bond, members in _bonds(facts):
        if not bond.up:
            continue
        troubles = {member.name: trouble for member in members if (trouble := _trouble(member))}
        left = f"{len(members) - len(troubles)} of {len(members)}"
        for member in members:
            if member.name in troubles and member.pci_address not in told:
                evidence = f"{member.name} {troubles[member.name]}, which leaves {bond.name} {left} members"
                yield causes.BOND_DEGRADED.found(evidence, member.name)
        if len(members) < (most := history.peaks.get((bond.name, "members"), 0)):
            yield causes.BOND_DEGRADED.found(
                f"{bond.name} had {most:.0f} members, and now has {len(members)}", bond.name
            )


def _bonds(facts: Facts) -> Iterator[tuple[Interface, list[Interface]]]:
    interfaces = facts.readings.netdev.interfaces if facts.readings.netdev else ()
    for bond in interfaces:
        if bond.kind in BOND_KINDS:
            yield bond, [each for each in interfaces if each.master == bond.name]


def _trouble(member: Interface) -> str:
    if not member.up or member.bond_state == "down":
        return "is down"
    return "has a link but is outside the LACP aggregate" if member.bond_state == "unaggregated" else ""


# MERGED: Links that keep dropping. Counters see the short drops that fall between two readings.


def drop_totals(facts: Facts) -> Values:
    return (each for link in Links(facts).cables() for each in drop_counters(link))


def port_flapping(facts: Facts, history: RuleHistory) -> Verdicts:
    network = Links(facts)
    yield from network.unread()
    for link in network.cables():
        drops = max(
            (history.increases[key].amount for key, _ in drop_counters(link) if key in history.increases),
            default=0,
        )
        if drops >= MIN_DROPS:
            yield link.found(causes.PORT_FLAPPING, f"has dropped its link {drops:.0f} times within an hour")


def drop_counters(link: Link) -> Iterator[tuple[Key, int | None]]:
    """Each counts the same drops. Any may be absent, or have stopped at its ceiling."""
    port, interface = link.port, link.interface
    if port and port.link_layer != "Ethernet":
        yield link.key("link_downed"), port.counters.get("link_downed")
        # IPoIB also loses its carrier when the subnet manager changes, so it is only a stopgap.
        if "link_downed" in port.counters and "link_downed" not in port.saturated_counters:
            return
    if interface and PHYSICAL_DROPS in interface.ethtool:
        # mlx5 also drops the carrier for each change of its MTU, rings or queues, as a boot script makes.
        yield link.interface_key(PHYSICAL_DROPS), interface.ethtool[PHYSICAL_DROPS]
    elif interface:
        yield link.interface_key("carrier"), interface.carrier_drops
    elif port and port.link_layer == "Ethernet":
        yield link.key("link_downed"), port.counters.get("link_downed")


# MERGED: Ports that have trained at a lower rate, as a cable with a bad lane makes them.


def rates(facts: Facts) -> Values:
    return ((link.key("rate"), _rate(port)) for link, port in _unbonded(Links(facts)))


def port_slow(facts: Facts, history: RuleHistory) -> Verdicts:
    network = Links(facts)
    yield from network.unread_ports()
    ports = _unbonded(network)
    for link, port in ports:
        key, rate = link.key("rate"), _rate(port)
        if rate is None:
            if port.up is not False:
                yield Undecided(link.place)
        elif rate < (best := history.peaks.get(key, rate)):
            yield link.found(causes.PORT_SLOW, f"runs at {_gigabits(rate)}, but has run at {_gigabits(best)}")
        elif key not in history.dismissed:
            votes = Counter(
                _rate(other) or 0 for _, other in ports if _are_siblings(port, other) and _rate(other)
            )
            usual, count = votes.most_common(1)[0] if votes else (rate, 0)
            if rate < usual and count > votes[rate]:
                yield link.found(
                    causes.PORT_SLOW,
                    f"runs at {_gigabits(rate)}, but {count} ports of its model at {_gigabits(usual)}",
                    severity=Severity.INFO if votes[rate] > 1 else None,
                )


def _unbonded(network: Links) -> list[tuple[Link, RdmaPort]]:
    """A bond's rate may follow the number of its members, which is `bond_degraded`."""
    return [(link, link.port) for link in network.port_links() if link.port and not link.is_bond]


def _rate(port: RdmaPort) -> float | None:
    return port.rate_bytes_per_second if port.up else None  # a down port shows some default


def _are_siblings(one: RdmaPort, other: RdmaPort) -> bool:
    """Storage and front-end cards, which are slower by design, are mostly of another model or fabric."""
    kinds = {(port.model, port.link_layer, port.subnet_prefix) for port in (one, other)}
    return bool(one.model) and len(kinds) == 1


def _gigabits(rate: float) -> str:
    return f"{rate / BYTES_PER_GIGABIT:g} Gb/s"


# MERGED: Cards that leave a read unanswered.


def port_unresponsive(facts: Facts, history: RuleHistory) -> Verdicts:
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

    for finding in history.standing.values():
        if finding.component is Component.RDMA and rdma is None:
            yield Undecided(finding.device)
        elif finding.component is Component.NETDEV and netdev is None:
            # The stuck request holds the kernel's network lock, so the whole sensor fails from then on.
            yield finding


def firmware_error_totals(facts: Facts) -> Values:
    reporters = facts.readings.rdma.reporters if facts.readings.rdma else None
    return ((_key(facts, each), each.errors) for each in reporters or ())


def nic_health_error(facts: Facts, history: RuleHistory) -> Verdicts:
    rdma = facts.readings.rdma
    if rdma is None or rdma.reporters is None:
        yield Undecided()
        return
    yield from map(Undecided, rdma.stalled)
    for each in rdma.reporters:
        device, name = key = _key(facts, each)
        # The state alone proves nothing: `fw` never leaves it, and `fw_fatal` can keep it through a reload.
        works = any(port.up for port in rdma.ports if port.pci_address == each.pci_address)
        if each.name == "fw_fatal" and not each.healthy and not works:
            evidence = f"devlink's reporter {name} is in error"
            yield causes.NIC_HEALTH_ERROR.found(evidence, device, severity=Severity.CRITICAL)
        elif increase := increase_of(history, key):
            evidence = (
                f"the error count of devlink's reporter {name} has risen by {increase:.0f} within an hour"
            )
            yield causes.NIC_HEALTH_ERROR.found(evidence, device)


def _key(facts: Facts, reporter: HealthReporter) -> Key:
    address = reporter.pci_address
    return device_names(facts.parts).get(address, address), f"{reporter.name} of pci/{address}"
