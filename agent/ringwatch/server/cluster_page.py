"""The server of `ringwatch ui`: the cluster's page, each member's page, and who may read them."""

import asyncio
import contextlib
import gc
import socket
from collections.abc import Callable, Collection, Sequence
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.cluster.discovery import is_ip_address
from ringwatch.fleet.poll import Fleet, Poller, StaleError
from ringwatch.model.protocol import PeerError
from ringwatch.server.app import serve_routes
from ringwatch.server.auth import CHALLENGE, offers_token
from ringwatch.views.cluster import MAX_QUERY, PAGES, ClusterView
from ringwatch.views.templating import runbook
from ringwatch.views.units import ago

WAIT = 3  # for a fresh round; the page's script gives a request 5 s
OPEN_PATHS = "/healthz", "/runbook"


class ClusterPage:
    """Serves the routes of `ringwatch ui`, which only read. With `tokens`, every reader must give one."""

    def __init__(
        self, poller: Poller, hosts: Collection[str] = (), tokens: Callable[[], Sequence[bytes]] | None = None
    ) -> None:
        self._poller, self._tokens = poller, tokens
        self._hosts = {"localhost", *(host.lower().removesuffix(".") for host in hosts)}
        self._view: tuple[Fleet, asyncio.Task[ClusterView]] | None = None
        self._rendering = asyncio.Lock()  # so that viewers of one page share its rendering

    async def serve(self, listeners: Sequence[socket.socket]) -> None:
        """Ask the agents and serve the pages, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._poller.run())
            tasks.create_task(serve_routes(listeners, None, self.routes()))

    def routes(self) -> list[web.RouteDef]:
        handlers = {"/": self._cluster, "/node": self._node, "/runbook": runbook, "/healthz": _healthz}
        return [web.get(path, self._guarded(handler)) for path, handler in handlers.items()]

    def _guarded(self, handler: Handler) -> Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            if not self._is_own_name(request):
                raise web.HTTPForbidden(text="this page does not go by that host name: see --allow-host\n")
            if self._tokens and request.path not in OPEN_PATHS and not offers_token(request, self._tokens()):
                text = "this needs the status token, as the password under any user name\n"
                raise web.HTTPUnauthorized(text=text, headers=CHALLENGE)
            try:
                return await handler(request)
            except StaleError as error:
                return PAGES.outage(str(error), title="Cluster" if request.path == "/" else "")

        return guarded

    def _is_own_name(self, request: web.Request) -> bool:
        """Check the Host header against DNS rebinding. An IP address cannot be rebound, so any is allowed."""
        host = ""
        with contextlib.suppress(ValueError):
            host = (request.url.raw_host or "") if request.headers.get("Host") else ""
        return is_ip_address(host) or host.lower().removesuffix(".") in self._hosts

    async def _latest_view(self) -> ClusterView:
        fleet = await self._poller.fleet(WAIT)
        if self._view is None or self._view[0] is not fleet:
            self._view = fleet, asyncio.create_task(asyncio.to_thread(_new_view, fleet))
        return await asyncio.shield(self._view[1])

    async def _cluster(self, request: web.Request) -> web.Response:
        view = await self._latest_view()
        if (unchanged := PAGES.unchanged(request, repr(view.time))) is not None:
            return unchanged
        async with self._rendering:
            body = await asyncio.to_thread(view.render, request.query.get("q", "").strip()[:MAX_QUERY])
        response = PAGES.response(body, repr(view.time))
        response.enable_compression()
        return response

    async def _node(self, request: web.Request) -> web.Response:
        """Serve a member's page.

        The `name` parameter selects a listed member, and is never dialled itself.
        """
        view = await self._latest_view()
        if not (node := view.find(request.query.get("name", ""))):
            return PAGES.outage("no member has that name", HTTPStatus.NOT_FOUND)
        try:
            snapshot = await self._poller.snapshot(node)
        except PeerError as error:
            last = f". Its last answer came {ago(node.heard, view.time)}" if node.heard else ""
            return PAGES.outage(f"{error}{last}", title=node.name)
        version = f"{view.time!r}-{snapshot.time!r}"
        if (unchanged := PAGES.unchanged(request, version)) is not None:
            return unchanged
        return PAGES.response(view.node_page(node, snapshot), version)


def _new_view(fleet: Fleet) -> ClusterView:
    gc.collect()  # earlier views are in reference cycles, and each holds a whole round
    return ClusterView(fleet)


async def _healthz(_request: web.Request) -> web.Response:
    """Answer the kubelet's probes, which do not count as viewers."""
    return web.Response(text="ok\n")
