"""Links that damage data.

Only the physical layer's counters count. Timeouts, resends and failed requests also rise when a peer
dies, when a job is killed, and when this agent probes a broken node.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ringwatch.health.rule import Facts, Key, Past, Undecided, Values, Verdicts
from ringwatch.health.rules.network.flapping import drop_counters
from ringwatch.health.rules.network.links import Link, Network
from ringwatch.model.catalogue import network as causes

WINDOW = 900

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


class ErrorCounter(NamedTuple):
    name: str
    key: Key
    value: int | None
    limit: int


def counters(facts: Facts) -> Values:
    for link in Network(facts).cables():
        yield from ((each.key, each.value) for each in error_counters(link))
        yield from _training_counters(link)


def port_errors(facts: Facts, past: Past) -> Verdicts:
    network = Network(facts)
    yield from network.unread()
    for link in network.cables():
        # Errors come in a burst as a link drops or trains, and those are other findings.
        if link.up is False or any(rise_of(past, key) for key, _ in _training_counters(link)):
            continue
        risen = [each for each in error_counters(link) if rise_of(past, each.key) > each.limit]
        if risen:
            amounts = ", ".join(f"{each.name} by {rise_of(past, each.key):.0f}" for each in risen)
            yield link.found(causes.PORT_ERRORS, f"has raised {amounts} within {WINDOW // 60} minutes")
        elif _has_gone_blind(link, past):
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


def _has_gone_blind(link: Link, past: Past) -> bool:
    """Whether a counter that the standing finding names has stopped at its ceiling, or cannot be read."""
    if not (finding := past.standing.get(link.place)):
        return False
    stopped = link.port.saturated_counters if link.port else ()
    named = (each for each in error_counters(link) if each.name in finding.evidence)
    return any(each.value is None or each.name in stopped for each in named)


def rise_of(past: Past, key: Key) -> float:
    return past.rises[key].amount if key in past.rises else 0
