"""Counts the hardware events among the kernel log's records, in bounded memory."""

import re
import time
from collections import Counter
from typing import NamedTuple

from msgspec.structs import asdict

from ringwatch.model.kernel import EventCount, Gravity, KernelReading, Remedy, Repair, Source, XidCount
from ringwatch.model.xid_codes import CHANNELS_TORN_DOWN
from ringwatch.sensors.kmsg_messages import (
    AerSeverity,
    AerStatus,
    DriverLoad,
    Event,
    GpuName,
    Recovery,
    Teardown,
    recognise,
)
from ringwatch.sensors.kmsg_xids import gravity_as_cause

# Each count costs two series. The limit is for each source and gravity, so that noise crowds out no fault.
MAX_COUNTS = 128
MAX_NOTES = 1024  # repairs, and the GPUs' names
TEXT_CHARACTERS = 200

RECORD = re.compile(r"^(\d{1,4}),(\d{1,20}),(\d{1,20}),[^;\n]*;(.*)", re.MULTILINE)
FIRST_USER_PRIORITY = 8  # lower ones are of facility 0, which a write to /dev/kmsg cannot have


class _Seen(NamedTuple):
    times: int
    time: float
    sequence: int
    text: str


class Tally:
    """The counts of one kernel log sensor. It also joins the records that only make sense together."""

    def __init__(self) -> None:
        self.position = -1  # the latest record's sequence number
        self._missed = 0
        self._seen: dict[Event, _Seen] = {}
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
        """The log starts over: what was counted so far must not count twice."""
        self._replay_ends_at = self.position

    def note_overrun(self) -> None:
        """At least one record was overwritten unread. The next one's number tells how many."""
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
        for message in recognise(text):
            record = _Seen(1, logged, self.position, text[:TEXT_CHARACTERS])
            match message:
                case Event():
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

    def _teardown(self, teardown: Teardown) -> Event:
        """Grade an Xid 45 as its cause, unless the cause's own line, which says more, was counted."""
        causes = (Event(Source.NVIDIA, teardown.address, str(teardown.cause), each) for each in Gravity)
        latest = max((self._seen[each].sequence for each in causes if each in self._seen), default=-1)
        gravity = Gravity.HARMLESS if latest > self._last_overrun else gravity_as_cause(teardown.cause)
        return Event(Source.NVIDIA, teardown.address, str(CHANNELS_TORN_DOWN), gravity)

    def _take_driver_load(self, step: DriverLoad) -> None:
        """A load repairs what came before it, but not what it logs itself as it probes the GPUs."""
        if step is DriverLoad.ENDED:
            began = self.position if self._load_began is None else self._load_began
            self.note_repair(Recovery(Source.NVIDIA, "", Remedy.RESET), began)
        self._load_began = self.position if step is DriverLoad.BEGAN else None

    def _take_firmware_report(self, message: AerStatus | AerSeverity, record: _Seen) -> None:
        if isinstance(message, AerSeverity):
            bits, _ = self._aer_statuses.pop(message.address, (0, None))
            kind = ("fatal", Gravity.FATAL) if bits & message.fatal_bits else ("uncorrected", Gravity.WARNING)
            self._count(Event(Source.AER, message.address, *kind), record)
        else:
            self._count_as_corrected(message.address)
            if len(self._aer_statuses) < MAX_NOTES:
                self._aer_statuses[message.address] = message.bits, record

    def _count_as_corrected(self, address: str) -> None:
        if status := self._aer_statuses.pop(address, None):
            self._count(Event(Source.AER, address, "corrected", Gravity.HARMLESS), status[1])

    def _count(self, event: Event, record: _Seen) -> None:
        if before := self._seen.get(event):
            self._seen[event] = record._replace(times=before.times + 1)
        elif self._kinds[event.source, event.gravity] < MAX_COUNTS:
            self._kinds[event.source, event.gravity] += 1
            self._seen[event] = record
        else:
            self._missed += 1

    def _count_of(self, event: Event, seen: _Seen) -> EventCount:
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
