"""The metrics of a GPU's memory: its use, its errors and repairs, and its MIG devices."""

from collections.abc import Callable

from ringwatch.model.gpu import Gpu, MigInstance
from ringwatch.web.metrics.family import Sample
from ringwatch.web.metrics.gpu_family import GpuFamily, by_label, gpu_series, gpu_value


def _by_kind(corrected: int | None, uncorrected: int | None) -> list[Sample]:
    return by_label({"corrected": corrected, "uncorrected": uncorrected})


def _any(*flags: bool | None) -> bool | None:
    return any(flags) if any(flag is not None for flag in flags) else None


def _per_instance(
    name: str, text: str, value: Callable[[MigInstance], float | None], detail: str = ""
) -> GpuFamily:
    def samples(gpu: Gpu) -> list[Sample]:
        return [
            ((each.uuid, str(each.gpu_instance), each.profile), value(each)) for each in gpu.mig_instances
        ]

    return gpu_series(name, text, ("mig_uuid", "gpu_instance", "profile"), samples, detail)


MEMORY_USED = gpu_value(
    "gpu_memory_used_bytes",
    "GPU memory in use, without the driver's reserve.",
    lambda gpu: gpu.use.memory_used_bytes,
)
MEMORY_TOTAL = gpu_value(
    "gpu_memory_total_bytes",
    "GPU memory installed, with the driver's reserve.",
    lambda gpu: gpu.memory_total_bytes,
)
MEMORY_RESERVED = gpu_value(
    "gpu_memory_reserved_bytes", "The driver's reserve.", lambda gpu: gpu.memory_reserved_bytes, detail="gpu"
)
RECOVERY_NEEDED = gpu_value(
    "gpu_recovery_needed",
    "1 if the driver asks for a reset or a reboot. Needs driver 570.",
    lambda gpu: None if gpu.recovery_action is None else gpu.needs_reset,
    detail="gpu",
)
ECC_ERRORS = gpu_series(
    "gpu_ecc_errors_total",
    "Memory errors, corrected or uncorrected, since the GPU was reset.",
    ("kind",),
    lambda gpu: _by_kind(gpu.memory.corrected_errors, gpu.memory.uncorrected_errors),
)
ECC_LIFETIME_ERRORS = gpu_series(
    "gpu_ecc_lifetime_errors_total",
    "Memory errors in the GPU's life.",
    ("kind",),
    lambda gpu: _by_kind(gpu.memory.lifetime_corrected_errors, gpu.memory.lifetime_uncorrected_errors),
    detail="gpu",
)
REMAPPED_ROWS = gpu_series(
    "gpu_remapped_rows_total",
    "Rows of memory replaced for errors of each kind. Ampere and later; absent under MIG.",
    ("kind",),
    lambda gpu: _by_kind(gpu.memory.corrected_rows, gpu.memory.uncorrected_rows),
)
RETIRED_PAGES = gpu_series(
    "gpu_retired_pages_total",
    "Pages of memory retired for errors of each kind. Before Ampere.",
    ("kind",),
    lambda gpu: _by_kind(gpu.memory.corrected_pages, gpu.memory.uncorrected_pages),
)
REMAP_PENDING = gpu_value(
    "gpu_remap_pending",
    "1 if a row, page or spare unit waits for a reset to be replaced.",
    lambda gpu: _any(gpu.memory.remap_pending, gpu.memory.retirement_pending, gpu.memory.repair_pending),
    detail="gpu",
)
REMAP_FAILED = gpu_value(
    "gpu_remap_failed", "1 if a row could not be replaced.", lambda gpu: gpu.memory.remap_failed, detail="gpu"
)
MIG_ENABLED = gpu_value(
    "gpu_mig_enabled", "1 if MIG is on, or will be after the next reset.", lambda gpu: gpu.use.mig
)
MIG_MEMORY_USED = _per_instance(
    "gpu_mig_memory_used_bytes", "Memory in use on a MIG device.", lambda mig: mig.memory_used_bytes
)
MIG_MEMORY_TOTAL = _per_instance(
    "gpu_mig_memory_total_bytes", "Memory of a MIG device.", lambda mig: mig.memory_total_bytes, detail="gpu"
)
MIG_SM_ACTIVE = _per_instance(
    "gpu_mig_sm_active_ratio",
    "As gpu_sm_active_ratio, of a MIG device.",
    lambda mig: mig.activity.sm_ratio,
    detail="gpu",
)
MIG_TENSOR_ACTIVE = _per_instance(
    "gpu_mig_tensor_active_ratio",
    "As gpu_tensor_active_ratio, of a MIG device.",
    lambda mig: mig.activity.tensor_ratio,
    detail="gpu",
)
