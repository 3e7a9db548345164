"""Whether RoCE traffic travels in a lossless priority, and arrives whole."""

from collections.abc import Iterator

from ringwatch.health.rule import Facts, Key, Past, Undecided, Values, Verdicts
from ringwatch.health.rules.network.errors import STRAY_ERRORS, WINDOW, error_counters, rise_of
from ringwatch.health.rules.network.flapping import drop_counters
from ringwatch.health.rules.network.links import Link, Network
from ringwatch.health.rules.network.pauses import STORMS
from ringwatch.model.catalogue import network as causes
from ringwatch.model.ethtool import PRIORITIES
from ringwatch.model.netdev import Interface
from ringwatch.model.rdma import RdmaPort
from ringwatch.model.wording import first_few

ICRC_ERRORS = "rx_icrc_encapsulated"
MOST_NAMED = 3


def pfc_mismatch(facts: Facts, past: Past) -> Verdicts:
    """One finding for the node, since all its cards are set up alike."""
    if facts.readings.rdma is None or facts.readings.netdev is None:
        yield Undecided()
    network = Network(facts)
    rails = {(rail.device, rail.port) for rail in facts.rails}
    mismatches = [
        mismatch
        for link in network.port_links()
        if link.port
        and link.port.link_layer == "Ethernet"
        and link.up
        and (link.device, link.port.port) in rails
        for card in network.cards_of(link)
        if (mismatch := _mismatch(link.port, card))
    ]
    if mismatches:
        yield causes.PFC_MISMATCH.found(first_few(mismatches, MOST_NAMED, sentences=True))


def _mismatch(port: RdmaPort, card: Interface) -> str:
    if not (qos := card.qos) or not qos.pfc:
        return ""
    priority = qos.priority_of(port.traffic_class, port.service_level)
    if priority is None or priority in qos.pfc:
        return ""
    chooser = (
        f"traffic class {port.traffic_class}"
        if qos.trust == "dscp"
        else f"service level {port.service_level}"
    )
    lossless = ", ".join(map(str, qos.pfc))
    sorting = f"trusts {qos.trust.upper()} and puts {chooser} in priority {priority}"
    return f"{card.name} {sorting}, but has PFC on {lossless}"


def discard_counters(facts: Facts) -> Values:
    for link in Network(facts).cables():
        yield from ((key, value) for _, key, value in _discards(link))
        if link.interface:
            yield link.interface_key(STORMS), link.interface.ethtool.get(STORMS)


def lossless_discards(facts: Facts, past: Past) -> Verdicts:
    network = Network(facts)
    yield from network.unread()
    for link in network.cables():
        if not (link.interface and link.interface.ethtool):
            yield Undecided(link.place)
        elif not rise_of(past, link.interface_key(STORMS)):  # A card that gives up pausing drops by design.
            rises = ((name, rise_of(past, key)) for name, key, _ in _discards(link))
            if amounts := ", ".join(f"{name} by {rise:.0f}" for name, rise in rises if rise > STRAY_ERRORS):
                yield link.found(
                    causes.LOSSLESS_DISCARDS, f"has raised {amounts} within {WINDOW // 60} minutes"
                )


def _discards(link: Link) -> Iterator[tuple[str, Key, int | None]]:
    statistics = link.interface.ethtool if link.interface else {}
    for priority in PRIORITIES:
        if f"tx_prio{priority}_pause" in statistics:  # mlx5 lists it only while PFC is on
            for name in (f"rx_prio{priority}_discards", f"rx_prio{priority}_buf_discard"):
                yield name, link.interface_key(name), statistics.get(name)


def icrc_counters(facts: Facts) -> Values:
    network = Network(facts)
    for link in network.port_links():
        if link.port and link.port.link_layer == "Ethernet" and ICRC_ERRORS in link.port.hw_counters:
            yield link.key(ICRC_ERRORS), link.port.hw_counters[ICRC_ERRORS]
            yield from _own_troubles(network, link)


def roce_icrc_errors(facts: Facts, past: Past) -> Verdicts:
    network = Network(facts)
    yield from network.unread()
    for link in network.port_links():
        rise = rise_of(past, link.key(ICRC_ERRORS))
        # What the port's own cable damages is `port_errors`.
        if rise > STRAY_ERRORS and sum(rise_of(past, key) for key, _ in _own_troubles(network, link)) == 0:
            yield link.found(
                causes.ROCE_ICRC_ERRORS,
                f"has raised {ICRC_ERRORS} by {rise:.0f} within {WINDOW // 60} minutes",
            )


def _own_troubles(network: Network, link: Link) -> Values:
    for card in network.cards_of(link):
        cable = Link(card.name, card.name, None, card)
        yield from ((each.key, each.value) for each in error_counters(cable))
        yield from drop_counters(cable)
