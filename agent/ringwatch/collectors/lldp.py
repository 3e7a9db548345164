"""Learns each Ethernet port's switch by listening to LLDP (IEEE 802.1AB).

It never sends: a switch that hears a second peer on a port may stop DCBX, and turn PFC off.
"""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from pyroute2.arp import ARPHRD_ETHER

from ringwatch.blocking import ThreadRunner
from ringwatch.collectors.netdev import CONTAINER_KINDS
from ringwatch.model.network import Interface
from ringwatch.model.switches import SwitchPort, clean_name

log = logging.getLogger(__name__)

ETH_P_LLDP = 0x88CC
NEAREST_BRIDGE = bytes.fromhex("0180c200000e")  # no conforming switch forwards frames to this address
HEADER_BYTES = 14
END, CHASSIS_ID, PORT_ID, TTL, PORT_DESCRIPTION, SYSTEM_NAME, CAPABILITIES = 0, 1, 2, 3, 4, 5, 7
CHASSIS_MAC, CHASSIS_ADDRESS, PORT_MAC, PORT_ADDRESS = 4, 5, 3, 4  # subtypes of the two IDs
BRIDGE, ROUTER = 0x04, 0x10
MAX_TLVS = 64


class Announcement(NamedTuple):
    """What one LLDP frame says."""

    chassis: str
    port_id: str
    ttl: int  # 0 withdraws the sender's earlier frames
    name: str
    port: str
    port_alias: str
    is_switch: bool


def parse(frame: bytes) -> Announcement | None:
    """Decode an Ethernet frame. Return None unless it is valid LLDP for the nearest bridge."""
    if frame[:6] != NEAREST_BRIDGE or int.from_bytes(frame[12:HEADER_BYTES]) != ETH_P_LLDP:
        return None
    try:
        tlvs = list(_tlvs(frame))
    except ValueError:
        return None
    if [kind for kind, value in tlvs[:3] if len(value) >= 2] != [CHASSIS_ID, PORT_ID, TTL]:
        return None
    values = dict(reversed(tlvs))  # the first of each kind counts
    chassis = _identifier(values[CHASSIS_ID], CHASSIS_MAC, CHASSIS_ADDRESS)
    port_id = _identifier(values[PORT_ID], PORT_MAC, PORT_ADDRESS)
    description = clean_name(values.get(PORT_DESCRIPTION, b""))
    # Some switches identify a port by its MAC address or its index, and have its name in the description.
    is_unnamed = values[PORT_ID][0] in (PORT_MAC, PORT_ADDRESS) or (
        port_id.isdecimal() and "/" in description and " " not in description
    )
    port, alias = (description, port_id) if description and is_unnamed else (port_id, description)
    enabled = int.from_bytes(values.get(CAPABILITIES, b"")[2:4])
    return Announcement(
        chassis=chassis,
        port_id=port_id,
        ttl=int.from_bytes(values[TTL][:2]),
        name=clean_name(values.get(SYSTEM_NAME, b"")) or chassis,
        port=port,
        port_alias="" if alias == port else alias,
        is_switch=bool(enabled & (BRIDGE | ROUTER)),
    )


def _tlvs(frame: bytes) -> Iterator[tuple[int, bytes]]:
    start = HEADER_BYTES
    for _ in range(MAX_TLVS):
        kind, length = divmod(int.from_bytes(frame[start : start + 2]), 512)
        if kind == END:
            return
        value, start = frame[start + 2 : start + 2 + length], start + 2 + length
        if len(value) < length:
            raise ValueError("the frame ends inside a TLV")
        yield kind, value


def _identifier(value: bytes, mac_subtype: int, address_subtype: int) -> str:
    subtype, content = value[0], value[1:]
    if subtype == address_subtype and len(content) - 1 in (4, 16):  # the first byte is the address family
        return str(ipaddress.ip_address(content[1:]))
    text = content.rstrip(b"\0")
    is_text = text.isascii() and text.decode().isprintable() and (subtype, len(content)) != (mac_subtype, 6)
    return (is_text and clean_name(text)) or content[:32].hex(":")


MAX_TTL = 600
MAX_SENDERS = 8


class _Sender(NamedTuple):
    said: Announcement
    first: float
    last: float


class Senders:
    """The switches that one port has heard, each until its frame's time to live ends."""

    def __init__(self) -> None:
        self._senders: dict[tuple[str, str], _Sender] = {}

    def hear(self, said: Announcement, now: float) -> None:
        self._expire(now)
        key = said.chassis, said.port_id
        if said.ttl == 0:
            self._senders.pop(key, None)
        elif before := self._senders.get(key):
            self._senders[key] = _Sender(said, before.first, now)
        elif said.is_switch and len(self._senders) < MAX_SENDERS:
            self._senders[key] = _Sender(said, now, now)

    def switch(self, now: float) -> Announcement | None:
        """Return the switch at the other end, or None if there is none or several take turns."""
        current = self.current(now)
        return current[0] if len(current) == 1 else None

    def current(self, now: float) -> list[Announcement]:
        """Return the switches that may be at the other end.

        A sender that was heard only once displaces nobody. One that fell silent before another began has
        been replaced, as when a cable is moved.
        """
        self._expire(now)
        every = list(self._senders.values())
        regular = [each for each in every if each.last > each.first]
        newest = max((each.first for each in regular), default=0)
        current = [each for each in regular if each.last >= newest] or every
        return [each.said for each in current if each.said.is_switch]

    def _expire(self, now: float) -> None:
        self._senders = {
            key: each for key, each in self._senders.items() if now < each.last + min(each.said.ttl, MAX_TTL)
        }


SOL_PACKET, PACKET_ADD_MEMBERSHIP, PACKET_MR_MULTICAST = 263, 1, 0  # from linux/if_packet.h
FRAME_BYTES = 9216
# The kernel drops what exceeds these, so a flood costs the agent next to nothing.
QUEUE_BYTES, FRAMES_AT_ONCE, READ_PAUSE = 32768, 16, 2
CALL_TIMEOUT = 5
PORT_KINDS = CONTAINER_KINDS | {""}


def _open(interface: Interface) -> socket.socket | None:
    """Open a socket for the port's LLDP frames, or return None if it is not Ethernet.

    Opening and closing it wait for the kernel's network lock, which a hung driver may hold.
    """
    with contextlib.ExitStack() as unless_kept:
        # Bound to one type, the socket adds no work to any other packet.
        sock = unless_kept.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0))
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, QUEUE_BYTES)
        sock.bind((interface.name, ETH_P_LLDP))
        if sock.getsockname()[3] != ARPHRD_ETHER:
            return None
        # Without this, a NIC filters the frames out.
        group = struct.pack("iHH8s", interface.index, PACKET_MR_MULTICAST, 6, NEAREST_BRIDGE)
        sock.setsockopt(SOL_PACKET, PACKET_ADD_MEMBERSHIP, group)
        unless_kept.pop_all()
    return sock


class _PortListener:
    """Reads one interface's socket, at a limited rate."""

    def __init__(self, sock: socket.socket, changed: Callable[[], None]) -> None:
        self.senders = Senders()
        self._socket = sock
        self._changed = changed
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._listen()

    def stop(self) -> socket.socket:
        """Stop reading, and return the socket for the caller to close."""
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._socket)
        return self._socket

    def _listen(self) -> None:
        self._loop.add_reader(self._socket, self._read)

    def _read(self) -> None:
        before = self.senders.switch(time.monotonic())
        with contextlib.suppress(OSError):  # the queue is empty, or the interface was switched off
            for _ in range(FRAMES_AT_ONCE):
                if said := parse(self._socket.recv(FRAME_BYTES)):
                    self.senders.hear(said, time.monotonic())
        self._loop.remove_reader(self._socket)
        self._pause = self._loop.call_later(READ_PAUSE, self._listen)
        after = self.senders.switch(time.monotonic())
        if after and (before is None or before.chassis != after.chassis):
            self._changed()


Key = tuple[int, float]  # an interface's index and arrival time; after a stay in a pod it needs a new socket


class LldpListener:
    """Listens on each Ethernet port. The daemon runs it, and gives it the interfaces of each reading."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._threads = ThreadRunner()
        self._wanted: dict[Key, Interface] = {}
        self._ports: dict[Key, _PortListener | None] = {}  # None if it is not Ethernet
        self._is_due = asyncio.Event()

    def watch(self, interfaces: Sequence[Interface]) -> None:
        """Choose the interfaces that have a cable: a bond's members, and what lies beneath a VLAN."""
        self._wanted = {
            (each.index, each.arrived): each
            for each in interfaces
            if each.kind in PORT_KINDS and not each.parent
        }
        if self._wanted.keys() != self._ports.keys():
            self._is_due.set()

    def switch_ports(self) -> list[SwitchPort]:
        now = time.monotonic()
        return [
            SwitchPort(
                device=interface.name,
                pci_address=interface.pci_address,
                switch=said.name,
                switch_id=said.chassis,
                switch_port=said.port,
                port_alias=said.port_alias,
            )
            for key, interface in self._wanted.items()
            if interface.up and (port := self._ports.get(key)) and (said := port.senders.switch(now))
        ]

    def contested(self) -> list[str]:
        """Return the interfaces that hear several switches, so that their saved switch is forgotten."""
        now = time.monotonic()
        return [
            interface.name
            for key, interface in self._wanted.items()
            if (port := self._ports.get(key)) and len(port.senders.current(now)) > 1
        ]

    async def run(self) -> None:
        try:
            while True:
                await self._is_due.wait()
                self._is_due.clear()
                await self._follow_interfaces()
        except PermissionError:
            log.warning("without CAP_NET_RAW the agent hears no LLDP, so it cannot name Ethernet switches")
        finally:
            for port in filter(None, self._ports.values()):
                port.stop().detach()  # the process is ending, and closing could block

    async def _follow_interfaces(self) -> None:
        for key in self._ports.keys() - self._wanted.keys():
            if port := self._ports.pop(key):
                with contextlib.suppress(OSError):
                    await self._threads.run(f"close LLDP {key}", port.stop().close, CALL_TIMEOUT)
        for key, interface in list(self._wanted.items()):
            if key in self._ports:
                continue
            try:
                sock = await self._threads.run("open LLDP", partial(_open, interface), CALL_TIMEOUT)
            except PermissionError:
                raise
            except OSError as error:  # The next reading tries again.
                log.debug("cannot listen to LLDP on %s: %s", interface.name, error)
            else:
                self._ports[key] = _PortListener(sock, self._changed) if sock else None
