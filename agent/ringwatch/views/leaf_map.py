"""The map on the cluster's page: a column for each rail, and in it each leaf with its ports and uplinks."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ringwatch.api.messages import CabledPort, FabricReply
from ringwatch.fleet.poll import Node
from ringwatch.model.fabric import Uplink
from ringwatch.model.findings import Level
from ringwatch.model.text import natural_key
from ringwatch.views.fabric import LEVELS, MANAGEMENT, LeafSummary, leaves_of
from ringwatch.views.rows import rank, worst

T = TypeVar("T")

# These limits keep the page small, whatever the cluster's size. The worst are always shown.
MAX_DRAWN_PORTS, MAX_DRAWN_LEAVES = 1200, 80  # beyond either, most leaves are one square each
MAX_RAILS, MAX_SQUARES, MAX_PORTS, MAX_UPLINKS, WORST_DRAWN = 24, 256, 64, 32, 2


class Tile(NamedTuple):
    """One leaf on one rail."""

    switch: str  # empty if the leaf is not known
    level: Level
    ports: Sequence[CabledPort]  # each `node` is a key of the page's nodes
    uplinks: Sequence[Uplink]
    limit: str  # why its uplinks are not tested one by one
    is_untested: bool


class RailColumn(NamedTuple):
    name: str
    level: Level
    leaves: int
    squares: Sequence[Tile]  # empty if every leaf is drawn
    drawn: Sequence[Tile]


def worst_few(items: Sequence[T], most: int, level: Callable[[T], Level]) -> list[T]:
    """Return at most that many, the worst ones, in their given order."""
    kept = sorted(range(len(items)), key=lambda index: rank(level(items[index])))[:most]
    return [items[index] for index in sorted(kept)]


def tiles_by_rail(nodes: Iterable[tuple[str, Node]]) -> dict[str, list[Tile]]:
    """Join the nodes' ports into leaves. Each node comes with its key."""
    tiles = defaultdict(list)
    for leaf in sorted(leaves_of(_parts(nodes)), key=lambda leaf: natural_key(leaf.switch)):
        for rail in leaf.rails:
            tiles[f"{leaf.group} {rail}".strip()].append(_tile(leaf, rail))
    return dict(sorted(tiles.items(), key=lambda each: (each[0] == MANAGEMENT, natural_key(each[0]))))


def _parts(nodes: Iterable[tuple[str, Node]]) -> Iterable[FabricReply]:
    """Yield each node's part of the map. A silent node keeps its ports, but their state is unknown."""
    for key, node in nodes:
        if not (report := node.report):
            continue
        ports = (
            report.ports if key == report.node else tuple(replace(each, node=key) for each in report.ports)
        )
        if not node.current:
            ports = tuple(replace(each, level=Level.UNKNOWN, causes=("silent",)) for each in ports)
        leaves = report.leaves if node.current else ()
        yield FabricReply(findings=(), node=key, group=report.group, ports=ports, leaves=leaves)


def _tile(leaf: LeafSummary, rail: str) -> Tile:
    ports = [port for port in leaf.ports if port.rail == rail]
    uplinks = {each.link: each for each in leaf.uplinks}
    uplinks |= {each.link: Uplink(each.link, each.kind) for each in leaf.faults}
    levels = [*(port.level for port in ports), *(LEVELS[each.state] for each in uplinks.values())]
    level = worst([*levels, Level.UNKNOWN if leaf.is_untested and leaf.switch else Level.OK])
    return Tile(leaf.switch, level, ports, list(uplinks.values()), leaf.limit, leaf.is_untested)


def rails_of(tiles: dict[str, list[Tile]], only: Collection[str] | None, leaf: str = "") -> list[RailColumn]:
    """Lay out the map. `only` narrows it to the leaves of those nodes, and `leaf` to the one of that name."""

    def is_wanted(tile: Tile) -> bool:
        if leaf:
            return tile.switch.casefold() == leaf
        return only is None or any(port.node in only for port in tile.ports)

    chosen = {rail: kept for rail, each in tiles.items() if (kept := list(filter(is_wanted, each)))}
    every = [tile for each in chosen.values() for tile in each]
    ports = sum(min(len(tile.ports), MAX_PORTS) for tile in every)
    is_small = ports <= MAX_DRAWN_PORTS and len(every) <= MAX_DRAWN_LEAVES
    rails = []
    for name, each in chosen.items():
        level = worst(tile.level for tile in each)
        if is_small or len(each) == 1:
            rails.append(RailColumn(name, level, len(each), (), each))
        else:
            bad = [tile for tile in each if tile.level in (Level.CRITICAL, Level.WARNING)]
            squares = worst_few(each, MAX_SQUARES, lambda tile: tile.level)
            drawn = worst_few(bad, WORST_DRAWN, lambda tile: tile.level)
            rails.append(RailColumn(name, level, len(each), squares, drawn))
    return rails


def shown_rails(rails: Sequence[RailColumn]) -> list[RailColumn]:
    return worst_few(rails, MAX_RAILS, lambda rail: rail.level)


def shown_ports(tile: Tile) -> list[CabledPort]:
    return worst_few(tile.ports, MAX_PORTS, lambda port: port.level)


def shown_uplinks(tile: Tile) -> list[tuple[Uplink, Level]]:
    return worst_few([(each, LEVELS[each.state]) for each in tile.uplinks], MAX_UPLINKS, lambda each: each[1])
