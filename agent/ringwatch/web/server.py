"""The listener and its routes."""

import contextlib
import errno
import socket
from collections.abc import AsyncIterator

from aiohttp import web

from ringwatch.config.settings import SettingsError
from ringwatch.config.tokens import Tokens
from ringwatch.config.values import Address
from ringwatch.web.client import MAX_BODY_BYTES
from ringwatch.web.errors import protocol_log, report_bugs
from ringwatch.web.pages import Pages
from ringwatch.web.signed_routes import Desks, signed_routes
from ringwatch.web.status_routes import StatusRoutes

SHUTDOWN_TIMEOUT = 0.1
KEEPALIVE_TIMEOUT = 150  # longer than the usual scrape intervals
ADVICE = {
    errno.EADDRINUSE: "the port is in use; stop what holds it, or pick another with --listen",
    errno.EADDRNOTAVAIL: "this machine does not have that address",
}


def bind(address: Address) -> socket.socket:
    listener = None
    try:
        family, kind, _, _, endpoint = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(endpoint)
        listener.listen()
    except OSError as error:
        if listener:
            listener.close()
        raise SettingsError(
            f"cannot listen on {address}: {ADVICE.get(error.errno or 0, error.strerror)}"
        ) from None
    return listener


def application(pages: Pages, status: StatusRoutes, desks: Desks, tokens: Tokens) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[report_bugs])
    app.add_routes(
        [
            web.get("/metrics", pages.metrics),
            web.get("/healthz", pages.healthz),
            web.get("/readyz", pages.readyz),
            *status.routes(),
            *signed_routes(desks, tokens),
        ]
    )
    return app


@contextlib.asynccontextmanager
async def serving(app: web.Application, listener: socket.socket) -> AsyncIterator[None]:
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=protocol_log,
        auto_decompress=False,
        keepalive_timeout=KEEPALIVE_TIMEOUT,
        shutdown_timeout=SHUTDOWN_TIMEOUT,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
