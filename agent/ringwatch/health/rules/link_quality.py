"""Whether RoCE traffic travels in a lossless priority, and arrives whole."""

from collections.abc import Iterator
from typing import NamedTuple

from ringwatch.health.rule import Facts, Key, RuleHistory, Undecided, Values, Verdicts
from ringwatch.health.rules.link_state import drop_counters
from ringwatch.health.rules.links import Link, Links, increase_of
from ringwatch.model.catalogue import network as causes
from ringwatch.model.findings import Finding
from ringwatch.model.network import MICROSECONDS, PAUSE_CLASSES, PRIORITIES, Interface, RdmaPort
from ringwatch.model.text import first_few

ERROR_WINDOW = 900

# The most that a sound link has in a window.
STRAY_ERRORS = 30  # 120 an hour
STRAY_BITS = 360  # one in 1e12 at 400 Gb/s
INFINIBAND_LIMITS = {
    "symbol_error": STRAY_ERRORS,
    "port_rcv_errors": STRAY_ERRORS,
    "link_error_recovery": 2,
    # Each of these is a threshold that the card has seen passed.
    "local_link_integrity_errors": 0,
    "excessive_buffer_overrun_errors": 0,
}

PAUSE_WINDOW = 120
MAX_PAUSED_SHARE = 0.5
TRICKLE_BYTES_PER_SECOND = 10e6  # under a thousandth of a 100 Gb/s link

STORMS = "tx_pause_storm_error_events"
STOPPED_BY_SWITCH = (
    "The switch is stopping this port, so the cause lies in the fabric and not in this node. Look for "
    "another node that sends the pauses, and at the switch's PFC watchdog."
)

ICRC_ERRORS = "rx_icrc_encapsulated"
MAX_NAMED = 3


# MERGED: Links that damage data.
# MERGED:
# MERGED: Only the physical layer's counters count. Timeouts, resends and failed requests also rise when a peer
# MERGED: dies, when a job is killed, and when this agent probes a broken node.


class ErrorCounter(NamedTuple):
    name: str
    key: Key
    value: int | None
    limit: int


def error_totals(facts: Facts) -> Values:
    for link in Links(facts).cables():
        yield from ((each.key, each.value) for each in error_counters(link))
        yield from _training_counters(link)


def port_errors(facts: Facts, history: RuleHistory) -> Verdicts:
    network = Links(facts)
    yield from network.unread()
    for link in network.cables():
        # Errors come in a burst as a link drops or trains, and those are other findings.
        if link.up is False or any(increase_of(history, key) for key, _ in _training_counters(link)):
            continue
        risen = [each for each in error_counters(link) if increase_of(history, each.key) > each.limit]
        if risen:
            amounts = ", ".join(f"{each.name} by {increase_of(history, each.key):.0f}" for each in risen)
            yield link.found(causes.PORT_ERRORS, f"has raised {amounts} within {ERROR_WINDOW // 60} minutes")
        elif _has_gone_blind(link, history):
            yield Undecided(link.place)


def error_counters(link: Link) -> Iterator[ErrorCounter]:
    port, interface = link.port, link.interface
    if port and port.link_layer != "Ethernet":
        for name, limit in INFINIBAND_LIMITS.items():
            yield ErrorCounter(name, link.key(name), port.counters.get(name), limit)
    elif interface:
        yield ErrorCounter("CRC errors", link.interface_key("crc"), interface.crc_errors, STRAY_ERRORS)
        name = "rx_pcs_symbol_err_phy"
        yield ErrorCounter(name, link.interface_key(name), interface.ethtool.get(name), STRAY_BITS)


def _training_counters(link: Link) -> Values:
    yield from drop_counters(link)
    yield link.key("up"), link.up  # it rises as the link comes up


def _has_gone_blind(link: Link, history: RuleHistory) -> bool:
    """Whether a counter that the standing finding names has stopped at its ceiling, or cannot be read."""
    if not (finding := history.standing.get(link.place)):
        return False
    stopped = link.port.saturated_counters if link.port else ()
    named = (each for each in error_counters(link) if each.name in finding.evidence)
    return any(each.value is None or each.name in stopped for each in named)


# MERGED: Ports that pause frames have brought to a standstill.


def pause_totals(facts: Facts) -> Values:
    for link in Links(facts).cables():
        statistics = link.interface.ethtool if link.interface else {}
        if STORMS in statistics:
            yield link.interface_key(STORMS), statistics[STORMS]
        for _, pause, traffic in _pausable(link):
            yield link.interface_key(pause), statistics[pause]
            yield link.interface_key(traffic), statistics.get(traffic)


def pfc_storm(facts: Facts, history: RuleHistory) -> Verdicts:
    network = Links(facts)
    yield from network.unread()
    for link in network.cables():
        if not (link.interface and link.interface.ethtool):
            yield Undecided(link.place)
        elif (storms := history.increases.get(link.interface_key(STORMS))) and storms.amount:
            yield link.found(causes.PFC_STORM, f"has paused its switch until it gave up ({STORMS} rose)")
        else:
            yield from _standstills(link, history)


def _standstills(link: Link, history: RuleHistory) -> Iterator[Finding]:
    for name, pause, traffic in _pausable(link):
        paused, moved = (history.increases.get(link.interface_key(each)) for each in (pause, traffic))
        if not paused or not moved:
            continue
        share = paused.amount / MICROSECONDS / max(paused.seconds, PAUSE_WINDOW)
        if share > MAX_PAUSED_SHARE and moved.amount / moved.seconds < TRICKLE_BYTES_PER_SECOND:
            by_switch = pause.startswith("rx")
            yield link.found(
                causes.PFC_STORM,
                f"{'was paused by' if by_switch else 'has paused'} its switch for {min(share, 1):.0%} of the "
                f"last {PAUSE_WINDOW} s ({name}), with next to no traffic",
                fix=STOPPED_BY_SWITCH if by_switch else "",
            )


def _pausable(link: Link) -> Iterator[tuple[str, str, str]]:
    """Each class that has pauses on, with the statistics of its time paused and of the traffic held up."""
    statistics = link.interface.ethtool if link.interface else {}
    for name, traffic in PAUSE_CLASSES.items() if statistics else ():
        for way, other_way in (("rx", "tx"), ("tx", "rx")):
            if (pause := f"{way}_{name}_pause_duration") in statistics:
                yield name, pause, f"{other_way}_{traffic}"


def pfc_mismatch(facts: Facts, history: RuleHistory) -> Verdicts:
    """One finding for the node, since all its cards are set up alike."""
    if facts.readings.rdma is None or facts.readings.netdev is None:
        yield Undecided()
    network = Links(facts)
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
        yield causes.PFC_MISMATCH.found(first_few(mismatches, MAX_NAMED, sentences=True))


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
    for link in Links(facts).cables():
        yield from ((key, value) for _, key, value in _discards(link))
        if link.interface:
            yield link.interface_key(STORMS), link.interface.ethtool.get(STORMS)


def lossless_discards(facts: Facts, history: RuleHistory) -> Verdicts:
    network = Links(facts)
    yield from network.unread()
    for link in network.cables():
        if not (link.interface and link.interface.ethtool):
            yield Undecided(link.place)
        elif not increase_of(
            history, link.interface_key(STORMS)
        ):  # A card that gives up pausing drops by design.
            increases = ((name, increase_of(history, key)) for name, key, _ in _discards(link))
            if amounts := ", ".join(
                f"{name} by {increase:.0f}" for name, increase in increases if increase > STRAY_ERRORS
            ):
                yield link.found(
                    causes.LOSSLESS_DISCARDS, f"has raised {amounts} within {ERROR_WINDOW // 60} minutes"
                )


def _discards(link: Link) -> Iterator[tuple[str, Key, int | None]]:
    statistics = link.interface.ethtool if link.interface else {}
    for priority in PRIORITIES:
        if f"tx_prio{priority}_pause" in statistics:  # mlx5 lists it only while PFC is on
            for name in (f"rx_prio{priority}_discards", f"rx_prio{priority}_buf_discard"):
                yield name, link.interface_key(name), statistics.get(name)


def icrc_counters(facts: Facts) -> Values:
    network = Links(facts)
    for link in network.port_links():
        if link.port and link.port.link_layer == "Ethernet" and ICRC_ERRORS in link.port.hw_counters:
            yield link.key(ICRC_ERRORS), link.port.hw_counters[ICRC_ERRORS]
            yield from _own_troubles(network, link)


def roce_icrc_errors(facts: Facts, history: RuleHistory) -> Verdicts:
    network = Links(facts)
    yield from network.unread()
    for link in network.port_links():
        increase = increase_of(history, link.key(ICRC_ERRORS))
        # What the port's own cable damages is `port_errors`.
        if (
            increase > STRAY_ERRORS
            and sum(increase_of(history, key) for key, _ in _own_troubles(network, link)) == 0
        ):
            yield link.found(
                causes.ROCE_ICRC_ERRORS,
                f"has raised {ICRC_ERRORS} by {increase:.0f} within {ERROR_WINDOW // 60} minutes",
            )


def _own_troubles(network: Links, link: Link) -> Values:
    for card in network.cards_of(link):
        cable = Link(card.name, card.name, None, card)
        yield from ((each.key, each.value) for each in error_counters(cable))
        yield from drop_counters(cable)
