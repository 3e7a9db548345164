"""Checks the CUDA driver, and the GPUs that the job's environment leaves visible."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ringwatch.doctor.check import CheckResult, judged, no_answer, not_checked, with_commands
from ringwatch.doctor.software import Cuda, FrameworkInfo
from ringwatch.isolation import WorkerError
from ringwatch.model.catalogue.gpu import FABRIC_MANAGER_DOWN
from ringwatch.model.catalogue.job import (
    CUDA_DRIVER_MISMATCH,
    DUPLICATE_GPU,
    GPU_HARDWARE_FAULT,
    GPU_NOT_VISIBLE,
    IMEX_CHANNEL_MISSING,
)
from ringwatch.model.catalogue.node import GPU_UNUSABLE
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.gpu import Gpu
from ringwatch.model.rings import Obstacle, SkipReason
from ringwatch.model.text import counted
from ringwatch.probes.admission import owner_of
from ringwatch.probes.local_ring.run import visible_gpus

DRIVER, VISIBLE, IMEX = "CUDA driver", "Visible GPUs", "IMEX"
IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")
CAUSES_BY_STATUS = {
    34: CUDA_DRIVER_MISMATCH,  # the stub that comes with the toolkit
    35: CUDA_DRIVER_MISMATCH,
    214: GPU_HARDWARE_FAULT,  # uncorrectable ECC
    802: FABRIC_MANAGER_DOWN,
    803: CUDA_DRIVER_MISMATCH,  # the library is not the kernel module's
    804: CUDA_DRIVER_MISMATCH,  # forward compatibility, on a GPU that has none
}
NO_DRIVER_FIX = (
    "Install NVIDIA's driver on the host. A container gets its library from the NVIDIA runtime: use "
    "`--gpus all`, with `compute` among NVIDIA_DRIVER_CAPABILITIES."
)


def first_gpu(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> str | None:
    """Return the UUID of a GPU that the job sees and that is not split by MIG."""
    visible = visible_gpus(gpus, environment)
    if isinstance(visible, Obstacle):
        return None
    return next((gpu.uuid for gpu in visible if not gpu.use.mig), None)


def driver_check(
    cuda: Cuda | WorkerError, frameworks: Sequence[FrameworkInfo], *, gpu_job: bool
) -> CheckResult:
    if isinstance(cuda, WorkerError):
        return no_answer(DRIVER, f"while it started CUDA, {cuda}")
    if not gpu_job:
        return not_checked(DRIVER, "there is no GPU to try it on")
    if cuda.error:
        evidence = f"there is no CUDA driver for {frameworks[0] if frameworks else 'a job'}: {cuda.error}"
        return judged(DRIVER, "none loads", [CUDA_DRIVER_MISMATCH.found(evidence, fix=NO_DRIVER_FIX)])
    if cuda.status:
        evidence = f"{cuda.path} does not start: error {cuda.status} ({cuda.status_name or 'no name'})"
        return judged(DRIVER, cuda.path, [CAUSES_BY_STATUS.get(cuda.status, GPU_UNUSABLE).found(evidence)])
    major, minor = cuda.version // 1000, cuda.version % 1000 // 10
    # Within a major version, an older driver runs a newer runtime.
    too_new = (
        CUDA_DRIVER_MISMATCH.found(f"{each} needs CUDA {each.cuda}, but the driver has {major}.{minor}")
        for each in frameworks
        if (needed := each.cuda.partition(".")[0]).isdecimal() and int(needed) > major
    )
    return judged(DRIVER, f"CUDA {major}.{minor} from {cuda.path}", too_new)


def visible_count(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> int:
    visible = visible_gpus(gpus, environment)
    return 0 if isinstance(visible, Obstacle) else len(visible)


def imex_checks(
    gpus: Sequence[Gpu], environment: Mapping[str, str], *, multi_node: bool
) -> Iterator[CheckResult]:
    """Check for an IMEX channel. Without one, NCCL fails when a communicator spans nodes over NVLink."""
    if not any(gpu.fabric and gpu.fabric.cluster_uuid for gpu in gpus):
        return
    if environment.get("NCCL_MNNVL_ENABLE") == "0":
        yield not_checked(IMEX, "NCCL_MNNVL_ENABLE=0")
    elif channels := [each.name for each in IMEX_CHANNELS.glob("channel*") if os.access(each, os.R_OK)]:
        yield judged(IMEX, min(channels))
    else:
        found = IMEX_CHANNEL_MISSING.found(
            f"these GPUs are in an NVLink domain, and {IMEX_CHANNELS} has no channel that this user may open",
            severity=None if multi_node else Severity.WARNING,
        )
        yield judged(IMEX, "no channel", [found])


def visible_check(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> CheckResult:
    visible = visible_gpus(gpus, environment)
    if isinstance(visible, Obstacle):
        if visible.reason is SkipReason.NO_GPU:
            return judged(VISIBLE, "none", [DUPLICATE_GPU.found(visible.detail)])
        return not_checked(VISIBLE, visible.detail)
    idle = sum(not owner_of(gpu.use) for gpu in visible)
    detail = f"{len(visible)} of {len(gpus)}, {idle} idle"
    return judged(VISIBLE, detail, _too_few(len(visible), len(gpus), environment))


def _too_few(visible: int, present: int, environment: Mapping[str, str]) -> Iterator[Finding]:
    listed, ranks = environment.get("CUDA_VISIBLE_DEVICES"), environment.get("LOCAL_WORLD_SIZE", "")
    if listed is not None and visible < len(listed.strip(",").split(",")):
        yield GPU_NOT_VISIBLE.found(
            f"CUDA_VISIBLE_DEVICES={listed} leaves {counted(visible, 'GPU')} of the {present} here, "
            "since CUDA stops at the first entry that names none",
            severity=Severity.WARNING if visible else None,
            fix=with_commands("List only GPUs that `nvidia-smi -L` shows, or:", "unset CUDA_VISIBLE_DEVICES"),
        )
    elif ranks.isdecimal() and 1 < visible < int(ranks):  # a launcher may show each rank its own GPU alone
        yield DUPLICATE_GPU.found(f"LOCAL_WORLD_SIZE is {ranks}, with only {visible} GPUs visible")
