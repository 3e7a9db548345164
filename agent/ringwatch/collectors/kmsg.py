"""The kernel log collector: follows /dev/kmsg, or a growing file of its records, and counts hardware events.

It also detects GPU resets, which end those events but which the driver does not log.
"""

import asyncio
import contextlib
import math
import os
import re
import stat
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict, replace

from ringwatch.collectors.base import CollectorError
from ringwatch.collectors.kmsg_excerpts import KernelExcerpts
from ringwatch.collectors.kmsg_messages import (
    AerSeverity,
    AerStatus,
    DriverLoad,
    GpuName,
    KernelEvent,
    Recovery,
    Teardown,
    gravity_as_cause,
    recognise,
)
from ringwatch.model.gpu import GpuCheckpoint, GpuReading
from ringwatch.model.kernel import (
    CHANNELS_TORN_DOWN,
    RECOVERY_ACTION_CHANGED,
    EventCount,
    Gravity,
    KernelReading,
    Remedy,
    Repair,
    Source,
    XidCount,
)


class ResetWatch:
    """Compares each GPU with its last checkpoint. The kernel log collector calls it after each read.

    A position is the number of a record in the kernel log.
    """

    def __init__(self) -> None:
        self._checkpoints: dict[str, GpuCheckpoint] = {}
        self._position = -1

    def restore(self, checkpoints: Mapping[str, GpuCheckpoint]) -> None:
        """Continue from what an earlier agent saved in this boot."""
        self._checkpoints = dict(checkpoints)

    def checkpoints(self, last_fault: int) -> dict[str, GpuCheckpoint]:
        """Return what to save, by PCI address. It is rounded down, so that the state file rarely changes."""
        return {
            address: replace(
                each, energy_joules=_power_of_two(each.energy_joules), position=min(each.position, last_fault)
            )
            for address, each in self._checkpoints.items()
        }

    def look(self, reading: GpuReading | None, position: int, asked: Collection[str] = ()) -> dict[str, int]:
        """Return the GPUs that were reset since their checkpoint: by address, a position before the reset.

        `asked` has the addresses of GPUs for which the driver had asked for a reset before the agent started.
        """
        resets = {}
        for gpu in reading.gpus if reading else ():
            address = gpu.pci_address
            if not address or (gpu.energy_joules is None and gpu.recovery_action is None):
                continue
            now = GpuCheckpoint(gpu.energy_joules, gpu.needs_reset, position)
            before = self._checkpoints.get(address) or replace(now, needs_reset=address in asked)
            self._checkpoints[address] = now
            restarted = _has_restarted(before.energy_joules, now.energy_joules)
            if gpu.recovery_action is None:
                # Without a recovery action from the driver, a fault logged since the last checkpoint may be
                # newer than the reset.
                if restarted:
                    resets[address] = before.position
            elif not gpu.needs_reset and (restarted or before.needs_reset):
                resets[address] = max(self._position, before.position)
        self._position = position
        return resets


def _has_restarted(joules_before: float | None, joules: float | None) -> bool:
    """Detect a reset by the energy counter, which then starts from zero. A small step back is none."""
    return joules_before is not None and joules is not None and joules < joules_before / 2


def _power_of_two(value: float | None) -> float | None:
    return 2.0 ** math.floor(math.log2(value)) if value else value


# Each count costs two series. Each source and gravity has its own limit, so noise cannot displace a fault.
MAX_COUNTS = 128
MAX_NOTES = 1024  # repairs, and the GPUs' names
TEXT_CHARACTERS = 200
RECORD = re.compile(r"^(\d{1,4}),(\d{1,20}),(\d{1,20}),[^;\n]*;(.*)", re.MULTILINE)
FIRST_USER_PRIORITY = 8  # lower ones are the kernel's own: a write to /dev/kmsg cannot forge them


class _Seen(NamedTuple):
    times: int
    time: float
    sequence: int
    text: str


class EventCounters:
    """Counts the hardware events among the log's records for the collector, in bounded memory.

    It also joins the records that only make sense together.
    """

    def __init__(self) -> None:
        self.position = -1  # the latest record's sequence number
        self.excerpts = KernelExcerpts()
        self._missed = 0
        self._seen: dict[KernelEvent, _Seen] = {}
        self._kinds: Counter[tuple[Source, Gravity]] = Counter()
        self._repairs: dict[Recovery, int] = {}
        self._uuids: dict[str, str] = {}
        self._replay_ends_at = -1
        self._after_overrun = False
        self._last_overrun = -1  # the position at which records were last lost
        self._load_began: int | None = None
        self._aer_statuses: dict[str, tuple[int, _Seen]] = {}  # by address, until their severity is known

    def reading(self) -> KernelReading:
        for address in list(self._aer_statuses):
            self._count_as_corrected(address)
        counts = [self._count_of(event, seen) for event, seen in sorted(self._seen.items())]
        return KernelReading(
            xids=tuple(count for count in counts if isinstance(count, XidCount)),
            events=tuple(count for count in counts if not isinstance(count, XidCount)),
            repairs=tuple(
                Repair(source=each.source, remedy=each.remedy, pci_address=each.address, sequence=sequence)
                for each, sequence in self._repairs.items()
            ),
            missed_records=self._missed,
        )

    def expect_replay(self) -> None:
        """Skip the records that were counted already, since the log will be read again from its start."""
        self._replay_ends_at = self.position

    def note_overrun(self) -> None:
        """Count one record as overwritten unread. The next record's number shows how many more were."""
        self._missed += not self._after_overrun
        self._after_overrun, self._last_overrun = True, self.position

    def note_repair(self, recovery: Recovery, sequence: int) -> None:
        self._repairs[recovery] = max(sequence, self._repairs.pop(recovery, sequence))
        if len(self._repairs) > MAX_NOTES:
            del self._repairs[next(iter(self._repairs))]

    def add(self, lines: bytes, logged_after: float) -> None:
        """Count the records in whole lines that were written since the wall time `logged_after`."""
        now = time.time()
        booted = now - time.monotonic()
        for priority, sequence, microseconds, text in RECORD.findall(lines.decode("ascii", "replace")):
            if int(sequence) <= self._replay_ends_at:
                continue
            self._advance(int(sequence))
            if int(priority) < FIRST_USER_PRIORITY:
                # NTP does not steer the log's clock, so over months it drifts away from ours.
                self._take(text.rstrip(), min(max(booted + int(microseconds) / 1e6, logged_after), now))

    def _advance(self, sequence: int) -> None:
        if self._after_overrun and self.position >= 0:
            self._missed += max(sequence - self.position - 2, 0)
        self.position, self._after_overrun = sequence, False

    def _take(self, text: str, logged: float) -> None:
        self.excerpts.add(logged, text[:TEXT_CHARACTERS])
        for message in recognise(text):
            record = _Seen(1, logged, self.position, text[:TEXT_CHARACTERS])
            match message:
                case KernelEvent():
                    self._count(message, record)
                case Teardown():
                    self._count(self._teardown(message), record)
                case AerStatus() | AerSeverity():
                    self._take_firmware_report(message, record)
                case DriverLoad():
                    self._take_driver_load(message)
                case Recovery():
                    self.note_repair(message, self.position)
                case GpuName() if len(self._uuids) < MAX_NOTES:
                    self._uuids[message.address] = message.uuid

    def _teardown(self, teardown: Teardown) -> KernelEvent:
        """Give an Xid 45 the gravity of the Xid that caused it, unless that Xid's own line was counted."""
        causes = (KernelEvent(Source.NVIDIA, teardown.address, str(teardown.cause), each) for each in Gravity)
        latest = max((self._seen[each].sequence for each in causes if each in self._seen), default=-1)
        gravity = Gravity.HARMLESS if latest > self._last_overrun else gravity_as_cause(teardown.cause)
        return KernelEvent(Source.NVIDIA, teardown.address, str(CHANNELS_TORN_DOWN), gravity)

    def _take_driver_load(self, step: DriverLoad) -> None:
        """Count a driver load as a repair of earlier faults, but not of those logged during the load."""
        if step is DriverLoad.ENDED:
            began = self.position if self._load_began is None else self._load_began
            self.note_repair(Recovery(Source.NVIDIA, "", Remedy.RESET), began)
        self._load_began = self.position if step is DriverLoad.BEGAN else None

    def _take_firmware_report(self, message: AerStatus | AerSeverity, record: _Seen) -> None:
        if isinstance(message, AerSeverity):
            bits, _ = self._aer_statuses.pop(message.address, (0, None))
            kind = ("fatal", Gravity.FATAL) if bits & message.fatal_bits else ("uncorrected", Gravity.WARNING)
            self._count(KernelEvent(Source.AER, message.address, *kind), record)
        else:
            self._count_as_corrected(message.address)
            if len(self._aer_statuses) < MAX_NOTES:
                self._aer_statuses[message.address] = message.bits, record

    def _count_as_corrected(self, address: str) -> None:
        if status := self._aer_statuses.pop(address, None):
            self._count(KernelEvent(Source.AER, address, "corrected", Gravity.HARMLESS), status[1])

    def _count(self, event: KernelEvent, record: _Seen) -> None:
        if event.gravity is not Gravity.HARMLESS or event.source is Source.NVIDIA:
            self.excerpts.mark(event)
        if before := self._seen.get(event):
            self._seen[event] = record._replace(times=before.times + 1)
        elif self._kinds[event.source, event.gravity] < MAX_COUNTS:
            self._kinds[event.source, event.gravity] += 1
            self._seen[event] = record
        else:
            self._missed += 1

    def _count_of(self, event: KernelEvent, seen: _Seen) -> EventCount:
        count = EventCount(
            source=event.source,
            event=event.name,
            gravity=event.gravity,
            pci_address=event.address,
            count=seen.times,
            last_seen=seen.time,
            sequence=seen.sequence,
            text=re.sub(r"[^ -~]", "?", seen.text),  # it reaches terminals
        )
        if event.source is Source.NVIDIA and event.name.isdecimal():
            return XidCount(**asdict(count), code=int(event.name), uuid=self._uuids.get(event.address, ""))
        return count


RECORD_BYTES = 8192  # /dev/kmsg returns one record a read, and refuses a buffer too short for it
TURN_SECONDS = 0.002  # how long a read keeps the event loop before it lets others run
TURN_PAUSE = 0.001  # a scrape takes several passes of the loop, and must not wait a turn for each
READ_SECONDS = 2.0  # what a flood leaves unread after this long waits for the next read
REST_SECONDS = 0.02  # after each turn between reads, so that an endless flood costs a tenth of a core


class KmsgCollector:
    """Keeps the kernel log open, and reads it in short turns on the event loop as records arrive."""

    def __init__(self, path: Path, gpus: Callable[[], GpuReading | None] = lambda: None) -> None:
        self._path = path
        self._gpus = gpus
        self._descriptor: int | None = None
        self._partial_line = b""
        self._caught_up_at = 0.0
        self._resting: asyncio.TimerHandle | None = None
        self._counters = EventCounters()
        self.excerpts = self._counters.excerpts
        self._resets = ResetWatch()
        self._started = time.time()
        self._last_fault = -1  # the number of the latest record of a GPU's or NVSwitch's fault

    def restore(self, checkpoints: Mapping[str, GpuCheckpoint]) -> None:
        """Take the checkpoints of an earlier agent in this boot, to detect a GPU reset between the two."""
        self._resets.restore(checkpoints)
        self._last_fault = max((each.position for each in checkpoints.values()), default=-1)

    def checkpoints(self) -> dict[str, GpuCheckpoint]:
        return self._resets.checkpoints(self._last_fault)

    async def read(self) -> KernelReading:
        """Count what was logged since the last read; the first starts with the oldest record."""
        deadline = time.monotonic() + READ_SECONDS
        try:
            self._open()
            while self._read_for_one_turn():
                if time.monotonic() > deadline:
                    break
                await asyncio.sleep(TURN_PAUSE)
        except OSError as error:
            self._close_log()
            raise CollectorError(
                f"cannot read the kernel log {self._path}: {error.strerror}; it takes root or CAP_SYSLOG, "
                "and in a container the host's /dev/kmsg and privileged mode"
            ) from error
        self._note_resets()
        return self._counters.reading()

    async def close(self) -> None:
        """Close the log. The counts stay, and a later read continues from them."""
        self._close_log()

    def _note_resets(self) -> None:
        reading = self._counters.reading()
        events = (*reading.events_of(Source.NVIDIA), *reading.events_of(Source.NVSWITCH))
        faults = [event.sequence for event in events if event.gravity is not Gravity.HARMLESS]
        self._last_fault = max([self._last_fault, *faults])
        # Only a line from before the agent's start is sure to be older than every reading of NVML.
        asked = {
            xid.pci_address
            for xid in reading.xids
            if (xid.code, xid.gravity) == (RECOVERY_ACTION_CHANGED, Gravity.FATAL)
            and xid.last_seen < self._started
        }
        for address, position in self._resets.look(self._gpus(), self._counters.position, asked).items():
            self._counters.note_repair(Recovery(Source.NVIDIA, address, Remedy.RESET), position)

    def _open(self) -> None:
        if self._descriptor is not None and _was_rotated(self._descriptor, self._path):
            self._close_log()
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            self._partial_line = b""
            self._counters.expect_replay()
            self._watch(self._descriptor)

    def _watch(self, descriptor: int) -> None:
        """Read records as they come: the flood that follows a fault can overwrite it within seconds."""
        with contextlib.suppress(PermissionError):  # A plain file cannot be watched, and loses nothing.
            asyncio.get_running_loop().add_reader(descriptor, self._on_readable, descriptor)

    def _on_readable(self, descriptor: int) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(descriptor)
        try:
            self._read_for_one_turn()
        except OSError:
            self._close_log()  # The next read opens it again, and reports the error if it persists.
        else:
            self._resting = loop.call_later(REST_SECONDS, self._watch, descriptor)

    def _close_log(self) -> None:
        if self._resting:
            self._resting.cancel()
        if self._descriptor is not None:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None

    def _read_for_one_turn(self) -> bool:
        """Return whether more is waiting."""
        if self._descriptor is None:
            raise CollectorError("the kernel log collector was closed during the read")
        turn_ends = time.monotonic() + TURN_SECONDS
        while time.monotonic() < turn_ends:
            try:
                chunk = os.read(self._descriptor, RECORD_BYTES)
            except BlockingIOError:
                chunk = b""
            except BrokenPipeError:
                # The kernel overwrote unread records. The next read gives the oldest that is left.
                self._counters.note_overrun()
                continue
            if not chunk:
                self._caught_up_at = time.time()
                return False
            lines, _, partial_line = (self._partial_line + chunk).rpartition(b"\n")
            # Only the start of a line matters, so an endless one need not be kept.
            self._partial_line = partial_line[:RECORD_BYTES]
            self._counters.add(lines, logged_after=self._caught_up_at)
        return True


def _was_rotated(descriptor: int, path: Path) -> bool:
    """Return whether a plain file was replaced or truncated."""
    opened = os.fstat(descriptor)
    if not stat.S_ISREG(opened.st_mode):
        return False
    return not os.path.samestat(opened, path.stat()) or opened.st_size < os.lseek(descriptor, 0, os.SEEK_CUR)
