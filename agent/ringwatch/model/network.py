"""What the interface and RDMA collectors read, and what each driver's counters mean.

In a reading, None means "absent or not readable", never zero.
"""

import re
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

# A standby is a healthy spare. An unaggregated member has a link, but LACP has not admitted it.
BondState = Literal["active", "standby", "down", "unaggregated"]
WhyUnread = Literal["excluded", "virtual_function", "management", "sub_device"]

BOND_KINDS = frozenset({"bond", "team"})

BYTES_PER_WORD = 4  # counters/ gives data in words, whatever the link's width
BYTES_PER_GIGABIT = 1e9 / 8
MICROSECONDS = 1e6  # in a second; the unit of the `_pause_duration` statistics

# The `ethtool -S` statistics that are kept, by mlx5's names. A port has thousands, most of them per queue.
PRIORITIES = range(8)
# What can be paused, with the statistic of its traffic: each priority under PFC, or else the whole port.
PAUSE_CLASSES = {f"prio{each}": f"prio{each}_bytes" for each in PRIORITIES} | {"global": "bytes_phy"}
MODULE_EVENTS = ("module_bad_shorted", "module_bus_stuck", "module_high_temp", "module_unplug")
PRIORITY_STATISTICS = frozenset(
    name.format(priority)
    for priority in PRIORITIES
    for name in (
        "rx_prio{}_bytes", "tx_prio{}_bytes",
        "rx_prio{}_pause", "tx_prio{}_pause", "rx_prio{}_pause_duration", "tx_prio{}_pause_duration",
        "rx_prio{}_discards", "rx_prio{}_buf_discard", "rx_prio{}_cong_discard", "rx_prio{}_marked",
    )
)  # fmt: skip
PORT_STATISTICS = frozenset({
    *MODULE_EVENTS,
    "link_down_events_phy",
    "outbound_pci_stalled_rd_events", "outbound_pci_stalled_wr_events",
    "rx_pci_signal_integrity", "tx_pci_signal_integrity",
    "rx_bytes_phy", "tx_bytes_phy", "rx_packets_phy", "tx_packets_phy",
    "rx_bits_phy", "rx_corrected_bits_phy", *(f"rx_err_lane_{lane}_phy" for lane in range(8)),
    "rx_crc_errors_phy", "rx_pcs_symbol_err_phy", "rx_symbol_err_phy",
    "rx_oversize_pkts_phy", "tx_errors_phy",
    "rx_discards_phy", "tx_discards_phy", "rx_out_of_buffer",
    "rx_pause_ctrl_phy", "tx_pause_ctrl_phy",
    "rx_global_pause", "tx_global_pause", "rx_global_pause_duration", "tx_global_pause_duration",
    "tx_pause_storm_error_events", "tx_pause_storm_warning_events",
})  # fmt: skip
KEPT_STATISTICS = PORT_STATISTICS | PRIORITY_STATISTICS


class Qos(Struct, frozen=True, kw_only=True):
    """How an Ethernet card sorts traffic into priorities, and which of them are lossless."""

    pfc: tuple[int, ...] = ()  # the priorities that have it on
    dscp_priorities: dict[int, int] = {}  # empty unless the card trusts DSCP

    @property
    def trust(self) -> Literal["dscp", "pcp"]:
        return "dscp" if self.dscp_priorities else "pcp"

    def priority_of(self, traffic_class: int, service_level: int) -> int | None:
        """Return the priority of RoCE traffic, or None if the NIC trusts DSCP and has no entry for it."""
        if self.trust == "pcp":
            return service_level % 8
        return self.dscp_priorities.get(traffic_class >> 2)  # the two lowest bits are ECN's


class Interface(Struct, frozen=True, kw_only=True):
    name: str
    index: int
    up: bool  # it can carry traffic
    mtu_bytes: int
    enabled: bool = True  # it has been switched on, as by `ip link set up`
    kind: str = ""  # bond, vlan, veth, loopback and so on; empty for a plain card
    master: str = ""  # the bond or bridge that it belongs to
    bond_state: BondState | None = None  # members of a bond only
    parent: str = ""  # the interface beneath a VLAN or an IPoIB partition
    pci_address: str = ""
    virtual_function: bool = False  # a VF of a card in this host, or a VF's representor
    arrived: float = 0  # seconds after boot at which it appeared, as from a pod; 0 if before the agent did
    training: bool = False  # it has just appeared or been switched on, and has not been up since it appeared
    addresses: tuple[str, ...] = ()  # with prefix length, IPv4 first, none link-local: 10.0.0.1/24
    receive_bytes: int | None = None
    transmit_bytes: int | None = None
    receive_errors: int | None = None
    transmit_errors: int | None = None
    receive_drops: int | None = None  # by the kernel, or by the card for want of buffers
    transmit_drops: int | None = None
    carrier_changes: int | None = None  # a flap counts two
    carrier_drops: int | None = None
    crc_errors: int | None = None  # Ethernet cards only
    ethtool: dict[str, int] = {}  # the driver's statistics that are in KEPT_STATISTICS
    rate_bytes_per_second: float | None = None  # Ethernet NICs that are up; as old as `qos`
    qos: Qos | None = None  # Ethernet NICs whose driver reports it; up to 20 readings old


class NetdevReading(Struct, frozen=True, kw_only=True):
    interfaces: tuple[Interface, ...] = ()
    stalled: str = ""  # the interface whose driver has not answered a request for its statistics


# These files of counters/ stop at all ones until someone resets them. Data and packet counters
# are 32 bits wide on old cards only; a wide one is never caught at exactly that value.
_COUNTER_BITS = {
    "excessive_buffer_overrun_errors": 4,
    "local_link_integrity_errors": 4,
    "link_downed": 8,
    "link_error_recovery": 8,
    "port_rcv_constraint_errors": 8,
    "port_xmit_constraint_errors": 8,
    "port_rcv_errors": 16,
    "port_rcv_remote_physical_errors": 16,
    "port_rcv_switch_relay_errors": 16,
    "port_xmit_discards": 16,
    "symbol_error": 16,
    "VL15_dropped": 16,
    "port_rcv_data": 32,
    "port_rcv_packets": 32,
    "port_xmit_data": 32,
    "port_xmit_packets": 32,
    "port_xmit_wait": 32,
}


def saturated(counters: Mapping[str, int]) -> list[str]:
    return [name for name, bits in _COUNTER_BITS.items() if counters.get(name) == 2**bits - 1]


class Gid(Struct, frozen=True, kw_only=True):
    """A RoCE v2 GID whose address is on one of the host's interfaces."""

    index: int
    address: str  # as an IP address: 10.0.0.1, fd00::1 or fe80::1
    netdev: str

    @property
    def is_link_local(self) -> bool:
        return self.address.startswith("fe80:")

    @property
    def family(self) -> str:
        """Two GIDs can connect only if this is equal."""
        return "link-local" if self.is_link_local else "IPv6" if ":" in self.address else "IPv4"


class RdmaPort(Struct, frozen=True, kw_only=True):
    device: str
    port: int
    link_layer: str = ""  # InfiniBand, Ethernet or Unknown, as the kernel prints it
    up: bool | None = None
    training: bool = False  # it has just appeared, as after a driver reload, and has yet to come up
    state: str = ""  # DOWN, INIT, ARMED, ACTIVE; INIT on a link that is up means no subnet manager
    physical_state: str = ""  # Polling, Disabled, LinkUp and so on
    rate_bytes_per_second: float | None = None
    rated_bytes_per_second: float | None = None  # the fastest link that the card's product name promises
    netdev: str = ""  # the host's, never a pod's; on RoCE that of the first GID, so perhaps a VLAN or a bond
    pci_address: str = ""
    pci_id: str = ""  # the vendor's and the device's ID, as in PciDevice.model
    virtual_function: bool = False  # of a card in this host; in a guest, a VF counts as a card
    model: str = ""  # equal on cards of one kind
    serial: str = ""
    driver: str = ""
    firmware: str = ""
    subnet_prefix: str = ""  # InfiniBand only: the upper half of GID 0
    pkey: str = ""  # InfiniBand only: the probes' partition without the membership bit, as in 0x7fff
    # Ethernet only. A pod's GIDs do not count.
    roce_v2_gid: bool | None = None  # whether the host has a routable RoCE v2 GID
    link_local_gid: bool | None = None  # whether it has a link-local one
    gids: tuple[Gid, ...] = ()  # best first: the one that NCCL_IB_GID_INDEX names, IPv4, IPv6, link-local
    switchdev: bool = False  # it is an uplink of the card's own switch, and has no verbs for RoCE itself
    # What probes send with, as jobs do.
    traffic_class: int = 0
    service_level: int = 0
    counters: dict[str, int] = {}  # from counters/, by file name, in the kernel's units
    hw_counters: dict[str, int] = {}

    @property
    def saturated_counters(self) -> list[str]:
        """The counters that have stopped at their ceiling, and so no longer show new events."""
        return saturated(self.counters)


class HealthReporter(Struct, frozen=True, kw_only=True):
    """One entry of `devlink health show`."""

    pci_address: str
    name: str  # fw or fw_fatal
    healthy: bool
    errors: int  # since the driver took the card


class RdmaReading(Struct, frozen=True, kw_only=True):
    ports: tuple[RdmaPort, ...] = ()
    stalled: tuple[str, ...] = ()  # devices that did not answer in time; their ports are left out
    blocked: dict[str, tuple[str, ...]] = {}  # by device, the files whose reads have not returned
    skipped: dict[str, WhyUnread] = {}  # devices that are left unread on purpose
    reporters: tuple[HealthReporter, ...] | None = ()  # None while devlink does not answer
    read_errors: dict[str, int] = {}  # by device, since it was first seen


# Flow control at work, which is no fault.
CONGESTION_COUNTERS = frozenset({
    "np_cnp_sent", "np_ecn_marked_roce_packets", "port_xmit_wait", "roce_slow_restart", "rp_cnp_handled",
    "rp_cnp_ignored",
})  # fmt: skip
# Most errors say so in their names, with any driver. The rest are listed.
ERROR_WORDS = re.compile("err|drop|discard|exceeded|timeout", re.IGNORECASE)
OTHER_ERRORS = frozenset({
    "duplicate_request", "link_downed", "out_of_buffer", "out_of_seq_request", "out_of_sequence",
    "req_remote_invalid_request", "retrans_pkts", "roce_adp_retrans", "roce_adp_retrans_to",
    "rx_icrc_encapsulated", "unresponsive_remote_events",
})  # fmt: skip

# What is exported without `detailed_metrics`. An Ethernet port has fewer, since its interface adds series.
USUAL_EVERYWHERE = frozenset({
    "link_downed", "port_rcv_errors", "symbol_error",
    "local_ack_timeout_err", "out_of_buffer", "out_of_sequence", "packet_seq_err",  # mlx5
    "retrans_pkts", "retrans_timeout_events", "rx_drops", "unresponsive_remote_events",  # EFA
    "completer_retry_err", "out_of_seq_request", "rcvd_seq_err", "retry_exceeded_err",  # Soft-RoCE
})  # fmt: skip
USUAL_ON_ETHERNET = USUAL_EVERYWHERE | {
    "np_cnp_sent", "np_ecn_marked_roce_packets", "rp_cnp_handled", "rx_icrc_encapsulated",
}  # fmt: skip
USUAL_ON_INFINIBAND = USUAL_EVERYWHERE | {
    "VL15_dropped", "excessive_buffer_overrun_errors", "link_error_recovery", "local_link_integrity_errors",
    "port_rcv_constraint_errors", "port_rcv_remote_physical_errors", "port_rcv_switch_relay_errors",
    "port_xmit_constraint_errors", "port_xmit_discards", "port_xmit_wait", "req_cqe_error",
}  # fmt: skip


def errors(port: RdmaPort, *, every: bool) -> dict[str, int]:
    return {
        name: value
        for name, value in _chosen(port, every).items()
        if name in OTHER_ERRORS or ERROR_WORDS.search(name)
    }


def congestion(port: RdmaPort, *, every: bool) -> dict[str, int]:
    return {name: value for name, value in _chosen(port, every).items() if name in CONGESTION_COUNTERS}


def receive_bytes(port: RdmaPort) -> int | None:
    return _bytes(port, in_words="port_rcv_data", in_bytes="rx_bytes")


def transmit_bytes(port: RdmaPort) -> int | None:
    return _bytes(port, in_words="port_xmit_data", in_bytes="tx_bytes")


def receive_packets(port: RdmaPort) -> int | None:
    return _packets(port, "port_rcv_packets", "rx_pkts", "rcvd_pkts")


def transmit_packets(port: RdmaPort) -> int | None:
    return _packets(port, "port_xmit_packets", "tx_pkts", "sent_pkts")


def _merged(port: RdmaPort) -> dict[str, int]:
    """Merge both folders. If both have a name, as Soft-RoCE has `link_downed`, the standard counter wins."""
    return port.hw_counters | port.counters


def _chosen(port: RdmaPort, every: bool) -> dict[str, int]:
    usual = USUAL_ON_ETHERNET if port.link_layer == "Ethernet" else USUAL_ON_INFINIBAND
    return {name: value for name, value in _merged(port).items() if every or name in usual}


def _bytes(port: RdmaPort, *, in_words: str, in_bytes: str) -> int | None:
    """Read the standard counter, or else EFA's, which has no counters/ and counts bytes."""
    if in_words in port.counters:
        return port.counters[in_words] * BYTES_PER_WORD
    return port.hw_counters.get(in_bytes)


def _packets(port: RdmaPort, *names: str) -> int | None:
    """Read the first of these counters that the port has: the standard one, EFA's or Soft-RoCE's."""
    counters = _merged(port)
    return next((counters[name] for name in names if name in counters), None)
