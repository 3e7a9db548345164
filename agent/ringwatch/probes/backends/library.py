"""Finds out which NCCL or framework the workers would load. Ranks of different versions must never meet."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from msgspec import Struct

from ringwatch import isolation
from ringwatch.config.settings import Settings
from ringwatch.isolation import Worker, WorkerError, WorkerStarvedError, WorkerTimeoutError, receive
from ringwatch.model.backends import NCCL, STARVED_SHARE, BackendSpec

log = logging.getLogger(__name__)

TIMEOUT = 60
MIN_NCCL_INTERVAL = 30
MIN_FRAMEWORK_INTERVAL = 120  # an import takes seconds of a CPU


class Found(Struct, frozen=True):
    """A library worker's reply."""

    version: int = 0  # as ncclGetVersion gives it
    error: str = ""
    # When NCCL is looked for through a framework:
    release: str = ""
    cuda: bool = False


class LibraryCheck(ABC):
    """Runs a worker that loads a backend's library, and keeps what it found.

    The first run waits until the backend sets `wanted`. It is repeated each interval, since a library can be
    installed or upgraded.
    """

    name: str  # of the worker, in a `worker_stuck` finding
    script: str  # in workers/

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
        self._unkillable: Worker | None = None
        self.wanted = asyncio.Event()
        self.found = Found()

    @property
    @abstractmethod
    def description(self) -> str:
        """The library and its version, or "" if probes cannot use it. Ranks meet only where it is equal."""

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

    def unkillable_workers(self) -> list[int]:
        return [self._unkillable.pid] if self._unkillable and self._unkillable.alive else []

    async def _inspect(self) -> Found:
        if self.unkillable_workers():
            return self.found
        try:
            return await self._ask_worker()
        except WorkerTimeoutError as error:
            # A timeout may be a slow disk, so keep a library that was found before.
            return self.found if self.description else Found(error=str(error))
        except WorkerError as error:
            return Found(error=str(error))

    async def _ask_worker(self) -> Found:
        worker = await Worker.start(self._argv, self._pinned)
        try:
            while True:
                # On a node that a job keeps busy, an import at low priority takes minutes.
                with contextlib.suppress(WorkerStarvedError):
                    return await receive(worker, Found, TIMEOUT, STARVED_SHARE)
        finally:
            self._unkillable = None if await worker.stop() else worker


class NcclLibrary(LibraryCheck):
    name = "NCCL version"
    script = "libnccl"
    oldest = 21700  # the first whose config structure has the layout that the worker passes

    @classmethod
    def create(cls, settings: Settings, changed: Callable[[], None]) -> "NcclLibrary":
        return cls(settings.python, max(settings.timing(NCCL).interval, MIN_NCCL_INTERVAL), changed)

    @property
    def version(self) -> str:
        """NCCL's version, or "" if probes cannot use it."""
        return _dotted(self.found.version) if self.found.version >= self.oldest else ""

    @property
    def error(self) -> str:
        if 0 < self.found.version < self.oldest:
            return f"NCCL reports version {self.found.version}, which is older than {_dotted(self.oldest)}"
        return self.found.error

    @property
    def description(self) -> str:
        return f"NCCL {self.version}" if self.version else ""


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


class FrameworkLibrary(NcclLibrary):
    """Paddle or PyTorch, and the NCCL that it loads."""

    oldest = 21000  # the first in which NCCL_NET prevents a fallback to sockets

    def __init__(
        self, framework: str, spec: BackendSpec, settings: Settings, changed: Callable[[], None]
    ) -> None:
        self._framework = framework
        self.name, self.script = f"{framework} version", f"{spec.name}_library"
        interval = max(settings.timing(spec).interval, MIN_FRAMEWORK_INTERVAL)
        # This check also runs during jobs, and the import alone may open the GPUs.
        super().__init__(settings.python, interval, changed, settings.nccl_env | {"CUDA_VISIBLE_DEVICES": ""})

    @property
    def description(self) -> str:
        build = f"{self._framework} {self.found.release}"
        if self.found.cuda:
            return f"{build} over NCCL {self.version}" if self.version else ""
        return f"{build} over gloo" if self.found.release else ""
