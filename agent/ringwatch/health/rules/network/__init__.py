"""The rules on RDMA ports and interfaces."""

from ringwatch.health.rule import Rule
from ringwatch.health.rules.network import (
    bonds,
    down,
    errors,
    firmware,
    flapping,
    lossless,
    pauses,
    rates,
    stalls,
)
from ringwatch.model.catalogue import network as causes

RULES = [
    Rule(causes.IB_PORT_DOWN, down.ib_port_down, peaks=down.ports_up),
    Rule(causes.NETDEV_DOWN, down.netdev_down, peaks=down.interfaces_up),
    Rule(causes.NO_SUBNET_MANAGER, down.no_subnet_manager, peaks=down.ports_up),
    Rule(causes.PORT_FLAPPING, flapping.port_flapping, counters=flapping.counters, window=flapping.WINDOW),
    Rule(causes.PORT_SLOW, rates.port_slow, peaks=rates.rates),
    Rule(causes.PORT_ERRORS, errors.port_errors, counters=errors.counters, window=errors.WINDOW),
    Rule(causes.PFC_STORM, pauses.pfc_storm, counters=pauses.counters, window=pauses.WINDOW, sensor="netdev"),
    Rule(causes.PFC_MISMATCH, lossless.pfc_mismatch),
    Rule(
        causes.LOSSLESS_DISCARDS,
        lossless.lossless_discards,
        counters=lossless.discard_counters,
        window=errors.WINDOW,
        sensor="netdev",
    ),
    Rule(
        causes.ROCE_ICRC_ERRORS,
        lossless.roce_icrc_errors,
        counters=lossless.icrc_counters,
        window=errors.WINDOW,
    ),
    Rule(
        causes.NIC_HEALTH_ERROR,
        firmware.nic_health_error,
        counters=firmware.counters,
        window=firmware.WINDOW,
        sensor="rdma",
    ),
    Rule(causes.BOND_DEGRADED, bonds.bond_degraded, peaks=bonds.sizes),
    Rule(causes.PORT_UNRESPONSIVE, stalls.port_unresponsive),
]
