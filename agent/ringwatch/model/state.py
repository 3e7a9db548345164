"""What an agent keeps across restarts and reboots. docs/health.md describes the file."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from ringwatch.model.drain import DrainState
from ringwatch.model.fabric import LeafStatus
from ringwatch.model.faults import LaneState
from ringwatch.model.findings import Component, Finding
from ringwatch.model.gpu import GpuCheckpoint
from ringwatch.model.health import DeviceIdentity, Item, ItemKind, RuleState
from ringwatch.model.jobs import JobStatus
from ringwatch.model.node import Layouts, Location, Nic
from ringwatch.model.switches import SwitchPort

FORMAT = 1
LINKS = (ItemKind.PORT, ItemKind.INTERFACE)


class LocalRingState(Struct, kw_only=True):
    """What the agent saves about the NCCL ring among its own GPUs. Times are the wall clock's."""

    last_run: float | None = None
    setbacks: int = 0  # runs in a row that ended without a verdict
    last_success: float | None = None
    finding: Finding | None = None
    last_search: float | None = None  # the search that gave the finding
    not_ready_since: float | None = None  # when CUDA began to fail with error 802
    multicast_worked: bool = False  # a ring has passed with NVLink multicast (NVLS), in any boot

    def after_reboot(self) -> "LocalRingState":
        """Return what outlasts a reboot. A reboot can cure a finding, so the ring is due again."""
        return LocalRingState(multicast_worked=self.multicast_worked)


class Hold(Struct, frozen=True, kw_only=True):
    until: float
    keep_readings: bool = False


class SavedState(Struct, frozen=True, kw_only=True):
    """The whole state file. The daemon builds it after each snapshot, and reads it at the start."""

    format: int = FORMAT
    boot_id: str = ""
    node: str = ""
    machine: str = ""  # the firmware's UUID and product name, where they can be read
    nics: tuple[Nic, ...] = ()
    layouts: Layouts = {}
    lanes: list[LaneState] = []
    holds: dict[str, Hold] = {}
    parts: tuple[DeviceIdentity, ...] = ()
    equipment: tuple[Item, ...] | None = None  # None in a file from before it was kept
    rules: dict[str, RuleState] = {}  # by cause
    place: Location | None = None
    switch_ports: tuple[SwitchPort, ...] = ()
    leaves: tuple[LeafStatus, ...] = ()  # those in which this node has found a fault
    jobs: tuple[JobStatus, ...] = ()  # those that have stalled
    local_ring: LocalRingState | None = None
    gpu_checkpoints: dict[str, GpuCheckpoint] = {}  # by PCI address
    drain: DrainState = DrainState()

    def items(self) -> tuple[Item, ...]:
        return tuple(self._items_of_parts()) if self.equipment is None else self.equipment

    def after_reboot(self) -> "SavedState":
        """Keep the hardware list and the rings' results. Drop the rest, since a reboot can cure it."""
        return SavedState(
            nics=tuple(replace(nic, awaited=True) for nic in self.nics),
            layouts=self.layouts,
            lanes=self.lanes,
            # A lost link gets a new grace period, since the shutdown may be what took it down.
            equipment=tuple(
                replace(item, from_earlier_boot=True, lost=item.lost and item.kind not in LINKS)
                for item in self.items()
            ),
            place=self.place,
            switch_ports=self.switch_ports,
            leaves=self.leaves,
            jobs=self.jobs,
            drain=self.drain,
            local_ring=self.local_ring.after_reboot() if self.local_ring else None,
        )

    def _items_of_parts(self) -> Iterator[Item]:
        """Derive `equipment` for a file without it, less the losses that `ringwatch clear` accepted."""
        causes = ("gpu_lost", "nic_dead", "ib_port_down")
        accepted = {device for cause in causes for device in self.rules.get(cause, RuleState()).dismissed}
        kinds = {Component.GPU: ItemKind.GPU, Component.RDMA: ItemKind.CARD}
        for part in self.parts:
            if part.component in kinds and part.pci_address and part.device not in accepted:
                kind = kinds[part.component]
                yield Item(kind=kind, device=part.device, pci_address=part.pci_address, serial=part.serial)
        for nic in self.nics:
            if nic.port is not None and nic.seen_up and nic.device not in accepted:
                yield Item(kind=ItemKind.PORT, device=nic.device, pci_address=nic.pci_address, port=nic.port)
