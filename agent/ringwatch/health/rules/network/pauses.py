"""Ports that pause frames have brought to a standstill."""

from collections.abc import Iterator

from ringwatch.health.rule import Facts, Past, Undecided, Values, Verdicts
from ringwatch.health.rules.network.links import Link, Network
from ringwatch.model.catalogue import network as causes
from ringwatch.model.ethtool import MICROSECONDS, PAUSE_CLASSES
from ringwatch.model.findings import Finding

WINDOW = 120
MOST_PAUSED_SHARE = 0.5
TRICKLE_BYTES_PER_SECOND = 10e6  # under a thousandth of a 100 Gb/s link

STORMS = "tx_pause_storm_error_events"
STOPPED_BY_SWITCH = (
    "The switch is stopping this port, so the cause lies in the fabric and not in this node. Look for "
    "another node that sends the pauses, and at the switch's PFC watchdog."
)


def counters(facts: Facts) -> Values:
    for link in Network(facts).cables():
        statistics = link.interface.ethtool if link.interface else {}
        if STORMS in statistics:
            yield link.interface_key(STORMS), statistics[STORMS]
        for _, pause, traffic in _pausable(link):
            yield link.interface_key(pause), statistics[pause]
            yield link.interface_key(traffic), statistics.get(traffic)


def pfc_storm(facts: Facts, past: Past) -> Verdicts:
    network = Network(facts)
    yield from network.unread()
    for link in network.cables():
        if not (link.interface and link.interface.ethtool):
            yield Undecided(link.place)
        elif (storms := past.rises.get(link.interface_key(STORMS))) and storms.amount:
            yield link.found(causes.PFC_STORM, f"has paused its switch until it gave up ({STORMS} rose)")
        else:
            yield from _standstills(link, past)


def _standstills(link: Link, past: Past) -> Iterator[Finding]:
    for name, pause, traffic in _pausable(link):
        paused, moved = (past.rises.get(link.interface_key(each)) for each in (pause, traffic))
        if not paused or not moved:
            continue
        share = paused.amount / MICROSECONDS / max(paused.seconds, WINDOW)
        if share > MOST_PAUSED_SHARE and moved.amount / moved.seconds < TRICKLE_BYTES_PER_SECOND:
            by_switch = pause.startswith("rx")
            yield link.found(
                causes.PFC_STORM,
                f"{'was paused by' if by_switch else 'has paused'} its switch for {min(share, 1):.0%} of the "
                f"last {WINDOW} s ({name}), with next to no traffic",
                fix=STOPPED_BY_SWITCH if by_switch else "",
            )


def _pausable(link: Link) -> Iterator[tuple[str, str, str]]:
    """Each class that has pauses on, with the statistics of its time paused and of the traffic held up."""
    statistics = link.interface.ethtool if link.interface else {}
    for name, traffic in PAUSE_CLASSES.items() if statistics else ():
        for way, other_way in (("rx", "tx"), ("tx", "rx")):
            if (pause := f"{way}_{name}_pause_duration") in statistics:
                yield name, pause, f"{other_way}_{traffic}"
