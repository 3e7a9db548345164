"""Accepts connections, and keeps slow, idle or numerous clients from crowding out the others."""

import asyncio
import contextlib
import logging
import socket
import ssl
import struct
from collections import Counter
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.config.secrets import ReloadedFile
from ringwatch.model.text import ThrottledWarning

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256  # well under the usual limit of 1,024 descriptors, which probes need too
FIRST_REQUEST_TIMEOUT = 10
IDLE_TIMEOUT = 150  # to read a reply and ask again; longer than the usual scrape intervals
ACCEPT_PAUSE = 0.5
DROP_UNSENT = struct.pack("ii", 1, 0)  # or the kernel would keep it for a client that never reads


class _Connection:
    def __init__(self, line: socket.socket, host: str) -> None:
        self.line = line
        self.host = host
        self.request: web.Request | None = None
        self._timer = asyncio.get_running_loop().call_later(FIRST_REQUEST_TIMEOUT, self.end)

    @property
    def is_waiting_for_us(self) -> bool:
        """Only a signed request stays so for long, such as a peer's during a ring."""
        return self.request is not None and self.request.content.is_eof()

    def begin(self, request: web.Request) -> None:
        self._timer.cancel()
        self.request = request

    def rest(self) -> None:
        self.request = None
        self._timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT, self.end)

    def end(self) -> None:
        """The transport owns the socket, and closes it on seeing this, in a TLS handshake too."""
        self._timer.cancel()
        with contextlib.suppress(OSError):
            self.line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, DROP_UNSENT)
            self.line.shutdown(socket.SHUT_RDWR)


class Connections:
    def __init__(self, identity: ReloadedFile[ssl.SSLContext] | None) -> None:
        self._identity = identity
        self._open: dict[int, _Connection] = {}  # by descriptor, the longest unused first
        self._warn = ThrottledWarning(log)

    async def accept(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        """Until it is cancelled. asyncio's `sock_accept` logs a traceback if a caller comes just then."""
        loop, failed = asyncio.get_running_loop(), asyncio.Event()

        def take_one() -> None:
            try:
                line, (host, *_) = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                self._warn(f"cannot accept a connection: {error.strerror}")
                failed.set()
                return
            self._make_room()
            self._open[line.fileno()] = _Connection(line, host)
            handshakes.create_task(self._connect(line, protocol))

        listener.setblocking(False)
        async with asyncio.TaskGroup() as handshakes:
            while True:
                loop.add_reader(listener, take_one)
                try:
                    await failed.wait()
                finally:
                    loop.remove_reader(listener)
                await asyncio.sleep(ACCEPT_PAUSE)
                failed.clear()

    @web.middleware
    async def watch(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        line = request.get_extra_info("socket")
        if not line or not (connection := self._open.pop(line.fileno(), None)):
            return await handler(request)  # it has been ended meanwhile
        self._open[line.fileno()] = connection
        connection.begin(request)
        try:
            return await handler(request)
        finally:
            connection.rest()

    async def _connect(self, line: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        context = self._identity.current if self._identity else None
        try:
            await asyncio.get_running_loop().connect_accepted_socket(protocol, line, ssl=context)
        except OSError as error:
            log.debug("a connection ended before its first request: %r", error)
            # Or a cycle would keep the 256 KiB buffer of each failed handshake until a full collection.
            error.__traceback__ = None

    def _make_room(self) -> None:
        for descriptor in [key for key, each in self._open.items() if each.line.fileno() < 0]:
            self._open.pop(descriptor).end()
        if len(self._open) >= MAX_CONNECTIONS:
            held = Counter(each.host for each in self._open.values())
            victim = max(self._open.values(), key=lambda each: (not each.is_waiting_for_us, held[each.host]))
            self._warn(f"{len(self._open)} connections are open, so one from {victim.host} is closed")
            self._open.pop(victim.line.fileno()).end()
