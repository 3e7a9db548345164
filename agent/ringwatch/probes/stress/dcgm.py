"""Runs DCGM's diagnostic, and ends it as fast as a probe when a job arrives.

`dcgmi` only asks the host engine, which starts `nvvs` to do the work. Asked to stop, the engine sends `nvvs`
SIGTERM every four seconds, and SIGKILL only after the fourth. So the agent kills what is left of it.
"""

import asyncio
import contextlib
import functools
import os
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from ringwatch import isolation
from ringwatch.blocking import ThreadRunner
from ringwatch.isolation import Worker, WorkerError
from ringwatch.model.gpu import Gpu
from ringwatch.model.rings import Obstacle, SkipReason
from ringwatch.probes.stress.runner import ON_REQUEST, LoadRunner

MAX_SECONDS = {1: 300, 2: 1200, 3: 7200}  # by level; several times what eight GPUs take
ENGINES = ("nv-hostengine", "dcgmi")  # without a host engine, `dcgmi` embeds one
STOP_GRACE = 0.3  # for `nvvs` to put the GPUs' settings back
LATE_START_LOOKS = 6  # scans for a late `nvvs`: an engine may still start one after it is told to stop
MAX_ANCESTORS = 6
SCAN_TIMEOUT = 2


class DcgmOutput(Struct, frozen=True):
    is_installed: bool = True
    status: int = 0
    output: str = ""


class _Process(NamedTuple):
    pid: int
    name: str
    parent: int
    started: float  # seconds after boot


def _process(pid: int) -> _Process | None:
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123
        name, _, rest = file.read().decode(errors="replace").partition("(")[2].rpartition(")")
        fields = rest.split()
        return _Process(pid, name, int(fields[1]), (int(fields[19]) + 1) / os.sysconf("SC_CLK_TCK"))
    return None


def _lineage(pid: int) -> Iterator[_Process]:
    for _ in range(MAX_ANCESTORS):
        if (process := _process(pid)) is None:
            return
        yield process
        pid = process.parent


class Diagnostic:
    """One run of `dcgmi diag`. An engine runs one at a time, so any new `nvvs` is this one's."""

    def __init__(self, runner: LoadRunner, level: int) -> None:
        self._runner = runner
        self._level = level
        self._threads = ThreadRunner()
        self._started = 0.0

    async def run(self, gpus: tuple[Gpu, ...]) -> DcgmOutput | Obstacle:
        self._started = time.clock_gettime(time.CLOCK_BOOTTIME)
        try:
            worker = await Worker.start(isolation.command("dcgm", site_packages=True))
        except WorkerError as error:
            return Obstacle(SkipReason.WORKER_FAILED, str(error))
        uuids, seconds = [gpu.uuid for gpu in gpus], MAX_SECONDS[self._level]
        is_own = functools.partial(self._is_own, worker.pid)
        guard = asyncio.create_task(self._runner.admission.watch(uuids, worker.pid, ON_REQUEST, is_own))
        worker.send({"level": self._level, "seconds": seconds})
        reply = asyncio.create_task(worker.receive(DcgmOutput, 2 * seconds))
        try:
            await asyncio.wait([guard, reply], return_when=asyncio.FIRST_COMPLETED)
            return guard.result() if guard.done() else reply.result()
        except WorkerError as error:
            return Obstacle(SkipReason.WORKER_FAILED, str(error))
        finally:
            has_ended = reply.done() and not reply.exception()
            reply.cancel()
            try:
                await asyncio.shield(worker.stop() if has_ended else self._stop(worker))
            finally:
                guard.cancel()
                self._runner.note_stopped(worker)

    def _is_own(self, worker: int, pid: int) -> bool:
        return any(each.pid == worker or self._is_nvvs(each) for each in _lineage(pid))

    def _is_nvvs(self, process: _Process) -> bool:
        if process.name != "nvvs" or process.started < self._started:
            return False
        return (parent := _process(process.parent)) is not None and parent.name in ENGINES

    async def _stop(self, worker: Worker) -> None:
        running = await self._scan()  # first, since an embedded engine's `nvvs` loses its parent
        stopped = time.clock_gettime(time.CLOCK_BOOTTIME)
        await asyncio.gather(worker.stop(), asyncio.sleep(STOP_GRACE))
        for _ in range(0 if running else LATE_START_LOOKS):
            if running := await self._scan(unless_dcgmi_since=stopped):
                break
            await asyncio.sleep(STOP_GRACE)
        for process in running:
            if (now := _process(process.pid)) and now.started == process.started:
                with contextlib.suppress(OSError):  # without permission, leave it to the engine
                    os.kill(process.pid, signal.SIGKILL)

    async def _scan(self, unless_dcgmi_since: float = float("inf")) -> list[_Process]:
        """List `nvvs` and its children. List none if a newer `dcgmi`, such as a prolog's, may own them."""

        def scan() -> list[_Process]:
            pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())  # noqa: PTH208
            recent = [each for each in map(_process, pids) if each and each.started >= self._started]
            if any(each.name == "dcgmi" and each.started >= unless_dcgmi_since for each in recent):
                return []
            return [each for each in recent if any(map(self._is_nvvs, _lineage(each.pid)))]

        with contextlib.suppress(OSError):
            return await self._threads.run("processes", scan, SCAN_TIMEOUT)
        return []
