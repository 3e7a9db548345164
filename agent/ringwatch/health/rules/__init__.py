"""Every health rule."""

from ringwatch.health.rule import Rule
from ringwatch.health.rules import drift
from ringwatch.health.rules.gpu import (
    STORM_WINDOW,
    WINDOW,
    corrected_errors,
    ecc_storm,
    ecc_uncorrectable,
    gpu_lost,
    hot,
    nvml_hung,
    recovery_pending,
    remap_failed,
    remap_pending,
    reset_required,
    seen,
    slowdown,
    throttled_seconds,
    uncorrected_errors,
    unopenable,
)
from ringwatch.health.rules.gpu_links import (
    NVLINK_WINDOW,
    PCIE_WINDOW,
    active_links,
    degraded,
    down,
    error_counts,
    errors,
    fabric_degraded,
    fabric_manager_down,
    pcie_links,
    replay_counts,
    replays,
    without_links,
)
from ringwatch.health.rules.kmsg import KMSG_RULES, with_kernel_lines
from ringwatch.health.rules.link_quality import (
    ERROR_WINDOW,
    PAUSE_WINDOW,
    discard_counters,
    error_totals,
    icrc_counters,
    lossless_discards,
    pause_totals,
    pfc_mismatch,
    pfc_storm,
    port_errors,
    roce_icrc_errors,
)
from ringwatch.health.rules.link_state import (
    FIRMWARE_WINDOW,
    FLAP_WINDOW,
    bond_degraded,
    drop_totals,
    firmware_error_totals,
    ib_port_down,
    interfaces_up,
    netdev_down,
    nic_health_error,
    no_subnet_manager,
    port_flapping,
    port_slow,
    port_unresponsive,
    ports_up,
    rates,
    sizes,
)
from ringwatch.health.rules.pci import PCI_RULES
from ringwatch.model.catalogue import gpu as gpu_causes
from ringwatch.model.catalogue import network as causes
from ringwatch.model.kernel import Unattributed

# MERGED: The rules on the readings of GPUs.

GPU_RULES = [
    Rule(gpu_causes.GPU_LOST, gpu_lost, peaks=seen),
    Rule(gpu_causes.NVML_HUNG, nvml_hung),
    with_kernel_lines(
        Rule(gpu_causes.GPU_RESET_REQUIRED, reset_required), Unattributed.DRIVER_FAILED, unopenable
    ),
    Rule(gpu_causes.GPU_RECOVERY_PENDING, recovery_pending),
    Rule(
        gpu_causes.GPU_ECC_STORM,
        ecc_storm,
        counters=corrected_errors,
        window=STORM_WINDOW,
        collector="gpu",
    ),
    Rule(gpu_causes.GPU_ECC_UNCORRECTABLE, ecc_uncorrectable, peaks=uncorrected_errors),
    Rule(gpu_causes.GPU_REMAP_PENDING, remap_pending),
    Rule(gpu_causes.GPU_REMAP_FAILED, remap_failed),
    Rule(gpu_causes.GPU_SLOWDOWN, slowdown, counters=throttled_seconds, window=WINDOW, collector="gpu"),
    Rule(gpu_causes.GPU_HOT, hot),
    Rule(gpu_causes.GPU_PCIE_DEGRADED, degraded, peaks=pcie_links),
    Rule(gpu_causes.GPU_PCIE_REPLAYS, replays, counters=replay_counts, window=PCIE_WINDOW, collector="gpu"),
    with_kernel_lines(
        Rule(gpu_causes.NVLINK_DOWN, down, peaks=active_links),
        Unattributed.NVLINK_FAILED,
        without_links,
    ),
    Rule(gpu_causes.NVLINK_ERRORS, errors, counters=error_counts, window=NVLINK_WINDOW, collector="gpu"),
    with_kernel_lines(
        Rule(gpu_causes.FABRIC_MANAGER_DOWN, fabric_manager_down), Unattributed.FABRIC_OUT_OF_SYNC
    ),
    Rule(gpu_causes.NVLINK_FABRIC_DEGRADED, fabric_degraded),
]


# MERGED: The rules on RDMA ports and interfaces.

NETWORK_RULES = [
    Rule(causes.IB_PORT_DOWN, ib_port_down, peaks=ports_up),
    Rule(causes.NETDEV_DOWN, netdev_down, peaks=interfaces_up),
    Rule(causes.NO_SUBNET_MANAGER, no_subnet_manager, peaks=ports_up),
    Rule(causes.PORT_FLAPPING, port_flapping, counters=drop_totals, window=FLAP_WINDOW),
    Rule(causes.PORT_SLOW, port_slow, peaks=rates),
    Rule(causes.PORT_ERRORS, port_errors, counters=error_totals, window=ERROR_WINDOW),
    Rule(causes.PFC_STORM, pfc_storm, counters=pause_totals, window=PAUSE_WINDOW, collector="netdev"),
    Rule(causes.PFC_MISMATCH, pfc_mismatch),
    Rule(
        causes.LOSSLESS_DISCARDS,
        lossless_discards,
        counters=discard_counters,
        window=ERROR_WINDOW,
        collector="netdev",
    ),
    Rule(
        causes.ROCE_ICRC_ERRORS,
        roce_icrc_errors,
        counters=icrc_counters,
        window=ERROR_WINDOW,
    ),
    Rule(
        causes.NIC_HEALTH_ERROR,
        nic_health_error,
        counters=firmware_error_totals,
        window=FIRMWARE_WINDOW,
        collector="rdma",
    ),
    Rule(causes.BOND_DEGRADED, bond_degraded, peaks=sizes),
    Rule(causes.PORT_UNRESPONSIVE, port_unresponsive),
]


RULES = [*GPU_RULES, *KMSG_RULES, *PCI_RULES, *NETWORK_RULES, *drift.DRIFT_RULES]
