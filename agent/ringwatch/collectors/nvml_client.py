"""Talks to the worker process that has NVML open, so that a hung driver cannot hang the agent."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator

from msgspec import Struct

from ringwatch import isolation
from ringwatch.collectors.base import CollectorError, CollectorHungError
from ringwatch.isolation import KilledWorker, Worker, WorkerError, WorkerStarvedError, WorkerTimeoutError
from ringwatch.model.gpu import GpuReading

LOAD_TIMEOUT = 60
START_TIMEOUT = 60  # Without persistence mode, NVML takes seconds for each GPU that it wakes.
STARVED_SHARE = 0.5  # of a deadline, spent waiting for a CPU


class Unavailable(Struct, frozen=True):
    """NVML's error when it does not work at all."""

    code: int
    error: str


class Reply(Struct, frozen=True):
    unavailable: Unavailable | None
    reading: GpuReading = GpuReading()


class NvmlClient:
    """Keeps one NVML worker for the GPU collector, sends it one request at a time, and replaces it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._worker: Worker | None = None  # the latest, which may have ended
        self._awaits_request = False  # the worker has started, owes no reply and was not told to stop
        self._unkillable: KilledWorker | None = None
        self._queue = asyncio.Lock()
        self._exchange: asyncio.Task[GpuReading | Unavailable | CollectorError] | None = None
        self._latest_failure = CollectorError()

    @property
    def stuck_pid(self) -> int | None:
        worker, killed = self._worker, self._unkillable
        return worker.pid if worker and worker.alive and killed and not killed.is_starved else None

    async def read(self, *, use_only: bool, afresh: bool = False) -> GpuReading | Unavailable:
        """Read the GPUs. `afresh` starts a new worker, since NVML finds GPUs only when it starts."""
        failure_before = self._latest_failure
        async with self._exclusive():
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
        self._latest_failure = CollectorError("the GPU collector was closed during the read")
        if self._exchange:
            self._exchange.cancel()
        async with self._exclusive():
            await self._stop()

    @contextlib.asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[None]:
        async with self._queue:
            if self._exchange:
                await asyncio.wait([self._exchange])
            yield

    async def _ask_or_stop(self, use_only: bool) -> GpuReading | Unavailable | CollectorError:
        """Ask the worker, and stop it if it is of no more use.

        An error is returned and not raised, since the caller may have been cancelled.
        """
        try:
            answer = await self._ask(use_only)
            self._awaits_request = _worth_keeping_open(answer)
            return answer
        except WorkerError as error:
            is_hung = isinstance(error, WorkerTimeoutError) or self.stuck_pid
            kind = CollectorHungError if is_hung else CollectorError
            self._latest_failure = kind(f"cannot read NVML: {error}")
            return self._latest_failure
        finally:
            if not self._awaits_request:
                await self._stop()

    async def _ask(self, use_only: bool) -> GpuReading | Unavailable:
        worker = self._worker
        if not (worker and worker.alive and self._awaits_request):
            worker = await self._replace_worker()
            await _wait_until_loaded(worker)
            greeting = await _reply_of(worker, START_TIMEOUT)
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
            raise WorkerStarvedError(f"the last worker has not ended yet, {isolation.FOR_WANT_OF_CPU}")
        self._worker = await Worker.start(isolation.command("nvml", site_packages=True))
        self._unkillable = None
        return self._worker

    async def _stop(self) -> None:
        self._awaits_request = False
        if self._worker and not await self._worker.stop():
            self._unkillable = self._unkillable or KilledWorker(self._worker.pid)


async def _wait_until_loaded(worker: Worker) -> None:
    """Wait for the interpreter to start, so that a hung disk is not taken for a hung driver."""
    try:
        await _reply_of(worker, LOAD_TIMEOUT)
    except WorkerTimeoutError:
        raise WorkerError(f"the worker's interpreter did not load within {LOAD_TIMEOUT:g} s") from None


async def _reply_of(worker: Worker, timeout: float) -> Reply:
    """Receive a reply. A worker that jobs starve of CPU time is not taken for a hung driver."""
    return await isolation.receive(worker, Reply, timeout, STARVED_SHARE)


def _worth_keeping_open(answer: GpuReading | Unavailable) -> bool:
    """Return whether to keep the worker. If it reaches no GPU, only a new one can do better.

    A worker that sees a lost GPU is kept, because a new one may no longer list it.
    """
    return isinstance(answer, GpuReading) and bool(answer.gpus or any(gpu.lost for gpu in answer.unreadable))
