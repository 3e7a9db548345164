"""Finds out who has this node's GPUs from local sources: the kubelet, and Slurm's cgroups.

A Slurm job with no step on this node has no cgroup here. `scheduler` asks the controller for those.
"""

import asyncio
import contextlib
import errno
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ringwatch.blocking import ThreadRunner
from ringwatch.collectors.base import CollectorError
from ringwatch.config.settings import Settings
from ringwatch.model.gpu import GpuReading
from ringwatch.model.node import Owner, OwnersReading

TIMEOUT = 3


class OwnersCollector:
    """Reads the GPUs' owners from the kubelet and from Slurm's cgroups. The agent runs it in a loop."""

    def __init__(
        self, kubelet_socket: Path | None, sysfs: Path, known_gpus: Callable[[], GpuReading]
    ) -> None:
        self._cgroups = sysfs / "fs" / "cgroup"
        self._known_gpus = known_gpus
        self._threads = ThreadRunner()
        self._kubelet = None
        if kubelet_socket:
            from ringwatch.jobs.kubelet import Kubelet  # noqa: PLC0415 - gRPC costs memory

            self._kubelet = Kubelet(kubelet_socket)
        self.has_source = bool(kubelet_socket)  # Slurm counts as a source once it has had a job here.

    async def read(self) -> OwnersReading:
        gpus = self._known_gpus()
        try:
            owners = {*await self._pods(gpus), *await self._jobs(gpus)}
        except CollectorError:
            self.has_source = True
            raise
        self.has_source |= bool(owners)
        return OwnersReading(tuple(sorted(owners)))

    async def close(self) -> None:
        """Nothing stays open."""

    async def _pods(self, gpus: GpuReading) -> list[Owner]:
        if not self._kubelet:
            return []
        try:
            async with asyncio.timeout(TIMEOUT):
                allocations = await self._kubelet.allocations()
        except TimeoutError:
            raise CollectorError(f"the kubelet did not answer within {TIMEOUT} s") from None
        return [
            Owner(uuid=uuid, namespace=each.namespace, pod=each.pod, container=each.container)
            for each in allocations
            if (uuid := gpu_of(each.kind, each.device, gpus)) is not None
        ]

    async def _jobs(self, gpus: GpuReading) -> list[Owner]:
        jobs = functools.partial(slurm_owners, self._cgroups, gpus)
        try:
            return await self._threads.run("Slurm jobs", jobs, TIMEOUT)
        except TimeoutError:
            raise CollectorError(f"Slurm's jobs could not be read within {TIMEOUT} s") from None
        except OSError as error:
            raise CollectorError(f"cannot read Slurm's cgroup {error.filename}: {error.strerror}") from None


KUBELET_SOCKET = Path("/var/lib/kubelet/pod-resources/kubelet.sock")


def is_in_pod(environment: Mapping[str, str]) -> bool:
    return "KUBERNETES_SERVICE_HOST" in environment


def kubelet_socket(settings: Settings, environment: Mapping[str, str]) -> Path | None:
    """Return the socket to ask. A pod always gets one, so that a forgotten mount blocks GPU probes."""
    return settings.pod_resources or (KUBELET_SOCKET if is_in_pod(environment) or _has_kubelet() else None)


def _has_kubelet() -> bool:
    try:
        KUBELET_SOCKET.stat()
    except OSError as error:
        return isinstance(error, PermissionError)  # Only root may enter its folder.
    return True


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
    """Find the jobs by their cgroups. This blocks, and raises OSError if a job's cgroup cannot be read.

    Cgroups do not show which devices a job may open: v1 lists no denials, and v2 keeps them in an eBPF
    program. So the GPUs come from the variables that Slurm sets, and from NVML's processes.
    """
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
    """Return the GPUs that Slurm's numbers mean, or none if that would be a guess.

    Slurm counts in PCI order, as NVML does, if gres.conf has AutoDetect or Links. Otherwise it counts by
    device file. With MIG it counts MIG devices.
    """
    if any(gpu.mig_instances for gpu in gpus.gpus):
        return set()
    by_index = {gpu.uuid for gpu in gpus.every if gpu.index in numbers}
    minors = {gpu.uuid: gpu.minor_number for gpu in gpus.gpus if gpu.minor_number is not None}
    by_file = {gpu.uuid for gpu in gpus.every if minors.get(gpu.uuid, gpu.index) in numbers}
    return by_index if by_index == by_file else set()


UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# A shared device has a suffix such as ::3. Older drivers name a MIG device MIG-GPU-UUID/1/0.
WHOLE_GPU = re.compile(f"(?:MIG-)?(GPU-{UUID})")
MIG_DEVICE = re.compile(f"MIG-{UUID}")
# GKE's nvidia0, nvidia0/gi1 and nvidia0/vgpu2, and DRA's gpu-0 and gpu-0-mig-19-0-1.
BY_MINOR_NUMBER = re.compile(r"(?:nvidia|gpu-)(\d+)(?:/.*|-mig-.*)?")
# NVIDIA's network operator names its resources nvidia.com/... as well.
GPU_KIND = re.compile(r"nvidia\.com/(p?gpu|mig-)|(k8s\.)?gpu\.nvidia\.com")


def gpu_of(kind: str, device: str, known: GpuReading) -> str | None:
    """Find the GPU behind the name that a device plugin, a DRA driver or Slurm gives to a device.

    Return its UUID, "" for a GPU that cannot be identified, or None if the device is no GPU.
    """
    if whole := WHOLE_GPU.match(device):
        return whole[1]
    if mig := MIG_DEVICE.match(device):
        return next((gpu.uuid for gpu in known.gpus for each in gpu.mig_instances if each.uuid == mig[0]), "")
    if not GPU_KIND.match(kind):
        return None
    minor = BY_MINOR_NUMBER.fullmatch(device)
    return next((gpu.uuid for gpu in known.gpus if minor and gpu.minor_number == int(minor[1])), "")
