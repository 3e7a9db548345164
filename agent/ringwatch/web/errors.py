"""Gives a traceback to the agent's own bugs only.

aiohttp logs one for every malformed request too, so a port scan would bury the lines that matter.
"""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler

log = logging.getLogger(__name__)


@web.middleware
async def report_bugs(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException:
        raise
    except Exception:
        log.exception("internal error in %s %s", request.method, request.path)
        raise web.HTTPInternalServerError from None


def _as_one_debug_line(record: logging.LogRecord) -> bool:
    """The error's own words quote the malformed header, which can have a token in it."""
    log.debug("%s: %s", record.getMessage(), type(record.exc_info[1]).__name__ if record.exc_info else "")
    return False


# For aiohttp. With `report_bugs` around the routes, what it has left to log is the clients' doing.
protocol_log = log.getChild("protocol")
protocol_log.addFilter(_as_one_debug_line)
