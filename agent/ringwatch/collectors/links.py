"""Follows the node's links and their addresses through rtnetlink.

A node can have 2,000 pod interfaces, and decoding them all takes about a second. So all links are listed only
at the start and after lost events. Otherwise the kernel's events keep the table current.
"""

# pyroute2 has no type annotations, and its message classes are subclassed here.
# mypy: allow-subclassing-any

import asyncio
import errno
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from pyroute2.netlink import NLM_F_DUMP_INTR, nlmsg, rtnl
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import IFF_LOOPBACK, ifinfmsg

from ringwatch.collectors.base import Training
from ringwatch.collectors.netlink import Message, Subscription, build, decode_as, request, text

ALL_LINKS = 0  # in place of an interface index
GLOBAL_SCOPE, LINK_SCOPE = 0, 253
IPV4_LINK_LOCAL = "169.254."  # These addresses have whatever scope they were given, often global.

MAX_ADDRESS_REQUESTS = 16  # If the addresses of more links have changed, one request lists them all.
EVENTS_PER_BATCH = 64  # about a millisecond of work, after which the event loop runs other tasks


class _Header(nlmsg):
    """The start of a link or address message, which is far cheaper to decode than its attributes.

    Both have the family and the interface index in the same places. Only an address has a scope.
    """

    fields = ifaddrmsg.fields


class LinkSummary(NamedTuple):
    """As much of a link as it takes to decide whether to report it."""

    number: int  # the interface index
    name: str
    kind: str = ""
    master: int = 0


class _ScopedAddress(NamedTuple):
    cidr: str
    scope: int


class Arrival(NamedTuple):
    time: float
    training: Training


def summarize(link: Message) -> LinkSummary:
    return LinkSummary(
        number=link["index"],
        name=text(link.get("ifname")),
        kind="loopback" if link["flags"] & IFF_LOOPBACK else text(link.get(("linkinfo", "kind"))),
        master=link.get("master", 0),
    )


def get_link(index: int) -> Message | None:
    """Ask the kernel for one link. Return None if it no longer exists."""
    try:
        (link,) = request(build(ifinfmsg, index=index), rtnl.RTM_GETLINK)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return None
    return link


def ipv4_addresses(index: int) -> set[str]:
    """Ask the kernel for one link's IPv4 addresses, without their prefix lengths."""
    headers = _dump_addresses(index, socket.AF_INET)
    return {_decode_address(each).cidr.partition("/")[0] for each in headers}


def _dump_addresses(index: int, family: int = socket.AF_UNSPEC) -> Iterator[Message]:
    question = build(ifaddrmsg, family=family, index=index)
    try:
        for header in request(question, rtnl.RTM_GETADDR, dump=True, reply_class=_Header):
            if index in (ALL_LINKS, header["index"]):
                yield header
    except OSError as error:
        if error.errno != errno.ENODEV:  # A link that is gone has no addresses.
            raise


def _decode_address(header: Message) -> _ScopedAddress:
    message = decode_as(ifaddrmsg, header)
    # On a point-to-point link, `address` is that of the other end.
    address = message.get("local") or message.get("address")
    return _ScopedAddress(f"{address}/{message['prefixlen']}", message["scope"])


def _is_link_event(event: Message) -> bool:
    # A bridge announces its ports with the same message types, but in its own family. There, a port that
    # merely leaves the bridge looks deleted.
    is_link_type = event["header"]["type"] in (rtnl.RTM_NEWLINK, rtnl.RTM_DELLINK)
    return is_link_type and event["family"] == socket.AF_UNSPEC


def _was_interrupted(message: Message) -> bool:
    """Return whether the kernel's list changed during the dump, which may then have skipped entries."""
    return bool(message["header"]["flags"] & NLM_F_DUMP_INTR)


class LinkTable:
    """Every link's name, kind and addresses. The netdev collector refreshes it before each reading."""

    def __init__(self) -> None:
        # Subscribe before listing, so that no change falls between the two.
        groups = rtnl.RTMGRP_LINK | rtnl.RTMGRP_IPV4_IFADDR | rtnl.RTMGRP_IPV6_IFADDR
        self._events = Subscription(groups, _Header)
        self.links: dict[int, LinkSummary] = {}
        self.arrivals: dict[int, Arrival] = {}  # of the links that have appeared since the first listing
        self._addresses: dict[int, list[_ScopedAddress]] = {}
        self._links_stale = True  # Any link may have changed.
        self._links_skipped = False  # The last listing may have missed some.
        self._stale_addresses = {ALL_LINKS}  # by interface index

    def close(self) -> None:
        self._events.close()

    def refresh(self) -> list[LinkSummary] | None:
        """Catch up with the kernel, which may block.

        Return each link that has changed, as it was and as it is. Return None if addresses have changed, or
        if all links had to be listed.
        """
        changed = self._apply_events()
        if is_listing := self._links_stale or self._links_skipped:
            self._list_links()
        stale, self._stale_addresses = self._stale_addresses, set()
        for index in {ALL_LINKS} if ALL_LINKS in stale or len(stale) > MAX_ADDRESS_REQUESTS else stale:
            self._list_addresses(index)
        return None if is_listing or stale else changed

    def addresses(self, index: int, *, global_only: bool = False) -> tuple[str, ...]:
        """Return a link's addresses, without link-local ones. The kernel lists IPv4 first."""
        if index not in self._addresses:
            return ()  # the quick way out for each pod's link
        return tuple(
            cidr
            for cidr, scope in self._addresses[index]
            if not cidr.startswith(IPV4_LINK_LOCAL) and (scope == GLOBAL_SCOPE or not global_only)
        )

    def _apply_events(self) -> list[LinkSummary]:
        changed: list[LinkSummary | None] = []
        latest: dict[int, Message] = {}  # One change is often several events. Only the last is decoded.
        for event in self._events.take():
            if event is None:
                self._links_stale, self._stale_addresses = True, {ALL_LINKS}
            elif event["header"]["type"] in (rtnl.RTM_NEWADDR, rtnl.RTM_DELADDR):
                if event["scope"] != LINK_SCOPE:
                    self._stale_addresses.add(event["index"])
            elif _is_link_event(event) and event["header"]["type"] == rtnl.RTM_NEWLINK:
                latest[event["index"]] = event
                if event["index"] not in self.links and not self._links_stale:
                    self.arrivals[event["index"]] = Arrival(time.monotonic(), Training(is_new=True))
            elif _is_link_event(event):
                changed.append(self.links.pop(event["index"], None))
                latest.pop(event["index"], None)
                self.arrivals.pop(event["index"], None)
        for index, event in latest.items():
            link = summarize(decode_as(ifinfmsg, event))
            changed += [self.links.get(index), link]
            self.links[index] = link
        return [link for link in changed if link]

    def _list_links(self) -> None:
        listed: dict[int, LinkSummary] = {}
        interrupted = False
        for header in request(ifinfmsg(), rtnl.RTM_GETLINK, dump=True, reply_class=_Header):
            # A repeat decodes only the links that were skipped. If it took as long as the first listing,
            # pods would interrupt it again and again.
            known = None if self._links_stale else self.links.get(header["index"])
            listed[header["index"]] = known or summarize(decode_as(ifinfmsg, header))
            interrupted |= _was_interrupted(header)
        # After an interrupted dump, forget no link, and list again at the next refresh.
        self.links = self.links | listed if interrupted else listed
        self.arrivals = {index: each for index, each in self.arrivals.items() if index in self.links}
        self._links_stale, self._links_skipped = False, interrupted

    def _list_addresses(self, index: int) -> None:
        listed: dict[int, list[_ScopedAddress]] = {}
        for header in _dump_addresses(index):
            if header["scope"] != LINK_SCOPE and header["family"] in (socket.AF_INET, socket.AF_INET6):
                listed.setdefault(header["index"], []).append(_decode_address(header))
            if _was_interrupted(header):
                self._stale_addresses.add(index)
        if index in self._stale_addresses:
            self._addresses |= listed
        else:
            others = {each: old for each, old in self._addresses.items() if index not in (ALL_LINKS, each)}
            self._addresses = others | listed


async def watch_links(changed: Callable[[int], None]) -> None:
    """Call `changed` with the index of each link that appears, changes or vanishes, until cancelled.

    ALL_LINKS means that events were lost, so any link may have changed. Raises OSError where netlink is
    forbidden.
    """
    with closing(Subscription(rtnl.RTMGRP_LINK, _Header)) as events:
        while True:
            await _readable(events.fileno())
            indexes = (
                ALL_LINKS if event is None else event["index"]
                for event in islice(events.take(), EVENTS_PER_BATCH)
                if event is None or _is_link_event(event)
            )
            for index in dict.fromkeys(indexes):  # One change is often several events.
                changed(index)


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
