"""What the health rules are told to expect, and what they keep until the node reboots."""

from msgspec import Struct

from ringwatch.model.findings import Component, Finding


class Expect(Struct, frozen=True, kw_only=True):
    """The `expect` setting. None is "anything"."""

    gpus: int | None = None
    nvlinks: int | None = None  # active ones, on each GPU
    pcie_width: int | None = None  # of each GPU
    rails: int | None = None  # that are up
    mtu: int | None = None
    driver: str | None = None
    firmware: str | None = None
    nccl: str | None = None


class Part(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A GPU, RDMA device or interface that was seen in this boot. It may be gone by now."""

    device: str  # as in a finding: a GPU's UUID, or a name
    component: Component
    pci_address: str = ""
    model: str = ""
    serial: str = ""


class Symptom(Struct, frozen=True, kw_only=True):
    """What a rule has found at each look since `since`, which is in seconds after boot."""

    finding: Finding
    since: float
    raised: bool  # it has outlasted its cause's patience


class RuleMemory(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Each mapping is by device, and the inner ones by a name of the rule's choice."""

    symptoms: dict[str, Symptom] = {}
    peaks: dict[str, dict[str, float]] = {}
    dismissed: dict[str, dict[str, float]] = {}


class Cable(Struct, frozen=True, kw_only=True):
    """Where one of this node's devices is plugged in."""

    device: str
    switch: str
    switch_port: str = ""
    port: int | None = None  # of the RDMA device, once the cable has been matched to one
