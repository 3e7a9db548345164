"""Tells a dead port from a dead leaf, for a node that does not know which nodes share its leaf.

A node that starts to fail reports that to a few keepers: members that a hash of the rail picks. They answer
with the other nodes that have reported. If those began to fail at the same moment, or still pass with this
node, then the leaf is at fault and the node is not.
"""

import ipaddress
import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from ringwatch.model.faults import Scope
from ringwatch.model.rings import LaneProfile
from ringwatch.rings.blame.case import Case
from ringwatch.rings.blame.check import BATCH, Check, Conclusion, NoFault, Steps
from ringwatch.rings.blame.judge import TrialResult, directions_always_failed

TOGETHER_SECONDS = 5  # a switch that fails does not drop all of its ports in the same instant
TOGETHER = 2  # other nodes that must fail with this one; two cables may break at once, but three do not
SMALLEST_CLUSTER = TOGETHER + 3  # the node, those others, and two witnesses
MAX_PEERS = 2 * BATCH  # in a keeper's answer
NODE_ROUNDS = 8  # the search for failing peers is repeated until a `node` fault is this old

MAX_TOPICS, MAX_REPORTS = 128, 256
REPORT_SECONDS = 3600


class _Times(NamedTuple):
    began: float
    renewed: float


class FailureReports:
    """A keeper's list of the members that have reported a failure. `RingService` answers them from it."""

    def __init__(self) -> None:
        self._topics: dict[str, dict[str, _Times]] = {}  # by topic and then member, the latest last

    def report(self, topic: str, member: str, age: float, now: float) -> list[str]:
        """Note that a member began to fail `age` seconds ago. Return those that began nearest to that."""
        earlier = self._topics.pop(topic, {})
        others = [
            (name, each)
            for name, each in earlier.items()
            if name != member and now - each.renewed < REPORT_SECONDS
        ][-MAX_REPORTS:]
        self._topics[topic] = dict(others) | {member: _Times(now - age, now)}
        if len(self._topics) > MAX_TOPICS:
            del self._topics[next(iter(self._topics))]
        # Each member gets another order among equals, so that not all of them try the same few peers.
        others.sort(
            key=lambda each: (round(abs(each[1].began - now + age)), zlib.crc32((each[0] + member).encode()))
        )
        return [name for name, _ in others[:MAX_PEERS]]


def address_block(subnet: str) -> str:
    """Return the /24 around a routed port's /30 or /31. A leaf's ports are usually numbered from one."""
    try:
        network = ipaddress.IPv4Network(subnet)
    except ValueError:
        return ""
    return str(network.supernet(new_prefix=24)) if network.prefixlen in (30, 31) else ""


def could_be_the_leaf(case: Case, found: Conclusion, now: float, interval: float) -> bool:
    if found.verdict is not Scope.NODE or case.has_mates or not found.is_down:
        return False
    fault = case.fault
    return not (fault and fault.scope is Scope.NODE and now - fault.since > NODE_ROUNDS * interval)


def check_with_peers(
    case: Case,
    found: Conclusion,
    answers: Mapping[str, LaneProfile],
    dark_for: float | None,
    same_block: Collection[str] = (),
) -> Steps[Conclusion]:
    """Return the final conclusion. `dark_for` is this node's own, at the time of the peers' `answers`."""
    failing = {name: lane for name, lane in answers.items() if lane.troubled}

    def fails_together(lane: LaneProfile) -> bool:
        if dark_for is not None and lane.dark_for is not None:
            return abs(lane.dark_for - dark_for) <= TOGETHER_SECONDS
        return lane.cut_off and case.has_fault(Scope.DOMAIN)  # an agent has restarted, and lost the time

    together = [name for name, lane in failing.items() if fails_together(lane)]
    if len(together) >= TOGETHER or any(name in same_block for name in together):
        return replace(found, verdict=Scope.DOMAIN, together=together)
    if case.port_down:
        return found
    untried = [
        name
        for name, lane in failing.items()
        if not lane.obstacle
        and name not in found.failed_with
        and not (case.has_fault(Scope.NODE) and lane.faulted and not lane.cut_off)
    ]
    # With one worker, a trial with every failing peer would leave those peers no time for their own checks.
    if case.spec.max_workers == 1:
        untried = untried[:TOGETHER] if len(untried) >= TOGETHER else []
    conclusion = yield from Check(case).try_failing_peers(found, untried)
    if conclusion.verdict is Scope.NODE and _is_early(case, found):
        return Conclusion(NoFault.UNSURE)
    return conclusion


def _is_early(case: Case, found: Conclusion) -> bool:
    """Whether the failure began after the last round's rings, so that no peer can have noticed it yet."""
    if case.dark_for is not None or case.has_fault(Scope.NODE) or len(case.topology) <= SMALLEST_CLUSTER:
        return False
    failed = directions_always_failed([each for each in found.outcomes if each.answer is TrialResult.FAILED])
    return any(now and before for now, before in zip(failed, case.passed_in_ring, strict=True))
