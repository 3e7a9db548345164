"""Turns what changes from one snapshot to the next into events, and keeps the node's silence."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

from msgspec.structs import replace

from ringwatch.history.findings import FindingLog
from ringwatch.history.parts import can_escalate, changed_parts, escalated_fixes, serial_at
from ringwatch.history.store import History
from ringwatch.model.catalogue.fabric import SPINE_FAULT, UPLINK_FAULT
from ringwatch.model.fabric import FabricScope
from ringwatch.model.findings import Component, Finding, Severity
from ringwatch.model.health import DeviceIdentity, Fitness, device_names
from ringwatch.model.history import Event, EventKind, Silence
from ringwatch.model.kernel import XID_MEANINGS, EventCount, Gravity, KernelReading, Source, XidCount
from ringwatch.model.snapshot import Snapshot
from ringwatch.model.state import Hold

SEVERITIES = {
    Gravity.FATAL: Severity.CRITICAL,
    Gravity.WARNING: Severity.WARNING,
    Gravity.HARMLESS: Severity.INFO,
}
BURST_GAP = 600  # seconds; a kernel error that comes again sooner is counted in the same event
LINES_WAIT = 10  # seconds for which later kernel lines are still added to an event
MIN_STEP = 30  # seconds
# Old events are dropped only after this many seconds without a clock step. A wrong clock would age them all.
TRUSTED_AFTER = 6 * 3600


class Excerpts(Protocol):
    def around_error(self, count: EventCount) -> tuple[str, ...]: ...

    def around_time(self, time: float) -> tuple[str, ...]: ...


class Recorder:
    """Records findings, kernel errors, boots, parts, versions and holds. `Agent` gives it each snapshot."""

    def __init__(
        self,
        history: History,
        excerpts: Excerpts,
        settling_time: float,
        wall: Callable[[], float] = time.time,
        steady: Callable[[], float] = time.monotonic,
    ) -> None:
        """`steady` gives the seconds since the boot."""
        self._history, self._excerpts, self._wall, self._steady = history, excerpts, wall, steady
        self._findings = FindingLog(history, settling_time, wall)
        self.silencer = Silencer(history, wall)
        self._resumed_at: float | None = None
        self._offset = wall() - steady()
        self._next_ageing = steady() + TRUSTED_AFTER
        self._fixes: dict[tuple[str, str], str] = {}  # advice to replace a part, by cause and place
        self._parts: tuple[DeviceIdentity, ...] = ()
        self._counts: dict[tuple[str, str, Gravity], int] = {}  # of each kernel error, as last read
        self._awaiting_lines: dict[int, tuple[float, Callable[[], tuple[str, ...]]]] = {}

    def dated(self, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        """Give each finding its `since`."""
        self._resume()
        return self._findings.dated(findings)

    def observe(self, snapshot: Snapshot) -> Snapshot:
        """Record what has changed. Return the snapshot with the silence, and with the history's advice."""
        self._resume()
        has_stepped = self._note_clock()
        if self._resumed_at is not None:
            self._note_parts(snapshot.parts)
            self._note_versions(dict(_versions(snapshot)))
            self._note_holds(snapshot.holds, has_stepped=has_stepped)
            if snapshot.readings.kmsg:
                self._note_kernel_log(snapshot.readings.kmsg)
        uptime = self._steady() - (self._resumed_at or 0)
        for start in self._findings.note(snapshot, uptime, functools.partial(self._start_of, snapshot)):
            if start.severity is not Severity.INFO:
                self._await_lines(start, functools.partial(self._excerpts.around_time, start.time))
        self._add_lines()
        self._fixes = {}
        if any(map(can_escalate, snapshot.findings)):
            events = self._history.events(EventKind.FINDING, EventKind.XID)
            self._fixes = escalated_fixes(snapshot, self._known_parts(), events, self._history.boot)
        findings, fitness = self._with_fixes(snapshot.findings), self.advised(snapshot.fitness)
        return replace(snapshot, findings=findings, fitness=fitness, silence=self.silencer.active())

    def advised(self, fitness: Fitness) -> Fitness:
        """Give the findings in `fitness` the same fixes as those of the latest snapshot."""
        return replace(fitness, own=self._with_fixes(fitness.own), shared=self._with_fixes(fitness.shared))

    def _with_fixes(self, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        return tuple(
            replace(each, fix=self._fixes.get((each.cause, each.place), each.fix)) for each in findings
        )

    def _resume(self) -> None:
        """Go on from where the last agent stopped, once the history has been read."""
        history = self._history
        if self._resumed_at is not None or not history.loaded.is_set():
            return
        self._resumed_at, booted = self._steady(), None
        if history.checkpoint.boot != history.boot:
            booted = self._wall() - self._steady()
            if any(each.time > booted for each in history.events()[-1:]):
                booted = self._wall()
            text = "the node has booted" if history.checkpoint.boot else "the history begins in this boot"
            history.record(Event(kind=EventKind.BOOT, time=booted, text=text))
            history.note(boot=history.boot, kernel_position=-1)
        self._findings.resume(booted)
        self.silencer.resume()

    def _note_clock(self) -> bool:
        """Return whether the clock was stepped. Earlier events keep their times."""
        step = self._wall() - self._steady() - self._offset
        self._offset += step
        if has_stepped := abs(step) >= MIN_STEP:
            text = f"the clock was set {'forward' if step > 0 else 'back'} by {abs(step):,.0f} s"
            self._history.record(Event(kind=EventKind.CLOCK, text=text), lazily=True)
            self.silencer.follow_step(step)
            self._next_ageing = self._steady() + TRUSTED_AFTER
        elif self._steady() >= self._next_ageing:
            self._next_ageing += TRUSTED_AFTER
            self._history.drop_old()
        return has_stepped

    def _note_parts(self, parts: tuple[DeviceIdentity, ...]) -> None:
        if parts == self._parts:
            return
        history, self._parts = self._history, parts
        known, events = changed_parts(history.checkpoint.parts, parts)
        history.note(parts=known)
        for event in events:
            history.record(event)
        # A kernel line can come before the first reading of its device.
        names = device_names(parts)
        for event in history.events(EventKind.XID, EventKind.KERNEL, EventKind.FINDING):
            if event.boot == history.boot and not event.serial and (serial := serial_at(parts, event.device)):
                device = event.device if event.kind == EventKind.FINDING else names.get(event.device)
                history.amend(event.id, serial=serial, device=device or event.device)

    def _known_parts(self) -> tuple[DeviceIdentity, ...]:
        """Return this boot's parts, and those of earlier boots whose slots are empty."""
        taken = {each.pci_address for each in self._parts} | {each.device for each in self._parts}
        earlier = self._history.checkpoint.parts
        return *self._parts, *(each for each in earlier if taken.isdisjoint((each.pci_address, each.device)))

    def _note_versions(self, versions: Mapping[str, str]) -> None:
        known = self._history.checkpoint.versions
        changed = {
            name: version for name, version in versions.items() if version and known.get(name) != version
        }
        for name in [name for name in changed if name in known]:
            text = f"{name} has changed from {known[name]} to {changed[name]}"
            self._history.record(Event(kind=EventKind.VERSION, text=text))
        if changed:
            self._history.note(versions=known | changed)

    def _note_holds(self, holds: Mapping[str, Hold], *, has_stepped: bool) -> None:
        known = self._history.checkpoint.holds
        for name in sorted(known.keys() - holds.keys()):
            self._history.record(Event(kind=EventKind.HOLD_ENDED, text=name))
        for name, hold in holds.items():
            if name not in known or (abs(hold.until - known[name]) >= MIN_STEP and not has_stepped):
                self._history.record(Event(kind=EventKind.HOLD, text=name, until=hold.until))
        self._history.note(holds={name: hold.until for name, hold in holds.items()})

    def _note_kernel_log(self, reading: KernelReading) -> None:
        position = self._history.checkpoint.kernel_position
        errors = [*reading.xids, *(each for each in reading.events if each.gravity is not Gravity.HARMLESS)]
        for error in sorted(errors, key=lambda each: each.sequence):
            key = _cause(error), error.pci_address, error.gravity
            if error.sequence > position:
                self._note_error(error, self._counts.get(key))
                self._history.note(kernel_position=error.sequence)
            self._counts[key] = error.count

    def _note_error(self, error: EventCount, counted: int | None) -> None:
        """Record new lines of one error. `counted` is its count at this run's last reading, if any."""
        history, event = self._history, self._event_of(error)
        alike = [
            each
            for each in history.events(EventKind.XID, EventKind.KERNEL)
            if (each.boot, each.cause, each.severity) == (history.boot, event.cause, event.severity)
            and each.device in (event.device, error.pci_address)
        ]
        # A restarted agent counts the log's old lines again.
        new = max(error.count - (sum(each.count for each in alike) if counted is None else counted), 1)
        if alike and abs(error.last_seen - (alike[-1].until or alike[-1].time)) < BURST_GAP:
            history.amend(alike[-1].id, lazily=True, count=alike[-1].count + new, until=error.last_seen)
        else:
            event = history.record(replace(event, count=new))
            self._await_lines(event, functools.partial(self._excerpts.around_error, error))

    def _event_of(self, error: EventCount) -> Event:
        uuid = error.uuid if isinstance(error, XidCount) else ""
        device = device_names(self._parts).get(error.pci_address) or uuid or error.pci_address
        meaning = XID_MEANINGS.get(error.code) if isinstance(error, XidCount) else None
        return Event(
            kind=EventKind.XID if isinstance(error, XidCount) else EventKind.KERNEL,
            time=error.last_seen,
            text=f"{meaning}: {error.text}" if meaning else error.text,
            cause=_cause(error),
            severity=SEVERITIES[error.gravity],
            device=device,
            # A bare PCI address must not resolve to the part that an earlier boot had there.
            serial=serial_at(self._parts if device == error.pci_address else self._known_parts(), device),
        )

    def _start_of(self, snapshot: Snapshot, finding: Finding) -> Event:
        rail, switch = _place_in_fabric(snapshot, finding)
        is_of_part = finding.component is not Component.JOB
        return Event(
            kind=EventKind.FINDING,
            text=finding.evidence,
            cause=finding.cause,
            severity=finding.severity,
            device=finding.device,
            port=finding.port,
            serial=serial_at(self._known_parts(), finding.device) if is_of_part else "",
            rail=rail,
            switch=switch,
        )

    def _await_lines(self, event: Event, lines: Callable[[], tuple[str, ...]]) -> None:
        self._awaiting_lines[event.id] = self._steady() + LINES_WAIT, lines
        self._history.amend(event.id, kernel_lines=lines())

    def _add_lines(self) -> None:
        for number, (deadline, read) in list(self._awaiting_lines.items()):
            event, lines = self._history.get(number), read()
            if event and lines[: len(event.kernel_lines)] == event.kernel_lines:
                self._history.amend(number, kernel_lines=lines)
            if self._steady() >= deadline:
                del self._awaiting_lines[number]


def _cause(error: EventCount) -> str:
    if isinstance(error, XidCount):
        return f"xid_{error.code}"
    return f"{'sxid' if error.source is Source.NVSWITCH else error.source}_{error.event}"


def _place_in_fabric(snapshot: Snapshot, finding: Finding) -> tuple[str, str]:
    """Return the finding's rail and leaf. For a spine they are those from which it is seen."""
    if finding.cause in (UPLINK_FAULT.name, SPINE_FAULT.name):
        for leaf in snapshot.leaves:
            for fault in leaf.faults:
                device = fault.link if fault.scope is FabricScope.SPINE else f"{leaf.switch} {fault.link}"
                if finding.device == device.strip():
                    return leaf.rail, leaf.switch
    names = snapshot.rails_of(finding)
    return next(((rail.name, rail.domain) for rail in snapshot.rails if rail.name in names), ("", ""))


def _versions(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    yield "ringwatch", snapshot.version
    yield "the kernel", snapshot.platform.kernel
    yield "NCCL", snapshot.platform.nccl
    yield "the NVIDIA driver", snapshot.known_gpus.driver_version
    for gpu in snapshot.known_gpus.gpus:
        yield f"the VBIOS at {gpu.pci_address or gpu.uuid}", gpu.vbios_version
    for port in snapshot.readings.ports:
        if port.pci_address and not port.virtual_function:
            yield f"the firmware at {port.pci_address}", port.firmware


class Silencer:
    """Places and ends the node's silence. The server calls it, and `Recorder` owns it.

    The silence is stored in the history, so it outlasts a reboot and a new mainboard.
    """

    def __init__(self, history: History, wall: Callable[[], float]) -> None:
        self._history, self._wall = history, wall
        self._start: Event | None = None
        self._is_of_this_run = False

    def resume(self) -> None:
        events = self._history.events(EventKind.SILENCE, EventKind.SILENCE_ENDED)
        self._start = events[-1] if events and events[-1].kind == EventKind.SILENCE else None

    def active(self) -> Silence | None:
        if (start := self._start) is None or start.until is None:
            return None
        if start.until <= self._wall():
            self._end("has run out", start.until)
            return None
        return Silence(reason=start.text, since=start.time, until=start.until)

    def place(self, seconds: float, reason: str) -> None:
        """Silence the node from now on, in place of any earlier silence."""
        now = self._wall()
        start = Event(kind=EventKind.SILENCE, time=now, text=reason, until=now + seconds)
        self._start, self._is_of_this_run = self._history.record(start), True

    def end(self) -> None:
        if self.active() or not self._history.loaded.is_set():
            self._end("was ended by hand", self._wall())

    def follow_step(self, seconds: float) -> None:
        """Keep the silence's length when the clock is stepped.

        A silence from before the agent's start keeps its end time. A step soon after a boot corrects a wrong
        clock, and that end time was set by a right one.
        """
        if self._is_of_this_run and self._start and self._start.until:
            self._history.amend(self._start.id, until=self._start.until + seconds)
            self.resume()

    def _end(self, how: str, time: float) -> None:
        self._history.record(Event(kind=EventKind.SILENCE_ENDED, time=time, text=how))
        self._start = None
