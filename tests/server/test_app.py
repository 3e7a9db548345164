"""What the unsigned routes answer before the first snapshot, with an old one, and after a bug."""

import asyncio
import gzip
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request
from msgspec.structs import replace

from ringwatch.model.gpu import GpuReading
from ringwatch.model.snapshot import Readings, Snapshot
from ringwatch.server import app
from ringwatch.server.app import SnapshotCache, report_bugs

MAX_AGE = 45
ROUTES = ("healthz", "readyz", "metrics")
SNAPSHOT = Snapshot(
    findings=(), node="node", member="node:1", version="1", time=0, members=1, holds={}, backends=(),
    rails=(), lanes=(), collectors=(), readings=Readings(), known_gpus=GpuReading(),
)  # fmt: skip


async def statuses(cache):
    found = {}
    for route in ROUTES:
        try:
            found[route] = (await getattr(cache, route)(make_mocked_request("GET", "/"))).status
        except web.HTTPException as error:
            found[route] = error.status
    return found


async def metrics_of(cache):
    return (await cache.metrics(make_mocked_request("GET", "/"))).body


async def test_a_starting_agent_is_alive_but_not_ready():
    assert await statuses(SnapshotCache(MAX_AGE)) == {"healthz": 200, "readyz": 503, "metrics": 503}


async def test_an_old_snapshot_gives_503_until_the_next(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(app, "time", clock)
    cache = SnapshotCache(MAX_AGE)
    await cache.publish(SNAPSHOT)
    clock.monotonic = lambda: MAX_AGE
    assert await statuses(cache) == dict.fromkeys(ROUTES, 200)
    clock.monotonic = lambda: MAX_AGE + 1
    assert await statuses(cache) == dict.fromkeys(ROUTES, 503)
    await cache.publish(SNAPSHOT)
    assert await statuses(cache) == dict.fromkeys(ROUTES, 200)


@pytest.mark.parametrize(
    ("accepted", "gzipped"),
    [
        ("gzip", True),
        ("br, GZIP;q=0.5", True),
        ("", False),
        ("identity", False),
        ("gzip;q=0", False),
        ("gzip; q=0.0, identity", False),
    ],
)
async def test_metrics_are_gzipped_for_those_who_accept_it(accepted, gzipped):
    cache = SnapshotCache(MAX_AGE)
    await cache.publish(SNAPSHOT)
    response = await cache.metrics(make_mocked_request("GET", "/", {"Accept-Encoding": accepted}))
    assert response.headers.get("Content-Encoding") == ("gzip" if gzipped else None)
    assert b"ringwatch_build_info" in (gzip.decompress(response.body) if gzipped else response.body)


async def test_each_snapshot_is_served_as_if_none_had_come_before():
    async def scrape(cache, snapshot):
        await cache.publish(snapshot)
        return await metrics_of(cache)

    cache = SnapshotCache(MAX_AGE)
    for version in ("550", "550", "560", None, "560"):
        gpu = version and GpuReading(driver_version=version)
        snapshot = replace(SNAPSHOT, readings=Readings(gpu=gpu))
        text = await scrape(cache, snapshot)
        assert text == await scrape(SnapshotCache(MAX_AGE), snapshot)
        assert (f'version="{version}"'.encode() in text) == bool(version)


async def test_the_last_snapshot_is_served_whole_while_the_next_is_rendered(monkeypatch):
    monkeypatch.setattr(app, "SLICE_SECONDS", -1)
    cache = SnapshotCache(MAX_AGE)
    await cache.publish(SNAPSHOT)
    before, answered = await metrics_of(cache), 0
    publishing = asyncio.create_task(cache.publish(replace(SNAPSHOT, version="2")))
    while not publishing.done():
        assert (await metrics_of(cache), cache.snapshot()) == (before, SNAPSHOT)
        answered += 1
        await asyncio.sleep(0)
    assert answered > before.count(b"# TYPE")
    assert b'version="2"' in await metrics_of(cache)


async def test_a_snapshot_that_is_slow_to_render_does_not_replace_a_newer_one(monkeypatch):
    monkeypatch.setattr(app, "SLICE_SECONDS", -1)
    cache = SnapshotCache(MAX_AGE)
    larger = replace(SNAPSHOT, backends=("tcp",), readings=Readings(gpu=GpuReading(driver_version="550")))
    await asyncio.gather(cache.publish(larger), cache.publish(SNAPSHOT))
    assert cache.snapshot() == SNAPSHOT


async def test_a_bug_in_a_route_is_a_500_with_a_traceback(caplog):
    async def route(_request):
        raise KeyError("a bug")

    with pytest.raises(web.HTTPInternalServerError):
        await report_bugs(make_mocked_request("GET", "/metrics"), route)
    assert "internal error in GET /metrics\nTraceback" in caplog.text
    assert "KeyError: 'a bug'" in caplog.text
