"""A port's UDP sockets: they answer pings, trace flows, and send and count trains of packets.

A flow is one source port of one sender to one receiver. Switches hash it onto one path, so a trace shows
where its trains go. None of this needs a privilege.
"""

import array
import asyncio
import contextlib
import errno
import os
import select
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ringwatch.model.fabric import MAX_HOPS, Path, Train

# A reply is as long as its request, and is itself no request. So the port amplifies nothing and cannot loop.
PING, PONG = b"ringwatch?", b"ringwatch!"
TOKEN_BYTES = 14
PING_BYTES = len(PING) + TOKEN_BYTES
MAX_READS = 500  # in a second, so that a flood costs little CPU

ECN_CAPABLE = 0b10  # as RoCE is; a congested switch marks such packets, and drops the others
NEVER_FRAGMENT = 3  # PMTUDISC_PROBE
SO_MEMINFO, SO_ATTACH_FILTER, IPV6_AUTOFLOWLABEL = 55, 26, 70
MEMINFO = struct.Struct("32xI")  # the last field counts dropped packets
REFUSED = struct.pack("I", errno.ECONNREFUSED)  # the start of a sock_extended_err


class _Family(NamedTuple):
    """The numbers that differ between IPv4 and IPv6."""

    number: socket.AddressFamily
    level: int
    hop_limit: int
    traffic_class: int
    mtu_discover: int
    receive_errors: int
    time_exceeded: bytes  # origin and type in a sock_extended_err
    offender: slice  # the router's address in the same message


IPV4 = _Family(
    socket.AF_INET, socket.IPPROTO_IP, socket.IP_TTL, socket.IP_TOS, 10, 11, b"\2\13", slice(20, 24)
)
IPV6 = _Family(
    socket.AF_INET6, socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, socket.IPV6_TCLASS, 23, 25, b"\3\3",
    slice(24, 40),
)  # fmt: skip


class Binding(NamedTuple):
    """Where a port's packets come from."""

    interface: str
    address: str
    traffic_class: int = 0
    ifindex: int = 0  # a socket does not follow an interface that is made anew under the same name

    @property
    def family(self) -> _Family:
        return IPV6 if ":" in self.address else IPV4

    def open(self, port: int = 0, *, shared: bool = False) -> socket.socket:
        """Open a socket that uses only this interface and address."""
        family = self.family
        with contextlib.ExitStack() as on_failure:
            opened = on_failure.enter_context(socket.socket(family.number, socket.SOCK_DGRAM))
            opened.setblocking(False)
            if self.interface != "lo":  # before Linux 5.7 this takes CAP_NET_RAW
                opened.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(self.interface))
            opened.setsockopt(family.level, family.traffic_class, self.traffic_class & ~0b11 | ECN_CAPABLE)
            opened.setsockopt(family.level, family.mtu_discover, NEVER_FRAGMENT)
            if family is IPV6:  # switches hash the label, which must not differ between two sockets
                opened.setsockopt(family.level, IPV6_AUTOFLOWLABEL, 0)
            if shared:
                opened.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            opened.bind((self.address, port))
            on_failure.pop_all()
        return opened


def replies(pinger: socket.socket) -> Iterator[bytes]:
    """Yield the tokens of the replies that wait at a socket."""
    with contextlib.suppress(OSError):
        for _ in range(MAX_READS):
            if (packet := pinger.recv(PING_BYTES)).startswith(PONG):
                yield packet.removeprefix(PONG)


class Pinger:
    """A socket that pings peers, and also hears when a peer's kernel says that the port is closed."""

    def __init__(self, binding: Binding) -> None:
        self.socket = binding.open()
        self.socket.setsockopt(binding.family.level, binding.family.receive_errors, 1)

    def ping(self, token: bytes, address: tuple[str, int]) -> None:
        # An ICMP error for an earlier ping fails the next call. A port that is down fails both.
        for _ in range(2):
            with contextlib.suppress(OSError):
                self.socket.sendto(PING + token, address)
                return

    def read(self) -> tuple[set[bytes], set[bytes]]:
        """Return the tokens of the pings that were answered, and of those that were refused."""
        refused = set()
        with contextlib.suppress(OSError):
            for _ in range(MAX_READS):
                quoted, messages, *_ = self.socket.recvmsg(PING_BYTES, 256, socket.MSG_ERRQUEUE)
                if any(error.startswith(REFUSED) for _, _, error in messages):
                    refused.add(quoted.removeprefix(PING))
        return set(replies(self.socket)), refused


class Listener:
    """The agent's UDP port on one rail. It answers pings, and opens counters for flows."""

    def __init__(self, binding: Binding, port: int) -> None:
        self.binding = binding
        self._port = port
        self._socket = binding.open(port)
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._listen()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def counter(self, train: Train) -> "Counter":
        # The port is shared only for this moment, or any local user could take it over.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            return Counter(self.binding.open(self._port, shared=True), train)
        finally:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)

    def _listen(self) -> None:
        self._reads, self._second_ends = 0, self._loop.time() + 1
        self._loop.add_reader(self._socket, self._answer)

    def _answer(self) -> None:
        with contextlib.suppress(OSError):
            packet, sender = self._socket.recvfrom(PING_BYTES + 1)
            if len(packet) == PING_BYTES and packet.startswith(PING):
                self._socket.sendto(PONG + packet.removeprefix(PING), sender)
        self._reads += 1
        if self._reads == MAX_READS:
            self._loop.remove_reader(self._socket)
            self._pause = self._loop.call_at(self._second_ends, self._listen)


# One BPF instruction, "keep no bytes", and the sock_fprog that points to it.
_KEEP_NOTHING = array.array("H", [0x06, 0, 0, 0])
_FILTER = struct.pack("HP", 1, _KEEP_NOTHING.buffer_info()[0])


class Counter:
    """Counts one flow's packets in the kernel, as drops of a socket whose filter keeps nothing.

    So the packets cost the agent no CPU, and a stalled agent or a full buffer cannot look like a lossy link.
    """

    def __init__(self, shared: socket.socket, train: Train) -> None:
        self._socket = shared
        self.expected = train.packets
        try:
            shared.connect((train.address, train.source))
            shared.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, _FILTER)
        except OSError:
            shared.close()
            raise

    def read(self) -> int:
        return int(MEMINFO.unpack(self._socket.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, MEMINFO.size))[0])

    def close(self) -> None:
        self._socket.close()


POLLS = (0.002, 0.008, 0.04, 0.15)  # pauses, in seconds, while packets may still be on their way
MAX_WAIT = 3


async def await_counts(counters: Sequence[Counter]) -> list[int]:
    """Read the counters when all packets have arrived or no more come, so a slow link shows no loss."""
    loop, expected = asyncio.get_running_loop(), [each.expected for each in counters]
    counts, pauses, give_up = [each.read() for each in counters], iter(POLLS), loop.time() + MAX_WAIT
    while counts != expected and (pause := next(pauses, None)):
        if loop.time() > give_up:
            raise TimeoutError
        await asyncio.sleep(pause)
        before, counts = counts, [each.read() for each in counters]
        if counts != before:
            pauses = iter(POLLS[1:])
    return counts


MAX_SOCKETS = 64  # open at once, for a send or a trace
BURST_BYTES, BURST_PAUSE = 1 << 20, 0.01


async def send(binding: Binding, trains: Sequence[Train], size: int) -> list[int]:
    """Send the trains, and return how many packets of each left this host."""
    sent: list[int] = []
    give_up = asyncio.get_running_loop().time() + MAX_WAIT
    for start in range(0, len(trains), MAX_SOCKETS):
        some = trains[start : start + MAX_SOCKETS]
        with _sockets(binding, some) as sockets:
            sent += await _send_in_turns(sockets, some, os.urandom(size), give_up)
    return sent


async def _send_in_turns(
    sockets: dict[int, socket.socket], trains: Sequence[Train], payload: bytes, give_up: float
) -> list[int]:
    """Interleave the flows, so that a moment of congestion or a busy host affects them all alike."""
    loop, sent, burst = asyncio.get_running_loop(), [0] * len(trains), 0
    unfinished = {number: each for number, each in sockets.items() if trains[number].packets}
    while unfinished and loop.time() < give_up:
        for number, sender in list(unfinished.items()):
            train = trains[number]
            try:
                burst += sender.sendto(payload, (train.address, train.port))
                sent[number] += 1
            except BlockingIOError:
                burst = BURST_BYTES
            except OSError:
                del unfinished[number]
            if sent[number] == train.packets:
                del unfinished[number]
        if burst >= BURST_BYTES:
            burst = 0
            await asyncio.sleep(BURST_PAUSE)
    return sent


FIRST_HOP = 2  # the first router is the sender's own leaf


async def trace(binding: Binding, flows: Sequence[Train], last_hop: int = MAX_HOPS) -> list[Path]:
    """Find the routers that each flow crosses, from the ICMP errors for pings with a short hop limit."""
    paths: list[Path] = []
    for start in range(0, len(flows), MAX_SOCKETS):
        some = flows[start : start + MAX_SOCKETS]
        with _sockets(binding, some) as sockets:
            traces = {number: _Trace(each, binding.family, some[number]) for number, each in sockets.items()}
            await _run_traces(list(traces.values()), last_hop)
        paths += (traces[number].path() if number in traces else Path() for number in range(len(some)))
    return paths


async def _run_traces(traces: Sequence["_Trace"], last_hop: int) -> None:
    by_descriptor, poll = {each.socket.fileno(): each for each in traces}, select.poll()
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    for hop in range(FIRST_HOP, last_hop + 1):
        # A receiver's paths are all equally long, so a flow that is not there yet is lost.
        reached = {each.flow.address for each in traces if each.arrived_at}
        asked = [each for each in traces if each.flow.address not in reached]
        for each in asked:
            each.ping(hop)
        for pause in POLLS:
            if all(each.is_answered for each in asked):
                break
            await asyncio.sleep(pause)
            for descriptor, _ in poll.poll(0):
                by_descriptor[descriptor].read()


class _Trace:
    """One flow's trace, hop by hop. The last byte of a ping's token is its hop limit."""

    def __init__(self, source: socket.socket, family: _Family, flow: Train) -> None:
        self.socket, self.flow, self._family = source, flow, family
        self._token = os.urandom(TOKEN_BYTES - 1)
        self._hop = 0
        self._routers: dict[int, str] = {}
        self.arrived_at = 0
        source.setsockopt(family.level, family.receive_errors, 1)

    @property
    def is_answered(self) -> bool:
        return bool(self.arrived_at) or self._hop in self._routers

    def ping(self, hop: int) -> None:
        self._hop = hop
        self.socket.setsockopt(self._family.level, self._family.hop_limit, hop)
        with contextlib.suppress(OSError):
            self.socket.sendto(PING + self._token + bytes([hop]), (self.flow.address, self.flow.port))

    def read(self) -> None:
        with contextlib.suppress(OSError):
            for _ in range(MAX_HOPS):
                quoted, messages, *_ = self.socket.recvmsg(PING_BYTES, 256, socket.MSG_ERRQUEUE)
                for _, _, error in messages:
                    self._note_error(quoted, error)
        for token in replies(self.socket):
            if token[:-1] == self._token:
                self.arrived_at = min(self.arrived_at or token[-1], token[-1])

    def path(self) -> Path:
        hops = range(FIRST_HOP, self.arrived_at or max(self._routers, default=0) + 1)
        return Path(tuple(self._routers.get(hop, "") for hop in hops), arrived=bool(self.arrived_at))

    def _note_error(self, quoted: bytes, error: bytes) -> None:
        # A router may quote the UDP header alone.
        is_ours = (PING + self._token).startswith(quoted[: PING_BYTES - 1])
        if is_ours and error[4:6] == self._family.time_exceeded:
            hop = quoted[-1] if len(quoted) == PING_BYTES else self._hop
            self._routers[hop] = socket.inet_ntop(self._family.number, error[self._family.offender])


@contextlib.contextmanager
def _sockets(binding: Binding, flows: Sequence[Train]) -> Iterator[dict[int, socket.socket]]:
    """Open each flow's source port, by the flow's index. One that is in use is left out."""
    with contextlib.ExitStack() as stack:
        opened = {}
        for number, flow in enumerate(flows):
            with contextlib.suppress(OSError):
                opened[number] = stack.enter_context(binding.open(flow.source))
        yield opened
