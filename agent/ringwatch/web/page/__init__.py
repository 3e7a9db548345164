"""The page at `/`."""

from collections.abc import Callable, Collection

from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.model.rings import Member
from ringwatch.model.snapshot import Snapshot

INDEX = "ringwatch: see /metrics, /api/v1/status, /healthz and /readyz\n"


def page_handlers(
    snapshot: Callable[[], Snapshot], members: Callable[[], Collection[Member]]
) -> dict[str, Handler]:
    async def index(_request: web.Request) -> web.Response:
        return web.Response(text=INDEX)

    return {"/": index}
