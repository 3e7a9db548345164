"""The limits that containers and batch systems often set too low: on memory, open files and disk."""

import contextlib
import os
import re
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path

from ringwatch.blocking import ThreadRunner
from ringwatch.doctor.check import CheckResult, as_note, judged, no_answer, not_checked, with_commands
from ringwatch.model.backends import MIB
from ringwatch.model.catalogue.job import (
    DISK_FULL,
    HOST_OUT_OF_MEMORY,
    MEMLOCK_LIMIT,
    OPEN_FILES_LIMIT,
    SHM_EXHAUSTED,
)
from ringwatch.model.findings import Severity
from ringwatch.probes.backends.base import ENOUGH, memlock_limit

MEMLOCK, SHARED_MEMORY, MEMORY, OPEN_FILES, DISK = "Locked memory", "/dev/shm", "Memory", "Open files", "Disk"
SHM = Path("/dev/shm")
RECOMMENDED_SHM = 900 * MIB  # the 1 GiB that NVIDIA asks for, less a few small files
MIN_SHM = 128 * MIB
MEMORY_PER_RANK = 1024 * MIB  # a framework with a CUDA context takes this before it loads any data
MIN_OPEN_FILES = 4096  # NCCL keeps a socket for each peer of each communicator
MIN_DISK, MIN_INODES = 100 * MIB, 100
CGROUPS = Path("/sys/fs/cgroup")


def memlock_check(*, rdma: bool, gpu_job: bool) -> CheckResult:
    if not rdma:
        return not_checked(MEMLOCK, "only RDMA needs it")
    if (limit := memlock_limit()) is None:
        return judged(MEMLOCK, "unlimited")
    detail = f"{limit // 1024} KiB"
    if limit >= ENOUGH:
        return judged(MEMLOCK, detail)
    can_raise = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] == resource.RLIM_INFINITY
    finding = MEMLOCK_LIMIT.found(
        f"a job here may lock only {detail} (`ulimit -l`), and lacks CAP_IPC_LOCK",
        fix=with_commands("Raise it before the job starts:", "ulimit -l unlimited") if can_raise else "",
    )
    return judged(MEMLOCK, detail, [finding if gpu_job else as_note(finding)])


def shm_check(*, gpu_job: bool) -> CheckResult:
    if not os.access(SHM, os.W_OK):
        detail = "cannot be written"
        finding = SHM_EXHAUSTED.found(f"{SHM} is missing or {detail}")
    else:
        space = os.statvfs(SHM)
        free, size = space.f_bavail * space.f_frsize, space.f_blocks * space.f_frsize
        detail = f"{free // MIB} of {size // MIB} MiB free" if size else "no limit"
        if not size or free >= RECOMMENDED_SHM:
            return judged(SHARED_MEMORY, detail)
        leftovers = len(list(SHM.glob("nccl-*")))
        finding = SHM_EXHAUSTED.found(
            f"{SHM} has {detail}" + (f", and {leftovers} of its files are NCCL's" if leftovers else ""),
            severity=Severity.WARNING if free >= MIN_SHM else None,
        )
    return judged(SHARED_MEMORY, detail, [finding if gpu_job else as_note(finding)])


def memory_check(*, ranks: int) -> CheckResult:
    limits = dict(_memory_limits())
    if not limits:
        return not_checked(MEMORY, "/proc/meminfo cannot be read")
    what = min(limits, key=limits.__getitem__)
    detail = f"{limits[what] // MIB} MiB {what}"
    if limits[what] >= ranks * MEMORY_PER_RANK:
        return judged(MEMORY, detail)
    evidence = (
        f"only {detail}, and each GPU's rank takes {MEMORY_PER_RANK // MIB} MiB before it loads any data"
    )
    return judged(MEMORY, detail, [HOST_OUT_OF_MEMORY.found(evidence, severity=Severity.WARNING)])


def _memory_limits() -> Iterator[tuple[str, int]]:
    """Yield the host's free memory, and the limit of this process's cgroup and of each above it."""
    with contextlib.suppress(OSError):
        for kibibytes in re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text()):
            yield "available", int(kibibytes) * 1024
    with contextlib.suppress(OSError):
        own = Path("/proc/self/cgroup").read_text()
        for controller, path in re.findall(r"(?m)^\d+:(memory|):(/.*)$", own):
            name = "memory.limit_in_bytes" if controller else "memory.max"
            for cgroup in (Path(path), *Path(path).parents):
                with contextlib.suppress(OSError, ValueError):  # it is not mounted here, or says "max"
                    limit = CGROUPS / controller / cgroup.relative_to("/") / name
                    yield f"allowed by the cgroup {cgroup}", int(limit.read_text())


def open_files_check(*, gpu_job: bool) -> CheckResult:
    """Check the hard limit on open files. NCCL raises the soft limit itself."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    detail = f"{soft}" if soft == hard else f"{soft}, which may be raised to {hard}"
    if hard >= MIN_OPEN_FILES:
        return judged(OPEN_FILES, detail)
    finding = OPEN_FILES_LIMIT.found(
        f"a process here may open only {hard} files (`ulimit -Hn`)", severity=Severity.WARNING
    )
    return judged(OPEN_FILES, detail, [finding if gpu_job else as_note(finding)])


async def disk_check(environment: Mapping[str, str], timeout: float, *, gpu_job: bool) -> CheckResult:
    """Check the space where frameworks write by default. A network file system there can hang."""
    folders = [environment.get("TMPDIR") or "/tmp", environment.get("HOME", ""), "."]
    try:
        spaces = await ThreadRunner().run(DISK, lambda: dict(_writable(folders)), timeout)
    except TimeoutError:
        return no_answer(DISK, "the file system of TMPDIR, HOME or the working directory does not answer")
    if not spaces:
        return not_checked(DISK, "none of TMPDIR, HOME and the working directory can be written")
    free = {folder: space.f_bavail * space.f_frsize for folder, space in spaces.items()}
    full = [f"{folder} has {size // MIB} MiB free" for folder, size in free.items() if size < MIN_DISK]
    full += [
        f"{folder} has {space.f_favail} inodes free"
        for folder, space in spaces.items()
        if space.f_files and space.f_favail < MIN_INODES
    ]
    findings = [DISK_FULL.found("; ".join(full), severity=Severity.WARNING)] if full else []
    detail = f"at least {min(free.values()) // MIB} MiB free in {', '.join(free)}"
    return judged(DISK, detail, findings if gpu_job else map(as_note, findings))


def _writable(folders: list[str]) -> Iterator[tuple[str, os.statvfs_result]]:
    for folder in folders:
        with contextlib.suppress(OSError):
            if os.access(folder, os.W_OK) and (space := os.statvfs(folder)).f_blocks:
                yield str(Path(folder).absolute()), space
