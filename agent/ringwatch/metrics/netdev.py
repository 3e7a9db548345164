"""The metrics of network interfaces: the kernel's counters, and Ethernet NICs' own from ethtool.

Only the NICs' own counters include RDMA traffic.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from prometheus_client.core import Metric

from ringwatch.metrics.family import Family
from ringwatch.model.network import (
    MICROSECONDS,
    MODULE_EVENTS,
    PAUSE_CLASSES,
    PORT_STATISTICS,
    PRIORITIES,
    Interface,
    NetdevReading,
)

DEVICE = ("device",)

UP = Family("netdev_up", "1 if the interface is enabled and has a carrier.", DEVICE)
MTU = Family("netdev_mtu_bytes", "The largest packet that the interface sends.", DEVICE)
RECEIVE_BYTES = Family("netdev_receive_bytes_total", "Bytes received. RDMA traffic bypasses it.", DEVICE)
TRANSMIT_BYTES = Family("netdev_transmit_bytes_total", "Bytes sent. RDMA traffic bypasses it.", DEVICE)
RECEIVE_ERRORS = Family("netdev_receive_errors_total", "Damaged packets received.", DEVICE)
TRANSMIT_ERRORS = Family("netdev_transmit_errors_total", "Packets that failed to be sent.", DEVICE)
RECEIVE_DROPS = Family("netdev_receive_drops_total", "Packets received intact, and dropped.", DEVICE)
TRANSMIT_DROPS = Family("netdev_transmit_drops_total", "Packets dropped before they were sent.", DEVICE)
CARRIER_CHANGES = Family("netdev_carrier_changes_total", "Times the link came or went: two a flap.", DEVICE)
CRC_ERRORS = Family(
    "netdev_crc_errors_total", "Frames that an Ethernet card received with a bad checksum.", DEVICE
)
BOND_MEMBER_UP = Family(
    "netdev_bond_member_up", "1 if the bond uses this member, or could fail over to it.", (*DEVICE, "bond")
)

# From ethtool
DIRECTION = (*DEVICE, "direction")
PRIORITY = (*DEVICE, "priority")
PRIORITY_DIRECTION = (*PRIORITY, "direction")
DIRECTIONS = {"receive": "rx", "transmit": "tx"}

PAUSE_FRAMES = Family(
    "netdev_pause_frames_total",
    "Pause frames, PFC's included. Those received stop this card, and those sent stop the switch.",
    DIRECTION,
)
PAUSE_SECONDS = Family(
    "netdev_pause_seconds_total", "Time paused by those frames, summed over the priorities.", DIRECTION
)
PAUSE_STORMS = Family(
    "netdev_pause_storms_total", "Times the card paused the switch for so long that it gave up.", DEVICE
)
DISCARDS = Family(
    "netdev_receive_discards_total", "Packets that the port dropped for want of buffers.", DEVICE
)
CORRECTED_BITS = Family(
    "netdev_fec_corrections_total", "Bits that FEC repaired. A healthy fast link has plenty.", DEVICE
)
SYMBOL_ERRORS = Family("netdev_symbol_errors_total", "Bit errors that FEC did not repair.", DEVICE)
MODULE = Family(
    "netdev_module_events_total",
    "Times a transceiver was unplugged, too hot, shorted or unreachable.",
    DEVICE,
)

PRIORITY_BYTES = Family(
    "netdev_priority_bytes_total", "Traffic. Needs the detail `priority`.", PRIORITY_DIRECTION
)
PRIORITY_PAUSE_FRAMES = Family(
    "netdev_priority_pause_frames_total", "PFC frames. Needs the detail `priority`.", PRIORITY_DIRECTION
)
PRIORITY_PAUSE_SECONDS = Family(
    "netdev_priority_pause_seconds_total",
    "Time paused by PFC. Needs the detail `priority`.",
    PRIORITY_DIRECTION,
)
PRIORITY_DISCARDS = Family(
    "netdev_priority_discards_total",
    "Received packets that were dropped, by the end of the statistic's name. Needs the detail `priority`.",
    (*PRIORITY, "counter"),
)
PRIORITY_ECN_MARKS = Family(
    "netdev_priority_ecn_marks_total",
    "Received packets that the card itself marked. Needs the detail `priority`.",
    PRIORITY,
)
STATISTIC = Family(
    "netdev_ethtool_total",
    "The port's statistics, named as by `ethtool -S`. Needs the detail `counters`.",
    (*DEVICE, "counter"),
)


def netdev_metrics(reading: NetdevReading, detail: Collection[str] = ()) -> Iterable[Metric]:
    def per_interface(family: Family, value: Callable[[Interface], float | None]) -> Metric:
        return family.of(((interface.name,), value(interface)) for interface in reading.interfaces)

    yield per_interface(UP, lambda interface: interface.up)
    yield per_interface(MTU, lambda interface: interface.mtu_bytes)
    yield per_interface(RECEIVE_BYTES, lambda interface: interface.receive_bytes)
    yield per_interface(TRANSMIT_BYTES, lambda interface: interface.transmit_bytes)
    yield per_interface(RECEIVE_ERRORS, lambda interface: interface.receive_errors)
    yield per_interface(TRANSMIT_ERRORS, lambda interface: interface.transmit_errors)
    yield per_interface(RECEIVE_DROPS, lambda interface: interface.receive_drops)
    yield per_interface(TRANSMIT_DROPS, lambda interface: interface.transmit_drops)
    yield per_interface(CARRIER_CHANGES, lambda interface: interface.carrier_changes)
    yield per_interface(CRC_ERRORS, lambda interface: interface.crc_errors)
    yield BOND_MEMBER_UP.of(
        ((member.name, member.master), member.bond_state in ("active", "standby"))
        for member in reading.interfaces
        if member.bond_state
    )
    cards = [each for each in reading.interfaces if each.ethtool]
    yield from _port_metrics(cards)
    if "priority" in detail:
        yield from _priority_metrics(cards)
    if "counters" in detail:
        yield STATISTIC.of(
            ((card.name, name), value)
            for card in cards
            for name, value in card.ethtool.items()
            if name in PORT_STATISTICS
        )


def _port_metrics(cards: Sequence[Interface]) -> Iterable[Metric]:
    def per_card(family: Family, *names: str) -> Metric:
        return family.of(((card.name,), _sum(card, names)) for card in cards)

    def over_classes(family: Family, ending: str, unit: float = 1) -> Metric:
        return family.of(
            ((card.name, direction), _sum(card, (f"{way}_{each}_{ending}" for each in PAUSE_CLASSES), unit))
            for card in cards
            for direction, way in DIRECTIONS.items()
        )

    yield over_classes(PAUSE_FRAMES, "pause")
    yield over_classes(PAUSE_SECONDS, "pause_duration", MICROSECONDS)
    yield per_card(PAUSE_STORMS, "tx_pause_storm_error_events")
    yield per_card(DISCARDS, "rx_discards_phy")
    yield per_card(CORRECTED_BITS, "rx_corrected_bits_phy")
    yield per_card(SYMBOL_ERRORS, "rx_pcs_symbol_err_phy")
    yield per_card(MODULE, *MODULE_EVENTS)


def _priority_metrics(cards: Sequence[Interface]) -> Iterable[Metric]:
    queues = [(card, str(priority)) for card in cards for priority in PRIORITIES]

    def both_ways(family: Family, ending: str, unit: float = 1) -> Metric:
        return family.of(
            ((card.name, priority, direction), _sum(card, [f"{way}_prio{priority}_{ending}"], unit))
            for card, priority in queues
            for direction, way in DIRECTIONS.items()
        )

    yield both_ways(PRIORITY_BYTES, "bytes")
    yield both_ways(PRIORITY_PAUSE_FRAMES, "pause")
    yield both_ways(PRIORITY_PAUSE_SECONDS, "pause_duration", MICROSECONDS)
    yield PRIORITY_DISCARDS.of(
        ((card.name, priority, ending), card.ethtool.get(f"rx_prio{priority}_{ending}"))
        for card, priority in queues
        for ending in ("discards", "buf_discard", "cong_discard")
    )
    yield PRIORITY_ECN_MARKS.of(
        ((card.name, priority), card.ethtool.get(f"rx_prio{priority}_marked")) for card, priority in queues
    )


def _sum(card: Interface, names: Iterable[str], unit: float = 1) -> float | None:
    """Add up the named statistics. Return None if the NIC has none of them."""
    values = [card.ethtool[name] for name in names if name in card.ethtool]
    return sum(values) / unit if values else None
