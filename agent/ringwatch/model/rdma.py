"""What the RDMA sensor reads. None is "absent or not readable", never zero."""

from typing import Literal

from msgspec import Struct

BYTES_PER_WORD = 4  # counters/ gives data in words, whatever the link's width
BYTES_PER_GIGABIT = 1e9 / 8

SkipReason = Literal["excluded", "virtual_function", "management", "sub_device"]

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
    netdev: str = ""  # the host's, never a pod's; on RoCE that of the first GID, so perhaps a VLAN or a bond
    pci_address: str = ""
    pci_id: str = ""  # the vendor's and the device's ID, as in PciDevice.model
    virtual_function: bool = False  # one of this host's; a guest's is its card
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
        return [name for name, bits in _COUNTER_BITS.items() if self.counters.get(name) == 2**bits - 1]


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
    skipped: dict[str, SkipReason] = {}  # devices that are left unread on purpose
    reporters: tuple[HealthReporter, ...] | None = ()  # None while devlink does not answer
    read_errors: dict[str, int] = {}  # by device, since it was first seen
