"""What the PCI collector reads. None means "absent or not readable", never zero."""

from enum import StrEnum

from msgspec import Struct


class CardState(StrEnum):
    PRESENT = "present"
    IN_POD = "in_pod"  # its RDMA device is in another network namespace
    PASSED_THROUGH = "passed_through"  # to a virtual machine or a user-space driver
    EXCLUDED = "excluded"
    NO_DRIVER = "no_driver"
    NOT_STARTED = "not_started"  # the driver is bound, but has made no device of it
    SILENT = "silent"  # it does not answer on the bus


class PcieLink(Struct, frozen=True, kw_only=True):
    """One hop. Speeds are in GT/s, and each maximum is the lower of the two ends'."""

    address: str  # of the end that is farther from the CPU
    width: int | None = None
    speed: float | None = None
    max_width: int | None = None
    max_speed: float | None = None


class PciDevice(Struct, frozen=True, kw_only=True):
    """A GPU, or a function of an RDMA card."""

    address: str
    model: str = ""  # the vendor's and the device's ID
    bridges: tuple[str, ...] = ()  # from the root port down
    links: tuple[PcieLink, ...] = ()  # towards the CPU; a GPU's own is in the GPU collector's reading
    port_width: int | None = None  # GPUs only: the most lanes that the port above it has
    passed_through: bool = False


class PciCard(PciDevice, frozen=True, kw_only=True):
    state: CardState | None = None
    virtual_function: bool = False  # as a guest sees one; a host's are not listed
    # Of the switch ports between it and a GPU, those whose ACS sends peer traffic up to the CPU.
    redirecting_bridges: tuple[str, ...] | None = None


class PciReading(Struct, frozen=True, kw_only=True):
    product: str = ""  # the server's model, as its firmware names it
    virtual_machine: bool = False
    gpus: tuple[PciDevice, ...] = ()
    cards: tuple[PciCard, ...] = ()
    network_functions: tuple[str, ...] = ()  # the addresses of all network cards, with or without RDMA
    gpudirect: bool | None = None  # whether the drivers let a card reach a GPU's memory

    @property
    def devices(self) -> tuple[PciDevice, ...]:
        return *self.gpus, *(card for card in self.cards if card.state is not CardState.EXCLUDED)

    @property
    def cards_in_pods(self) -> frozenset[str]:
        """The addresses of the cards that are alive, but lent to a pod or a virtual machine."""
        lent = (CardState.IN_POD, CardState.PASSED_THROUGH)
        return frozenset(card.address for card in self.cards if card.state in lent)
