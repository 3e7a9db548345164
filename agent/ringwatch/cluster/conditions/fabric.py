"""Decides whether trouble on the fabric is this node's own. A switch that reboots must drain nothing."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from ringwatch.cluster.conditions.verdict import (
    FABRIC_COMPONENTS,
    FALSE,
    HEALTHY,
    NO_READINGS,
    Verdict,
    critical,
    summary,
)
from ringwatch.model.catalogue.ring import DOMAIN_FAULT, LINK_CORRUPT, LINK_DOWN
from ringwatch.model.faults import Kind, Scope
from ringwatch.model.findings import Finding
from ringwatch.model.rings import Profile
from ringwatch.model.snapshot import Snapshot
from ringwatch.model.traits import Traits

NO_RAIL = ""  # stands for the devices that are on none
FOUND_BY_PROBES = LINK_DOWN.name, LINK_CORRUPT.name


class Withheld(StrEnum):
    FAIL_TOO = "NeighboursFailToo"
    UNKNOWN = "NeighboursUnknown"
    WAITING = "Waiting"


def findings_by_rail(snapshot: Snapshot) -> dict[str, list[Finding]]:
    """The critical findings about the fabric."""
    by_rail = defaultdict(list)
    for finding in critical(snapshot.findings):
        if finding.component in FABRIC_COMPONENTS:
            for rail in snapshot.rails_of(finding) or [NO_RAIL]:
                by_rail[rail].append(finding)
    return dict(by_rail)


def failing_rails(snapshot: Snapshot, traits: Traits) -> dict[str, bool]:
    """What to tell the neighbours. It errs towards failing, and is empty if the ports cannot be read."""
    if traits.rails is None:
        return {}
    failing = {
        *findings_by_rail(snapshot),
        *(name for name, rail in traits.rails.items() if rail.up is False),
        *(
            lane.rail
            for lane in snapshot.lanes
            if any(fault.kind is Kind.DOWN and fault.scope is not Scope.PATH for fault in lane.faults)
        ),
    }
    return {rail: rail in failing for rail in traits.rails} | {NO_RAIL: bool(failing)}


def doubt(rail: str, neighbours: Sequence[Profile | None]) -> Withheld | None:
    """None if the neighbours are fine on the rail. One that does not have it has no say."""
    told = [profile.failing for profile in neighbours if profile and profile.failing]
    votes = [failing[rail] for failing in told if rail in failing]
    if any(votes):
        return Withheld.FAIL_TOO
    return None if len(votes) > len(neighbours) - len(told) else Withheld.UNKNOWN


@dataclass
class _Trouble:
    alone_since: float = math.inf  # on the steady clock
    last_shared: float = -math.inf  # on the wall clock, like the probes' history


class FabricJudge:
    def __init__(self, delay: float) -> None:
        self._delay = delay
        self._troubles: dict[str, _Trouble] = {}

    def verdict(
        self, snapshot: Snapshot, neighbours: Mapping[str, Sequence[Profile | None]], now: float
    ) -> Verdict:
        """`neighbours` has the answers of this moment, for each rail with a finding."""
        by_rail = findings_by_rail(snapshot)
        self._troubles = {rail: self._troubles.get(rail) or _Trouble() for rail in by_rail}
        if not by_rail:
            return HEALTHY if snapshot.readings.rdma and snapshot.readings.netdev else NO_READINGS
        withheld = {
            rail: self._withheld(snapshot, rail, findings, neighbours[rail], now)
            for rail, findings in by_rail.items()
        }
        if own := [finding for rail in by_rail if not withheld[rail] for finding in by_rail[rail]]:
            return Verdict.faulty(own)
        reason = next(reason for reason in Withheld if reason in withheld.values())
        every = [finding for findings in by_rail.values() for finding in findings]
        return Verdict(FALSE, reason, summary(every))

    def _withheld(
        self,
        snapshot: Snapshot,
        rail: str,
        findings: Sequence[Finding],
        neighbours: Sequence[Profile | None],
        now: float,
    ) -> Withheld | None:
        trouble = self._troubles[rail]
        is_shared = any(
            each.cause == DOMAIN_FAULT.name or each in snapshot.fitness.shared for each in findings
        )
        if reason := Withheld.FAIL_TOO if is_shared else doubt(rail, neighbours):
            # The wait starts over, or the last node to recover from a long outage would be blamed for it.
            trouble.alone_since = math.inf
            if reason is Withheld.FAIL_TOO:
                trouble.last_shared = snapshot.time
            return reason
        last_seen = _last_seen(snapshot, rail, findings)
        if last_seen < trouble.last_shared:
            return Withheld.FAIL_TOO
        if last_seen == -math.inf:  # before a restart, which has forgotten whether others failed then too
            return Withheld.WAITING
        trouble.alone_since = min(trouble.alone_since, now)
        return Withheld.WAITING if now - trouble.alone_since < self._delay else None


def _last_seen(snapshot: Snapshot, rail: str, findings: Sequence[Finding]) -> float:
    """A ring's fault stands until it is retested, which a job on the GPUs can put off for days."""
    faulty = [lane for lane in snapshot.lanes if lane.rail == rail and lane.faults]
    if not faulty or any(finding.cause not in FOUND_BY_PROBES for finding in findings):
        return snapshot.time
    failures = (probe.time for lane in faulty for probe in lane.history if probe.result.failed)
    return max(failures, default=-math.inf)
