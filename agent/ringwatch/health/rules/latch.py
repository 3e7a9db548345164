"""Keeps a finding from the kernel log until it is repaired, even after its line has left the log.

The log is a ring buffer, so after a restart of the agent a line may be gone. A latch therefore stores, as the
rule's peaks, the number of each event's latest record and of each repair. An event is open while its number
is above that of its repair, and above the one that `ringwatch clear` dismissed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from ringwatch.health.rule import Extract, Facts, Key, Rule, RuleHistory, Values
from ringwatch.model.findings import Cause, Finding, Severity
from ringwatch.model.health import component_of
from ringwatch.model.kernel import EventCount, KernelReading
from ringwatch.model.text import first_few

MAX_QUOTED = 3


class Incident(NamedTuple):
    """A logged event, with the device that it concerns."""

    device: str
    title: str
    event: EventCount

    @property
    def subject(self) -> str:
        """The incident's key. The device's name would not do, since it can come late or change."""
        return f"{self.event.pci_address}: {self.title}" if self.event.pci_address else self.title


class _Record(NamedTuple):
    sequence: float
    device: str
    subject: str
    time: float


@dataclass(frozen=True)
class Latch:
    """Defines which logged events raise a cause, and what ends them. Its state is in the rule's peaks."""

    cause: Cause
    incidents: Callable[[Facts, KernelReading], Iterable[Incident]]
    # A repair is a prefix of the subjects that it ends, and the number of its record.
    repairs: Callable[[Facts, KernelReading], Iterable[tuple[str, int]]] = lambda *_: ()
    lasts: float = math.inf  # seconds after the latest record
    severity: Severity | None = None  # a rule may have one latch for each severity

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

    def check(self, facts: Facts, history: RuleHistory) -> Iterator[Finding]:
        kernel = facts.readings.kmsg
        logged = {each.subject: each for each in self.incidents(facts, kernel)} if kernel else {}
        names = {(each.device, subject) for subject, each in logged.items() if each.device}
        by_device = defaultdict(list)
        for record in self._open(facts, history, names):
            by_device[record.device].append(record)
        for device, records in by_device.items():
            yield self._finding(facts, device, sorted(records), logged)

    def _name(self, kind: str, subject: str = "") -> str:
        return f"{self.severity or self.cause.severity} {kind} {subject}"

    def _open(self, facts: Facts, history: RuleHistory, names: set[Key]) -> Iterator[_Record]:
        prefix = self._name("record")
        dismissed = _highest(prefix, history.dismissed)
        times = _highest(self._name("time"), history.peaks)
        repairs = _highest(self._name("repair"), history.dismissed, history.peaks)
        records = [
            _Record(sequence, device, subject, times.get(subject, 0))
            for (device, name), sequence in history.peaks.items()
            if (subject := name.removeprefix(prefix)) != name
        ]
        # One for each subject: the latest, under the device's present name, or else under any name.
        records.sort(
            key=lambda record: (record.sequence, (record.device, record.subject) in names, record.device)
        )
        for subject, record in {record.subject: record for record in records}.items():
            ends = [sequence for start, sequence in repairs.items() if subject.startswith(start)]
            is_over = record.sequence <= max([dismissed.get(subject, -1), *ends])
            if not is_over and facts.time - record.time < self.lasts:
                yield record

    def _finding(
        self, facts: Facts, device: str, records: list[_Record], logged: Mapping[str, Incident]
    ) -> Finding:
        """Quote the earliest events first, since the rest tend to follow from them."""
        quotes = [_quote(record, logged.get(record.subject)) for record in records]
        return self.cause.found(
            first_few(quotes, MAX_QUOTED, sentences=True),
            device,
            severity=self.severity,
            component=component_of(facts.parts, device),
        )


def peaks_of(*latches: Latch) -> Extract:
    """Combine the peaks of a rule that has several latches."""
    return lambda facts: (peak for latch in latches for peak in latch.peaks(facts))


def _highest(kind: str, *peaks: Mapping[Key, float]) -> dict[str, float]:
    """Return the highest peak of one kind for each subject, under any device."""
    highest: dict[str, float] = {}
    for (_, name), value in (item for each in peaks for item in each.items()):
        if name.startswith(kind):
            subject = name.removeprefix(kind)
            highest[subject] = max(value, highest.get(subject, value))
    return highest


def _quote(record: _Record, incident: Incident | None) -> str:
    when = f"at {datetime.fromtimestamp(record.time, UTC):%F %T} UTC"
    if incident is None:
        return f"{record.subject}, {when}"
    times = "" if incident.event.count == 1 else f"{incident.event.count} times, last "
    return f'{record.subject}, {times}{when}: "{incident.event.text}"'
