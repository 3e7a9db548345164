"""The HTTP server: binds the listeners, serves routes on them, and keeps the latest snapshot rendered."""

import asyncio
import contextlib
import errno
import logging
import re
import socket
import time
import zlib
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.api.client import MAX_BODY_BYTES
from ringwatch.config.secrets import Tls
from ringwatch.config.settings import SettingsError
from ringwatch.config.values import WILDCARDS, Address
from ringwatch.metrics.exposition import CONTENT_TYPE, Renderer
from ringwatch.model.snapshot import Snapshot
from ringwatch.server.connections import Connections

log = logging.getLogger(__name__)

ACCEPTS_GZIP = re.compile(r"\bgzip(?!\s*;\s*q=0(?!\.0*[1-9]))", re.IGNORECASE)  # a weight of 0 refuses it
GZIP_LEVEL, GZIP_FORMAT = 3, 16 + zlib.MAX_WBITS
SLICE_SECONDS = 0.0002  # how long rendering may keep the event loop from answering a request


class _Rendered(NamedTuple):
    snapshot: Snapshot
    metrics: bytes
    metrics_gzipped: bytes
    made: float


async def _with_pauses(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Yield the pieces, and now and then let the event loop answer requests."""
    slice_ends = 0.0
    for piece in pieces:
        if time.monotonic() > slice_ends:
            await asyncio.sleep(0)
            slice_ends = time.monotonic() + SLICE_SECONDS
        yield piece


class SnapshotCache:
    """The latest snapshot and its rendered metrics, so that no request reads from the machine.

    `Agent` publishes each snapshot here, and the routes read it.
    """

    def __init__(self, max_age: float, detail: Collection[str] = (), *, dcgm: bool = False) -> None:
        self._renderer = Renderer(detail, dcgm=dcgm)
        self._max_age = max_age
        self._latest: _Rendered | None = None
        self._rendering = asyncio.Lock()  # keeps an older snapshot from finishing after a newer one

    async def publish(self, snapshot: Snapshot) -> None:
        """Render the snapshot and serve it. Until this returns, requests get the previous one."""
        async with self._rendering:
            plain, gzipped = [], []
            gzip = zlib.compressobj(GZIP_LEVEL, wbits=GZIP_FORMAT)
            async for piece in _with_pauses(self._renderer.render(snapshot)):
                plain.append(piece)
                gzipped.append(gzip.compress(piece))
            gzipped.append(gzip.flush())
            self._latest = _Rendered(snapshot, b"".join(plain), b"".join(gzipped), time.monotonic())

    async def metrics(self, request: web.Request) -> web.Response:
        latest = self._fresh()
        headers = {"Content-Type": CONTENT_TYPE, "Vary": "Accept-Encoding"}
        if ACCEPTS_GZIP.search(request.headers.get("Accept-Encoding", "")):
            return web.Response(body=latest.metrics_gzipped, headers={**headers, "Content-Encoding": "gzip"})
        return web.Response(body=latest.metrics, headers=headers)

    def snapshot(self) -> Snapshot:
        """Return the latest snapshot. Raises 503 while there is no fresh one."""
        return self._fresh().snapshot

    async def healthz(self, _request: web.Request) -> web.Response:
        """Fail only if the agent has stopped making snapshots, which a restart would fix."""
        if self._latest:
            self._fresh()
        return web.Response(text="ok\n")

    async def readyz(self, _request: web.Request) -> web.Response:
        self._fresh()
        return web.Response(text="ok\n")

    def _fresh(self) -> _Rendered:
        if self._latest is None:
            raise web.HTTPServiceUnavailable(text="the agent is starting\n")
        if (age := time.monotonic() - self._latest.made) > self._max_age:
            raise web.HTTPServiceUnavailable(text=f"the latest snapshot is {age:.0f} s old\n")
        return self._latest


SHUTDOWN_TIMEOUT = 0.1
MAX_HEADERS = 64
BACKLOG = 1024
LOOPBACK = "127.0.0.1"
ADVICE = {
    errno.EADDRINUSE: "the port is in use; stop what holds it, or pick another with --listen",
    errno.EADDRNOTAVAIL: "this machine does not have that address",
}


@contextlib.contextmanager
def listening(address: Address, *, on_loopback: bool) -> Iterator[list[socket.socket]]:
    """Bind `address`, and loopback too if asked. The first socket is the one for `address`."""
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(_bind(address))]
        if on_loopback and listeners[0].getsockname()[0] not in (LOOPBACK, *WILDCARDS):
            listeners.append(stack.enter_context(_bind(Address(LOOPBACK, address.port))))
        yield listeners


def _bind(address: Address) -> socket.socket:
    listener = None
    try:
        family, kind, _, _, endpoint = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(endpoint)
        listener.listen(BACKLOG)
    except OSError as error:
        if listener:
            listener.close()
        raise SettingsError(
            f"cannot listen on {address}: {ADVICE.get(error.errno or 0, error.strerror)}"
        ) from None
    return listener


@web.middleware
async def report_bugs(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Log a handler's unexpected exception with its traceback, and answer 500."""
    try:
        return await handler(request)
    except web.HTTPException:
        raise
    except Exception:
        log.exception("internal error in %s %s", request.method, request.path)
        raise web.HTTPInternalServerError from None


def _as_one_debug_line(record: logging.LogRecord) -> bool:
    """Log only the error's type. Its message quotes the malformed header, which may hold a token."""
    log.debug("%s: %s", record.getMessage(), type(record.exc_info[1]).__name__ if record.exc_info else "")
    return False


# aiohttp logs a traceback for every malformed request, so a port scan would bury the lines that matter.
# `report_bugs` has logged our own errors, so all that reaches this logger is the clients' doing.
protocol_log = log.getChild("protocol")
protocol_log.addFilter(_as_one_debug_line)


async def serve_routes(
    listeners: Sequence[socket.socket], tls: Tls | None, routes: list[web.RouteDef]
) -> None:
    """Serve the routes until cancelled, with the limits on clients."""
    connections = Connections(tls.identity if tls else None)
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[connections.watch, report_bugs])
    app.add_routes(routes)
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=protocol_log,
        auto_decompress=False,
        max_headers=MAX_HEADERS,
        shutdown_timeout=SHUTDOWN_TIMEOUT,
    )
    await runner.setup()
    assert runner.server
    try:
        async with asyncio.TaskGroup() as tasks:
            for listener in listeners:
                tasks.create_task(connections.accept(listener, runner.server))
    finally:
        await runner.cleanup()
