"""Every link's name, kind and addresses, listed once and then kept current by the kernel's events."""

import socket
import time
from typing import NamedTuple

from ringwatch.sensors import netlink
from ringwatch.sensors.netlink import Link, Message
from ringwatch.sensors.training import Training

GLOBAL_SCOPE, LINK_SCOPE = 0, 253
IPV4_LINK_LOCAL = "169.254."  # These have whatever scope they were given, often global.


class Arrival(NamedTuple):
    time: float
    training: Training


class LinkTable:
    def __init__(self) -> None:
        # Subscribing comes before listing, so that no change falls between the two.
        self._events = netlink.Subscription(
            netlink.RTMGRP_LINK | netlink.RTMGRP_IPV4_IFADDR | netlink.RTMGRP_IPV6_IFADDR
        )
        self.links: dict[int, Link] = {}
        self.arrivals: dict[int, Arrival] = {}  # of the links that are new since the start
        self._addresses: dict[int, list[Message]] = {}
        self._links_stale = self._addresses_stale = True

    def close(self) -> None:
        self._events.close()

    def refresh(self) -> bool:
        """Catch up with the kernel, which may block. False means that nothing has changed."""
        changed = False
        for event in self._events.take():
            self._apply(event)
            changed = True
        changed |= self._links_stale or self._addresses_stale
        if self._links_stale:
            self._list_links()
        if self._addresses_stale:
            self._list_addresses()
        return changed

    def addresses(self, index: int, *, global_only: bool = False) -> tuple[str, ...]:
        """A link's addresses, without link-local ones. The kernel lists IPv4 first."""
        if index not in self._addresses:
            return ()  # as for each pod's link
        decoded = (
            netlink.decode_address(message)
            for message in self._addresses[index]
            if not global_only or netlink.peek_address(message)[0] == GLOBAL_SCOPE
        )
        return tuple(address for address in decoded if not address.startswith(IPV4_LINK_LOCAL))

    def _apply(self, event: Message | None) -> None:
        if event is None:
            self._links_stale = self._addresses_stale = True
        elif event.type in (netlink.RTM_NEWADDR, netlink.RTM_DELADDR):
            self._addresses_stale |= netlink.peek_address(event)[0] != LINK_SCOPE
        elif event.is_about_link:
            link = netlink.peek_link(event)
            if event.type == netlink.RTM_DELLINK:
                self.links.pop(link.number, None)
                self.arrivals.pop(link.number, None)
            else:
                if link.number not in self.links and not self._links_stale:
                    self.arrivals[link.number] = Arrival(time.monotonic(), Training(is_new=True))
                self.links[link.number] = link

    def _list_links(self) -> None:
        listed: dict[int, Link] = {}
        interrupted = False
        for message in netlink.dump_links():
            link = netlink.peek_link(message)
            listed[link.number] = link
            interrupted |= bool(message.flags & netlink.NLM_F_DUMP_INTR)
        # A dump during which links came or went may have skipped others: forget none, and list again.
        self.links = self.links | listed if interrupted else listed
        self.arrivals = {index: each for index, each in self.arrivals.items() if index in self.links}
        self._links_stale = interrupted

    def _list_addresses(self) -> None:
        listed: dict[int, list[Message]] = {}
        interrupted = False
        for message in netlink.dump_addresses():
            scope, index = netlink.peek_address(message)
            if scope != LINK_SCOPE and message.family in (socket.AF_INET, socket.AF_INET6):
                listed.setdefault(index, []).append(message)
            interrupted |= bool(message.flags & netlink.NLM_F_DUMP_INTR)
        self._addresses = self._addresses | listed if interrupted else listed
        self._addresses_stale = interrupted
