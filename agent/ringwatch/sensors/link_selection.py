"""Decides which links are the node's own network, and which are plumbing for its containers."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from ringwatch.model.netdev import Interface
from ringwatch.sensors.netlink import Link

CARD_KINDS = frozenset({"", "ipoib"})
BOND_KINDS = frozenset({"bond", "team"})
NODE_KINDS = CARD_KINDS | BOND_KINDS | {"vlan"}
# These are a pod's link on a host, but the only network of a node that is itself a container.
CONTAINER_KINDS = frozenset({"veth", "netkit", "macvlan", "ipvlan"})
# Network plugins put the pods' gateway address on these, as a single host.
GATEWAY_NAMES = re.compile("veth|gke|cilium_")


class LinkSelection:
    def __init__(
        self, include: Sequence[str], exclude: Sequence[str], *, virtual_functions: bool = False
    ) -> None:
        self._virtual_functions = virtual_functions
        self._is_included = _matcher(include)
        self._is_excluded = _matcher(exclude)
        self._once_addressed: set[str] = set()

    def choose(
        self, links: Mapping[int, Link], global_addresses: Callable[[int], Sequence[str]]
    ) -> list[Link]:
        # A link that loses its address is broken, which is no time to stop reporting it.
        self._once_addressed &= {link.name for link in links.values()}
        self._once_addressed |= _with_own_address(links, global_addresses)
        masters_of_node_links = {link.master for link in links.values() if link.kind in NODE_KINDS}

        def belongs_to_node(link: Link) -> bool:
            master = links.get(link.master)
            return (
                link.kind in NODE_KINDS
                or (link.kind in CONTAINER_KINDS and link.name in self._once_addressed)
                or (link.kind == "bridge" and link.number in masters_of_node_links)
                or (master is not None and master.kind in BOND_KINDS)
            )

        return [
            link
            for link in links.values()
            if self._is_included(link.name) or (belongs_to_node(link) and not self._is_excluded(link.name))
        ]

    def spares(self, interfaces: Sequence[Interface]) -> set[int]:
        """The indexes of the virtual functions that only wait for a pod. A host can have hundreds."""
        parents = {each.parent for each in interfaces}
        return {
            each.index
            for each in interfaces
            if each.virtual_function
            and not (self._virtual_functions or self._is_included(each.name))
            and not (each.addresses or each.bond_state or each.name in parents)
        }


def _with_own_address(
    links: Mapping[int, Link], global_addresses: Callable[[int], Sequence[str]]
) -> set[str]:
    held = [
        (link, address)
        for link in links.values()
        if link.kind in CONTAINER_KINDS
        for address in global_addresses(link.number)
    ]
    holders = Counter(address for _, address in held)
    return {link.name for link, address in held if holders[address] == 1 and not _is_gateway(link, address)}


def _is_gateway(link: Link, address: str) -> bool:
    return address.endswith("/128" if ":" in address else "/32") and bool(GATEWAY_NAMES.match(link.name))


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    """One expression for all the patterns, since each pod's link is tried whenever one comes or goes."""
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match
