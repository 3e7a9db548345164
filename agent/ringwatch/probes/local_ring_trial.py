"""One worker that runs NCCL among some of this node's GPUs, and what its end means."""

import asyncio
import contextlib
import random
import re
import signal
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ringwatch import isolation
from ringwatch.isolation import Worker, WorkerError, WorkerTimeoutError
from ringwatch.model.rings import Obstacle, Skip
from ringwatch.probes import nccl_log
from ringwatch.probes.admission import GpuAdmission
from ringwatch.probes.probe import STARVED_SHARE

# All else stays as the job has it: P2P, shared memory, NVLS and the topology are what is under test.
PINNED: dict[str, str | None] = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",  # would compete with jobs for localhost:28028
    "NCCL_COMM_BLOCKING": "1",
    "NCCL_DEBUG": "WARN",
    # Few and small buffers, or admission would take the probe's memory for a job's.
    "NCCL_MIN_NCHANNELS": "1",
    "NCCL_MAX_NCHANNELS": "2",
    "NCCL_MIN_P2P_NCHANNELS": "1",
    "NCCL_MAX_P2P_NCHANNELS": "2",
    "NCCL_NVLS_NCHANNELS": "2",
    "NCCL_BUFFSIZE": "1048576",
    # These describe a job's communicator, or write to a job's files.
    "NCCL_ALGO": None,
    "NCCL_PROTO": None,
    "NCCL_COMM_ID": None,
    "NCCL_GRAPH_FILE": None,
    "NCCL_GRAPH_DUMP_FILE": None,
    "NCCL_TOPO_DUMP_FILE": None,
}
# Any other signal comes from outside, as from the OOM killer.
CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
TAKEN = re.compile("out.of.memory|DEVICE_UNAVAILABLE|busy or unavailable", re.IGNORECASE)
# These come of the container and the NCCL that the ring ran in, whichever GPUs they strike.
OWN_LIMITS = re.compile(
    "/dev/shm|shared memory|Too many open files|Resource temporarily unavailable|Cannot allocate memory"
    "|driver version is insufficient|no kernel image"
)
CLOSING_TIME = 5  # for a worker to destroy its communicators, and again for the driver to free its contexts


class Phase(StrEnum):
    LOAD = "load"
    DRIVER = "driver"
    CONTEXTS = "contexts"
    INIT = "init"
    EXCHANGE = "exchange"
    ALLREDUCE = "allreduce"
    DONE = "done"


class Failure(NamedTuple):
    phase: Phase
    detail: str
    crashed: bool = False
    corrupt: bool = False

    @property
    def is_own_limit(self) -> bool:
        return bool(OWN_LIMITS.search(self.detail))


class _Progress(Struct):
    phase: Phase
    error: str = ""
    corrupt: bool = False
    log: str = ""


class _RingWorker(Worker):
    @property
    def crash(self) -> signal.Signals | None:
        status = self._transport.get_returncode() or 0
        # An interpreter that is a shell script reports its child's signal as 128 and the number.
        return next((each for each in CRASHES if status in (-each, 128 + each)), None)

    def cpu_waits(self) -> dict[str, float]:
        """By thread, since NCCL sets up each GPU on one of its own."""
        waits = {}
        with contextlib.suppress(OSError):
            for thread in Path(f"/proc/{self.pid}/task").iterdir():
                with contextlib.suppress(OSError):
                    waits[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
        return waits


class TrialRunner:
    """`variables` are laid over this process's environment. `timeout` is each phase's, for two GPUs."""

    def __init__(
        self, python: str | None, variables: Mapping[str, str | None], timeout: float, admission: GpuAdmission
    ) -> None:
        self._argv = isolation.command("local_ring", python=python, site_packages=True)
        self._variables = variables
        self._timeout = timeout
        self._admission = admission
        self._stopped: Worker | None = None

    def survivors(self) -> list[int]:
        return [self._stopped.pid] if self._stopped and self._stopped.alive else []

    async def run(self, uuids: Sequence[str]) -> Failure | Obstacle | None:
        """None is a pass. The caller has the GPUs' turn. Even if it is cancelled, it stops its worker."""
        if stuck := self.survivors():
            return Obstacle(Skip.WORKER_STUCK, f"process {stuck[0]} has been killed, and is still there")
        if obstacle := await self._admission.confirm_idle():
            return obstacle
        pinned = {**self._variables, **PINNED, "CUDA_VISIBLE_DEVICES": ",".join(uuids)}
        try:
            worker = await _RingWorker.start(self._argv, pinned)
        except WorkerError as error:
            return Obstacle(Skip.WORKER_FAILED, str(error))
        guard = asyncio.create_task(self._admission.watch_several(uuids, worker.pid))
        trial = asyncio.create_task(self._follow_to_its_end(worker, len(uuids)))
        try:
            await asyncio.wait([guard, trial], return_when=asyncio.FIRST_COMPLETED)
            return guard.result() if guard.done() else trial.result()
        finally:
            trial.cancel()
            self._stopped = worker
            try:
                await worker.stop()
            finally:
                guard.cancel()  # only now, or the dying worker would be taken for a job

    async def _follow_to_its_end(self, worker: _RingWorker, count: int) -> Failure | Obstacle | None:
        result = await self._follow(worker, count)
        if result is None:
            await worker.wait(CLOSING_TIME)
        if not await worker.stop():
            await worker.wait(CLOSING_TIME)
        return result

    async def _follow(self, worker: _RingWorker, count: int) -> Failure | Obstacle | None:
        # More GPUs take longer, and a deadline that only they miss would read as "any eight fail".
        timeout = self._timeout * max(count / 2, 1)
        worker.send({"count": count, "seed": random.getrandbits(32)})
        progress = _Progress(Phase.LOAD)
        while progress.phase is not Phase.DONE and not progress.error:
            waits = worker.cpu_waits()
            try:
                progress = await worker.receive(_Progress, timeout)
            except WorkerTimeoutError as error:
                lost = (wait - waits.get(thread, 0) for thread, wait in worker.cpu_waits().items())
                if max(lost, default=0) > timeout * STARVED_SHARE:
                    return Obstacle(Skip.STARVED, f"{error}, for want of CPU time")
                if progress.phase in (Phase.LOAD, Phase.DRIVER):  # a slow disk, or GPUs that must be woken
                    return Obstacle(Skip.WORKER_FAILED, f"NCCL and CUDA did not load within {timeout:g} s")
                return Failure(progress.phase, f"it hung for {timeout:g} s")
            except WorkerError as error:
                if not worker.crash or progress.phase is Phase.LOAD:
                    return Obstacle(Skip.WORKER_FAILED, str(error))
                return Failure(progress.phase, f"it died of {worker.crash.name}", crashed=True)
        return _reported(progress) if progress.error else None


def _reported(progress: _Progress) -> Failure | Obstacle:
    detail = ": ".join(filter(None, [progress.error, nccl_log.parse(progress.log).error]))
    if progress.phase is Phase.LOAD:
        return Obstacle(Skip.NO_LIBRARY, detail)
    if progress.phase is Phase.DRIVER:
        return Obstacle(Skip.NO_GPU, detail)
    if TAKEN.search(detail):
        return Obstacle(Skip.GPU_OWNED, detail)
    return Failure(progress.phase, detail, corrupt=progress.corrupt)
