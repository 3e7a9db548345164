"""Puts questions about libraries to a child of the job's interpreter."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec import Struct

from ringwatch import isolation
from ringwatch.isolation import Worker, WorkerError, WorkerTimeoutError

Answer = TypeVar("Answer")
Version = tuple[int, ...]

FIRST_LONG_CODE = 20000  # 2.8.4 is 2804, and 2.9.6 is 20906


class Nccl(Struct, frozen=True):
    path: str = ""
    code: int = 0
    error: str = ""

    @property
    def version(self) -> Version:
        major, rest = divmod(self.code, 10000 if self.code >= FIRST_LONG_CODE else 1000)
        return major, *divmod(rest, 100)

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))

    def __str__(self) -> str:
        return f"NCCL {self.release} from {self.path}"


class Framework(Struct, frozen=True):
    name: str
    version: str  # empty if its files do not say
    cuda: str  # empty for a build without it
    nccl: Nccl | None = None  # None if it loads none, or has one compiled in
    opens: str = ""  # the name that it asks the loader for
    built_for: str = ""  # the NCCL that its package requires

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()


class Software(Struct, frozen=True):
    frameworks: tuple[Framework, ...] = ()
    nccl: Nccl = Nccl()  # what the usual name, or else NVIDIA's wheel, gives
    copies: tuple[Nccl, ...] = ()
    wheels: tuple[str, ...] = ()  # NVIDIA's NCCL packages

    @property
    def gpu_frameworks(self) -> list[Framework]:
        return [each for each in self.frameworks if each.cuda]

    @property
    def jobs_nccl(self) -> Nccl | None:
        loaded = (*(each.nccl for each in self.frameworks), self.nccl)
        return next((each for each in loaded if each and each.path), None)


class Cuda(Struct, frozen=True):
    error: str = ""  # why libcuda does not load
    path: str = ""
    version: int = 0  # the newest CUDA that it supports: 12040 is 12.4
    status: int = 0
    status_name: str = ""


class NetworkLibraries(Struct, frozen=True):
    plugin: str = ""  # the path of NCCL's network plugin, if one loads
    error: str = ""  # why libibverbs does not load
    opened: tuple[str, ...] = ()
    refused: dict[str, str] = {}


class Inspector:
    """Each question has a worker of its own. One that hangs or crashes gives its error as the answer."""

    def __init__(self, python: str | None, timeout: float) -> None:
        self._argv = isolation.command("libraries", python=python, site_packages=True)
        self._timeout = timeout

    async def software(self) -> Software | WorkerError:
        return await self._ask(Software, {"question": "software"}, {})

    async def cuda(self, gpu_uuid: str | None) -> Cuda | WorkerError:
        """CUDA is started on this GPU alone, which is quicker than on all. Without one it is only loaded."""
        request = {"question": "cuda", "initialise": gpu_uuid is not None}
        return await self._ask(Cuda, request, {"CUDA_VISIBLE_DEVICES": gpu_uuid})

    async def network(self, verbs: Sequence[str], plugins: Sequence[str]) -> NetworkLibraries | WorkerError:
        request = {"question": "network", "verbs_names": verbs, "plugin_names": plugins}
        return await self._ask(NetworkLibraries, request, {})

    async def _ask(
        self, kind: type[Answer], request: object, pinned: Mapping[str, str | None]
    ) -> Answer | WorkerError:
        try:
            worker = await Worker.start(self._argv, pinned)
            try:
                worker.send(request)
                return await worker.receive(kind, self._timeout)
            finally:
                await worker.stop()
        except WorkerError as error:
            return error


async def find_software(
    named: str | None, environment: Mapping[str, str], timeout: float
) -> tuple[str, Software | WorkerError]:
    """Returns the job's interpreter, and what it has.

    Unless one is named, that is the first that has NCCL or a CUDA framework: `python` and `python3` on the
    PATH, and then ringwatch's own.
    """
    on_path = (shutil.which(name, path=environment.get("PATH")) for name in ("python", "python3"))
    answers = []
    for python in [named] if named else dict.fromkeys(filter(None, [*on_path, sys.executable])):
        found = await Inspector(python, timeout).software()
        is_for_gpus = isinstance(found, Software) and (found.gpu_frameworks or found.jobs_nccl)
        if is_for_gpus or isinstance(found, WorkerTimeoutError):  # what hangs here would hang the job
            return python, found
        answers.append((python, found))
    # An old system Python cannot run the worker, and runs no job either.
    return next((each for each in answers if isinstance(each[1], Software)), answers[0])
