"""The node in one line."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ringwatch.model.findings import Severity
from ringwatch.model.snapshot import Snapshot, State
from ringwatch.model.wording import counted
from ringwatch.web.overview.status import Level

NOUNS = {Severity.CRITICAL: "critical finding", Severity.WARNING: "warning"}


class Verdict(NamedTuple):
    level: Level  # never INFO
    headline: str
    caveats: tuple[str, ...]  # what it does not cover

    def __str__(self) -> str:
        return f"{self.headline} ({'; '.join(self.caveats)})" if self.caveats else self.headline


def verdict(snapshot: Snapshot) -> Verdict:
    doubts = tuple(_doubts(snapshot))
    caveats = doubts + tuple(_limits(snapshot))
    counts = Counter(finding.severity for finding in snapshot.findings)
    if found := [severity for severity in NOUNS if counts[severity]]:
        headline = " and ".join(counted(counts[severity], NOUNS[severity]) for severity in found)
        return Verdict(Level(found[0]), headline, caveats)
    if doubts:
        return Verdict(Level.UNKNOWN, "Cannot tell", caveats)
    return Verdict(Level.OK, "No fault found", caveats)


def fitness_in_words(snapshot: Snapshot) -> str:
    """Whether the critical findings are the node's own. Empty if it has none."""
    fitness = snapshot.fitness
    if causes := dict.fromkeys(each.cause for each in fitness.own):
        return f"This node is unfit for jobs: {', '.join(causes)}."
    if causes := dict.fromkeys(each.cause for each in fitness.shared):
        return f"Do not drain this node: its leaf or most of its peers share {', '.join(causes)}."
    return ""


def _doubts(snapshot: Snapshot) -> Iterator[str]:
    """Each could hide a fault that the agent is there to find."""
    failing = (f"the {each.name} collector is failing" for each in snapshot.collectors if not each.success)
    yield from dict.fromkeys([*failing, *snapshot.blind_spots()])
    if suspects := sum(lane.state is State.SUSPECT for lane in snapshot.lanes):
        yield f"{counted(suspects, 'suspect lane')} being checked"
    if snapshot.members > 1 and (rails := _unprobed_rails(snapshot)):
        yield f"{counted(len(rails), 'rail')} not probed"


def _limits(snapshot: Snapshot) -> Iterator[str]:
    """These are how the node is meant to run, as when NCCL rings wait for a job to end."""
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
