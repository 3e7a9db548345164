"""The rules that find a cable in the wrong switch port, by the cabling file or by the leaf's other cards."""

from collections import Counter
from collections.abc import Iterator

from ringwatch.health.rule import Facts, Findings, RuleHistory, Undecided, rule
from ringwatch.model.catalogue import drift as causes
from ringwatch.model.findings import Component, Finding, place_of
from ringwatch.model.node import NodeConfig, RailConfig, Switch
from ringwatch.model.snapshot import RailStatus
from ringwatch.model.text import counted, rail_and_device
from ringwatch.topology.cabling import Comparison, far_end, is_same_switch, names_match

MIN_CARDS, SHARE = 3, 0.75  # of the leaf's other cards


@rule(causes.MISCABLED)
def miscabled(facts: Facts, history: RuleHistory) -> Findings:
    trusted = () if _names_differ(facts) else facts.cables
    for each in trusted:
        if all(seen.silent for seen in each.seen):
            yield Undecided(place_of(each.nic.device, each.nic.port))
        elif not each.agrees:
            yield _found(_difference(each), each.nic.device, each.nic.port)
    if facts.config.rails is None:
        yield Undecided()
        return
    listed = {name for each in trusted for name in (each.nic.device, each.nic.netdev)}
    for rail in facts.rails:
        # A cable that the file lists is judged by the file alone.
        if rail.name in facts.config.rails and rail.device not in listed:
            yield from _compare_with_leaf(facts, rail, facts.config.rails[rail.name], history)


@rule(causes.CABLING_FILE_DIFFERS)
def cabling_file_differs(facts: Facts, _history: RuleHistory) -> Findings:
    if _names_differ(facts):
        differing = [each for each in facts.cables if not each.agrees]
        count = f"{len(differing)} of {counted(len(facts.cables), 'cable')}"
        yield causes.CABLING_FILE_DIFFERS.found(f"{count} differ: {_difference(differing[0])}")


def _names_differ(facts: Facts) -> bool:
    """Whether the file names the switches in another way, so that a mismatch does not show a wrong cable."""
    if names_match(facts.cables) is not False:
        return False
    votes = [
        peer.cabling_names_match for peer in facts.peers.values() if peer.cabling_names_match is not None
    ]
    if votes:
        return 2 * sum(votes) <= len(votes)
    # One cable, in another port of the right switch, is too little to doubt the file.
    only, *others = facts.cables
    return bool(others) or not any(is_same_switch(only.listed.switch, seen) for seen in only.seen)


def _difference(cable: Comparison) -> str:
    seen = " and ".join(f"{each.switch_name} port {each.switch_port}" for each in cable.seen)
    return f"{cable.nic.device} is plugged into {seen}, but the cabling file says {far_end(cable.listed)}"


def _found(evidence: str, device: str, port: int | None) -> Finding:
    return causes.MISCABLED.found(evidence, device, port=port, component=None if port else Component.NETDEV)


def _compare_with_leaf(facts: Facts, rail: RailStatus, own: RailConfig, history: RuleHistory) -> Findings:
    """Report a card on a leaf that serves another rail. A leaf that mixes rails has no such rail."""
    place = place_of(rail.device, rail.port)
    previous, name = history.previous.get(place), own.switch.name if own.switch else rail.domain
    # A finding stays while the switch is silent, or its other cards have yet to be met again.
    kept = [Undecided(place)] if previous and (not name or f"into {name}," in previous.evidence) else []
    if own.switch is None:
        yield from kept if name or not own.up else ()
        return
    # Another model of server may number its cards in another way.
    peers = [
        peer
        for peer in facts.leaf_peers.values()
        if peer.product == facts.config.product
        and any(each.position == own.position for each in (peer.rails or {}).values())
    ]
    cards = [
        card for node in (facts.config, *peers) for card in _cards_on(own.switch, node) if card is not own
    ]
    if len(cards) < MIN_CARDS:
        yield from kept
        return
    ((usual, count),) = Counter(card.position for card in cards).most_common(1)
    # The peers met so far may be a biased sample. So also count the mates that the rings know on this rail.
    alike = sum(card.position == own.position for card in cards)
    total = len(cards) + max(facts.leaf_mates.get(rail.name, 0) - alike, 0)
    if usual != own.position and count >= max(MIN_CARDS, SHARE * total):
        right = (each for each in facts.rails if _position(facts.config, each.name) == usual)
        other = next((rail_and_device(each.name, each.device) for each in right), usual)
        yield _found(
            f"{rail_and_device(rail.name, rail.device)} is plugged into {own.switch.name}, where {count} of "
            f"the {total} other cards known are of {other}",
            rail.device,
            rail.port,
        )


def _cards_on(switch: Switch, node: NodeConfig) -> Iterator[RailConfig]:
    for card in (node.rails or {}).values():
        if card.switch and not set(switch.ids).isdisjoint(card.switch.ids):
            yield card


def _position(node: NodeConfig, rail: str) -> str:
    return (node.rails or {}).get(rail, RailConfig()).position
