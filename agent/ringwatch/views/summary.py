"""Sums up a snapshot for people: the node's verdict in one line, and an overview with every table's rows.

The text may quote drivers and peers. Whoever shows it must escape it.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ringwatch.model.findings import Level, Severity
from ringwatch.model.history import Silence
from ringwatch.model.snapshot import Snapshot, State
from ringwatch.model.text import counted
from ringwatch.views import rows, units

NOUNS = {Severity.CRITICAL: "critical finding", Severity.WARNING: "warning"}


class Headline(NamedTuple):
    """The node's verdict in one line."""

    level: Level  # never INFO
    headline: str
    caveats: tuple[str, ...]  # what the verdict does not cover

    def __str__(self) -> str:
        return f"{self.headline} ({'; '.join(self.caveats)})" if self.caveats else self.headline


def verdict(snapshot: Snapshot) -> Headline:
    blind_spots = tuple(_blind_spots(snapshot))
    caveats = blind_spots + tuple(_expected_gaps(snapshot))
    counts = Counter(finding.severity for finding in snapshot.findings)
    if found := [severity for severity in NOUNS if counts[severity]]:
        headline = " and ".join(counted(counts[severity], NOUNS[severity]) for severity in found)
        return Headline(Level(found[0]), headline, caveats)
    if blind_spots:
        return Headline(Level.UNKNOWN, "Cannot tell", caveats)
    return Headline(Level.OK, "No fault found", caveats)


def fitness_in_words(snapshot: Snapshot) -> str:
    """Say whether the critical findings are the node's own. Return "" if it has none."""
    fitness = snapshot.fitness
    if causes := dict.fromkeys(each.cause for each in fitness.own):
        return f"This node is unfit for jobs: {', '.join(causes)}."
    if causes := dict.fromkeys(each.cause for each in fitness.shared):
        return f"Do not drain this node: its leaf or most of its peers share {', '.join(causes)}."
    return ""


def silence_in_words(silence: Silence | None) -> str:
    """Say why the node raises no alerts. Return "" if it is not silenced."""
    return f"Its alerts are silenced until {units.utc(silence.until)}: {silence.reason}" if silence else ""


def _blind_spots(snapshot: Snapshot) -> Iterator[str]:
    """Yield what could hide a fault. With any of these and no finding, the verdict is "Cannot tell"."""
    failing = (f"the {each.name} collector is failing" for each in snapshot.collectors if not each.success)
    yield from dict.fromkeys([*failing, *snapshot.blind_spots()])
    if suspects := sum(lane.state is State.SUSPECT for lane in snapshot.lanes):
        yield f"{counted(suspects, 'suspect lane')} being checked"
    if snapshot.members > 1 and (rails := _unprobed_rails(snapshot)):
        yield f"{counted(len(rails), 'rail')} not probed"


def _expected_gaps(snapshot: Snapshot) -> Iterator[str]:
    """Yield what goes unprobed by design, such as NCCL lanes that wait for a job to end."""
    if snapshot.members <= 1:
        yield "no peers, so no link is probed"
        return
    if not snapshot.lanes:
        yield f"{'no backend runs' if snapshot.rails else 'no rails'}, so no link is probed"
    unprobed = _unprobed_rails(snapshot)
    waiting = Counter(
        lane.backend for lane in snapshot.lanes if lane.state is State.UNKNOWN and lane.rail not in unprobed
    )
    yield from (f"{counted(count, f'{backend} lane')} not probed" for backend, count in waiting.items())


def _unprobed_rails(snapshot: Snapshot) -> set[str]:
    probed = {lane.rail for lane in snapshot.lanes if lane.state is not State.UNKNOWN}
    return {lane.rail for lane in snapshot.lanes} - probed


class Notice(NamedTuple):
    """A collector that fails, or a hold. Either keeps the agent from seeing part of the node."""

    name: str  # of the collector or the hold
    text: str


def failed_collectors(snapshot: Snapshot) -> list[Notice]:
    def last_read(time: float | None) -> str:
        return "" if time is None else f" (last read {units.ago(time, snapshot.time)})"

    return [
        Notice(each.name, (each.error or "it failed") + last_read(each.last_success))
        for each in snapshot.collectors
        if not each.success
    ]


def holds(snapshot: Snapshot) -> list[Notice]:
    return [
        Notice(
            name,
            f"no probes{'' if hold.keep_readings else ' and no GPU readings'} "
            f"for another {units.duration(hold.until - snapshot.time)}",
        )
        for name, hold in sorted(snapshot.holds.items())
    ]


class Overview(NamedTuple):
    verdict: Headline
    failed_collectors: list[Notice]
    holds: list[Notice]
    gpus: list[rows.GpuRow]
    local_ring: rows.RowStatus | None
    ports: list[rows.PortRow]
    lanes: list[rows.LaneRow]
    jobs: list[rows.JobRow]


def overview(snapshot: Snapshot) -> Overview:
    return Overview(
        verdict=verdict(snapshot),
        failed_collectors=failed_collectors(snapshot),
        holds=holds(snapshot),
        gpus=rows.gpu_rows(snapshot),
        local_ring=rows.local_ring_status(snapshot),
        ports=rows.port_rows(snapshot),
        lanes=rows.lane_rows(snapshot),
        jobs=[rows.job_row(each) for each in snapshot.jobs],
    )
