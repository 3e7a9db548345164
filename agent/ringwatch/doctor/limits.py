"""The limits that containers and batch systems set too low for NCCL."""

import os
import resource
from pathlib import Path

from ringwatch.doctor.check import Check, as_note, judged, not_checked, with_commands
from ringwatch.model.backends import MIB
from ringwatch.model.catalogue.job import MEMLOCK_LIMIT, SHM_EXHAUSTED
from ringwatch.model.findings import Severity
from ringwatch.probes.backends.base import ENOUGH, memlock_limit

MEMLOCK, SHARED_MEMORY = "Locked memory", "/dev/shm"
SHM = Path("/dev/shm")
ENOUGH_SHM = 900 * MIB  # the 1 GiB that NVIDIA asks for, less a few small files
HOPELESS_SHM = 128 * MIB


def memlock_check(*, rdma: bool, gpu_job: bool) -> Check:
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


def shm_check(*, gpu_job: bool) -> Check:
    if not os.access(SHM, os.W_OK):
        detail = "cannot be written"
        finding = SHM_EXHAUSTED.found(f"{SHM} is missing or {detail}")
    else:
        space = os.statvfs(SHM)
        free, size = space.f_bavail * space.f_frsize, space.f_blocks * space.f_frsize
        detail = f"{free // MIB} of {size // MIB} MiB free" if size else "no limit"
        if not size or free >= ENOUGH_SHM:
            return judged(SHARED_MEMORY, detail)
        leftovers = len(list(SHM.glob("nccl-*")))
        finding = SHM_EXHAUSTED.found(
            f"{SHM} has {detail}" + (f", and {leftovers} of its files are NCCL's" if leftovers else ""),
            severity=Severity.WARNING if free >= HOPELESS_SHM else None,
        )
    return judged(SHARED_MEMORY, detail, [finding if gpu_job else as_note(finding)])
