"""Rails that are down, missing or set up unlike the peers'."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from ringwatch.health.rule import Facts, Past, Undecided, Verdicts
from ringwatch.health.rules.drift.norms import device_of, norm, on_rail, port_of, same_kind
from ringwatch.model.catalogue import drift as causes
from ringwatch.model.findings import Component, Finding
from ringwatch.model.traits import RailTraits, Traits
from ringwatch.model.wording import first_few

SPLIT, SPLIT_STANDS = 0.5, 0.25  # shares of the nodes, this one included
RAILS_SHOWN = 2


def rail_differs(facts: Facts, _past: Past) -> Verdicts:
    mine, expected = facts.traits.rails, facts.expect.rails
    if mine is None or (expected is None and not facts.peers) or _is_a_rail_training(facts):
        yield Undecided()
        return
    peers = [peer for peer in same_kind(facts) if peer.rails is not None]
    usual = norm((len(_working(peer.rails or {})) for peer in peers), expected)
    # Counts come first, since rails that are named after a leaf's subnets differ between sound nodes.
    up = _count_working(facts, mine)
    if usual and up < usual.value:
        summary = f"{up} of this node's rails are up, but {usual.source} {usual.value}"
        named = list(_missing(facts, mine, peers))
        yield from named if len(named) == usual.value - up else [causes.RAIL_DIFFERS.found(summary)]


def rail_split(facts: Facts, past: Past) -> Verdicts:
    mine = facts.traits.rails
    if mine is None or not facts.peers:
        yield Undecided()
        return
    peers = [peer.rails for peer in same_kind(facts) if peer.rails and _says_where(peer.rails)]
    # The sample's luck must not make the finding come and go.
    least = (len(peers) + 1) * (SPLIT_STANDS if past.standing else SPLIT)
    told = []
    for rail, own in mine.items():
        apart = list(filter(None, (_difference(rail, mine, theirs) for theirs in peers)))
        if own.up and not own.extra and len(apart) >= least:
            where = f"{rail} ({device_of(facts, rail)})"
            told.append(f"on rail {where}, {len(apart)} of {len(peers)} like peers {statistics.mode(apart)}")
    if told:
        yield causes.RAIL_SPLIT.found(first_few(told, RAILS_SHOWN, sentences=True))


def qos_differs(facts: Facts, _past: Past) -> Verdicts:
    if facts.traits.rails is None or not facts.peers:
        yield Undecided()
        return
    peers = same_kind(facts)
    for rail, own in facts.traits.rails.items():
        usual = norm(each.qos for each in on_rail(peers, rail))
        if usual and own.qos not in ("", usual.value):
            evidence = f"rail {rail} has {own.qos}, but {usual.source} {usual.value}"
            yield causes.QOS_DIFFERS.found(evidence, device_of(facts, rail), port=port_of(facts, rail))


def mtu_differs(facts: Facts, _past: Past) -> Verdicts:
    mine, expected = facts.traits.rails, facts.expect.mtu
    if mine is None or (expected is None and not facts.peers):
        yield Undecided()
        return
    peers = same_kind(facts)
    management = {rail.name for rail in facts.rails if rail.matched_by == "management" and len(mine) > 1}
    for rail, own in mine.items():
        usual = norm((each.mtu for each in on_rail(peers, rail)), None if rail in management else expected)
        if usual and own.mtu not in (None, usual.value):
            yield causes.MTU_DIFFERS.found(
                f"the MTU on rail {rail} is {own.mtu}, but {usual.source} {usual.value}",
                device_of(facts, rail),
                port=port_of(facts, rail),
            )


def _says_where(rails: Mapping[str, RailTraits]) -> bool:
    """During an upgrade, older agents name their rails by other rules."""
    return any(each.position for each in rails.values())


def _difference(rail: str, mine: Mapping[str, RailTraits], theirs: Mapping[str, RailTraits]) -> str:
    """Why a peer cannot share a ring on the rail. One that only has a card fewer is no such peer."""
    if same := theirs.get(rail):
        there, here = (each.fabric or "the default network" for each in (same, mine[rail]))
        return f"have ({there}) where this node has ({here})" if same.up and there != here else ""
    others = sorted(_working(theirs) - mine.keys())
    return f"have {first_few(others, RAILS_SHOWN)} instead" if others else ""


def _is_a_rail_training(facts: Facts) -> bool:
    ports = facts.readings.rdma.ports if facts.readings.rdma else ()
    training = {(port.device, port.port) for port in ports if port.training}
    return any((rail.device, rail.port) in training for rail in facts.rails)


def _working(rails: Mapping[str, RailTraits]) -> set[str]:
    """A card that a pod has taken gets the benefit of the doubt."""
    return {name for name, rail in rails.items() if rail.up is not False and not rail.extra}


def _count_working(facts: Facts, mine: Mapping[str, RailTraits]) -> int:
    """With the cards that pods took before this agent could make rails of them."""
    railed = {rail.pci_address for rail in mine.values()}
    lent = facts.readings.pci.cards_in_pods if facts.readings.pci else frozenset()
    return len(_working(mine)) + len(lent - railed)


def _missing(facts: Facts, mine: Mapping[str, RailTraits], peers: Sequence[Traits]) -> Iterator[Finding]:
    usual = {
        rail: found.source
        for rail in sorted({rail for peer in peers for rail in peer.rails or ()})
        if (found := norm(rail in _working(peer.rails or {}) for peer in peers)) and found.value
    }
    addresses = {
        rail: place.value
        for rail in usual
        if (place := norm(each.pci_address for each in on_rail(peers, rail)))
    }
    by_name = usual.keys() - _working(mine)
    # Rails that are named by rank shift when a card is missing. Its address then tells which it was.
    here = {mine[rail].pci_address for rail in _working(mine)}
    by_address = {rail for rail, address in addresses.items() if address not in here}
    for rail in sorted(by_address if len(by_address) == len(by_name) else by_name):
        address = addresses.get(rail, "")
        at_address = (nic.device for nic in facts.nics if address and nic.pci_address == address and nic.port)
        device = next(at_address, "") or (device_of(facts, rail) if rail in by_name else "")
        ports = [nic.port for nic in facts.nics if nic.device == device]
        port = port_of(facts, rail) or (ports[0] if len(ports) == 1 else None)
        state = f"{device} is not up here" if device else "it is missing here"
        is_rdma = any(each.model for each in on_rail(peers, rail))
        yield causes.RAIL_DIFFERS.found(
            f"{usual[rail]} rail {rail} up{f', at PCI {address}' if address else ''}, but {state}",
            device,
            port=port,
            component=None if is_rdma else Component.NETDEV,
        )
