"""Makes a rule whose findings outlast the log lines that raised them.

The log is a ring, so after a restart a line may be gone. The rule's peaks therefore keep the number of each
event's latest record, and of each repair. An event holds while its number is above that of its repair, and
above the one that `ringwatch clear` dismissed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from ringwatch.health.rule import Facts, Key, Past, Rule, Values, Verdicts
from ringwatch.model.device_names import component_of
from ringwatch.model.findings import Cause, Finding, Severity
from ringwatch.model.kernel import EventCount, KernelReading
from ringwatch.model.wording import first_few

MOST_QUOTED = 3


class Incident(NamedTuple):
    device: str
    title: str
    event: EventCount

    @property
    def subject(self) -> str:
        """What it is known by, since a device's name can come late, or change."""
        return f"{self.event.pci_address}: {self.title}" if self.event.pci_address else self.title


class Mark(NamedTuple):
    sequence: float
    device: str
    subject: str
    time: float


@dataclass(frozen=True)
class Latch:
    cause: Cause
    incidents: Callable[[Facts, KernelReading], Iterable[Incident]]
    # Each is a record's number, and how the subjects start that were over by then.
    repairs: Callable[[Facts, KernelReading], Iterable[tuple[str, int]]] = lambda *_: ()
    lasts: float = math.inf  # seconds after the latest record
    severity: Severity | None = None  # a rule may have a latch for each

    def rule(self) -> Rule:
        return Rule(self.cause, self.check, self.peaks)

    def peaks(self, facts: Facts) -> Values:
        if (kernel := facts.readings.kmsg) is None:
            return
        for incident in self.incidents(facts, kernel):
            yield (incident.device, self._name("record", incident.subject)), incident.event.sequence
            yield (incident.device, self._name("time", incident.subject)), incident.event.last_seen
        for start, sequence in self.repairs(facts, kernel):
            yield ("", self._name("repair", start)), sequence

    def check(self, facts: Facts, past: Past) -> Verdicts:
        kernel = facts.readings.kmsg
        logged = {each.subject: each for each in self.incidents(facts, kernel)} if kernel else {}
        names = {(each.device, subject) for subject, each in logged.items() if each.device}
        by_device = defaultdict(list)
        for mark in self._open(facts, past, names):
            by_device[mark.device].append(mark)
        for device, marks in by_device.items():
            yield self._finding(facts, device, sorted(marks), logged)

    def _name(self, kind: str, subject: str = "") -> str:
        return f"{self.severity or self.cause.severity} {kind} {subject}"

    def _open(self, facts: Facts, past: Past, names: set[Key]) -> Iterator[Mark]:
        record = self._name("record")
        dismissed = _highest(record, past.dismissed)
        times = _highest(self._name("time"), past.peaks)
        repairs = _highest(self._name("repair"), past.dismissed, past.peaks)
        marks = [
            Mark(sequence, device, subject, times.get(subject, 0))
            for (device, name), sequence in past.peaks.items()
            if (subject := name.removeprefix(record)) != name
        ]
        # One for each subject: the latest, under the device's present name, or else under any name.
        marks.sort(key=lambda mark: (mark.sequence, (mark.device, mark.subject) in names, mark.device))
        for subject, mark in {mark.subject: mark for mark in marks}.items():
            ends = [sequence for start, sequence in repairs.items() if subject.startswith(start)]
            is_over = mark.sequence <= max([dismissed.get(subject, -1), *ends])
            if not is_over and facts.time - mark.time < self.lasts:
                yield mark

    def _finding(
        self, facts: Facts, device: str, marks: list[Mark], logged: Mapping[str, Incident]
    ) -> Finding:
        """The earliest come first: the rest tend to follow from them."""
        quotes = [_quote(mark, logged.get(mark.subject)) for mark in marks]
        return self.cause.found(
            first_few(quotes, MOST_QUOTED, sentences=True),
            device,
            severity=self.severity,
            component=component_of(facts.parts, device),
        )


def _highest(kind: str, *peaks: Mapping[Key, float]) -> dict[str, float]:
    """The peaks of one kind by subject, under whichever device."""
    highest: dict[str, float] = {}
    for (_, name), value in (item for each in peaks for item in each.items()):
        if name.startswith(kind):
            subject = name.removeprefix(kind)
            highest[subject] = max(value, highest.get(subject, value))
    return highest


def _quote(mark: Mark, incident: Incident | None) -> str:
    when = f"at {datetime.fromtimestamp(mark.time, UTC):%F %T} UTC"
    if incident is None:
        return f"{mark.subject}, {when}"
    times = "" if incident.event.count == 1 else f"{incident.event.count} times, last "
    return f'{mark.subject}, {times}{when}: "{incident.event.text}"'
