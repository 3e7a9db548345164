"""Finds out which NCCL the probes would load. Ranks with different versions must never meet."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping

from msgspec import Struct

from ringwatch import isolation
from ringwatch.isolation import Worker, WorkerError, WorkerTimeoutError
from ringwatch.probes.probe import STARVED_SHARE
from ringwatch.sensors import cpu_starvation

log = logging.getLogger(__name__)

TIMEOUT = 60


class Found(Struct, frozen=True):
    version: int = 0  # as ncclGetVersion gives it
    error: str = ""
    # When NCCL is looked for through Paddle:
    paddle: str = ""
    cuda: bool = False


class NcclLibrary:
    """Looks once the library is wanted, and again each interval, since it can be installed or upgraded."""

    script = "libnccl"
    oldest = 21700  # the layout of the config structure that the worker passes

    def __init__(
        self,
        python: str | None,
        interval: float,
        changed: Callable[[], None],
        pinned: Mapping[str, str | None] | None = None,
    ) -> None:
        self._argv = isolation.command(self.script, python=python, site_packages=True)
        self._pinned = pinned
        self._interval = interval
        self._changed = changed
        self._survivor: Worker | None = None
        self.wanted = asyncio.Event()
        self.found = Found()

    @property
    def version(self) -> str:
        """Empty unless probes can use it."""
        return _dotted(self.found.version) if self.found.version >= self.oldest else ""

    @property
    def error(self) -> str:
        if 0 < self.found.version < self.oldest:
            return f"NCCL reports version {self.found.version}, which is older than {_dotted(self.oldest)}"
        return self.found.error

    @property
    def description(self) -> str:
        return f"NCCL {self.version}" if self.version else ""

    async def run(self) -> None:
        await self.wanted.wait()
        while True:
            found = await self._inspect()
            if found != self.found:
                self.found = found
                if self.description:
                    log.info("probes use %s", self.description)
                self._changed()
            await asyncio.sleep(self._interval)

    def survivors(self) -> list[int]:
        return [self._survivor.pid] if self._survivor and self._survivor.alive else []

    async def _inspect(self) -> Found:
        if self.survivors():
            return self.found
        try:
            return await self._ask_worker()
        except WorkerTimeoutError as error:
            # A slow disk removes no library.
            return self.found if self.description else Found(error=str(error))
        except WorkerError as error:
            return Found(error=str(error))

    async def _ask_worker(self) -> Found:
        worker = await Worker.start(self._argv, self._pinned)
        try:
            while True:
                # On a node that a job keeps busy, an import at low priority takes minutes.
                with contextlib.suppress(cpu_starvation.WorkerStarvedError):
                    return await cpu_starvation.receive(worker, Found, TIMEOUT, STARVED_SHARE)
        finally:
            self._survivor = None if await worker.stop() else worker


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
