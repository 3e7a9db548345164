"""What the kernel log sensor reads."""

from enum import StrEnum

from msgspec import Struct


class Source(StrEnum):
    NVIDIA = "nvidia"
    NVSWITCH = "nvswitch"
    MLX5 = "mlx5"
    AER = "aer"


class Gravity(StrEnum):
    HARMLESS = "harmless"  # an application's fault, or routine
    WARNING = "warning"
    FATAL = "fatal"  # the device needs a reset


class Unattributed(StrEnum):
    """The events of the NVIDIA driver whose lines have no PCI address."""

    NVLINK_FAILED = "nvlink_failed"
    FABRIC_OUT_OF_SYNC = "fabric_out_of_sync"
    DRIVER_FAILED = "driver_failed"


class EventCount(Struct, frozen=True, kw_only=True):
    """How often the kernel has logged one kind of event for one device, and its latest record."""

    source: Source = Source.NVIDIA
    event: str = ""  # a name, or the number of an Xid or SXid
    gravity: Gravity = Gravity.HARMLESS
    pci_address: str  # as sysfs spells it: 0000:9b:00.0; empty if the line has none
    count: int
    last_seen: float  # seconds since the epoch
    sequence: int = 0  # the kernel numbers its records through a boot
    text: str = ""


class XidCount(EventCount, frozen=True, kw_only=True):
    """A code whose lines differ in gravity has a count for each."""

    code: int
    uuid: str = ""  # the driver logs it once, before a GPU's first Xid


class Remedy(StrEnum):
    RESET = "reset"  # or the driver was loaded again, or says that the device has recovered
    LATE_ANSWER = "late_answer"  # to a firmware command that had timed out
    ACTION_ENDED = "action_ended"  # the driver lifted a recovery action that needs no reset
    CABLE_PLUGGED = "cable_plugged"


class Repair(Struct, frozen=True, kw_only=True):
    """A sign that what was logged of a device, up to the record `sequence`, is over."""

    source: Source
    remedy: Remedy
    pci_address: str  # empty for all of the driver's devices
    sequence: int


class KernelReading(Struct, frozen=True, kw_only=True):
    xids: tuple[XidCount, ...] = ()
    events: tuple[EventCount, ...] = ()  # all but the Xids
    repairs: tuple[Repair, ...] = ()
    missed_records: int = 0  # a lower bound

    def events_of(self, source: Source) -> list[EventCount]:
        return [event for event in (*self.xids, *self.events) if event.source is source]

    def repairs_of(self, source: Source, remedy: Remedy = Remedy.RESET) -> list[Repair]:
        return [repair for repair in self.repairs if (repair.source, repair.remedy) == (source, remedy)]
