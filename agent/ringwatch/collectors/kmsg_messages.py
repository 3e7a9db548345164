"""Recognises and grades what the GPU, NVSwitch, mlx5 and PCIe drivers write to the kernel log.

Every pattern is matched from the start of the message, because a workload chooses the process name that is
printed later in it.
"""

import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from ringwatch.model.kernel import (
    CHANNELS_TORN_DOWN,
    NVLINK_5_ERRORS,
    RECOVERY_ACTION_CHANGED,
    Gravity,
    Remedy,
    Source,
    Unattributed,
    sxid_gravity,
    xid_gravity,
)

NVLINK_ERROR, NVLINK_5_LINK_ERROR, NVLINK_5_FIRMWARE_ERROR = 74, 149, 150

# A workload chooses the process name in the line, so each pattern takes the last match, which follows it.
NVLINK_5_DETAILS = re.compile(
    r".* (?P<stated>Fatal|Nonfatal) +XC[01] (?:[^(]*\((?P<info>0x[0-9a-f]{1,8})\b)?"
)
NVLINK_REGISTERS = re.compile(r".* on link \d+ ?\((0x[0-9a-f]{1,8}(?:, 0x[0-9a-f]{1,8})*)\)$")
ACTION_CHANGE = re.compile(r".* from 0x([0-9a-f]{1,8}) \([^)]*\) to 0x([0-9a-f]{1,8}) \([^)]*\)$")
PREVIOUS_XID = re.compile(r".* caused by previous Xid (\d{1,5})$")

# In the first register of Xid 74, bits 0, 23 and 30 can be ignored, and 1 and 20 follow from another error.
MINOR_NVLINK_BITS = sum(1 << bit for bit in (0, 1, 20, 23, 30))
# The catalogue says to ignore these reasons for a link going down, although the line calls them fatal.
IGNORED_LINK_DOWN_CODES = {38, 40}

NO_ACTION = 0
RESET_ACTIONS = {1, 2, 4, 6, 7}  # 3 is "Drain P2P", and 5 is "Recover IMEX Domain"


def _line_gravity(code: int, text: str) -> Gravity:
    """Grade an Xid, using the details in its line where NVIDIA's advice depends on them."""
    if code == RECOVERY_ACTION_CHANGED and (change := _action_change(text)):
        if change[1] in RESET_ACTIONS:
            return Gravity.FATAL
        return Gravity.HARMLESS if change[1] == NO_ACTION else Gravity.WARNING
    if code == NVLINK_ERROR and (match := NVLINK_REGISTERS.match(text)):
        first, *others = (int(register, 16) for register in match[1].split(", "))
        if first and not first & ~MINOR_NVLINK_BITS and not any(others):
            return Gravity.WARNING
    if code in NVLINK_5_ERRORS and (match := NVLINK_5_DETAILS.match(text)):
        if match["stated"] != "Fatal":
            return Gravity.HARMLESS
        is_ignored = code == NVLINK_5_LINK_ERROR and _is_ignored_link_down(int(match["info"] or "0", 16))
        return Gravity.WARNING if is_ignored else Gravity.FATAL
    return xid_gravity(code)


def _action_change(text: str) -> tuple[int, int] | None:
    """Return the old and the new recovery action of an Xid 154."""
    match = ACTION_CHANGE.match(text)
    return (int(match[1], 16), int(match[2], 16)) if match else None


def _previous_xid(text: str) -> int | None:
    """Return the Xid that an Xid 45 names as its cause."""
    match = PREVIOUS_XID.match(text)
    return int(match[1]) if match else None


def gravity_as_cause(code: int) -> Gravity:
    """Grade an Xid that tore channels down, and whose own line is not in the log.

    Of the NVLink 5 errors, 144 to 148 also strike healthy GPUs whose peer has failed. In NVIDIA's
    catalogue, the only errors of 149 and 150 that are not fatal are notices, such as of the bit error rate.
    """
    if code in (NVLINK_5_LINK_ERROR, NVLINK_5_FIRMWARE_ERROR):
        return Gravity.FATAL
    return Gravity.WARNING if code == RECOVERY_ACTION_CHANGED else xid_gravity(code)


def _is_ignored_link_down(info: int) -> bool:
    is_link_down = info & 0x3FF == 0x1C6 or info & 0x7F == 0x11  # the catalogue has two layouts
    return is_link_down and (info >> 20) & 0x3F in IGNORED_LINK_DOWN_CODES


class KernelEvent(NamedTuple):
    source: Source
    address: str
    name: str
    gravity: Gravity


class Recovery(NamedTuple):
    source: Source
    address: str
    remedy: Remedy


class GpuName(NamedTuple):
    address: str
    uuid: str


class AerStatus(NamedTuple):
    """An error that firmware reported. It was corrected, unless an `AerSeverity` follows."""

    address: str
    bits: int


class AerSeverity(NamedTuple):
    address: str
    fatal_bits: int


class DriverLoad(Enum):
    BEGAN = auto()
    ENDED = auto()


class Teardown(NamedTuple):
    """An Xid 45 that names the Xid which caused it."""

    address: str
    cause: int


Message = KernelEvent | Recovery | GpuName | AerStatus | AerSeverity | DriverLoad | Teardown
Meaning = tuple[str, Gravity] | Remedy

ADDRESS = (
    r"(?:PCI:)?(?P<domain>[0-9a-fA-F]{4,8}):(?P<slot>[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?P<function>\.[0-7])?"
)

XID = re.compile(rf"NVRM: Xid \({ADDRESS}[^)]*\): (?P<code>\d{{1,5}})\b")
GPU_UUID = re.compile(rf"NVRM: GPU at {ADDRESS}: (?P<uuid>GPU-[0-9a-f-]{{36}})")
# The driver logs the first as it begins to load, and the second after it has probed the GPUs.
NVIDIA_LOADING = "nvidia-nvlink: Nvlink Core is being initialized"
NVIDIA_LOADED = "NVRM: loading NVIDIA UNIX "
# The other lines of one SXid start with "Severity" or "Data".
SXID = re.compile(
    rf"nvidia-nvswitch\d+:? SXid \({ADDRESS}\): (?P<code>\d{{1,5}}), (?!Severity |Data )"
    r"(?P<stated>Fatal|Non-fatal|Correctable|)"
)

GPU_PREFIX = re.compile(
    rf"NVRM: (?:The NVIDIA |Rate limiting GSP RPC error prints for )?GPU (?:at )?{ADDRESS}"
)
GPU_TAILS: dict[str, Meaning] = {
    r":? (?:GPU )?has fallen off the bus": ("fallen_off_bus", Gravity.FATAL),
    r".{,120}fallen off the bus and is not responding": ("fallen_off_bus", Gravity.FATAL),
    r": RmInitAdapter failed": ("init_failed", Gravity.WARNING),
    r" \(printing 1 of every \d+\)\. +The GPU likely needs to be reset": ("gsp_unresponsive", Gravity.FATAL),
    r": GPU does not have the necessary power cables": ("no_power", Gravity.FATAL),
}
BAR_PREFIX = re.compile(
    rf"NVRM: This PCI I/O region assigned to your NVIDIA device is invalid:.{{,80}}?\({ADDRESS}"
)
BAR_TAILS: dict[str, Meaning] = {r"\)": ("bar_invalid", Gravity.WARNING)}

# The open driver puts the function's name first, and recent ones an instance number that is not NVML's index.
FUNCTION = r"NVRM: (?:GPU\d+ )?(?:\w+: )?"
FAILED_CHECK = r"(?:Check|Assertion) failed: [^\[]{,80}\["
UNATTRIBUTED_TAILS = {
    Unattributed.NVLINK_FAILED: (
        "Failed to update Rx Detect Link mask",
        r"Getting peer\d's postRxDetLinkMask failed",
        r"GPU\d+ marked Degraded",
        "Failed to recover from uncontained NVLINK error",
        r"ALI Error for GPU \d+",
        "Failed to change ALI Links to active",
        "Timedout while checking to see if training complete",
        "FAILED TO TRAIN CPU/SYSMEM LINKS",
    ),
    Unattributed.FABRIC_OUT_OF_SYNC: (FAILED_CHECK + "NV_ERR_FABRIC_STATE_OUT_OF_SYNC",),
    Unattributed.DRIVER_FAILED: (
        "uvm encountered global fatal error",
        "Received signal from GSP that PMU has halted",
        r"\*+ GSP-CrashCat Report",
        "NV_PGSP_FALCON_IRQSTAT_FATAL_ERROR",
        "Fatal GSP-FMC Error",
        "ConfCompute: Fatal error hit",
        r"\(the GPU (?:may be|is likely) in a bad state",
        FAILED_CHECK + "NV_ERR_(?:RESET_REQUIRED|GPU_IS_LOST)",
    ),
}
UNATTRIBUTED = {
    kind: re.compile(f"{FUNCTION}(?:{'|'.join(tails)})") for kind, tails in UNATTRIBUTED_TAILS.items()
}

MLX5_PREFIX = re.compile(rf"mlx5_core {ADDRESS}(?: [^\s:]+)?: (?:\w+:\d+:(?:\(pid \d+\):)? )?")
MLX5_TAILS: dict[str, Meaning] = {
    r"device's health compromised|Fatal error \d+ detected": ("firmware_fault", Gravity.FATAL),
    r"health recovery failed|Driver is in error state": ("firmware_fault", Gravity.FATAL),
    r"(?:health recovery|reset reload) flow aborted": ("firmware_fault", Gravity.FATAL),
    r"PCI slot is unavailable|Firmware is not responsive": ("firmware_fault", Gravity.FATAL),
    r"Firmware over \d+ MS in (?:pre-)?initializing state": ("firmware_fault", Gravity.FATAL),
    # The firmware never saw these commands: the queue was full, or the kernel's own worker was late.
    r".{,60}\(0x\w+\) canceled on out of queue timeout": ("command_delayed", Gravity.WARNING),
    r".{,60}\(0x\w+\) timeout while waiting for command semaphore": ("command_delayed", Gravity.WARNING),
    r".{,60}\(0x\w+\) timeout\. Will cause a leak": ("command_timeout", Gravity.FATAL),
    r"Port module event\[error\]": ("module_error", Gravity.WARNING),
    r"High temperature on sensors": ("high_temperature", Gravity.WARNING),
    r"TX timeout detected": ("tx_timeout", Gravity.WARNING),
    r"Port module event: module \d+, Cable unplugged": ("cable_unplugged", Gravity.HARMLESS),
    r"Detected insufficient power on the PCIe slot": ("slot_power", Gravity.HARMLESS),
    # The version is logged whenever the driver starts a card. Some kernels misspell "recovery".
    r"firmware version: |health re[cv]overy succee?ded": Remedy.RESET,
    r"Command completion arrived after timeout": Remedy.LATE_ANSWER,
    r"Port module event: module \d+, Cable plugged": Remedy.CABLE_PLUGGED,
}

AER_PREFIX = re.compile(rf"[\w-]+ {ADDRESS}: (?:AER: )?")
AER_TAILS: dict[str, Meaning] = {
    r"PCIe Bus Error: severity=Correct(?:ed|able)": ("corrected", Gravity.HARMLESS),
    r"PCIe Bus Error: severity=Uncorrect(?:ed|able) \(Non-Fatal\)": ("nonfatal", Gravity.WARNING),
    r"PCIe Bus Error: severity=Uncorrect(?:ed|able) \(Fatal\)": ("fatal", Gravity.FATAL),
    r"DPC: containment event": ("contained", Gravity.FATAL),  # the port has taken its link down
    r"subordinate device reset failed": ("reset_failed", Gravity.FATAL),
    # This also follows a harmless error on a device whose driver has no error handler.
    r"[Dd]evice recovery failed": ("recovery_failed", Gravity.WARNING),
    r"not ready \d+ms after .{,20}; giving up": ("not_ready", Gravity.WARNING),
    r"[Dd]evice recovery successful": Remedy.RESET,
}
# Where the firmware handles errors first, each has a status line. Only an uncorrected one has the second.
AER_STATUS = re.compile(
    AER_PREFIX.pattern + r"aer_status: 0x(?P<status>[0-9a-f]{8}), aer_mask: 0x(?P<mask>[0-9a-f]{8})"
)
AER_SEVERITY = re.compile(AER_PREFIX.pattern + r"aer_uncor_severity: 0x(?P<fatal>[0-9a-f]{8})")


class _Driver:
    """One driver's messages that start with a device's address, and whose tails say what happened."""

    def __init__(self, source: Source, prefix: re.Pattern[str], tails: Mapping[str, Meaning]) -> None:
        self._source = source
        self._prefix = prefix
        self._tails = re.compile("|".join(f"({tail})" for tail in tails))
        self._meanings = dict(enumerate(tails.values(), start=1))

    def recognise(self, text: str) -> Message | None:
        prefix = self._prefix.match(text)
        tail = self._tails.match(text, prefix.end()) if prefix else None
        if not prefix or not tail or not tail.lastindex:
            return None
        meaning = self._meanings[tail.lastindex]
        if isinstance(meaning, Remedy):
            return Recovery(self._source, _address(prefix), meaning)
        return KernelEvent(self._source, _address(prefix), *meaning)


_DRIVERS = (
    _Driver(Source.NVIDIA, GPU_PREFIX, GPU_TAILS),
    _Driver(Source.NVIDIA, BAR_PREFIX, BAR_TAILS),
    _Driver(Source.MLX5, MLX5_PREFIX, MLX5_TAILS),
    _Driver(Source.AER, AER_PREFIX, AER_TAILS),
)


def recognise(text: str) -> Iterator[Message]:
    """Yield what one line of the log reports. Most lines report nothing."""
    if match := XID.match(text):
        yield from _xid(_address(match), int(match["code"]), text)
    elif match := SXID.match(text):
        code = int(match["code"])
        yield KernelEvent(Source.NVSWITCH, _address(match), str(code), sxid_gravity(code, match["stated"]))
    elif match := GPU_UUID.match(text):
        yield GpuName(_address(match), match["uuid"])
    elif text.startswith((NVIDIA_LOADING, NVIDIA_LOADED)):
        yield DriverLoad.BEGAN if text.startswith(NVIDIA_LOADING) else DriverLoad.ENDED
    elif match := AER_STATUS.match(text):
        yield AerStatus(_address(match), int(match["status"], 16) & ~int(match["mask"], 16))
    elif match := AER_SEVERITY.match(text):
        yield AerSeverity(_address(match), int(match["fatal"], 16))
    else:
        yield from filter(None, (driver.recognise(text) for driver in _DRIVERS))
        for kind, pattern in UNATTRIBUTED.items():
            if pattern.match(text):
                yield KernelEvent(Source.NVIDIA, "", kind.value, Gravity.WARNING)


def _xid(address: str, code: int, text: str) -> Iterator[Message]:
    if code == CHANNELS_TORN_DOWN and (cause := _previous_xid(text)):
        yield Teardown(address, cause)
        return
    yield KernelEvent(Source.NVIDIA, address, str(code), _line_gravity(code, text))
    if code == RECOVERY_ACTION_CHANGED and (change := _action_change(text)):
        old, new = change
        if old in RESET_ACTIONS and new == NO_ACTION:
            yield Recovery(Source.NVIDIA, address, Remedy.RESET)
        elif new == NO_ACTION:
            yield Recovery(Source.NVIDIA, address, Remedy.ACTION_ENDED)


def _address(match: re.Match[str]) -> str:
    """Return the PCI address as sysfs spells it. An Xid leaves out the function, which is 0 on a GPU."""
    return f"{int(match['domain'], 16):04x}:{match['slot'].lower()}{match['function'] or '.0'}"
