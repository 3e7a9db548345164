"""A ring of RDMA writes, over InfiniBand or RoCE v2. One process serves all of a node's rails.

    receiver: READY                    sender: pings, START
    sender: a try, then MORE or LAST   receiver: checks it, and answers MORE with FREE

A queue pair is silent until its owner has connected it. So the receiver resends READY slowly, for longer
than a partner can be late. That leaves the sender free to resend quickly, which a lossy link needs.
"""

from __future__ import annotations

import contextlib
import functools
import math
import random
import time
from collections.abc import Callable
from ipaddress import IPv6Address

import gids
import libverbs
import meters
import ring
import serving
import trains

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PINGS, PING_BYTES = 3, 8
# Each piece is acknowledged, which refills the retry count. One long write uses it up at 2% loss.
PIECE_BYTES = 16384
SPIN_SECONDS = 0.001  # 1 MiB at 10 Gbit/s; the time of a slower write includes a wake-up, which is little
WAKE_SECONDS = 0.0002  # from a card's interrupt to the poll that follows it, on an idle core
CLOCK_ERROR_SHARE = 0.1  # of a train; with more doubt about its marks, the program's clock cannot time it
NEIGHBOUR_SECONDS = 1  # how long the kernel waits for an answer to its one ARP request
FLOW_LABEL_BITS = 0xFFFFF
HOP_LIMIT = 255
READY, START, MORE, LAST, FREE = b"redy", b"strt", b"more", b"last", b"free"
MAX_SIGNALS = 1 + ring.TRIES

# Shares of a phase's timeout. Kernel timers run up to an eighth late, and status 12 must still be in time.
LATEST_START = 0.6  # members start up to about half a timeout apart
USUAL_SKEW = 0.025  # waiting this out keeps resends off a healthy port's error counters
RECEIVER_SHARE, SENDER_SHARE = 0.85, 0.3

# The numbers in an offer, which comes from a peer. ctypes would silently cut off one that is too large.
OFFER_RANGES = {
    "lid": range(1 << 16),
    "mtu": range(libverbs.IBV_MTU_256, libverbs.IBV_MTU_4096 + 1),
    "psn": range(1 << 24),
    "sending_qp": range(1 << 24),
    "receiving_qp": range(1 << 24),
    "buffer": range(1 << 64),
    "rkey": range(1 << 32),
}


class RdmaEndpoint(ring.Endpoint):
    """One lane's RDMA device, with its buffers and a queue pair for each neighbour."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        device = libverbs.Device(settings["device"])
        try:
            self._find_address(device)
            self._allocate(device)
        except ring.LocalError:
            device.close()  # what it has pinned may be what the next lane lacks
            raise
        self.offer = {
            "roce": self._is_roce,
            "gid": self._gid.packed.hex(),
            "lid": self._port.lid,
            "needs_global_header": bool(self._port.flags & libverbs.IBV_QPF_GRH_REQUIRED),
            "mtu": self._port.active_mtu,
            "psn": random.getrandbits(24),  # so that an earlier probe's stray packets do not fit
            "sending_qp": self._sending.number,
            "receiving_qp": self._receiving.number,
            "buffer": self._target.addr,
            "buffer_bytes": len(self._incoming),
            "rkey": self._target.rkey,
        }

    def tasks(self, seat: ring.Seat) -> list[tuple[Callable[[], None], list[ring.End]]]:
        return [(lambda: self._receive(seat), [seat.receiving]), (lambda: self._send(seat), [seat.sending])]

    def _find_address(self, device: libverbs.Device) -> None:
        settings = self._settings
        self._port = device.query_port(settings["port"])
        self._is_roce: bool = self._port.link_layer == libverbs.IBV_LINK_LAYER_ETHERNET
        folder = settings["port_folder"]
        self._gid_index, self._gid = (
            gids.roce_v2_gid(folder, settings.get("gid")) if self._is_roce else gids.infiniband_gid(folder)
        )
        self._pkey_index = gids.pkey_index(folder, settings["pkey"], settings["pkey_index"])

    def _allocate(self, device: libverbs.Device) -> None:
        size, remote_write = self._settings["payload_bytes"], libverbs.IBV_ACCESS_REMOTE_WRITE
        self._outgoing, self._incoming = bytearray(size), bytearray(size)
        self._source = device.register(self._outgoing, access=0)
        # Verbs grants remote write only together with local write.
        self._target = device.register(self._incoming, access=remote_write | libverbs.IBV_ACCESS_LOCAL_WRITE)
        self._create_queue_pairs(device)

    def _create_queue_pairs(self, device: libverbs.Device) -> None:
        self._sending = self._sending_pair(device, sends=math.ceil(len(self._outgoing) / PIECE_BYTES))
        self._receiving = self._queue_pair(device, sends=1, access=libverbs.IBV_ACCESS_REMOTE_WRITE)

    def _sending_pair(self, device: libverbs.Device, *, sends: int) -> libverbs.QueuePair:
        if clock := device.clock():
            # mlx5 refuses the queue pair if the card keeps real time only.
            with contextlib.suppress(ring.LocalError):
                return self._queue_pair(device, sends=sends, access=0, clock=clock)
        return self._queue_pair(device, sends=sends, access=0)

    def _queue_pair(
        self, device: libverbs.Device, *, sends: int, access: int, clock: libverbs.CardClock | None = None
    ) -> libverbs.QueuePair:
        pair = libverbs.QueuePair(device, sends=sends, receives=MAX_SIGNALS, clock=clock)
        pair.modify(
            qp_state=libverbs.IBV_QPS_INIT,
            port_num=self._settings["port"],
            pkey_index=self._pkey_index,
            qp_access_flags=access,
        )
        for _ in range(MAX_SIGNALS):
            pair.post_empty_receive()
        return pair

    def _send(self, seat: ring.Seat) -> None:
        end, partner = seat.sending, self._checked(seat.offers[seat.next])
        self._connect(self._sending, partner, partner["receiving_qp"], seat, end)
        connection = self._start_sending(self._sending, Resends(seat.timeout * SENDER_SHARE), end)
        writes = functools.partial(libverbs.write_requests, self._source, partner["buffer"], partner["rkey"])
        ping = writes(min(PING_BYTES, seat.payload_bytes), PIECE_BYTES)
        marks = marks_of(seat.payload_bytes)
        chain = writes(seat.payload_bytes, PIECE_BYTES, marks)
        payload = functools.partial(connection.complete, chain, completions=len(marks) + 1)

        seat.await_turn()
        # If READY never comes, the first ping fails, with the card's own error status.
        connection.wait_for_signal(seat.timeout * LATEST_START)
        end.latency = min(connection.round_trip(ping) for _ in range(PINGS))
        connection.signal(START)
        end.enter("hop")
        for attempt in range(ring.TRIES):
            self._load(seat.pattern(seat.rank, attempt))
            waited, start = meters.cpu_wait(), time.perf_counter()
            end.transfer(payload, timed=True)
            if marks:
                cpu_wait = meters.cpu_wait() - waited
                end.add_train(train_of(marks, start, connection.sightings, self._sending.clock, cpu_wait))
            # On a slow link another try could run past the deadline, and read as down.
            if attempt == ring.TRIES - 1 or end.remaining() < seat.timeout * 3 / 4:
                break
            connection.signal(MORE)
            connection.expect(FREE)
        connection.signal(LAST)

    def _load(self, pieces: list[bytes]) -> None:
        room = memoryview(self._outgoing)
        for piece in pieces:
            room[: len(piece)] = piece
            room = room[len(piece) :]

    def _receive(self, seat: ring.Seat) -> None:
        end, partner = seat.receiving, self._checked(seat.offers[seat.previous])
        self._connect(self._receiving, partner, partner["sending_qp"], seat, end)
        resends = Resends(seat.timeout * RECEIVER_SHARE)
        connection = self._start_sending(self._receiving, resends, end)

        time.sleep(pause_before_ready(seat.timeout, resends))
        connection.signal(READY)
        connection.expect(START)
        end.enter("hop")
        for attempt in range(ring.TRIES):
            signal = connection.expect(MORE, LAST)
            end.check(self._incoming, seat.pattern(seat.previous, attempt))
            end.tries += 1
            if signal == LAST:
                break
            connection.signal(FREE)

    def _checked(self, offer: dict[str, Any]) -> dict[str, Any]:
        """Refuse an offer that no working link could serve, so that the link is not blamed for it."""
        for name, allowed in OFFER_RANGES.items():
            if not isinstance(offer[name], int) or offer[name] not in allowed:
                raise ValueError(f"the partner's offer has a bad {name}")
        if offer["buffer_bytes"] != len(self._outgoing):
            raise ValueError("the partner's offer is for a payload of another size")
        ours, theirs = _network_kind(self.offer), _network_kind(offer)
        if ours != theirs:
            raise ring.LocalError(f"this port is on {ours}, but the partner's is on {theirs}")
        return offer

    def _connect(
        self, pair: libverbs.QueuePair, partner: dict[str, Any], number: int, seat: ring.Seat, end: ring.End
    ) -> None:
        start_receiving = functools.partial(
            pair.modify,
            qp_state=libverbs.IBV_QPS_RTR,
            ah_attr=address_of(partner, self.offer, self._settings, self._gid_index, seat.flow_label),
            path_mtu=min(self.offer["mtu"], partner["mtu"]),
            dest_qp_num=number,
            rq_psn=partner["psn"],
            max_dest_rd_atomic=1,
            min_rnr_timer=0,  # never used: every receive is posted before the offer
        )
        try:
            start_receiving()
        except libverbs.NoRouteError:
            # One lost ARP packet is not a dead link. The second wait may end a little past the deadline.
            if end.deadline - time.monotonic() < NEIGHBOUR_SECONDS - ring.STUCK_CALL_GRACE / 2:
                raise
            start_receiving()

    def _start_sending(self, pair: libverbs.QueuePair, resends: Resends, end: ring.End) -> Connection:
        pair.modify(
            qp_state=libverbs.IBV_QPS_RTS,
            sq_psn=self.offer["psn"],
            timeout=resends.exponent,
            retry_cnt=resends.retries,
            rnr_retry=0,
            max_rd_atomic=1,
        )
        return Connection(pair, end)


class Sighting:
    """One completion of a send: the card's stamp, and between which times the program knows that it came."""

    def __init__(self, stamp: int, earliest: float, latest: float) -> None:
        self.stamp = stamp
        self.earliest = earliest
        self.latest = latest


def marks_of(payload_bytes: int) -> list[int]:
    """Return the positions of the two writes whose completions time a train, if there are enough writes."""
    writes = math.ceil(payload_bytes / PIECE_BYTES)
    first, last = int(writes * trains.FIRST_MARK) - 1, int(writes * trains.LAST_MARK) - 1
    return [first, last] if first >= 0 else []


def train_of(
    marks: list[int],
    start: float,
    sightings: list[Sighting],
    clock: libverbs.CardClock | None,
    cpu_wait: float,
) -> trains.Train:
    """Time a train by the card's stamps, or else by the polls that saw its marks complete.

    The card sends the chain by itself, so no program can slow it. But one may see a completion late.
    """
    first, last = sightings[:2]
    size, whole = (marks[1] - marks[0]) * PIECE_BYTES, last.latest - start
    if clock and 0 < (seconds := clock.seconds_between(first.stamp, last.stamp)) <= whole:
        return trains.Train(size / seconds, link_bound=True)
    seconds = last.latest - first.latest
    doubt = cpu_wait + sum(each.latest - each.earliest for each in (first, last))
    if doubt < seconds * CLOCK_ERROR_SHARE:
        return trains.Train(size / seconds, link_bound=True)
    return trains.Train((marks[1] + 1) * PIECE_BYTES / whole, link_bound=False)


def address_of(
    partner: dict[str, Any], own: dict[str, Any], settings: dict[str, Any], gid_index: int, flow_label: int
) -> Any:
    """Build the partner's address. Within one InfiniBand subnet the LID is enough."""
    address = libverbs.AhAttr(dlid=partner["lid"], sl=settings["service_level"], port_num=settings["port"])
    same_subnet = _gid(own).packed[:8] == _gid(partner).packed[:8]
    if own["roce"] or own["needs_global_header"] or partner["needs_global_header"] or not same_subnet:
        address.is_global = 1
        address.grh = libverbs.GlobalRoute(
            dgid=libverbs.Gid.from_buffer_copy(_gid(partner).packed),
            sgid_index=gid_index,
            flow_label=flow_label & FLOW_LABEL_BITS,  # makes the UDP source port, which switches hash
            hop_limit=HOP_LIMIT,
            traffic_class=settings["traffic_class"],
        )
    return address


def _gid(offer: dict[str, Any]) -> IPv6Address:
    return IPv6Address(bytes.fromhex(offer["gid"]))


def _network_kind(offer: dict[str, Any]) -> str:
    return f"RoCE over IPv{gids.ip_address(_gid(offer)).version}" if offer["roce"] else "InfiniBand"


class Resends:
    """The slowest resending after which a queue pair gives up, with status 12, within `limit` seconds."""

    TICK = 4.096e-6
    MIN_RETRIES, MAX_RETRIES = 5, 6  # fewer fail on a lossy link, and Soft-RoCE takes 7 to mean for ever

    def __init__(self, limit: float) -> None:
        longest_interval = limit / (self.MIN_RETRIES + 1)
        self.exponent = min(max(int(math.log2(longest_interval / self.TICK)), 1), 31)
        self.interval: float = self.TICK * 2**self.exponent
        self.retries = min(max(int(limit / self.interval) - 1, self.MIN_RETRIES), self.MAX_RETRIES)


def pause_before_ready(timeout: float, resends: Resends) -> float:
    """Return how long to delay READY, so that its resends last until the partner's latest start.

    Resend intervals come in powers of two, so they cannot always be made long enough.
    """
    return max(timeout * LATEST_START - resends.retries * resends.interval, timeout * USUAL_SKEW)


class Connection:
    """A connected queue pair on which every call ends by the phase's deadline."""

    def __init__(self, pair: libverbs.QueuePair, end: ring.End) -> None:
        self._pair = pair
        self._end = end
        self._signals: list[bytes] = []
        self.sightings: list[Sighting] = []  # of the latest requests' completions

    def complete(self, requests: Any, spin: float = SPIN_SECONDS, completions: int = 1) -> None:
        """Post requests and wait until the partner's card has acknowledged them."""
        self.sightings = []
        last_empty = time.perf_counter()
        self._pair.post_send(requests)
        spin_until = time.perf_counter() + spin
        while len(self.sightings) < completions:
            before = time.perf_counter()
            if (completion := self._pair.poll()) is None:
                last_empty = before
                if before < spin_until:
                    continue
                completion = self._sleep()
                last_empty = max(before, time.perf_counter() - WAKE_SECONDS)
            if self._take(completion):
                self.sightings.append(Sighting(self._pair.stamp, last_empty, time.perf_counter()))

    def round_trip(self, request: Any) -> float:
        start = time.perf_counter()
        self.complete(request)
        return time.perf_counter() - start

    def signal(self, signal: bytes) -> None:
        self.complete(libverbs.signal_request(signal), spin=0)

    def wait_for_signal(self, seconds: float) -> None:
        """Return when any signal has come, or else after `seconds`."""
        give_up = time.monotonic() + seconds
        while not self._signals and (left := give_up - time.monotonic()) > 0:
            self._take(self._pair.wait(min(left, self._end.remaining())))

    def expect(self, *wanted: bytes) -> bytes:
        """Wait for one of these signals, and pass over any before it."""
        while True:
            self.wait_for_signal(math.inf)
            if (signal := self._signals.pop(0)) in wanted:
                return signal

    def _sleep(self) -> Any:
        return self._pair.wait(self._end.remaining())

    def _take(self, completion: Any) -> bool:
        """Return whether this is the completion of a send. A signal may overtake that, and is kept."""
        if completion is None:
            return False
        if completion.opcode == libverbs.IBV_WC_RECV:
            self._signals.append(completion.imm_data)
            return False
        return True


if __name__ == "__main__":
    serving.main(RdmaEndpoint)
