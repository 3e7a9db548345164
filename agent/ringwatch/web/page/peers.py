"""Links to other agents' pages. The page does not grow with the cluster."""

import heapq
from collections.abc import Collection
from urllib.parse import quote

from ringwatch.config.values import Address
from ringwatch.model.rings import Member
from ringwatch.model.snapshot import Snapshot
from ringwatch.model.wording import counted
from ringwatch.web.overview.order import naturally
from ringwatch.web.page.markup import Html, tag
from ringwatch.web.page.parts import nothing, section
from ringwatch.web.status_messages import MEMBERS_PATH

MOST_LINKS = 48


def peers_section(snapshot: Snapshot, members: Collection[Member], scheme: str) -> Html:
    peers = [member for member in members if member.name != snapshot.member]
    if not peers:
        return section("peers", "Peers", nothing("This agent has no peers, and watches only its own node."))
    nodes, recency = _met(snapshot)
    chosen = heapq.nsmallest(MOST_LINKS, peers, key=lambda peer: (-recency.get(peer.name, 0), peer.name))
    chosen.sort(key=lambda peer: (peer.name not in nodes, naturally(nodes.get(peer.name, peer.name))))
    links = (
        tag("li", tag("a", nodes.get(peer.name, peer.name), href=_page_of(peer, scheme)), data_key=peer.name)
        for peer in chosen
    )
    note = None
    if len(peers) > len(chosen):
        everyone = tag("a", counted(len(peers), "peer"), href=MEMBERS_PATH.lstrip("/"))
        note = f"{len(chosen)} of ", everyone, ", recent partners first"
    return section("peers", "Peers", tag("ul", links), note=note)


def _met(snapshot: Snapshot) -> tuple[dict[str, str], dict[str, float]]:
    """By member, its node's name and when it last shared a ring. Discovery knows only addresses."""
    probes = sorted((probe for lane in snapshot.lanes for probe in lane.history), key=lambda each: each.time)
    nodes = {member: node for probe in probes for member, node in probe.ring.nodes.items()}
    return nodes, {member: probe.time for probe in probes for member in probe.ring.nodes}


def _page_of(peer: Member, scheme: str) -> str:
    """As the operator wrote it, which a certificate would match. Kubernetes lists node names instead."""
    place = peer.name if peer.name.endswith(f":{peer.port}") else str(Address(peer.address, peer.port))
    return f"{scheme}://{quote(place, safe=':[]')}/"
