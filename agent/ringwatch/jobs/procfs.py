"""Reads a rank from /proc. Nothing here signals, traces or runs in the process."""

# A Path for each thread would cost more than reading it.
# ruff: noqa: PTH208

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ringwatch.blocking import ThreadRunner

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
TIMEOUT = 5
MAX_ENVIRONMENT, MAX_STATUS, MAX_BYTES = 1 << 20, 1 << 16, 4096
MAX_THREADS, MAX_DESCENDANTS, MAX_ANCESTORS = 512, 128, 3
CGROUPS = "/sys/fs/cgroup"

# All that is kept of a rank's environment. In each group, the first that is set counts.
RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
OF_THE_JOB = (
    "SLURM_JOB_ID", "MASTER_ADDR", "MASTER_PORT", "PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS",
    "JAX_COORDINATOR_ADDRESS", "PMIX_NAMESPACE",
)  # fmt: skip
_NAMES = "|".join([*(name for pair in RANK_AND_SIZE for name in pair), *OF_THE_JOB])
_VARIABLE = re.compile(rf"(?:^|\0)({_NAMES})=([\w.:@\[\]-]{{1,200}})(?=[,\0])".encode())
# These wait for requests or for a person, with ranks inside a collective.
_SERVER = re.compile(
    rb"(?:^|\0-m\0|/)(?:vllm|sglang|tritonserver|trtllm-serve|text-generation|lmdeploy|ipykernel)[^/\0]*(?:\0|$)",
    re.IGNORECASE,
)
_SLEEPS = re.compile(rb"\nvoluntary_ctxt_switches:\s*(\d+)")


class Stat(NamedTuple):
    state: str
    parent: int
    user_ticks: int
    system_ticks: int
    started: int  # distinguishes it from a later process with the same ID

    @property
    def ticks(self) -> int:
        return self.user_ticks + self.system_ticks


class Identity(NamedTuple):
    started: int
    ancestors: tuple[int, ...]  # the nearest few, its parent first
    parent_started: int
    variables: dict[str, str]
    serves: bool

    @property
    def parent(self) -> int:
        return self.ancestors[0] if self.ancestors else 0


class Thread(NamedTuple):
    """A thread that is running or runnable."""

    sleeps: int
    user_ticks: int
    system_ticks: int


class ProcessSummary(NamedTuple):
    """The cheap reading of a process, without its threads' states."""

    stat: Stat  # the ticks are those of all threads; a frozen process has the state T
    threads: tuple[int, ...]  # their IDs


class ProcessDetail(NamedTuple):
    """The full reading of a process, with every thread, its I/O and its children."""

    summary: ProcessSummary
    main_ticks: int
    main: Thread | None  # None while it sleeps
    running: dict[int, Thread]  # by ID, without the main thread
    is_in_io: bool  # a thread or a child waits for a disk
    io_bytes: int | None  # with its children's; None if the agent may not read it
    children_ticks: int  # their own children count as children too


class Processes:
    """Reads processes for `JobService`, on a thread and under a deadline. Its calls raise OSError."""

    def __init__(self) -> None:
        self._threads = ThreadRunner()

    async def identify(self, pid: int) -> Identity | None:
        # The kernel takes the process's memory lock for this, so one process must not hold up the others.
        return await self._threads.run(f"process {pid}", functools.partial(identify, pid), TIMEOUT)

    async def summaries(self, started: Mapping[int, int]) -> dict[int, ProcessSummary | None]:
        """Read each process's state and list its threads. `started` has their start times, by ID."""
        return await self._threads.run(
            "ranks", lambda: {pid: read_summary(pid, each) for pid, each in started.items()}, TIMEOUT
        )

    async def details(self, started: Mapping[int, int]) -> dict[int, ProcessDetail | None]:
        """Read every thread of each process."""
        return await self._threads.run(
            "ranks", lambda: {pid: read_detail(pid, each) for pid, each in started.items()}, TIMEOUT
        )


def identify(pid: int) -> Identity | None:
    """Return None if the process has ended."""
    lineage = dict(_lineage(pid))
    if pid not in lineage:
        return None
    found = _VARIABLE.findall(_read(f"/proc/{pid}/environ", MAX_ENVIRONMENT))
    parent = lineage.get(lineage[pid].parent)
    return Identity(
        started=lineage[pid].started,
        ancestors=tuple(each.parent for each in lineage.values()),
        parent_started=parent.started if parent else 0,
        variables={name.decode(): value.decode() for name, value in found},
        serves=any(_SERVER.search(_read(f"/proc/{each}/cmdline")) for each in lineage),
    )


def read_summary(pid: int, started: int) -> ProcessSummary | None:
    """Return None if the process has ended."""
    stat = stat_of(f"/proc/{pid}")
    if stat is None or stat.started != started:
        return None
    if stat.state in "SD" and is_frozen(_read(f"/proc/{pid}/cgroup")):
        stat = stat._replace(state="T")
    return ProcessSummary(stat, _threads(pid))


def is_frozen(cgroups: bytes) -> bool:
    """Whether a process with this `cgroup` file is frozen, as by `scontrol suspend` or `docker pause`.

    Its own state does not show that: it seems to sleep, while its GPU may spin in a collective.
    """
    for controller, path in re.findall(r"^\d+:(freezer|):(/.*)", os.fsdecode(cgroups), re.MULTILINE):
        file = f"freezer{path}/freezer.state" if controller else f"{path}/cgroup.events"
        with contextlib.suppress(OSError):  # the group has been removed
            # From another cgroup namespace, the path leads out of the mount.
            if not path.startswith("/..") and re.search(rb"FROZEN|frozen 1", _read(f"{CGROUPS}/{file}")):
                return True
    return False


def read_detail(pid: int, started: int) -> ProcessDetail | None:
    """Return None if the process has ended."""
    summary, main = read_summary(pid, started), stat_of(f"/proc/{pid}/task/{pid}")
    if summary is None or main is None:
        return None
    running, states = {}, set()
    for thread in summary.threads:
        folder = f"/proc/{pid}/task/{thread}"
        if stat := stat_of(folder):
            states.add(stat.state)
            if stat.state == "R" and (sleeps := _SLEEPS.search(_read(f"{folder}/status", MAX_STATUS))):
                running[thread] = Thread(int(sleeps[1]), stat.user_ticks, stat.system_ticks)
    children = {
        child: stat for child in _descendants(pid, summary.threads) if (stat := stat_of(f"/proc/{child}"))
    }
    own = _io_bytes(pid)
    return ProcessDetail(
        summary=summary,
        main_ticks=main.ticks,
        main=running.pop(pid, None),
        running=running,
        is_in_io="D" in states or any(each.state == "D" for each in children.values()),
        io_bytes=None if own is None else own + sum(_io_bytes(each) or 0 for each in children),
        children_ticks=sum(each.ticks for each in children.values()),
    )


def stat_of(folder: str) -> Stat | None:
    """Read a process's or a thread's `stat`. Return None if it has ended."""
    fields = _read(f"{folder}/stat").rpartition(b")")[2].split()
    if not fields or fields[0] in (b"Z", b"X"):
        return None
    return Stat(fields[0].decode(), *(int(fields[each]) for each in (1, 11, 12, 19)))


def _threads(pid: int) -> tuple[int, ...]:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return tuple(map(int, os.listdir(f"/proc/{pid}/task")[:MAX_THREADS]))
    return ()


def _descendants(pid: int, threads: Iterable[int]) -> list[int]:
    """Return the descendants, which may work for the rank: data loaders, checkpoint writers or compilers."""
    found: list[int] = []
    unvisited = [child for thread in threads for child in _children(pid, thread)]
    while unvisited and len(found) < MAX_DESCENDANTS:
        found.append(child := unvisited.pop())  # the youngest first
        unvisited += _children(child, child)
    return found


def _children(pid: int, thread: int) -> list[int]:
    return list(map(int, _read(f"/proc/{pid}/task/{thread}/children").split()))


def _lineage(pid: int) -> Iterator[tuple[int, Stat]]:
    for _ in range(MAX_ANCESTORS + 1):
        if (stat := stat_of(f"/proc/{pid}")) is None:
            return
        yield pid, stat
        pid = stat.parent


def _io_bytes(pid: int) -> int | None:
    read_and_written = _read(f"/proc/{pid}/io").split()[1:4:2]
    return sum(map(int, read_and_written)) if read_and_written else None


def _read(path: str, max_bytes: int = MAX_BYTES) -> bytes:
    """Return nothing if the process has ended or is another user's. Any other error is raised."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read(max_bytes)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
