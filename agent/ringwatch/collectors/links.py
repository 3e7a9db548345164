"""Reports a link's change as it happens, so that nobody has to wait for the next reading."""

import asyncio
import errno
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from ringwatch.collectors.base import Training

# From linux/netlink.h, linux/rtnetlink.h, linux/if_link.h and linux/if.h.
NLMSG_ERROR, NLMSG_DONE = 2, 3
NLM_F_REQUEST, NLM_F_DUMP_INTR, NLM_F_DUMP = 0x1, 0x10, 0x300
NLA_TYPE_MASK = 0x3FFF
RTM_NEWLINK, RTM_DELLINK, RTM_GETLINK = 16, 17, 18
RTM_NEWADDR, RTM_DELADDR, RTM_GETADDR = 20, 21, 22
RTMGRP_LINK, RTMGRP_IPV4_IFADDR, RTMGRP_IPV6_IFADDR = 0x1, 0x10, 0x100
IFLA_IFNAME, IFLA_MASTER, IFLA_LINKINFO, IFLA_INFO_KIND = 3, 10, 18, 1
IFA_ADDRESS, IFA_LOCAL = 1, 2
IFF_LOOPBACK = 0x8

MESSAGE_HEADER = struct.Struct("=IHH8x")  # length, type, flags
ATTRIBUTE_HEADER = struct.Struct("=HH")  # length, type
LINK_HEADER = struct.Struct("=2xHiI4x")  # type of hardware, index, flags
ADDRESS_HEADER = struct.Struct("=xBxBi")  # prefix length, scope, index
INTEGER = struct.Struct("=i")

DATAGRAM_BYTES = 1 << 16
EVENT_QUEUE_BYTES = 1 << 20  # The kernel grants no more than net.core.rmem_max.

GLOBAL_SCOPE, LINK_SCOPE = 0, 253
IPV4_LINK_LOCAL = "169.254."  # These have whatever scope they were given, often global.


# While pods come and go, events are handled in batches of about a millisecond, with the loop free between.
EVENTS_PER_BATCH = 64


# MERGED: Netlink: requests, events, and a quick look at a message without decoding all of it.
# MERGED:
# MERGED: pyroute2 decodes every attribute: over half a millisecond a link, and over a second on a node with
# MERGED: 2,000 pods. Only the few that are needed are picked out here.


class Message(NamedTuple):
    type: int
    flags: int
    data: bytes  # with its header

    @property
    def payload(self) -> bytes:
        return self.data[MESSAGE_HEADER.size :]

    @property
    def family(self) -> int:
        return self.data[MESSAGE_HEADER.size]

    @property
    def is_about_link(self) -> bool:
        # A bridge announces its ports with the same types in its own family, so there a port that
        # merely leaves the bridge looks deleted.
        return self.type in (RTM_NEWLINK, RTM_DELLINK) and self.family == socket.AF_UNSPEC


class LinkMessage(NamedTuple):
    """As much of a link as it takes to decide whether to report it."""

    number: int  # the interface index
    name: str
    kind: str = ""
    master: int = 0


class Subscription:
    """The kernel's events of some groups, queued from now on."""

    def __init__(self, groups: int) -> None:
        self._socket = _open_socket()
        try:
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, EVENT_QUEUE_BYTES)
            self._socket.bind((0, groups))
        except OSError:
            self.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def take(self) -> Iterator[Message | None]:
        """Yield the queued events, or None if the queue overflowed and some were lost."""
        lost = False
        while True:
            try:
                datagram = self._socket.recv(DATAGRAM_BYTES)
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                lost = True
            else:
                if not lost:
                    yield from _split(datagram)
        # The kernel goes on dropping events until the queue is empty, so the loss ends only here.
        if lost:
            yield None


def dump_links() -> Iterator[Message]:
    return request(RTM_GETLINK, NLM_F_DUMP, bytes(LINK_HEADER.size))


def dump_addresses(family: int = socket.AF_UNSPEC) -> Iterator[Message]:
    return request(RTM_GETADDR, NLM_F_DUMP, bytes([family]).ljust(ADDRESS_HEADER.size, b"\0"))


def get_link(index: int) -> Message | None:
    """None if there is no such link any more."""
    try:
        (message,) = request(RTM_GETLINK, 0, LINK_HEADER.pack(0, index, 0))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return None
    return message


def peek_link(message: Message) -> LinkMessage:
    _, index, flags = LINK_HEADER.unpack_from(message.payload)
    found = attributes(message.payload[LINK_HEADER.size :])
    kind = text(attributes(found.get(IFLA_LINKINFO, b"")).get(IFLA_INFO_KIND, b""))
    return LinkMessage(
        number=index,
        name=text(found.get(IFLA_IFNAME, b"")),
        kind="loopback" if flags & IFF_LOOPBACK else kind,
        master=INTEGER.unpack(found[IFLA_MASTER])[0] if IFLA_MASTER in found else 0,
    )


def peek_address(message: Message) -> tuple[int, int]:
    """An address's scope, and the index of its link."""
    _, scope, index = ADDRESS_HEADER.unpack_from(message.payload)
    return scope, index


def decode_address(message: Message) -> str:
    """The address with its prefix length."""
    prefix_length, *_ = ADDRESS_HEADER.unpack_from(message.payload)
    found = attributes(message.payload[ADDRESS_HEADER.size :])
    # On a point-to-point link, IFA_ADDRESS is the other end's.
    packed = found.get(IFA_LOCAL) or found[IFA_ADDRESS]
    return f"{socket.inet_ntop(message.family, packed)}/{prefix_length}"


def attributes(data: bytes) -> dict[int, bytes]:
    return dict(each_attribute(data))


def each_attribute(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Types and values in order, for a list in which a type repeats."""
    offset = 0
    while offset < len(data):
        length, attribute_type = ATTRIBUTE_HEADER.unpack_from(data, offset)
        yield attribute_type & NLA_TYPE_MASK, data[offset + ATTRIBUTE_HEADER.size : offset + length]
        offset += _aligned(length)


def attribute(attribute_type: int, value: bytes) -> bytes:
    length = ATTRIBUTE_HEADER.size + len(value)
    return (ATTRIBUTE_HEADER.pack(length, attribute_type) + value).ljust(_aligned(length), b"\0")


def request(
    message_type: int, flags: int, payload: bytes, protocol: int = socket.NETLINK_ROUTE
) -> Iterator[Message]:
    """Yield the answers. The kernel may hold a request for as long as a driver holds the network lock."""
    header = MESSAGE_HEADER.pack(MESSAGE_HEADER.size + len(payload), message_type, NLM_F_REQUEST | flags)
    with _open_socket(protocol) as kernel:
        kernel.send(header + payload)
        while True:
            for message in _split(kernel.recv(DATAGRAM_BYTES)):
                if message.type in (NLMSG_ERROR, NLMSG_DONE):
                    if code := -INTEGER.unpack_from(message.payload)[0]:
                        raise OSError(code, os.strerror(code))
                    return
                yield message
                if not flags & NLM_F_DUMP:
                    return


def _open_socket(protocol: int = socket.NETLINK_ROUTE) -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)


def _split(datagram: bytes) -> Iterator[Message]:
    offset = 0
    while offset < len(datagram):
        length, message_type, flags = MESSAGE_HEADER.unpack_from(datagram, offset)
        yield Message(message_type, flags, datagram[offset : offset + length])
        offset += _aligned(length)


def _aligned(length: int) -> int:
    return (length + 3) & ~3


def text(value: bytes) -> str:
    # The kernel allows almost any bytes in a name.
    return value.rstrip(b"\0").decode(errors="backslashreplace")


# MERGED: Every link's name, kind and addresses, listed once and then kept current by the kernel's events.


class Arrival(NamedTuple):
    time: float
    training: Training


class LinkTable:
    def __init__(self) -> None:
        # Subscribing comes before listing, so that no change falls between the two.
        self._events = Subscription(RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR)
        self.links: dict[int, LinkMessage] = {}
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
            decode_address(message)
            for message in self._addresses[index]
            if not global_only or peek_address(message)[0] == GLOBAL_SCOPE
        )
        return tuple(address for address in decoded if not address.startswith(IPV4_LINK_LOCAL))

    def _apply(self, event: Message | None) -> None:
        if event is None:
            self._links_stale = self._addresses_stale = True
        elif event.type in (RTM_NEWADDR, RTM_DELADDR):
            self._addresses_stale |= peek_address(event)[0] != LINK_SCOPE
        elif event.is_about_link:
            link = peek_link(event)
            if event.type == RTM_DELLINK:
                self.links.pop(link.number, None)
                self.arrivals.pop(link.number, None)
            else:
                if link.number not in self.links and not self._links_stale:
                    self.arrivals[link.number] = Arrival(time.monotonic(), Training(is_new=True))
                self.links[link.number] = link

    def _list_links(self) -> None:
        listed: dict[int, LinkMessage] = {}
        interrupted = False
        for message in dump_links():
            link = peek_link(message)
            listed[link.number] = link
            interrupted |= bool(message.flags & NLM_F_DUMP_INTR)
        # A dump during which links came or went may have skipped others: forget none, and list again.
        self.links = self.links | listed if interrupted else listed
        self.arrivals = {index: each for index, each in self.arrivals.items() if index in self.links}
        self._links_stale = interrupted

    def _list_addresses(self) -> None:
        listed: dict[int, list[Message]] = {}
        interrupted = False
        for message in dump_addresses():
            scope, index = peek_address(message)
            if scope != LINK_SCOPE and message.family in (socket.AF_INET, socket.AF_INET6):
                listed.setdefault(index, []).append(message)
            interrupted |= bool(message.flags & NLM_F_DUMP_INTR)
        self._addresses = self._addresses | listed if interrupted else listed
        self._addresses_stale = interrupted


async def watch_links(changed: Callable[[str], None]) -> None:
    """Call `changed` with the name of each link that appears, changes or vanishes, until cancelled.

    A renamed link comes under its new name. An empty name means that events were lost, so any link
    may have changed. Raises OSError where netlink is forbidden.
    """
    with closing(Subscription(RTMGRP_LINK)) as events:
        while True:
            await _readable(events.fileno())
            names = (
                "" if event is None else peek_link(event).name
                for event in islice(events.take(), EVENTS_PER_BATCH)
                if event is None or event.is_about_link
            )
            for name in dict.fromkeys(names):  # One change is often several events.
                changed(name)


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
