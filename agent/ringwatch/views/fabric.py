"""The map of the fabric: each node's part of it, and those parts joined into leaves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from ringwatch.api.messages import CabledPort, FabricReply
from ringwatch.model.catalogue import fabric
from ringwatch.model.fabric import FabricFault, FabricScope, LeafStatus, Limit, Uplink, UplinkState
from ringwatch.model.findings import Finding, Level
from ringwatch.model.snapshot import RailStatus, Snapshot, State
from ringwatch.model.text import natural_key
from ringwatch.views.rows import rank, worst

OF_SWITCHES = {fabric.UPLINK_FAULT.name, fabric.SPINE_FAULT.name, fabric.UDP_BLOCKED.name}
LEVELS = {
    UplinkState.DOWN: Level.CRITICAL,
    UplinkState.LOSSY: Level.WARNING,
    UplinkState.UNTESTED: Level.UNKNOWN,
    UplinkState.OK: Level.OK,
}
NO_LEAF = (
    "Their leaf is not known, so no uplink is tested. Turn on LLDP on Ethernet switches, or set `domain`. "
    "On InfiniBand, the agents' logs say why"
)
MANAGEMENT = "management"
NO_TESTER = "no node that answered tests this leaf's uplinks yet"


def fabric_reply(snapshot: Snapshot) -> FabricReply:
    """Return this node's part of the map."""
    rails = {finding: snapshot.rails_of(finding) for finding in snapshot.findings}
    return FabricReply(
        node=snapshot.node,
        group=snapshot.group,
        ports=tuple(
            _port(rail, snapshot, [finding for finding, on in rails.items() if rail.name in on])
            for rail in snapshot.rails
        ),
        leaves=snapshot.leaves,
        findings=tuple(finding for finding, on in rails.items() if on or finding.cause in OF_SWITCHES),
    )


def _port(rail: RailStatus, snapshot: Snapshot, findings: Sequence[Finding]) -> CabledPort:
    ends = (*snapshot.neighbors, *snapshot.cables)
    own = (each for each in ends if each.device == rail.device and each.port in (None, rail.port))
    has_passed = any(lane.rail == rail.name and lane.state is State.OK for lane in snapshot.lanes)
    level = worst([Level.OK if has_passed else Level.UNKNOWN, *(Level(each.severity) for each in findings)])
    return CabledPort(
        node=snapshot.node,
        rail=rail.name,
        device=rail.device,
        switch=rail.domain,
        switch_port=next((each.switch_port for each in own), ""),
        level=Level.OK if level is Level.INFO else level,
        causes=tuple(dict.fromkeys(each.cause for each in findings)),
    )


class LeafSummary(Struct, frozen=True, kw_only=True):
    """A leaf with all of its ports. If `switch` is empty, it holds one rail's ports whose leaf is unknown."""

    switch: str
    group: str
    rails: list[str]
    level: Level
    ports: list[CabledPort]
    uplinks: list[Uplink]
    faults: list[FabricFault]
    limit: str  # why its uplinks are not tested one by one
    is_untested: bool = False  # it may have uplinks, and nothing tests them one by one


def leaves_of(nodes: Iterable[FabricReply]) -> list[LeafSummary]:
    """Join the nodes' parts into leaves, the worst first."""
    ports, statuses = defaultdict(list), defaultdict(list)
    for node in nodes:
        for port in node.ports:
            ports[node.group, port.switch, "" if port.switch else port.rail].append(port)
        for status in node.leaves:
            statuses[node.group, status.switch].append(status)
    leaves = (_leaf(group, switch, on, statuses[group, switch]) for (group, switch, _), on in ports.items())
    return sorted(leaves, key=lambda leaf: (rank(leaf.level), natural_key(leaf.switch), leaf.rails))


def _leaf(
    group: str, switch: str, ports: Sequence[CabledPort], statuses: Sequence[LeafStatus]
) -> LeafSummary:
    # A leaf that carries several rails is tested on each. For an uplink, a fault overrides a pass, and a pass
    # overrides no test.
    order = UplinkState.UNTESTED, UplinkState.OK, UplinkState.LOSSY, UplinkState.DOWN
    seen = sorted(
        (each for status in statuses for each in status.uplinks), key=lambda each: order.index(each.state)
    )
    uplinks = sorted({each.link: each for each in seen}.values(), key=lambda each: natural_key(each.link))
    faults = list({(each.scope, each.link): each for status in statuses for each in status.faults}.values())
    best = min(statuses, key=lambda status: bool(status.limit), default=None)
    # Jobs seldom cross the management network, and its switches often send no LLDP.
    no_leaf = "" if all(port.rail == MANAGEMENT for port in ports) else NO_LEAF
    limit = best.limit if best else NO_TESTER if switch else no_leaf
    is_untested = bool(limit) and not (best and best.reason is Limit.NO_OTHER_LEAF)
    levels = [
        *(port.level for port in ports),
        *(LEVELS[each.state] for each in uplinks),
        *(LEVELS[each.kind] for each in faults),
        Level.UNKNOWN if is_untested else Level.OK,
    ]
    return LeafSummary(
        switch=switch,
        group=group,
        rails=sorted({port.rail for port in ports}, key=natural_key),
        level=worst(levels),
        ports=sorted(ports, key=lambda port: (natural_key(port.switch_port), natural_key(port.node))),
        uplinks=uplinks,
        faults=faults,
        limit=limit,
        is_untested=is_untested,
    )


def bad_spines(leaves: Iterable[LeafSummary]) -> Iterator[tuple[FabricFault, list[str]]]:
    """Yield each bad spine once, with the leaves that report it. Leaves know it by different addresses."""
    spines: list[tuple[set[str], FabricFault, list[str]]] = []
    for leaf in leaves:
        for fault in (each for each in leaf.faults if each.scope is FabricScope.SPINE):
            addresses, reporters, first = {fault.link, *fault.aliases}, [leaf.switch], fault
            for same in [each for each in spines if each[0] & addresses]:
                spines.remove(same)
                addresses, first, reporters = addresses | same[0], same[1], same[2] + reporters
            spines.append((addresses, first, reporters))
    return ((fault, reporters) for _, fault, reporters in spines)
