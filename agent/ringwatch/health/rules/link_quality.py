"""The rules on links that are up, but damage, pause or drop traffic.

Only the physical layer's error counters count. Timeouts, resends and failed requests also rise when a peer
dies, when a job is killed, and when this agent probes a broken node.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ringwatch.health.rule import Facts, Findings, Key, RuleHistory, Undecided, Values, rule
from ringwatch.health.rules.link_state import drop_counters
from ringwatch.health.rules.links import Link, Links
from ringwatch.model.catalogue import network as causes
from ringwatch.model.findings import Finding
from ringwatch.model.network import MICROSECONDS, PAUSE_CLASSES, PRIORITIES, Interface, RdmaPort
from ringwatch.model.text import first_few

ERROR_WINDOW = 900

# The most that a healthy link has in a window.
STRAY_ERRORS = 30  # 120 an hour
STRAY_BITS = 360  # one in 1e12 at 400 Gb/s
INFINIBAND_LIMITS = {
    "symbol_error": STRAY_ERRORS,
    "port_rcv_errors": STRAY_ERRORS,
    "link_error_recovery": 2,
    # Each of these counts the times that the card's own threshold was exceeded.
    "local_link_integrity_errors": 0,
    "excessive_buffer_overrun_errors": 0,
}


class ErrorCounter(NamedTuple):
    name: str
    key: Key
    value: int | None
    limit: int


def _error_totals(facts: Facts) -> Values:
    for link in Links(facts).cables():
        yield from ((each.key, each.value) for each in error_counters(link))
        yield from _training_counters(link)


@rule(causes.PORT_ERRORS, counters=_error_totals, window=ERROR_WINDOW)
def port_errors(facts: Facts, history: RuleHistory) -> Findings:
    links = Links(facts)
    yield from links.unread()
    for link in links.cables():
        # Errors come in a burst as a link drops or trains, and those are other findings.
        if link.up is False or any(history.increase_of(key) for key, _ in _training_counters(link)):
            continue
        increases = ((each, history.increase_of(each.key)) for each in error_counters(link))
        if risen := {each.name: increase for each, increase in increases if increase > each.limit}:
            yield link.found(causes.PORT_ERRORS, _has_raised(risen))
        elif _has_lost_counter(link, history):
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


def _has_raised(increases: dict[str, float]) -> str:
    amounts = ", ".join(f"{name} by {increase:.0f}" for name, increase in increases.items())
    return f"has raised {amounts} within {ERROR_WINDOW // 60} minutes"


def _training_counters(link: Link) -> Values:
    yield from drop_counters(link)
    yield link.key("up"), link.up  # it rises as the link comes up


def _has_lost_counter(link: Link, history: RuleHistory) -> bool:
    """Return whether a counter that the previous finding names is now saturated or unreadable."""
    if not (finding := history.previous.get(link.place)):
        return False
    stopped = link.port.saturated_counters if link.port else ()
    named = (each for each in error_counters(link) if each.name in finding.evidence)
    return any(each.value is None or each.name in stopped for each in named)


PAUSE_WINDOW = 120
MAX_PAUSED_SHARE = 0.5
TRICKLE_BYTES_PER_SECOND = 10e6  # under a thousandth of a 100 Gb/s link
STORMS = "tx_pause_storm_error_events"
STOPPED_BY_SWITCH = (
    "The switch is stopping this port, so the cause lies in the fabric and not in this node. Look for "
    "another node that sends the pauses, and at the switch's PFC watchdog."
)


def _pause_totals(facts: Facts) -> Values:
    for link in Links(facts).cables():
        if STORMS in link.ethtool:
            yield link.interface_key(STORMS), link.ethtool[STORMS]
        for _, pause, traffic in _pausable(link):
            yield link.interface_key(pause), link.ethtool[pause]
            yield link.interface_key(traffic), link.ethtool.get(traffic)


@rule(causes.PFC_STORM, counters=_pause_totals, window=PAUSE_WINDOW, collector="netdev")
def pfc_storm(facts: Facts, history: RuleHistory) -> Findings:
    """Report a port that pause frames have brought to a standstill."""
    links = Links(facts)
    yield from links.unread()
    for link in links.cables():
        if not link.ethtool:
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
    """Yield each class that can be paused, with the names of its pause time and traffic statistics."""
    for name, traffic in PAUSE_CLASSES.items() if link.ethtool else ():
        for way, other_way in (("rx", "tx"), ("tx", "rx")):
            if (pause := f"{way}_{name}_pause_duration") in link.ethtool:
                yield name, pause, f"{other_way}_{traffic}"


MAX_NAMED = 3


@rule(causes.PFC_MISMATCH)
def pfc_mismatch(facts: Facts, _history: RuleHistory) -> Findings:
    """Report RoCE traffic in a priority without PFC: once for the node, whose cards are set up alike."""
    if facts.readings.rdma is None or facts.readings.netdev is None:
        yield Undecided()
    links = Links(facts)
    rails = {(rail.device, rail.port) for rail in facts.rails}
    mismatches = [
        mismatch
        for link in links.port_links()
        if link.port
        and link.port.link_layer == "Ethernet"
        and link.up
        and (link.device, link.port.port) in rails
        for card in links.cards_of(link)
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


def _discard_totals(facts: Facts) -> Values:
    for link in Links(facts).cables():
        yield from ((key, value) for _, key, value in _discards(link))
        if link.interface:
            yield link.interface_key(STORMS), link.ethtool.get(STORMS)


@rule(causes.LOSSLESS_DISCARDS, counters=_discard_totals, window=ERROR_WINDOW, collector="netdev")
def lossless_discards(facts: Facts, history: RuleHistory) -> Findings:
    links = Links(facts)
    yield from links.unread()
    for link in links.cables():
        if not link.ethtool:
            yield Undecided(link.place)
        # A card that has given up pausing drops packets by design.
        elif not history.increase_of(link.interface_key(STORMS)):
            increases = ((name, history.increase_of(key)) for name, key, _ in _discards(link))
            if risen := {name: increase for name, increase in increases if increase > STRAY_ERRORS}:
                yield link.found(causes.LOSSLESS_DISCARDS, _has_raised(risen))


def _discards(link: Link) -> Iterator[tuple[str, Key, int | None]]:
    for priority in PRIORITIES:
        if f"tx_prio{priority}_pause" in link.ethtool:  # mlx5 lists it only while PFC is on
            for name in (f"rx_prio{priority}_discards", f"rx_prio{priority}_buf_discard"):
                yield name, link.interface_key(name), link.ethtool.get(name)


ICRC_ERRORS = "rx_icrc_encapsulated"


def _icrc_totals(facts: Facts) -> Values:
    links = Links(facts)
    for link in links.port_links():
        if link.port and link.port.link_layer == "Ethernet" and ICRC_ERRORS in link.port.hw_counters:
            yield link.key(ICRC_ERRORS), link.port.hw_counters[ICRC_ERRORS]
            yield from _cable_errors(links, link)


@rule(causes.ROCE_ICRC_ERRORS, counters=_icrc_totals, window=ERROR_WINDOW)
def roce_icrc_errors(facts: Facts, history: RuleHistory) -> Findings:
    links = Links(facts)
    yield from links.unread()
    for link in links.port_links():
        increase = history.increase_of(link.key(ICRC_ERRORS))
        # Damage on the port's own cable is reported as `port_errors`.
        cable_errors = (history.increase_of(key) for key, _ in _cable_errors(links, link))
        if increase > STRAY_ERRORS and not any(cable_errors):
            yield link.found(causes.ROCE_ICRC_ERRORS, _has_raised({ICRC_ERRORS: increase}))


def _cable_errors(links: Links, link: Link) -> Values:
    for card in links.cards_of(link):
        cable = Link(card.name, card.name, None, card)
        yield from ((each.key, each.value) for each in error_counters(cable))
        yield from drop_counters(cable)
