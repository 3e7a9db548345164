"""A ring over TCP, with every socket bound to the rail's interface."""

from __future__ import annotations

import functools
import os
import select
import socket
import time
from collections.abc import Callable

import presence
import ring
import serving
import tcp_lobby

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

KEY_BYTES = 16
PINGS = 3
# The receiver leads, and the sender answers each of its signals.
READY, PING, GO, DONE = b"ringwatch ready\n", b"p", b"g", b"d"


class TcpEndpoint(ring.Endpoint):
    """One lane's listener, and its connections to the two neighbours."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._address: str = settings["address"]
        self._interface: str = settings["interface"]
        self._key = os.urandom(KEY_BYTES)
        self._listener = self._bound_socket()
        self._listener.listen(socket.SOMAXCONN)  # Stray connections queue here from the offer until the run.
        self._listener.setblocking(False)
        port = self._listener.getsockname()[1]
        self.offer = {"address": self._address, "port": port, "key": self._key.hex()}

    def tasks(self, seat: ring.Seat) -> list[tuple[Callable[[], None], list[ring.End]]]:
        return [(lambda: self._receive(seat), [seat.receiving]), (lambda: self._send(seat), [seat.sending])]

    def _bound_socket(self) -> socket.socket:
        bound = presence.bound_socket(self._interface, self._address)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return bound

    def _send(self, seat: ring.Seat) -> None:
        offer = seat.offers[seat.next]
        seat.await_turn()
        with self._bound_socket() as connection, _Stream(connection, seat.sending) as stream:
            # Bytes, unlike a str, keep the IDNA codec from being imported.
            stream.connect((offer["address"].encode(), offer["port"]))
            stream.write(bytes.fromhex(offer["key"]))
            if stream.read(len(READY)) != READY:
                raise ring.LinkError("what answered is not a probe")
            seat.sending.enter("hop")
            for attempt in range(ring.TRIES):
                payload = seat.pattern(seat.rank, attempt)
                if stream.echo_pings() == DONE:
                    return
                seat.sending.transfer(functools.partial(stream.write, *payload), timed=False)
            stream.echo_pings()

    def _receive(self, seat: ring.Seat) -> None:
        end = seat.receiving
        with (
            tcp_lobby.admit(self._listener, self._key, end) as connection,
            _Stream(connection, end) as stream,
        ):
            stream.write(READY)
            end.enter("hop")
            end.latency = min(stream.ping() for _ in range(PINGS))
            for attempt in range(ring.TRIES):
                expected = seat.pattern(seat.previous, attempt)
                stream.ping()  # the sender has its payload ready once it answers
                end.transfer(functools.partial(stream.request, expected), timed=True)
                if end.remaining() < seat.timeout * 3 / 4:
                    break  # on a slow link another try could run past the deadline, and read as down
            stream.write(DONE)


class _Stream:
    """A connection on which every call ends by the phase's deadline. Its errors are link errors."""

    def __init__(self, connection: socket.socket, end: ring.End) -> None:
        self._connection = connection
        self._end = end
        self._buffer = memoryview(bytearray())
        self._poll = select.poll()
        # A socket's own timeout makes three system calls of each, and at each another lane takes the GIL.
        connection.setblocking(False)

    def __enter__(self) -> _Stream:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, OSError):
            raise ring.LinkError(error.strerror or "timed out") from error

    def connect(self, address: tuple[bytes, int]) -> None:
        self._connection.settimeout(self._end.remaining())
        self._connection.connect(address)
        self._connection.setblocking(False)

    def write(self, *pieces: bytes) -> None:
        rest = [memoryview(piece) for piece in pieces]
        while rest:
            count = self._when_ready(select.POLLOUT, lambda: self._connection.sendmsg(rest))
            while rest and count >= len(rest[0]):
                count -= len(rest.pop(0))
            if count:
                rest[0] = rest[0][count:]

    def read(self, size: int) -> memoryview:
        """Read bytes that are valid until the next read."""
        if size > len(self._buffer):
            self._buffer = memoryview(bytearray(size))
        rest = self._buffer[:size]
        while rest:
            count = self._when_ready(select.POLLIN, functools.partial(self._connection.recv_into, rest))
            if not count:
                raise ring.LinkError("the partner closed the connection")
            rest = rest[count:]
        return self._buffer[:size]

    def request(self, expected: list[bytes]) -> None:
        self.write(GO)
        self._end.check_as_read(lambda _start, size: self.read(size), expected)

    def ping(self) -> float:
        start = time.perf_counter()
        self.write(PING)
        self.read(1)
        return time.perf_counter() - start

    def echo_pings(self) -> bytes:
        """Answer pings, and return the first signal that is not a ping."""
        while (signal := bytes(self.read(1))) == PING:
            self.write(PING)
        return signal

    def _when_ready(self, event: int, call: Callable[[], int]) -> int:
        while True:
            seconds = self._end.remaining()
            try:
                return call()
            except BlockingIOError:
                self._poll.register(self._connection, event)
                if not self._poll.poll(seconds * 1000):
                    raise TimeoutError from None


if __name__ == "__main__":
    serving.main(TcpEndpoint)
