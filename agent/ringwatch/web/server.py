"""The listener and its routes."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Iterator, Sequence

from aiohttp import web

from ringwatch.config.settings import SettingsError
from ringwatch.config.tls import Tls
from ringwatch.config.values import WILDCARDS, Address
from ringwatch.web.connections import Connections
from ringwatch.web.errors import protocol_log, report_bugs
from ringwatch.web.pages import Pages
from ringwatch.web.status_routes import StatusRoutes
from ringwatch.web.transport import MAX_BODY_BYTES

SHUTDOWN_TIMEOUT = 0.1
MOST_HEADERS = 64
BACKLOG = 1024
LOOPBACK = "127.0.0.1"
ADVICE = {
    errno.EADDRINUSE: "the port is in use; stop what holds it, or pick another with --listen",
    errno.EADDRNOTAVAIL: "this machine does not have that address",
}


@contextlib.contextmanager
def listening(address: Address, *, on_loopback: bool) -> Iterator[list[socket.socket]]:
    """The first of the sockets is for `address`."""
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


async def serve(
    listeners: Sequence[socket.socket],
    tls: Tls | None,
    pages: Pages,
    status: StatusRoutes,
    signed: list[web.RouteDef],
) -> None:
    """Until it is cancelled."""
    connections = Connections(tls.identity if tls else None)
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[connections.watch, report_bugs])
    app.add_routes(
        [
            web.get("/metrics", pages.metrics),
            web.get("/healthz", pages.healthz),
            web.get("/readyz", pages.readyz),
            *status.routes(),
            *signed,
        ]
    )
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=protocol_log,
        auto_decompress=False,
        max_headers=MOST_HEADERS,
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
