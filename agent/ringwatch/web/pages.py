"""Holds the latest snapshot, rendered. A request reads nothing from the machine."""

import asyncio
import re
import time
import zlib
from collections.abc import AsyncIterator, Collection, Iterable
from typing import NamedTuple

from aiohttp import web

from ringwatch.model.snapshot import Snapshot
from ringwatch.web.metrics.exposition import CONTENT_TYPE, Renderer

ACCEPTS_GZIP = re.compile(r"\bgzip(?!\s*;\s*q=0(?!\.0*[1-9]))", re.IGNORECASE)  # a weight of 0 refuses it
GZIP_LEVEL, GZIP_FORMAT = 3, 16 + zlib.MAX_WBITS
TURN_SECONDS = 0.0002


class _Rendered(NamedTuple):
    snapshot: Snapshot
    metrics: bytes
    metrics_gzipped: bytes
    made: float


async def _in_turns(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Lets the event loop answer requests now and then."""
    turn_ends = 0.0
    for piece in pieces:
        if time.monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + TURN_SECONDS
        yield piece


class Pages:
    def __init__(self, max_age: float, detail: Collection[str] = (), *, dcgm: bool = False) -> None:
        self._renderer = Renderer(detail, dcgm=dcgm)
        self._max_age = max_age
        self._latest: _Rendered | None = None
        self._rendering = asyncio.Lock()  # or an older snapshot could finish after a newer one

    async def publish(self, snapshot: Snapshot) -> None:
        """Until this returns, requests get the snapshot before."""
        async with self._rendering:
            plain, gzipped = [], []
            gzip = zlib.compressobj(GZIP_LEVEL, wbits=GZIP_FORMAT)
            async for piece in _in_turns(self._renderer.render(snapshot)):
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
        """Raises 503 while there is no fresh one."""
        return self._fresh().snapshot

    async def healthz(self, _request: web.Request) -> web.Response:
        """Fails only if the agent has stopped making snapshots, which a restart would mend."""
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
