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
IDLE_TIMEOUT = 150  # to read a reply and send the next request; longer than the usual scrape intervals
ACCEPT_PAUSE = 0.5
# SO_LINGER of 0. Otherwise the kernel keeps a closed socket's data for a client that never reads.
DROP_UNSENT = struct.pack("ii", 1, 0)


class _Connection:
    """One client's socket, with a timer that closes it if no request comes."""

    def __init__(self, sock: socket.socket, host: str) -> None:
        self.sock = sock
        self.host = host
        self.request: web.Request | None = None
        self._timer = asyncio.get_running_loop().call_later(FIRST_REQUEST_TIMEOUT, self.close)

    @property
    def awaits_reply(self) -> bool:
        """Whether a whole request is being handled. Only a signed one takes long, as during a ring."""
        return self.request is not None and self.request.content.is_eof()

    def begin_request(self, request: web.Request) -> None:
        self._timer.cancel()
        self.request = request

    def end_request(self) -> None:
        self.request = None
        self._timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT, self.close)

    def close(self) -> None:
        """Shut the socket down. The transport owns it and then closes it, even in a TLS handshake."""
        self._timer.cancel()
        with contextlib.suppress(OSError):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, DROP_UNSENT)
            self.sock.shutdown(socket.SHUT_RDWR)


class Connections:
    """The open connections, limited in number and in idle time, which aiohttp cannot do.

    `serve_routes` runs `accept` on each listener, and installs `watch` as a middleware.
    """

    def __init__(self, identity: ReloadedFile[ssl.SSLContext] | None) -> None:
        self._identity = identity
        self._open: dict[int, _Connection] = {}  # by descriptor, the longest unused first
        self._warn = ThrottledWarning(log)

    async def accept(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        """Accept connections until cancelled.

        This avoids asyncio's `sock_accept`, which logs a traceback if a client connects as it is cancelled.
        """
        loop, failed = asyncio.get_running_loop(), asyncio.Event()

        def accept_one() -> None:
            try:
                sock, (host, *_) = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                self._warn(f"cannot accept a connection: {error.strerror}")
                failed.set()
                return
            self._make_room()
            self._open[sock.fileno()] = _Connection(sock, host)
            handshakes.create_task(self._connect(sock, protocol))

        listener.setblocking(False)
        async with asyncio.TaskGroup() as handshakes:
            while True:
                loop.add_reader(listener, accept_one)
                try:
                    await failed.wait()
                finally:
                    loop.remove_reader(listener)
                await asyncio.sleep(ACCEPT_PAUSE)
                failed.clear()

    @web.middleware
    async def watch(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Stop the connection's timer during a request, and mark it as the most recently used."""
        sock = request.get_extra_info("socket")
        if not sock or not (connection := self._open.pop(sock.fileno(), None)):
            return await handler(request)  # the connection was closed meanwhile
        self._open[sock.fileno()] = connection
        connection.begin_request(request)
        try:
            return await handler(request)
        finally:
            connection.end_request()

    async def _connect(self, sock: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        context = self._identity.current if self._identity else None
        try:
            await asyncio.get_running_loop().connect_accepted_socket(protocol, sock, ssl=context)
        except OSError as error:
            log.debug("a connection ended before its first request: %r", error)
            # The traceback's reference cycle would keep a 256 KiB buffer until a full collection.
            error.__traceback__ = None

    def _make_room(self) -> None:
        """At the limit, close a connection of the host that has most. One that awaits a reply goes last."""
        for descriptor in [key for key, each in self._open.items() if each.sock.fileno() < 0]:
            self._open.pop(descriptor).close()
        if len(self._open) >= MAX_CONNECTIONS:
            held = Counter(each.host for each in self._open.values())
            victim = max(self._open.values(), key=lambda each: (not each.awaits_reply, held[each.host]))
            self._warn(f"{len(self._open)} connections are open, so one from {victim.host} is closed")
            self._open.pop(victim.sock.fileno()).close()
