"""The rules on the readings of GPUs."""

from ringwatch.health.rule import Rule
from ringwatch.health.rules.gpu import driver, heat, lost, memory, nvlink, pcie
from ringwatch.health.rules.kernel.unattributed import with_kernel_lines
from ringwatch.model.catalogue import gpu as causes
from ringwatch.model.kernel import Unattributed

RULES = [
    Rule(causes.GPU_LOST, lost.gpu_lost, peaks=lost.seen),
    Rule(causes.NVML_HUNG, driver.nvml_hung),
    with_kernel_lines(
        Rule(causes.GPU_RESET_REQUIRED, driver.reset_required), Unattributed.DRIVER_FAILED, driver.unopenable
    ),
    Rule(causes.GPU_RECOVERY_PENDING, driver.recovery_pending),
    Rule(
        causes.GPU_ECC_STORM,
        memory.ecc_storm,
        counters=memory.corrected_errors,
        window=memory.STORM_WINDOW,
        sensor="gpu",
    ),
    Rule(causes.GPU_ECC_UNCORRECTABLE, memory.ecc_uncorrectable, peaks=memory.uncorrected_errors),
    Rule(causes.GPU_REMAP_PENDING, memory.remap_pending),
    Rule(causes.GPU_REMAP_FAILED, memory.remap_failed),
    Rule(
        causes.GPU_SLOWDOWN, heat.slowdown, counters=heat.throttled_seconds, window=heat.WINDOW, sensor="gpu"
    ),
    Rule(causes.GPU_HOT, heat.hot),
    Rule(causes.GPU_PCIE_DEGRADED, pcie.degraded, peaks=pcie.links),
    Rule(
        causes.GPU_PCIE_REPLAYS, pcie.replays, counters=pcie.replay_counts, window=pcie.WINDOW, sensor="gpu"
    ),
    with_kernel_lines(
        Rule(causes.NVLINK_DOWN, nvlink.down, peaks=nvlink.active_links),
        Unattributed.NVLINK_FAILED,
        nvlink.without_links,
    ),
    Rule(
        causes.NVLINK_ERRORS, nvlink.errors, counters=nvlink.error_counts, window=nvlink.WINDOW, sensor="gpu"
    ),
    with_kernel_lines(
        Rule(causes.FABRIC_MANAGER_DOWN, nvlink.fabric_manager_down), Unattributed.FABRIC_OUT_OF_SYNC
    ),
    Rule(causes.NVLINK_FABRIC_DEGRADED, nvlink.fabric_degraded),
]
