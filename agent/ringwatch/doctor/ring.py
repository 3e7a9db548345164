"""Doctor's ring among the GPUs. It uses only the caller's own GPUs, or those of a node with no other job."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ringwatch.cluster.kubernetes.api import KubernetesApi
from ringwatch.collectors.base import CollectorError
from ringwatch.collectors.manager import CollectorManager
from ringwatch.config.settings import Settings
from ringwatch.doctor.check import CheckResult, judged, no_answer, not_checked
from ringwatch.doctor.software import Nccl
from ringwatch.jobs.owners import OwnersCollector, is_in_pod, kubelet_socket
from ringwatch.jobs.scheduler import Sources, api_in_pod
from ringwatch.jobs.slurm import SlurmController
from ringwatch.model.gpu import Gpu, GpuReading
from ringwatch.model.node import OwnersReading, SchedulerAnswer
from ringwatch.model.rings import Obstacle, SkipReason
from ringwatch.probes.admission import ReadOwners
from ringwatch.probes.local_ring.run import check_local_ring, too_few, visible_gpus

GKE_DRIVER = Path("/usr/local/nvidia/lib64/libcuda.so.1")  # mounted only into a container that has GPUs
POD_SEES_ALL_GPUS = Obstacle(
    SkipReason.GPU_OWNED,
    "this pod sees all GPUs of the node (NVIDIA_VISIBLE_DEVICES=all), and cannot tell which are other pods'; "
    "give it a limit on nvidia.com/gpu",
)


RING = "GPU ring"
RING_SHOULD_HAVE_RUN = (SkipReason.WORKER_FAILED, SkipReason.STARVED, SkipReason.UNPROVEN)


class RingGpus(NamedTuple):
    gpus: Sequence[Gpu]
    read_owners: ReadOwners  # lists the other allocations, to which the ring gives way


async def ring_check(
    settings: Settings,
    python: str,
    nccl: Nccl | None,
    environment: Mapping[str, str],
    reading: GpuReading,
    collectors: CollectorManager,
    timeout: float,
) -> CheckResult:
    """Run the ring with `nccl`, the copy that the job's framework loads."""
    if nccl:
        # Not LD_LIBRARY_PATH: the same folder could hold another libcuda, which would shadow the job's.
        preload = ":".join(filter(None, [environment.get("LD_PRELOAD"), nccl.path]))
        environment = {**environment, "LD_PRELOAD": preload}
    visible = visible_gpus(reading.gpus, environment)
    if isinstance(visible, Obstacle):
        return not_checked(RING, visible.detail)
    allowed = too_few(visible) or await _gpus_for_ring(settings, environment, reading, visible, timeout)
    if isinstance(allowed, Obstacle):
        return (no_answer if allowed.reason is SkipReason.NO_READINGS else not_checked)(RING, allowed.detail)
    permitted = {**environment, "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in allowed.gpus)}
    outcome = await check_local_ring(
        python, permitted, reading, collectors.read_gpu_use, read_owners=allowed.read_owners
    )
    if outcome.obstacle:
        unchecked = no_answer if outcome.obstacle.reason in RING_SHOULD_HAVE_RUN else not_checked
        return unchecked(RING, outcome.summary)
    if outcome.finding:
        return judged(RING, "among the visible idle GPUs", [outcome.finding])
    return judged(RING, outcome.summary)


async def _gpus_for_ring(
    settings: Settings,
    environment: Mapping[str, str],
    reading: GpuReading,
    visible: Sequence[Gpu],
    timeout: float,
) -> RingGpus | Obstacle:
    """Return the GPUs that the ring may use, or why it may use none.

    The reason is `no_readings` if a scheduler should have answered and did not.
    """
    if _slurm_gave_all_of(visible, reading, environment):
        return RingGpus(visible, _no_owners)
    kubelet = kubelet_socket(settings, environment)
    if kubelet and not settings.pod_resources and not os.access(kubelet, os.W_OK):
        if not is_in_pod(environment):
            return Obstacle(
                SkipReason.GPU_OWNED, "a kubelet runs here, and only root may ask it who has the GPUs"
            )
        if (own := _given_to_pod(visible, reading, environment)) is None:
            return POD_SEES_ALL_GPUS
        visible, kubelet = own, None

    api = api_in_pod(settings, environment) if kubelet else None
    own_names = {_own_job(environment)}
    try:
        sources = Sources(SlurmController(settings.node, environment), api, settings.node_name)
        answer = await sources.ask(timeout) or SchedulerAnswer()
    finally:
        if isinstance(api, KubernetesApi):
            own_names.add(f"{api.namespace}/{socket.gethostname()}")
            await api.aclose()
    collector = OwnersCollector(kubelet, settings.sysfs, lambda: reading)

    async def read_owners() -> OwnersReading:
        owners = (await collector.read()).owners
        return OwnersReading(tuple(each for each in owners if each.name not in own_names | answer.finished))

    try:
        others = [
            *(await read_owners()).owners,
            *(each for each in answer.owners if each.name not in own_names),
        ]
    except CollectorError as error:
        return Obstacle(SkipReason.NO_READINGS, f"the GPUs' owners cannot be read: {error}")
    if others:
        return Obstacle(
            SkipReason.GPU_OWNED, f"{others[0]} has an allocation here; run doctor in a job with GPUs"
        )
    return Obstacle(SkipReason.NO_READINGS, answer.error) if answer.error else RingGpus(visible, read_owners)


async def _no_owners() -> OwnersReading:
    return OwnersReading()


def _own_job(environment: Mapping[str, str]) -> str:
    """Return the caller's Slurm job. An SSH session under pam_slurm_adopt has only the job's cgroup."""
    adopted = re.search(r"slurm[^\n]*/job_(\d+)", Path("/proc/self/cgroup").read_text())
    return environment.get("SLURM_JOB_ID") or (adopted[1] if adopted else "")


def _slurm_gave_all_of(visible: Sequence[Gpu], reading: GpuReading, environment: Mapping[str, str]) -> bool:
    """Whether every visible GPU is the job's. Slurm hides the others, or sets CUDA_VISIBLE_DEVICES."""
    listed = environment.get("SLURM_STEP_GPUS") or environment.get("SLURM_JOB_GPUS")
    if not listed or not _own_job(environment):
        return False
    given = set(listed.split(","))
    chosen = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
    names_only_those = all(each in given or each.startswith("GPU-") for each in chosen)
    return len(reading.gpus) <= len(given) or (names_only_those and len(visible) <= len(given))


def _given_to_pod(
    visible: Sequence[Gpu], reading: GpuReading, environment: Mapping[str, str]
) -> Sequence[Gpu] | None:
    """Return the pod's own GPUs, or None if it may see GPUs that it was not given."""
    listed = environment.get("NVIDIA_VISIBLE_DEVICES", "")
    if listed.startswith("GPU-"):  # a privileged container sees the others as well
        return [gpu for gpu in visible if gpu.uuid in listed.split(",")]
    # CUDA's images set `all`, and a device plugin that works through NVIDIA's runtime replaces it.
    return visible if listed != "all" or reading.unlisted or GKE_DRIVER.exists() else None
