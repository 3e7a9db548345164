"""What the health rules expect and save, the node's devices and cables, and its fitness."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from ringwatch.model.findings import Component, Finding
from ringwatch.model.node import slot_of


class Expect(Struct, frozen=True, kw_only=True):
    """The `expect` setting. None is "anything"."""

    gpus: int | None = None
    nvlinks: int | None = None  # active ones, on each GPU
    pcie_width: int | None = None  # of each GPU
    rails: int | None = None  # that are up
    mtu: int | None = None
    link_rate: int | None = None  # in Gb/s, of each rail that has the node's commonest model of card
    power_limit: int | None = None  # in watts, of each GPU
    vbios: str | None = None
    driver: str | None = None
    firmware: str | None = None
    nccl: str | None = None


class DeviceIdentity(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A GPU, RDMA device or interface that was seen in this boot. It may be gone by now."""

    device: str  # as in a finding: a GPU's UUID, or a name
    component: Component
    pci_address: str = ""
    model: str = ""
    serial: str = ""


class Symptom(Struct, frozen=True, kw_only=True):
    """A finding that a rule has made at every evaluation since `since`, in seconds after boot."""

    finding: Finding
    since: float
    raised: bool  # it has outlasted its cause's grace period


class RuleState(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What one rule saves until a reboot. The keys are devices, and the inner keys are the rule's own."""

    symptoms: dict[str, Symptom] = {}
    peaks: dict[str, dict[str, float]] = {}
    dismissed: dict[str, dict[str, float]] = {}


class Cable(Struct, frozen=True, kw_only=True):
    """Where one of this node's devices is plugged in."""

    device: str
    switch: str
    switch_port: str = ""
    port: int | None = None  # of the RDMA device, once the cable has been matched to one


def device_names(parts: Iterable[DeviceIdentity]) -> dict[str, str]:
    """Map each PCI address to a GPU's UUID, a NIC's RDMA device, or else the NIC's interface."""
    interfaces_first = sorted(parts, key=lambda part: part.component is not Component.NETDEV)
    return {part.pci_address: part.device for part in interfaces_first if part.pci_address}


def component_of(parts: Iterable[DeviceIdentity], device: str) -> Component | None:
    return next((part.component for part in parts if part.device == device), None)


class ItemKind(StrEnum):
    GPU = "gpu"
    CARD = "card"  # a PCI function with an RDMA device
    PORT = "port"  # an RDMA port that has been up
    INTERFACE = "interface"  # one in use that has been up, with no RDMA port behind it


class Item(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A device or port that the node has had, in this boot or an earlier one."""

    kind: ItemKind
    device: str  # as in a finding
    pci_address: str = ""
    port: int | None = None
    serial: str = ""
    from_earlier_boot: bool = False  # it has not been seen since
    lost: bool = False  # its loss has been reported, so a restart gives it no new grace period

    @property
    def slot(self) -> str:
        return slot_of(self.device, self.pci_address, self.port)


class Fitness(Struct, frozen=True, kw_only=True):
    """Whether a job may run on the node. `probe`, the node conditions and the pages all use this verdict."""

    fit: bool | None = None  # None is "cannot tell"
    own: tuple[Finding, ...] = ()  # the critical findings that make it unfit
    shared: tuple[Finding, ...] = ()  # those that are its leaf's, or that most peers have too
    doubts: tuple[str, ...] = ()  # what could hide a fault
