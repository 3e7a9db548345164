"""A node's memory, GPUs and NVSwitches."""

from ringwatch.diagnose.match import Marker, Tier, message
from ringwatch.model.catalogue.gpu import FABRIC_MANAGER_DOWN
from ringwatch.model.catalogue.job import GPU_HARDWARE_FAULT, GPU_OUT_OF_MEMORY, SHM_EXHAUSTED
from ringwatch.model.kernel import (
    NVLINK_5_ERRORS,
    RECOVERY_ACTION_CHANGED,
    XID_MEANINGS,
    Gravity,
    xid_gravity,
)

CONTAINED_MEMORY_ERROR = 94  # the node recovers, but the job does not
_GRAVE_XIDS = {code for code in XID_MEANINGS if xid_gravity(code) is Gravity.FATAL}
_ENDS_A_JOB = "|".join(map(str, sorted(_GRAVE_XIDS - {RECOVERY_ACTION_CHANGED} | {CONTAINED_MEMORY_ERROR})))
_NVLINK_5 = "|".join(map(str, NVLINK_5_ERRORS))
# A size that was read from a collective which never ran.
_NOT_ABSURD = r"(?!\. Tried to allocate more than 1EB)"

SIGNATURES = (
    message(
        SHM_EXHAUSTED,
        "shm_open failed : Permission denied",
        fix="`/dev/shm` cannot be written to. Run `chmod 1777 /dev/shm`.",
    ),
    message(SHM_EXHAUSTED, "posix_fallocate failed", after=r" ?: No space"),
    message(
        SHM_EXHAUSTED,
        "failed to extend /dev/shm",
        "Error while creating shared memory segment",
        "Unable to allocate shared memory",
        "caused by insufficient shared memory",  # a CUDA kernel can lack its own kind
        "workers are out of shared memory",
        "Detail: No space left on device",  # Paddle adds errno to NCCL's "unhandled system error"
        "unable to allocate shared memory(shm)",
        "Not enough space in /dev/shm",
    ),
    message(SHM_EXHAUSTED, "unable to write to file", after=r" </torch_"),
    message(SHM_EXHAUSTED, "nonexistent physical address", "Non-existant physical address", tier=Tier.SETUP),
    message(
        GPU_OUT_OF_MEMORY,
        "Error: CUDA out of memory",
        "Error: HIP out of memory",
        "Out of memory error on GPU",
        "Error: CUDA error: out of memory",
        "exception: CUDA error: out of memory",
        "ResourceExhaustedError",
        "Error: Out of memory allocating",
        after=_NOT_ABSURD,
    ),
    message(GPU_OUT_OF_MEMORY, "Cuda failure 'out of memory'", "Cuda failure 2 'out of memory'"),
    message(
        GPU_OUT_OF_MEMORY,
        "CUDA out of memory",
        "CUDA error: out of memory",
        "cudaErrorMemoryAllocation",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "error(2), out of memory",
        "error (2) : out of memory",
        "RESOURCE_EXHAUSTED: Out of memory",
        "OOM when allocating tensor",
        "CUDA Error: out of memory",
        "cudaMalloc failed: out of memory",
        " GPU memory. Please shrink",  # Paddle 1
        after=_NOT_ABSURD,
        unless_before=r"\bWARNING\b[^.]{,40}",
        until=Marker.PROGRESS,  # trainers skip the batch, or search for the largest that fits
    ),
    message(
        GPU_OUT_OF_MEMORY,
        "No available memory for the cache blocks",
        "is less than desired GPU memory utilization",
        "is larger than the available KV cache memory",
        fix="vLLM has no room for its cache. End leftover processes that `nvidia-smi` shows, change "
        "`--gpu-memory-utilization` as the message says, or lower `--max-model-len`.",
    ),
    message(GPU_OUT_OF_MEMORY, "'out of memory'", before=r"Test CUDA failure \S+ "),
    # NCCL prints these after any CUDA error in an allocation.
    message(
        GPU_OUT_OF_MEMORY,
        "Failed to CUDA calloc",
        "Failed to CUDA malloc",
        "[Rem Allocator] Allocation failed",
        tier=Tier.AMBIGUOUS,
    ),
    message(
        GPU_HARDWARE_FAULT,
        "uncorrectable ECC error",
        "cudaErrorECCUncorrectable",
        "CUDA_ERROR_ECC_UNCORRECTABLE",
        "uncorrectable NVLink error",
        "cudaErrorNvlinkUncorrectable",
        "CUDA_ERROR_NVLINK_UNCORRECTABLE",
        "Unable to determine the device handle for",
        "fallen off the bus",
        "GPU is lost",
        "ERROR_GPU_IS_LOST",
        "GPU requires reset",
        "peer GPU memory over nvlink or a hardware error",
        "P2P is disabled between NVLINK connected GPUs",
        unless_before=r"(?:\bno|\b0|[Vv]olatile|[Aa]ggregate|number of) ",
    ),
    message(
        GPU_HARDWARE_FAULT,
        "Xid (",
        after=rf"(?:PCI:)?(?P<device>[^)]{{1,20}})\): "
        rf"(?:(?:{_ENDS_A_JOB})\b|(?:{_NVLINK_5}),.{{,80}} Fatal )",
    ),
    message(GPU_HARDWARE_FAULT, "caused by previous Xid ", after=rf"(?:{_ENDS_A_JOB}|{_NVLINK_5})\b"),
    message(GPU_HARDWARE_FAULT, "SXid (", after=r"[^)]{1,24}\): \d+, Fatal"),
    message(
        GPU_HARDWARE_FAULT,
        "nvmlDeviceGetHandleBy",
        after=r"\w+\(\d*\) failed: Unknown Error",
        tier=Tier.AMBIGUOUS,
    ),
    message(
        FABRIC_MANAGER_DOWN,
        "system not yet initialized",
        "cudaErrorSystemNotReady",
        "CUDA_ERROR_SYSTEM_NOT_READY",
        "NV_ERR_FABRIC_STATE_OUT_OF_SYNC",
        "nvidia-fabricmanager.service failed",
        "nvidia-fabricmanager.service: Failed",
        "Failed to start NVIDIA fabric manager",
        "fabric manager NVIDIA GPU driver interface version",
        "failed to configure all the available GPUs or NVSwitches",
    ),
    message(FABRIC_MANAGER_DOWN, "Failed to bind NVLink SHARP", after=r"(?!.{,200}Proceeding without)"),
    # The file's name carries the meaning.
    message(
        FABRIC_MANAGER_DOWN,
        "nvls.cc:",
        after=r"\d+ (?:\(\w+\) )?NCCL WARN Cuda failure (?:\d+ )?"
        r"'(?:invalid arg|the operation cannot be|unknown error)",
        until=Marker.PROGRESS,
    ),
)
