"""Tells a worker that hangs in a driver from one that the scheduler does not run."""

import contextlib
import os
import time
from collections import defaultdict
from typing import NamedTuple

from ringwatch.isolation import Message, Worker, WorkerError, WorkerTimeoutError

SAMPLES = 10  # in one deadline
FOR_WANT_OF_CPU = "for want of CPU time"


class WorkerStarvedError(WorkerError):
    """A worker missed its deadline because it got too little CPU time."""


class Thread(NamedTuple):
    state: str = ""  # R is running or runnable, and D is blocked in the kernel
    ran: float = 0  # seconds on a CPU
    waited: float = 0  # seconds in a run queue


def threads_of(pid: int) -> dict[str, Thread]:
    """Read the scheduler's figures for each thread of a process, by thread ID."""
    threads = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208 - a Path would intern every ID
            with contextlib.suppress(OSError, IndexError):
                threads[name] = _thread(f"/proc/{pid}/task/{name}")
    return threads


def _thread(folder: str) -> Thread:
    with open(f"{folder}/stat", "rb") as file:  # noqa: PTH123
        fields = file.read().rpartition(b")")[2].split()
    ran, waited = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), 0.0
    # A kernel may be built without this file.
    with contextlib.suppress(OSError), open(f"{folder}/schedstat", "rb") as file:  # noqa: PTH123
        waited = int(file.read().split()[1]) / 1e9
    return Thread(fields[0].decode(), ran, waited)


async def receive(worker: Worker, kind: type[Message], timeout: float, starved_share: float) -> Message:
    """Receive a message as `Worker.receive` does, but raise WorkerStarvedError if the CPU was at fault.

    That is so if a thread waited for a CPU for more than `starved_share` of the deadline. The kernel adds
    up a wait only when it ends, so the threads' states are sampled as well. The deadline is counted in
    samples, so that it does not run out while the agent's whole cgroup is throttled.
    """
    step, before = timeout / SAMPLES, threads_of(worker.pid)
    runnable: defaultdict[str, float] = defaultdict(float)
    for _ in range(SAMPLES):
        with contextlib.suppress(WorkerTimeoutError):
            return await worker.receive(kind, step)
        threads = threads_of(worker.pid)
        for name, thread in threads.items():
            runnable[name] += step if thread.state == "R" else 0

    late = f"the worker did not answer within {timeout:g} s"
    for name, thread in threads.items():
        start = before.get(name, Thread())
        lost = max(thread.waited - start.waited, runnable[name] - (thread.ran - start.ran))
        if lost > timeout * starved_share:
            raise WorkerStarvedError(f"{late}, {FOR_WANT_OF_CPU}")
    raise WorkerTimeoutError(late)


class KilledWorker:
    """A worker that outlived SIGKILL. Even to exit it needs CPU time, so it may not be stuck at all."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._killed = time.monotonic()
        self._ran = sum(thread.ran for thread in threads_of(pid).values())

    @property
    def is_starved(self) -> bool:
        """Whether it is runnable, and neither blocked in the kernel nor spinning there."""
        threads = threads_of(self._pid).values()
        states = {thread.state for thread in threads}
        spins = (
            sum(thread.ran for thread in threads) - self._ran > max(time.monotonic() - self._killed, 1) / 4
        )
        return "R" in states and "D" not in states and not spins
