"""What the kernel log collector reads, and what NVIDIA's Xid and SXid codes mean."""

from enum import StrEnum

from msgspec import Struct

CHANNELS_TORN_DOWN = 45
RECOVERY_ACTION_CHANGED = 154
NVLINK_5_ERRORS = range(144, 151)  # each line says whether it is fatal

_FATAL_SXIDS = {10003, 12020, 20034, 22003, 22011, 22012, *range(23001, 23018), *range(24004, 24008)}
# The end of a thermal event, a packet sent again, and an interrupt that healthy boards log.
_HARMLESS_SXIDS = {10005, 20001, 22013}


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
    """The count of one Xid. A code whose lines differ in gravity has a count for each gravity."""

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


# See https://docs.nvidia.com/deploy/xid-errors/.
_XIDS = {
    Gravity.HARMLESS: {
        8: "a channel timed out",
        11: "invalid command stream",
        13: "illegal instruction or address in a kernel",
        25: "invalid command stream",
        31: "page fault",
        32: "corrupted command stream",
        **dict.fromkeys((37, 38), "driver firmware notice"),
        **dict.fromkeys((39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)), "copy engine exception"),
        43: "a channel stopped after a software fault",
        44: "fault during a context switch",
        CHANNELS_TORN_DOWN: "channels torn down",
        **dict.fromkeys((47, 65, 73), "video encoder exception"),
        60: "video processor exception",
        **dict.fromkeys((66, 67), "illegal access by the driver"),
        **dict.fromkeys((68, 83, 84, 88, 89, 96, 97, 98), "video decoder exception"),
        69: "graphics engine class error",
        80: "corrupted command data",
        **dict.fromkeys((82, *range(99, 106)), "JPEG decoder exception"),
        **dict.fromkeys((86, 139), "optical flow engine exception"),
        93: "the InfoROM is written too often",
        **dict.fromkeys((106, 107), "test message"),
        121: "corrected error on the link to the CPU",
        137: "illegal peer access over NVLink",
        141: "CUDA fast path error",
        **dict.fromkeys((152, 153), "deep learning accelerator error"),
        162: "power smoothing is on again",
    },
    Gravity.WARNING: {
        63: "a memory row or page is marked for replacement",
        78: "a vGPU could not start",
        92: "many corrected ECC errors",
        94: "memory error, confined to one process",
        109: "a context switch timed out",
        142: "video encoder exception",
        157: "a compute unit could not be retired",
        159: "error on the link to the CPU",
        160: "a memory channel was retired",
        161: "a memory channel could not be retired",
        163: "power smoothing is off",
        **dict.fromkeys((164, 165), "the power smoothing circuit is wearing out"),
        **dict.fromkeys((166, 170), "error on an encrypted NVLink"),
        168: "the GPU has less memory than it should",
        175: "memory subsystem error",
        176: "correctable PCIe errors",
        **dict.fromkeys(NVLINK_5_ERRORS, "NVLink error"),
    },
    Gravity.FATAL: {
        46: "the GPU stopped answering",
        48: "uncorrectable ECC error",
        54: "auxiliary power is missing",
        62: "the management controller halted",
        64: "a memory row or page could not be replaced",
        74: "NVLink error",
        79: "the GPU fell off the bus",
        95: "memory error, not confined",
        110: "security fault",
        119: "the GSP firmware did not answer",
        120: "the GSP firmware crashed",
        136: "NVLink training failed",
        140: "unhandled ECC error",
        143: "the GPU failed to initialise",
        151: "key rotation failed",
        RECOVERY_ACTION_CHANGED: "the driver asks for a recovery",
        155: "NVLink error",
        156: "a compute unit was retired",
        158: "the GPU stopped answering",
        167: "fatal PCIe timeout",
        169: "the security processor halted",
        171: "uncorrectable error in DRAM",
        172: "uncorrectable error in SRAM",
        173: "the link to the CPU failed",
    },
}
XID_MEANINGS = {code: meaning for codes in _XIDS.values() for code, meaning in codes.items()}
_XID_GRAVITIES = {code: gravity for gravity, codes in _XIDS.items() for code in codes}


def xid_gravity(code: int) -> Gravity:
    """Grade a code alone. The details in its line can change that."""
    return _XID_GRAVITIES.get(code, Gravity.WARNING)


def sxid_gravity(code: int, stated: str = "") -> Gravity:
    if stated == "Fatal" or (not stated and code in _FATAL_SXIDS):
        return Gravity.FATAL
    return Gravity.HARMLESS if stated == "Correctable" or code in _HARMLESS_SXIDS else Gravity.WARNING
