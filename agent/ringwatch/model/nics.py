"""What the agent remembers of a network card, also across reboots."""

from msgspec import Struct

# The slots of one kind of RDMA port, in the order that gives each its rank. By kind, such as `ib-15b3:1021`.
Layouts = dict[str, tuple[str, ...]]


class Nic(Struct, frozen=True, kw_only=True):
    """An RDMA port, or an interface that has none behind it."""

    device: str
    port: int | None = None  # RDMA only
    netdev: str = ""
    link_layer: str = "Ethernet"
    model: str = ""
    pci_id: str = ""
    pci_address: str = ""
    subnet: str = ""  # of its first IP address
    subnet_prefix: str = ""  # InfiniBand's
    pkey: str = ""
    seen_up: bool = False
    awaited: bool = False  # it was there before the last reboot, and has not been up since
    away: bool = False  # its interface left this namespace, and has not been switched on here since
    incidental: bool = False  # an ordinary network card that happens to show an RDMA port
    routed: bool = False  # its rail has several subnets, so the subnet cannot name the rail
    subnet_is_leaf: bool = False  # so the nodes that share this card's subnet share its switch

    @property
    def slot(self) -> str:
        return slot_of(self.device, self.pci_address, self.port)


def slot_of(device: str, pci_address: str, port: int | None) -> str:
    """An interface's name, or where an RDMA port sits: udev can rename its device, but not move it."""
    return device if port is None else f"{pci_address or device}/{port}"
