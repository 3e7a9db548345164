"""Ports and interfaces that carry no traffic. One that was never up may have no cable, and is left alone."""

from collections.abc import Iterable

from ringwatch.health.rule import Facts, Past, Undecided, Values, Verdicts
from ringwatch.health.rules.network.links import Link, Network
from ringwatch.model.catalogue import network as causes
from ringwatch.model.findings import Severity
from ringwatch.model.netdev import Interface
from ringwatch.model.rdma import RdmaPort


def ports_up(facts: Facts) -> Values:
    return _up(Network(facts).port_links())


def interfaces_up(facts: Facts) -> Values:
    return _up(Network(facts).interface_links())


def ib_port_down(facts: Facts, past: Past) -> Verdicts:
    network = Network(facts)
    yield from network.unread_ports()
    for link in network.port_links():
        if not (port := link.port) or not _was_up(link, past):
            continue
        if port.up is None or (link.training and not port.up) or _is_ahead_of_interface(port, link.interface):
            yield Undecided(link.place)
        elif not port.up and not _awaits_subnet_manager(port):
            switched_off = link.interface and not link.interface.enabled and port.link_layer == "Ethernet"
            why = f", as {port.netdev} is switched off" if switched_off else ""
            yield link.found(causes.IB_PORT_DOWN, f"was active, and is now {_states(port)}{why}")


def no_subnet_manager(facts: Facts, past: Past) -> Verdicts:
    network = Network(facts)
    yield from network.unread_ports()
    for link in network.port_links():
        if not (port := link.port) or port.up is None or link.training:
            yield Undecided(link.place)
        elif _awaits_subnet_manager(port):
            yield link.found(
                causes.NO_SUBNET_MANAGER,
                f"has a link, but stays {_states(port)}",
                severity=Severity.CRITICAL if _was_up(link, past) else None,
            )


def netdev_down(facts: Facts, past: Past) -> Verdicts:
    if facts.readings.netdev is None:
        yield Undecided()
    network = Network(facts)
    for link in network.interface_links():
        interface = link.interface
        if not interface or interface.up or not _was_up(link, past) or network.is_member(interface):
            continue
        if link.training:
            yield Undecided(link.place)
        else:
            state = "has no carrier" if interface.enabled else "is switched off"
            yield link.found(causes.NETDEV_DOWN, f"was up, and now {state}")


def _up(links: Iterable[Link]) -> Values:
    return ((link.key("up"), 1) for link in links if link.up)


def _was_up(link: Link, past: Past) -> bool:
    return link.key("up") in past.peaks


def _is_ahead_of_interface(port: RdmaPort, interface: Interface | None) -> bool:
    """A RoCE port goes down with its card's interface, whose next reading tells whether a pod took it."""
    if port.up or port.link_layer != "Ethernet" or interface is None:
        return False
    return interface.up and bool(port.pci_address) and interface.pci_address == port.pci_address


def _awaits_subnet_manager(port: RdmaPort) -> bool:
    return port.link_layer == "InfiniBand" and port.state in ("INIT", "ARMED")


def _states(port: RdmaPort) -> str:
    return f"{port.state} ({port.physical_state})" if port.physical_state else port.state
