"""Runs code that can hang or crash in a worker process, under deadlines.

It also distinguishes a worker that hangs in a driver from one that gets no CPU time.
"""

import asyncio
import contextlib
import fcntl
import io
import os
import shutil
import signal
import sys
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import msgspec

from ringwatch.blocking import STEPS, Deadline, wait_for_event

Message = TypeVar("Message")

WORKERS = Path(__file__).with_name("workers")
STOP_GRACE = 0.5  # seconds between asking a worker to stop and killing it
KILL_GRACE = 0.5  # seconds after which a killed worker counts as stuck in the kernel
NICENESS = 10
NICE = shutil.which("nice", path=os.defpath) or "nice"  # not by PATH, which may lead to a hung file system
EXEC_FAILURES = (126, 127)  # the exit statuses of `nice`, shells and the dynamic loader
MAX_UNREAD_BYTES = 1 << 20
STDERR_TAIL_BYTES = 4096
STDIN, STDOUT = 0, 1


class WorkerError(Exception):
    """A worker could not start, died, broke the protocol or was late. The message is for the operator."""


class WorkerTimeoutError(WorkerError):
    """A worker sent nothing before its deadline."""


def command(script: str, *, python: str | None = None, site_packages: bool = False) -> list[str]:
    """Return the command line of a script in `workers/`.

    A script that needs no site-packages skips them, and runs through quick_start.py. Ring workers start in
    every round, so their start must be cheap.
    """
    quick = [] if site_packages else ["-S", str(WORKERS / "quick_start.py")]
    return [python or sys.executable, *quick, str(WORKERS / f"{script}.py")]


def environment(pinned: Mapping[str, str | None]) -> dict[str, str]:
    """Return the agent's environment without its settings and secrets. A pinned None removes a variable."""
    merged = {**os.environ, **pinned}
    return {
        name: value
        for name, value in merged.items()
        if value is not None and not name.startswith("RINGWATCH_")
    }


async def output_of(argv: Sequence[str], pinned: Mapping[str, str | None]) -> str:
    """Run another program as a worker, and return what it prints. The caller sets the deadline."""
    worker = await Worker.start(argv, pinned)
    try:
        return await worker.output()
    finally:
        await worker.stop()


class Worker(asyncio.SubprocessProtocol):
    """One worker process, which sends and receives lines of JSON. Whoever starts it must stop it."""

    _transport: asyncio.SubprocessTransport

    def __init__(self, lifeline: "_Lifeline") -> None:
        self._lifeline = lifeline
        self._lines: deque[bytes] = deque()
        self._partial_line = b""
        self._unread_bytes = 0
        self._has_printed = False
        self._stderr_tail = b""
        self._changed = asyncio.Event()
        self._gone = asyncio.Event()  # it has exited, and so has any child that shared its pipes
        self._stopping: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, argv: Sequence[str], pinned: Mapping[str, str | None] | None = None) -> Self:
        try:
            with contextlib.ExitStack() as unless_started:
                lifeline = unless_started.enter_context(contextlib.closing(_Lifeline()))
                # A group of its own keeps a terminal's Ctrl-C away, and lets one signal reach its children.
                # A session of its own would also get its own share of the CPU, whatever its niceness.
                _, worker = await asyncio.get_running_loop().subprocess_exec(
                    lambda: cls(lifeline),
                    *_niced(argv),
                    env=environment(pinned or {}),
                    process_group=0,
                    pass_fds=[lifeline.workers_end.fileno()],
                )
                unless_started.pop_all()
        except (OSError, RuntimeError) as error:  # Python 3.11 needs a thread to wait for each child
            raise WorkerError(f"cannot start the worker: {error}") from error
        _offer_to_oom_killer(worker.pid)
        return worker

    @property
    def pid(self) -> int:
        return self._transport.get_pid()

    @property
    def alive(self) -> bool:
        """Whether the worker or a child runs. A wrapper script may end before the child with the device."""
        return not self._has_exited or (not self._gone.is_set() and self._signal_group(0))

    @property
    def _has_exited(self) -> bool:
        return self._transport.get_returncode() is not None

    def send(self, message: object) -> None:
        """Queue a message. If the worker is dead, the next receive says so."""
        stdin = self._transport.get_pipe_transport(STDIN)
        if isinstance(stdin, asyncio.WriteTransport) and not stdin.is_closing():
            stdin.write(msgspec.json.encode(message) + b"\n")

    async def receive(self, kind: type[Message], timeout: float, steps: int = STEPS) -> Message:
        try:
            line = await self._next_line(Deadline(timeout, steps))
        except TimeoutError:
            if self._has_exited:
                raise WorkerError(self._describe_exit()) from None
            raise WorkerTimeoutError(f"the worker did not answer within {timeout:g} s") from None
        try:
            return msgspec.json.decode(line, type=kind)
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise WorkerError(f"the worker printed {line[:80]!r}, which is not a message: {error}") from None

    async def output(self) -> str:
        """Wait for the exit, and return all that was printed. Raises WorkerError unless the status is 0."""
        await self._gone.wait()
        if self._transport.get_returncode() != 0:
            raise WorkerError(self._describe_exit())
        if self._unread_bytes > MAX_UNREAD_BYTES:
            raise WorkerError("the worker floods its output")
        return b"\n".join([*self._lines, self._partial_line]).decode(errors="replace").rstrip()

    async def stop(self) -> bool:
        """Ask the worker to end, then kill it. False means that the kernel still holds it (state D)."""
        if self._stopping is None:
            self._stopping = asyncio.create_task(self._end())
        # Shielded, so that SIGKILL still follows SIGTERM if the caller is cancelled.
        await asyncio.shield(self._stopping)
        return not self.alive

    async def wait(self, timeout: float) -> None:
        """Return when the worker has ended, or else after `timeout`."""
        await wait_for_event(self._gone, timeout)

    async def _end(self) -> None:
        for signal_number, grace in ((signal.SIGTERM, STOP_GRACE), (signal.SIGKILL, KILL_GRACE)):
            if self.alive:
                self._signal_group(signal_number)
                await self.wait(grace)
        if not self.alive:
            self._transport.close()

    def _signal_group(self, signal_number: int) -> bool:
        try:
            os.killpg(self.pid, signal_number)
        except ProcessLookupError:
            return False
        return True

    async def _next_line(self, deadline: Deadline) -> bytes:
        while self._unread_bytes <= MAX_UNREAD_BYTES:
            if self._lines:
                line = self._lines.popleft()
                self._unread_bytes -= len(line) + 1
                return line
            if self._gone.is_set():
                raise WorkerError(self._describe_exit())
            self._changed.clear()
            await deadline.wait(self._changed)
        raise WorkerError("the worker floods its output")

    def _describe_exit(self) -> str:
        status = self._transport.get_returncode() or 0
        last_line = self._stderr_tail.decode(errors="replace").strip().splitlines()[-1:]
        if status in EXEC_FAILURES and last_line and not self._has_printed:
            return f"cannot start the worker: {last_line[0].removeprefix(f'{NICE}: ')}"
        how = f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited {status}"
        return ": ".join([f"the worker {how}", *last_line])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport
        self._lifeline.tie(self.pid)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != STDOUT:
            self._stderr_tail = (self._stderr_tail + data)[-STDERR_TAIL_BYTES:]
        elif self._unread_bytes <= MAX_UNREAD_BYTES:
            self._has_printed = True
            self._unread_bytes += len(data)
            *lines, self._partial_line = (self._partial_line + data).split(b"\n")
            self._lines.extend(lines)
            self._changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport.close()
        self._lifeline.close()
        self._gone.set()
        self._changed.set()


class _Lifeline:
    """A pipe that makes the kernel kill a worker's process group when the agent dies.

    PR_SET_PDEATHSIG in the worker would not do: behind a wrapper script, its parent is the script.
    """

    def __init__(self) -> None:
        reading, writing = os.pipe()
        self.workers_end, self._own_end = io.FileIO(reading), io.FileIO(writing, "w")

    def tie(self, group: int) -> None:
        """Have the kernel send SIGKILL to the group when the agent's end of the pipe closes."""
        if self.workers_end.closed:  # the start was called off
            return
        with self.workers_end as end, contextlib.suppress(ProcessLookupError):
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        self.workers_end.close()
        self._own_end.close()


def _niced(argv: Sequence[str]) -> list[str]:
    """Start the command through `nice`, so that a hung file system stops only the worker.

    A parent is suspended until its child's first exec is done, and a job's interpreter is often on NFS.
    """
    return [NICE, "-n", str(max(NICENESS - os.nice(0), 0)), *argv]


def _offer_to_oom_killer(pid: int) -> None:
    # This fails if the worker has already exited, which its first receive reports.
    # Not pathlib, which would intern every pid and in time cost 1 MiB.
    with contextlib.suppress(OSError), io.FileIO(f"/proc/{pid}/oom_score_adj", "w") as file:
        file.write(b"1000")


SAMPLES = 10  # of the threads' states, within one deadline
FOR_WANT_OF_CPU = "for want of CPU time"


class WorkerStarvedError(WorkerError):
    """A worker missed its deadline because it got too little CPU time."""


class _Thread(NamedTuple):
    state: str = ""  # R is running or runnable, and D is blocked in the kernel
    ran: float = 0  # seconds on a CPU
    waited: float = 0  # seconds in a run queue


def threads_of(pid: int) -> dict[str, _Thread]:
    """Read the scheduler's figures for each thread of a process, by thread ID."""
    threads = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208 - a Path would intern every ID
            with contextlib.suppress(OSError, IndexError):
                threads[name] = _thread(f"/proc/{pid}/task/{name}")
    return threads


def _thread(folder: str) -> _Thread:
    with open(f"{folder}/stat", "rb") as file:  # noqa: PTH123
        fields = file.read().rpartition(b")")[2].split()
    ran, waited = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), 0.0
    # A kernel may be built without this file.
    with contextlib.suppress(OSError), open(f"{folder}/schedstat", "rb") as file:  # noqa: PTH123
        waited = int(file.read().split()[1]) / 1e9
    return _Thread(fields[0].decode(), ran, waited)


async def receive(worker: Worker, kind: type[Message], timeout: float, starved_share: float) -> Message:
    """Receive a message as `Worker.receive` does, but raise WorkerStarvedError if the CPU was at fault.

    The CPU is at fault if a thread waited for a CPU for more than `starved_share` of the deadline. The kernel
    adds up a wait only when it ends, so the threads' states are sampled as well. The deadline is counted in
    samples, so that it does not run out while the agent's whole cgroup is throttled.
    """
    step, before = timeout / SAMPLES, threads_of(worker.pid)
    runnable: defaultdict[str, float] = defaultdict(float)
    for _ in range(SAMPLES):
        with contextlib.suppress(WorkerTimeoutError):
            return await worker.receive(kind, step, steps=1)
        threads = threads_of(worker.pid)
        for name, thread in threads.items():
            runnable[name] += step if thread.state == "R" else 0

    late = f"the worker did not answer within {timeout:g} s"
    for name, thread in threads.items():
        start = before.get(name, _Thread())
        lost = max(thread.waited - start.waited, runnable[name] - (thread.ran - start.ran))
        if lost > timeout * starved_share:
            raise WorkerStarvedError(f"{late}, {FOR_WANT_OF_CPU}")
    raise WorkerTimeoutError(late)


class KilledWorker:
    """A worker that outlived SIGKILL. It needs CPU time to exit, so it may be starved and not stuck."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._killed = time.monotonic()
        self._ran = sum(thread.ran for thread in threads_of(pid).values())

    @property
    def is_starved(self) -> bool:
        """Whether it is runnable, and neither blocked in the kernel nor spinning there."""
        threads = threads_of(self._pid).values()
        states = {thread.state for thread in threads}
        ran = sum(thread.ran for thread in threads) - self._ran
        spins = ran > max(time.monotonic() - self._killed, 1) / 4
        return "R" in states and "D" not in states and not spins
