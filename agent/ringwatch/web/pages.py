"""Holds the latest snapshot, rendered. A request reads nothing from the machine."""

import gzip
import re
import time
from collections.abc import Collection
from functools import cached_property

from aiohttp import web

from ringwatch.model.snapshot import Snapshot
from ringwatch.web.metrics.exposition import CONTENT_TYPE, Renderer

ACCEPTS_GZIP = re.compile(r"\bgzip(?!\s*;\s*q=0(?!\.0*[1-9]))", re.IGNORECASE)  # a weight of 0 refuses it


class _Rendered:
    def __init__(self, snapshot: Snapshot, metrics: bytes) -> None:
        self.snapshot = snapshot
        self.metrics = metrics
        self.made = time.monotonic()

    @cached_property
    def metrics_gzipped(self) -> bytes:
        return gzip.compress(self.metrics, compresslevel=3)


class Pages:
    def __init__(self, max_age: float, detail: Collection[str] = (), *, dcgm: bool = False) -> None:
        self._renderer = Renderer(detail, dcgm=dcgm)
        self._max_age = max_age
        self._latest: _Rendered | None = None

    def publish(self, snapshot: Snapshot) -> None:
        self._latest = _Rendered(snapshot, self._renderer.render(snapshot))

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
