"""What a node has been seen to have, in this boot or an earlier one."""

from enum import StrEnum

from msgspec import Struct

from ringwatch.model.nics import slot_of


class ItemKind(StrEnum):
    GPU = "gpu"
    CARD = "card"  # a PCI function with an RDMA device
    PORT = "port"  # an RDMA port that has been up
    INTERFACE = "interface"  # one in use that has been up, with no RDMA port behind it


class Item(Struct, frozen=True, omit_defaults=True, kw_only=True):
    kind: ItemKind
    device: str  # as in a finding
    pci_address: str = ""
    port: int | None = None
    serial: str = ""
    from_earlier_boot: bool = False  # it has not been seen since
    lost: bool = False  # its loss has been reported, and stands through a restart

    @property
    def slot(self) -> str:
        return slot_of(self.device, self.pci_address, self.port)
