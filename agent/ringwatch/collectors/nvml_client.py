"""Keeps one NVML worker, and takes the callers' requests to it one at a time."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator

from msgspec import Struct

from ringwatch.collectors.base import CollectorError, CollectorHungError
from ringwatch.isolation import (
    FOR_WANT_OF_CPU,
    KilledWorker,
    Worker,
    WorkerError,
    WorkerStarvedError,
    WorkerTimeoutError,
    command,
    receive,
)
from ringwatch.model.gpu import GpuReading

LOAD_TIMEOUT = 60
STARVED_SHARE = 0.5  # of a deadline, spent waiting for a CPU


class Unavailable(Struct, frozen=True):
    """NVML as a whole does not work, and says why."""

    code: int
    error: str


class Reply(Struct, frozen=True):
    unavailable: Unavailable | None
    reading: GpuReading = GpuReading()


class NvmlClient:
    def __init__(self, timeout: float, start_timeout: float) -> None:
        self._timeout = timeout
        self._start_timeout = start_timeout
        self._worker: Worker | None = None  # the latest, which may have ended
        self._awaits_request = False  # the worker has started, owes no reply and was not told to stop
        self._unkillable: KilledWorker | None = None
        self._queue = asyncio.Lock()
        self._exchange: asyncio.Task[GpuReading | Unavailable | CollectorError] | None = None
        self._latest_failure = CollectorError()

    @property
    def stuck_pid(self) -> int | None:
        worker, survivor = self._worker, self._unkillable
        return worker.pid if worker and worker.alive and survivor and not survivor.is_starved else None

    async def read(self, *, use_only: bool, afresh: bool = False) -> GpuReading | Unavailable:
        """`afresh` asks a new worker, since NVML finds GPUs only as it starts."""
        failure_before = self._latest_failure
        async with self._turn():
            # Callers that queued behind a hang share its error, or their deadlines would add up.
            if self._latest_failure is not failure_before:
                raise copy.copy(self._latest_failure)
            if afresh:
                self._awaits_request = False
            # The task outlives a cancelled caller, so every reply is taken and every deadline enforced.
            exchange = self._exchange = asyncio.create_task(self._ask_or_stop(use_only))
            await asyncio.wait([exchange])
        answer = self._latest_failure if exchange.cancelled() else exchange.result()
        if isinstance(answer, CollectorError):
            raise answer
        return answer

    async def close(self) -> None:
        self._latest_failure = CollectorError("the GPU sensor was closed during the read")
        if self._exchange:
            self._exchange.cancel()
        async with self._turn():
            await self._stop()

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._queue:
            if self._exchange:
                await asyncio.wait([self._exchange])
            yield

    async def _ask_or_stop(self, use_only: bool) -> GpuReading | Unavailable | CollectorError:
        """Return a failure rather than raise it, since its caller may be gone."""
        try:
            answer = await self._ask(use_only)
            self._awaits_request = _worth_keeping_open(answer)
            return answer
        except WorkerError as error:
            is_hung = isinstance(error, WorkerTimeoutError) or self.stuck_pid
            self._latest_failure = (CollectorHungError if is_hung else CollectorError)(
                f"cannot read NVML: {error}"
            )
            return self._latest_failure
        finally:
            if not self._awaits_request:
                await self._stop()

    async def _ask(self, use_only: bool) -> GpuReading | Unavailable:
        worker = self._worker
        if not (worker and worker.alive and self._awaits_request):
            worker = await self._replace_worker()
            await _wait_until_loaded(worker)
            greeting = await _reply_of(worker, self._start_timeout)
            if greeting.unavailable:
                return greeting.unavailable
        self._awaits_request = False
        worker.send({"use_only": use_only})
        reply = await _reply_of(worker, self._timeout)
        return reply.unavailable or reply.reading

    async def _replace_worker(self) -> Worker:
        await self._stop()
        if self.stuck_pid:
            raise WorkerError(
                f"the worker (pid {self.stuck_pid}) is stuck in the driver and survived SIGKILL; "
                "reset the GPUs or reboot the node"
            )
        if self._worker and self._worker.alive:
            raise WorkerStarvedError(f"the last worker has not ended yet, {FOR_WANT_OF_CPU}")
        self._worker = await Worker.start(command("nvml", site_packages=True))
        self._unkillable = None
        return self._worker

    async def _stop(self) -> None:
        self._awaits_request = False
        if self._worker and not await self._worker.stop():
            self._unkillable = self._unkillable or KilledWorker(self._worker.pid)


async def _wait_until_loaded(worker: Worker) -> None:
    """A disk that hangs under the interpreter must not pass for a hung driver."""
    try:
        await _reply_of(worker, LOAD_TIMEOUT)
    except WorkerTimeoutError:
        raise WorkerError(f"the worker's interpreter did not load within {LOAD_TIMEOUT:g} s") from None


async def _reply_of(worker: Worker, timeout: float) -> Reply:
    """A worker yields the CPU to jobs, and one that they starve must not pass for a hung driver."""
    return await receive(worker, Reply, timeout, STARVED_SHARE)


def _worth_keeping_open(answer: GpuReading | Unavailable) -> bool:
    """With no GPU in reach, only a new worker can do better.

    A lost GPU is the exception, because a new start may no longer list it.
    """
    return isinstance(answer, GpuReading) and bool(answer.gpus or any(gpu.lost for gpu in answer.unreadable))
