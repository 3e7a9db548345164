"""The page and the status API. They only read, and `status_access` covers them all."""

from collections.abc import Callable, Collection

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.model.rings import Member
from ringwatch.model.snapshot import Snapshot
from ringwatch.web.page import page_handlers
from ringwatch.web.status_access import StatusAccess
from ringwatch.web.status_messages import MEMBERS_PATH, STATUS_PATH, SUMMARY_PATH, Members, summarise


class StatusRoutes:
    def __init__(
        self,
        access: StatusAccess,
        snapshot: Callable[[], Snapshot],
        members: Callable[[], Collection[Member]],
        node_names: Callable[[], dict[str, str]],
    ) -> None:
        self._access = access
        self._handlers = {
            STATUS_PATH: _as_json(snapshot),
            SUMMARY_PATH: _as_json(lambda: summarise(snapshot())),
            MEMBERS_PATH: _as_json(lambda: Members(snapshot().member, list(members()), node_names())),
            **page_handlers(snapshot, members),
        }

    def routes(self) -> list[web.RouteDef]:
        return [web.get(path, self._access.guard(handler)) for path, handler in self._handlers.items()]


def _as_json(read: Callable[[], object]) -> Handler:
    async def handle(_request: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(read()), content_type="application/json")

    return handle
