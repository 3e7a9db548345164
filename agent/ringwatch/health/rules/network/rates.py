"""Ports that have trained at a lower rate, as a cable with a bad lane makes them."""

from collections import Counter

from ringwatch.health.rule import Facts, Past, Undecided, Values, Verdicts
from ringwatch.health.rules.network.links import Link, Network
from ringwatch.model.catalogue import network as causes
from ringwatch.model.findings import Severity
from ringwatch.model.rdma import BYTES_PER_GIGABIT, RdmaPort


def rates(facts: Facts) -> Values:
    return ((link.key("rate"), _rate(port)) for link, port in _unbonded(Network(facts)))


def port_slow(facts: Facts, past: Past) -> Verdicts:
    network = Network(facts)
    yield from network.unread_ports()
    ports = _unbonded(network)
    for link, port in ports:
        key, rate = link.key("rate"), _rate(port)
        if rate is None:
            if port.up is not False:
                yield Undecided(link.place)
        elif rate < (best := past.peaks.get(key, rate)):
            yield link.found(causes.PORT_SLOW, f"runs at {_gigabits(rate)}, but has run at {_gigabits(best)}")
        elif key not in past.dismissed:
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


def _unbonded(network: Network) -> list[tuple[Link, RdmaPort]]:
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
