"""One trial of the local ring: runs a worker on some of the GPUs, and interprets how it ends."""

import asyncio
import random
import re
import signal
from collections.abc import Mapping, Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from msgspec import Struct

from ringwatch import isolation
from ringwatch.isolation import Worker, WorkerError, WorkerStarvedError, WorkerTimeoutError, receive
from ringwatch.model.backends import STARVED_SHARE
from ringwatch.model.rings import AdmissionOverride, Obstacle, SkipReason
from ringwatch.probes.admission import GpuAdmission, stuck_obstacle
from ringwatch.probes.backends.nccl import UNSET, parse_log

# All else stays as the job has it: P2P, shared memory, NVLS and the topology are what is under test.
PINNED: dict[str, str | None] = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",  # would compete with jobs for localhost:28028
    "NCCL_COMM_BLOCKING": "1",
    # Only at this level does NCCL say whether NVLink multicast worked.
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "NVLS",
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
    **UNSET,
}
# Any other signal comes from outside, as from the OOM killer.
CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
TAKEN = re.compile("out.of.memory|DEVICE_UNAVAILABLE|busy or unavailable", re.IGNORECASE)
# These errors come from the container or the NCCL that the ring ran in, not from the GPUs.
OWN_LIMITS = re.compile(
    "/dev/shm|shared memory|Too many open files|Resource temporarily unavailable|Cannot allocate memory"
    "|driver version is insufficient|no kernel image"
)
CUDA_STATUS = re.compile(r"cu\w+ failed with (\d+) ")
SYSTEM_NOT_READY = 802
NO_DEVICE = {100, 101}
DRIVER_MISMATCHES = {34, 35, 803, 804}
MULTICAST_BOUND = re.compile(r"NCCL INFO NVLS (?:rank \d+ \(dev \d+\) alloc done|Mapped MC buffer)")
# NCCL before 2.27 has no message of its own for this, so there the file's name must do.
MULTICAST_FAILED = re.compile(
    r"NCCL WARN (Failed to bind NVLink SHARP.*)"
    r"|nvls\.cc:\d+ (?:\(\w+\) )?NCCL WARN "
    r"(Cuda failure (?:\d+ )?'(?:invalid arg|the operation cannot be|unknown error).*)"
)
# NCCL 2.27 and 2.28 log this, and go on without multicast.
MULTICAST_GIVEN_UP = re.compile(r"NCCL INFO (Failed to bind NVLink SHARP.*)")
CLOSING_TIME = 5  # for a worker to destroy its communicators, and again for the driver to free its contexts


class Phase(StrEnum):
    LOAD = "load"
    DRIVER = "driver"
    CONTEXTS = "contexts"
    INIT = "init"
    EXCHANGE = "exchange"
    ALLREDUCE = "allreduce"
    STRESS = "stress"
    DONE = "done"


class NodeFault(Enum):
    """A failure whose message shows that it is the whole node's, so that no search is needed."""

    FABRIC_NOT_READY = auto()
    MULTICAST = auto()
    DRIVER_MISMATCH = auto()


class Failure(NamedTuple):
    phase: Phase
    detail: str
    crashed: bool = False
    corrupt: bool = False
    node_fault: NodeFault | None = None

    @property
    def is_own_limit(self) -> bool:
        return not self.node_fault and bool(OWN_LIMITS.search(self.detail))


class LoadFigures(Struct, frozen=True):
    """The fastest of a load's chains of all-reduces."""

    bytes_per_second: float
    size: int
    sums: int  # all-reduces in all
    is_gpu_bound: bool


class TrialProgress(Struct):
    phase: Phase
    error: str = ""
    corrupt: bool = False
    log: str = ""
    figures: LoadFigures | None = None


class _RingWorker(Worker):
    @property
    def crash(self) -> signal.Signals | None:
        status = self._transport.get_returncode() or 0
        # An interpreter that is a shell script reports its child's signal as 128 and the number.
        return next((each for each in CRASHES if status in (-each, 128 + each)), None)


class LocalTrialRunner:
    """Runs the search's trials, one worker at a time, for the agent's schedule or for `doctor`.

    `variables` override this process's environment. `timeout` is for each phase with two GPUs.
    """

    def __init__(
        self, python: str | None, variables: Mapping[str, str | None], timeout: float, admission: GpuAdmission
    ) -> None:
        self._argv = isolation.command("local_ring", python=python, site_packages=True)
        self._variables = variables
        self._timeout = timeout
        self._admission = admission
        self._pinned = PINNED
        self._request: dict[str, float] = {}  # further fields of the worker's request
        self._override: AdmissionOverride | None = None
        self._stopped: Worker | None = None
        self.multicast_worked = False  # in any trial so far

    def unkillable_workers(self) -> list[int]:
        return [self._stopped.pid] if self._stopped and self._stopped.alive else []

    async def run(self, uuids: Sequence[str]) -> Failure | Obstacle | None:
        """Run one trial, and return None if it passes.

        The caller holds the GPU lock. The worker is stopped even if this is cancelled.
        """
        stuck = stuck_obstacle(self.unkillable_workers())
        if obstacle := stuck or await self._admission.confirm_idle(self._override):
            return obstacle
        pinned = {**self._variables, **self._pinned, "CUDA_VISIBLE_DEVICES": ",".join(uuids)}
        try:
            worker = await _RingWorker.start(self._argv, pinned)
        except WorkerError as error:
            return Obstacle(SkipReason.WORKER_FAILED, str(error))
        guard = asyncio.create_task(self._admission.watch(uuids, worker.pid, self._override))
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

    def _note(self, progress: TrialProgress) -> None:
        """Take in each of the worker's messages. `GpuLoad` overrides this."""

    async def _follow_to_its_end(self, worker: _RingWorker, count: int) -> Failure | Obstacle | None:
        result = await self._follow(worker, count)
        if result is None:
            await worker.wait(CLOSING_TIME)
        if not await worker.stop():
            await worker.wait(CLOSING_TIME)
        return result

    async def _follow(self, worker: _RingWorker, count: int) -> Failure | Obstacle | None:
        # More GPUs take longer. With a fixed timeout only large sets would fail, which looks like a fault.
        timeout = self._timeout * max(count / 2, 1)
        worker.send({"count": count, "seed": random.getrandbits(32), **self._request})
        progress = TrialProgress(Phase.LOAD)
        while progress.phase is not Phase.DONE and not progress.error:
            try:
                progress = await receive(worker, TrialProgress, timeout, STARVED_SHARE)
                self._note(progress)
            except WorkerStarvedError as error:
                return Obstacle(SkipReason.STARVED, str(error))
            except WorkerTimeoutError:
                if progress.phase in (Phase.LOAD, Phase.DRIVER):  # a slow disk, or GPUs that must be woken
                    return Obstacle(
                        SkipReason.WORKER_FAILED, f"NCCL and CUDA did not load within {timeout:g} s"
                    )
                return Failure(progress.phase, f"it hung for {timeout:g} s")
            except WorkerError as error:
                if not worker.crash or progress.phase is Phase.LOAD:
                    return Obstacle(SkipReason.WORKER_FAILED, str(error))
                return Failure(progress.phase, f"it died of {worker.crash.name}", crashed=True)
        if progress.error:
            return _reported(progress)
        if given_up := MULTICAST_GIVEN_UP.search(progress.log):
            return Failure(Phase.DONE, given_up[1], node_fault=NodeFault.MULTICAST)
        self.multicast_worked |= bool(MULTICAST_BOUND.search(progress.log))
        return None


def _reported(progress: TrialProgress) -> Failure | Obstacle:
    detail = ": ".join(filter(None, [progress.error, parse_log(progress.log).error]))
    if progress.phase is Phase.LOAD:
        return Obstacle(SkipReason.NO_LIBRARY, detail)
    status = int(match[1]) if (match := CUDA_STATUS.match(progress.error)) else None
    if status == SYSTEM_NOT_READY:
        return Failure(progress.phase, detail, node_fault=NodeFault.FABRIC_NOT_READY)
    if status in DRIVER_MISMATCHES:
        return Failure(progress.phase, detail, node_fault=NodeFault.DRIVER_MISMATCH)
    # A broken fabric can answer the bind with "out of memory", so this comes before TAKEN.
    if match := MULTICAST_FAILED.search(progress.log):
        detail = match[1] or f"NVLink multicast (NVLS) could not be set up: {match[2]}"
        return Failure(progress.phase, detail, node_fault=NodeFault.MULTICAST)
    if progress.phase is Phase.DRIVER and (status is None or status in NO_DEVICE):
        return Obstacle(SkipReason.NO_GPU, detail)
    if TAKEN.search(detail):
        return Obstacle(SkipReason.GPU_OWNED, detail)
    return Failure(progress.phase, detail, corrupt=progress.corrupt)
