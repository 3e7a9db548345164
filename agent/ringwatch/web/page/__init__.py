"""The page at `/`. It is rendered when it is asked for, and nothing of it is kept."""

from collections.abc import Callable, Collection
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.model.rings import Member
from ringwatch.model.snapshot import Snapshot
from ringwatch.web.page.document import POLICY, outage_page, status_page

HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": POLICY,
    "Content-Type": "text/html; charset=utf-8",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def page_handlers(
    snapshot: Callable[[], Snapshot], members: Callable[[], Collection[Member]]
) -> dict[str, Handler]:
    """`snapshot` raises 503, with the reason, while there is no fresh one."""

    async def page(request: web.Request) -> web.Response:
        try:
            latest = snapshot()
        except web.HTTPServiceUnavailable as error:
            body = outage_page((error.text or error.reason).strip())
            return web.Response(body=body, status=error.status, headers=HEADERS)
        version = repr(latest.time)
        headers = {**HEADERS, "ETag": f'W/"{version}"'}
        if any(shown.value == version for shown in request.if_none_match or ()):
            return web.Response(status=HTTPStatus.NOT_MODIFIED, headers=headers)
        return web.Response(body=status_page(latest, members(), request.scheme), headers=headers)

    return {"/": page}
