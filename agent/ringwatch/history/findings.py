"""Records the start and the end of each finding, and gives each finding its `since`."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.history.store import History
from ringwatch.model.catalogue import CATALOGUE, bus, fabric, gpu, job, node, ring
from ringwatch.model.findings import Component, Finding, Severity, place_of
from ringwatch.model.history import Event, EventKind
from ringwatch.model.snapshot import Snapshot

Key = tuple[str, str]  # a finding's cause and place

# The state file keeps these through a restart and a reboot.
SAVED = {
    cause.name
    for cause in (
        *(ring.LINK_DOWN, ring.LINK_CORRUPT, ring.LINK_SLOW, ring.LINK_FLAKY, ring.RING_SETUP_FAILED),
        *(ring.DOMAIN_FAULT, ring.PATH_FAULT, ring.UNRESOLVED_FAULT, ring.RAIL_NEVER_PASSED),
        *(fabric.UPLINK_FAULT, fabric.SPINE_FAULT, job.JOB_STALLED, gpu.GPU_LOST, bus.NIC_DEAD),
    )
}
OF_A_DRAIN = {node.NODE_DRAINED.name, node.DRAIN_NEEDS_PERSON.name, node.DRAIN_OVERRIDDEN.name}
OUTLAST_A_REBOOT = SAVED | OF_A_DRAIN | {gpu.GPU_REMAP_FAILED.name, ring.RAIL_MISSING.name}
# A restarted agent takes some rounds or minutes to find these again.
FOUND_SLOWLY = {
    *(name for name, cause in CATALOGUE.items() if cause.component is Component.RING and name not in SAVED),
    gpu.GPU_STRAGGLER.name,
    node.WORKER_STUCK.name,
    node.DRAIN_CAP_REACHED.name,
    *OF_A_DRAIN,
}
COLLECTORS = {Component.GPU: ("gpu",), Component.JOB: ("gpu",)}
OF_LINKS = "rdma", "netdev"
MAX_WAIT = 1800  # seconds in which a restarted agent may find an earlier finding again
FLAP_WINDOW, FLAP_STARTS = 3600, 3  # further starts within that time are merged into the last


class _Inherited(NamedTuple):
    """A finding that was open when the agent started."""

    missed_at: float | None = None  # when this agent first failed to find it
    was_seen: bool = False


class FindingLog:
    """Keeps the history's findings in step with the snapshots'. `Recorder` owns it."""

    def __init__(self, history: History, settling_time: float, wall: Callable[[], float]) -> None:
        """`settling_time` is how long a new agent takes to have every collector's reading."""
        self._history, self._settling_time, self._wall = history, settling_time, wall
        self._since: dict[Key, float] = {}
        self._open: dict[Key, int] = {}  # the ID of each start
        self._inherited: dict[Key, _Inherited] = {}

    def resume(self, rebooted_at: float | None) -> None:
        """Adopt the history's open findings, and end those that a reboot has ended."""
        for start in self._history.events(EventKind.FINDING):
            if not start.is_open:
                continue
            key = _key(start)
            if key in self._open:  # Only a damaged file gives two.
                self._history.amend(self._open[key], until=start.time)
            self._open[key], self._since[key] = start.id, start.since or start.time
            self._inherited[key] = _Inherited()
            if rebooted_at is not None and start.cause not in OUTLAST_A_REBOOT:
                self._end(key, rebooted_at, "ended with the reboot")

    def dated(self, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        now = self._wall()
        return tuple(replace(each, since=self._since.setdefault(_key(each), now)) for each in findings)

    def note(self, snapshot: Snapshot, uptime: float, describe: Callable[[Finding], Event]) -> list[Event]:
        """Record what has begun and ended, and return the new starts. `uptime` is the agent's own."""
        present = {_key(each): each for each in reversed(snapshot.findings)}  # the most severe of each key
        if not self._history.loaded.is_set():
            self._since = {key: since for key, since in self._since.items() if key in present}
            return []
        for key in [key for key in self._open if key not in present]:
            self._note_absence(key, snapshot, uptime)
        starts = []
        shared = set(map(_key, snapshot.fitness.shared))
        for key, finding in reversed(present.items()):
            if key in self._inherited:
                self._inherited[key] = _Inherited(was_seen=True)
            start = self._history.get(self._open.get(key, 0))
            if start is None or _is_worse(finding.severity, start.severity):
                starts += self._begin(key, describe(finding))
            if key in shared:
                self._history.amend(self._open[key], shared=True, lazily=True)
        self._since = {key: since for key, since in self._since.items() if key in self._open}
        return starts

    def _note_absence(self, key: Key, snapshot: Snapshot, uptime: float) -> None:
        """End a finding that is absent. A restarted agent waits first, and then backdates the end."""
        inherited = self._inherited.get(key)
        missed_at = (inherited and inherited.missed_at) or snapshot.time
        if inherited and uptime < self._wait_for(key, inherited, snapshot):
            self._inherited[key] = inherited._replace(missed_at=missed_at)
        else:
            self._end(key, missed_at, "has ended")

    def _wait_for(self, key: Key, inherited: _Inherited, snapshot: Snapshot) -> float:
        cause = CATALOGUE.get(key[0])
        if inherited.was_seen or cause is None:
            return self._settling_time
        needed = COLLECTORS.get(cause.component, OF_LINKS)
        is_blind = any(each.name in needed and not each.success for each in snapshot.collectors)
        if is_blind or snapshot.holds or cause.name in FOUND_SLOWLY:
            return MAX_WAIT
        return self._settling_time + cause.grace_period

    def _begin(self, key: Key, start: Event) -> list[Event]:
        """Record a start and return it, or merge it into the last one if the finding flaps."""
        since, now = self._since.setdefault(key, self._wall()), self._wall()
        if milder := self._history.get(self._open.get(key, 0)):
            self._history.amend(milder.id, until=max(now, milder.time))
        recent = [
            each
            for each in self._history.events(EventKind.FINDING)
            if _key(each) == key
            and (each.boot, each.serial, each.severity) == (self._history.boot, start.serial, start.severity)
            and abs(now - (each.until or math.inf)) < FLAP_WINDOW
        ]
        if sum(each.count for each in recent) < FLAP_STARTS:
            start = self._history.record(replace(start, time=now if milder else since, since=since))
            self._open[key] = start.id
            return [start]
        last = recent[-1]
        ends = (each for each in self._history.events(EventKind.FINDING_ENDED) if each.id > last.id)
        for end in [each for each in ends if _key(each) == key]:
            self._history.drop(end.id)
        self._history.amend(last.id, lazily=True, since=since, until=None, count=last.count + 1)
        self._open[key] = last.id
        return []

    def _end(self, key: Key, time: float, how: str) -> None:
        start = self._history.get(self._open.pop(key))
        self._since.pop(key, None)
        self._inherited.pop(key, None)
        if start is None:
            return
        time, flaps = max(time, start.time, start.since or 0), start.count > 1  # The clock may have stepped.
        self._history.amend(start.id, lazily=flaps, until=time)
        end = replace(start, kind=EventKind.FINDING_ENDED, time=time, text=how, count=1, kernel_lines=())
        self._history.record(end, lazily=flaps)


def _key(about: Finding | Event) -> Key:
    return about.cause, place_of(about.device, about.port)


def _is_worse(severity: Severity, other: Severity | None) -> bool:
    return list(Severity).index(severity) < list(Severity).index(other or Severity.INFO)
