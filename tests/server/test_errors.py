"""Clients' mistakes are kept out of the log, which must not hide the agent's own."""

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from ringwatch.server.app import report_bugs


async def test_a_bug_in_a_route_is_a_500_with_a_traceback(caplog):
    async def route(_request):
        raise KeyError("a bug")

    with pytest.raises(web.HTTPInternalServerError):
        await report_bugs(make_mocked_request("GET", "/metrics"), route)
    assert "internal error in GET /metrics\nTraceback" in caplog.text
    assert "KeyError: 'a bug'" in caplog.text
