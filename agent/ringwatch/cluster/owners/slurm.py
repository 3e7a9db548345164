"""Finds Slurm's jobs by their cgroups.

Neither version of cgroups shows which devices a job may open: v1 lists no denials, and v2 keeps them
in an eBPF program. So the GPUs come from the variables that Slurm sets, and from NVML's processes.
"""

import contextlib
import errno
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ringwatch.cluster.owners.device_ids import gpu_of
from ringwatch.model.gpu import GpuReading
from ringwatch.model.owners import Owner

# With several slurmd on a machine, as in Debian's build, the names carry the node's.
JOB_FOLDERS = (
    "*.slice/*slurmstepd.scope/*",
    *(f"{controller}/slurm*/uid_*/job_*" for controller in ("freezer", "devices", "cpuset", "memory")),
)
JOB_NAME = re.compile(r"job_(\d+)|(s[0-9A-Z]{13})")  # from Slurm 26.05, v2 names it by its SLUID
GPU_VARIABLES = re.compile(rb"(?:^|\0)SLURM_(?:JOB|STEP)_GPUS=([\d,]{1,256})(?=\0)")
VISIBLE_VARIABLE = re.compile(rb"(?:^|\0)CUDA_VISIBLE_DEVICES=([\w,/-]{1,4096})(?=\0)")
JOB_VARIABLE = re.compile(rb"(?:^|\0)SLURM_JOB_ID=(\d{1,10})(?=\0)")
ENVIRONMENTS_PER_CGROUP = 2  # a job may have thousands of processes


def slurm_owners(cgroups: Path, gpus: GpuReading) -> list[Owner]:
    """It blocks, and raises OSError if a job's cgroup cannot be read."""
    jobs: defaultdict[str, list[list[int]]] = defaultdict(list)
    for folder in (each for pattern in JOB_FOLDERS for each in cgroups.glob(pattern)):
        if match := JOB_NAME.fullmatch(folder.name):
            jobs[match[1] or match[2]].extend(_processes_by_cgroup(folder))
    # Slurm may leave the folders of a job that has ended.
    return [owner for job, groups in jobs.items() if groups for owner in _owners(job, groups, gpus)]


def _processes_by_cgroup(job: Path) -> Iterator[list[int]]:
    for folder, _, _ in os.walk(job, onerror=_unless_gone):
        try:
            if pids := Path(folder, "cgroup.procs").read_bytes().split():
                yield list(map(int, pids))
        except OSError as error:
            _unless_gone(error)


def _unless_gone(error: OSError) -> None:
    # A threaded cgroup refuses to list processes; its parent has them.
    if error.errno not in (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP):
        raise error


def _owners(job: str, cgroups: list[list[int]], gpus: GpuReading) -> list[Owner]:
    numbers: set[int] = set()
    devices: set[str] = set()
    for pid in sorted({pid for pids in cgroups for pid in pids[:ENVIRONMENTS_PER_CGROUP]}):
        with contextlib.suppress(OSError):
            environment = Path(f"/proc/{pid}/environ").read_bytes()
            listed = b",".join(GPU_VARIABLES.findall(environment))
            numbers.update(int(number) for number in listed.split(b",") if number)
            devices.update(b",".join(VISIBLE_VARIABLE.findall(environment)).decode().split(","))
            if not job.isdecimal() and (match := JOB_VARIABLE.search(environment)):
                job = match[1].decode()
    pids = {pid for each in cgroups for pid in each}
    uuids = {gpu.uuid for gpu in gpus.gpus if any(each.pid in pids for each in gpu.use.processes or ())}
    uuids |= {gpu_of("", device, gpus) or "" for device in devices} & {gpu.uuid for gpu in gpus.gpus}
    if (numbered := _numbered(numbers, gpus)) >= uuids:
        uuids = numbered
    return [Owner(uuid=uuid, job=job) for uuid in uuids or {""}]


def _numbered(numbers: set[int], gpus: GpuReading) -> set[str]:
    """Returns the GPUs that Slurm's numbers stand for, or none if that would be a guess.

    Slurm counts in PCI order, as NVML does, if gres.conf has AutoDetect or Links. Otherwise it counts by
    device file. With MIG it counts MIG devices.
    """
    if any(gpu.mig_instances for gpu in gpus.gpus):
        return set()
    by_index = {gpu.uuid for gpu in gpus.every if gpu.index in numbers}
    minors = {gpu.uuid: gpu.minor_number for gpu in gpus.gpus if gpu.minor_number is not None}
    by_file = {gpu.uuid for gpu in gpus.every if minors.get(gpu.uuid, gpu.index) in numbers}
    return by_index if by_index == by_file else set()
