"""What the interface sensor reads."""

from typing import Literal

from msgspec import Struct

# A standby is a healthy spare. An unaggregated member has a link, but LACP has not admitted it.
BondState = Literal["active", "standby", "down", "unaggregated"]


class Qos(Struct, frozen=True, kw_only=True):
    """How an Ethernet card sorts traffic into priorities, and which of them are lossless."""

    pfc: tuple[int, ...] = ()  # the priorities that have it on
    dscp_priorities: dict[int, int] = {}  # empty unless the card trusts DSCP

    @property
    def trust(self) -> Literal["dscp", "pcp"]:
        return "dscp" if self.dscp_priorities else "pcp"

    def priority_of(self, traffic_class: int, service_level: int) -> int | None:
        """Of RoCE traffic. None if the card trusts DSCP and has no entry for this one."""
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
    virtual_function: bool = False  # one of this host's, or its representor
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
    ethtool: dict[str, int] = {}  # those of the driver's statistics that model/ethtool.py allows
    qos: Qos | None = None  # Ethernet cards whose driver tells; up to 20 readings old


class NetdevReading(Struct, frozen=True, kw_only=True):
    interfaces: tuple[Interface, ...] = ()
    stalled: str = ""  # the interface whose driver has not answered a request for its statistics
