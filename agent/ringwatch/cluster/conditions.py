"""Turns snapshots into Kubernetes node conditions and events, for drain tools to act on.

A condition is True only for the node's own fault. A switch that reboots must drain nothing.
"""

import asyncio
import logging
import math
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from http import HTTPStatus
from typing import NamedTuple, Self

from ringwatch.cluster.kubernetes import nodes
from ringwatch.cluster.kubernetes.api import ApiError, KubernetesApi
from ringwatch.cluster.kubernetes.nodes import MAX_MESSAGE, Condition, NodeObject, manager_of, reason_for
from ringwatch.collectors.base import CollectorLoop
from ringwatch.config.settings import Settings
from ringwatch.model.catalogue.ring import DOMAIN_FAULT, LINK_CORRUPT, LINK_DOWN
from ringwatch.model.faults import Kind, Scope
from ringwatch.model.findings import Component, Finding, Severity
from ringwatch.model.health import Fitness
from ringwatch.model.node import NodeConfig
from ringwatch.model.rings import Profile
from ringwatch.model.snapshot import CollectorStatus, Snapshot

log = logging.getLogger(__name__)


GPU_FAULT, FABRIC_FAULT = TYPES = "RingwatchGpuFault", "RingwatchFabricFault"
TRUE, FALSE, UNKNOWN = "True", "False", "Unknown"
FABRIC_COMPONENTS = Component.RDMA, Component.NETDEV, Component.RING

NO_RAIL = ""  # the key for devices that are on no rail
FOUND_BY_PROBES = LINK_DOWN.name, LINK_CORRUPT.name


class ConditionValue(NamedTuple):
    """What a condition should say."""

    status: str
    reason: str
    message: str

    @classmethod
    def faulty(cls, findings: Sequence[Finding]) -> Self:
        return cls(TRUE, reason_for(findings[0]), _summary(findings))

    def replaces(self, current: Condition | None, *, just_started: bool) -> bool:
        """Return whether to write this value over the Node's current condition.

        A fault is lifted only once its devices are seen to be healthy, which takes a new agent a while.
        """
        if current and self == (current.status, current.reason, current.message):
            return False
        if current and current.status == TRUE and self.status != TRUE:
            can_tell = self != NO_READINGS and not just_started
            return can_tell and _devices_in(self.message).isdisjoint(_devices_in(current.message))
        return True


HEALTHY = ConditionValue(FALSE, "NoCriticalFinding", "ringwatch has no critical finding")
NO_READINGS = ConditionValue(UNKNOWN, "NoReadings", "ringwatch cannot read the devices, or is on hold")
NOT_WATCHED = ConditionValue(UNKNOWN, "NotWatched", "the gpu collector is disabled")


def _summary(findings: Sequence[Finding]) -> str:
    """List the causes and devices. The evidence is left out, since each change in it would cost a write."""
    named = (f"{each.cause} on {each.device}" if each.device else each.cause for each in findings)
    return "; ".join(dict.fromkeys(named))[:MAX_MESSAGE]


def _devices_in(message: str) -> set[str]:
    """Parse a summary. The Node is a new agent's only record of what the previous agent found."""
    return {named.rpartition(" on ")[2] for named in message.split("; ")}


def critical(findings: Sequence[Finding]) -> list[Finding]:
    return [each for each in findings if each.severity is Severity.CRITICAL]


def gpu_verdict(
    findings: Sequence[Finding], fitness: Fitness, *, has_readings: bool, is_watched: bool = True
) -> ConditionValue:
    """Decide the GPU condition. It also covers faults of the whole node, which no switch can cause."""
    found = [each for each in critical(findings) if each.component not in FABRIC_COMPONENTS]
    if own := [each for each in found if each in fitness.own]:
        return ConditionValue.faulty(own)
    if found:  # until the peers have answered, they are neither its own nor shared
        is_shared = any(each in fitness.shared for each in found)
        return ConditionValue(FALSE, "PeersFailToo" if is_shared else "Waiting", _summary(found))
    if not is_watched:
        return NOT_WATCHED
    return HEALTHY if has_readings else NO_READINGS


class Withheld(StrEnum):
    """Why a critical finding about the fabric does not set the condition."""

    FAIL_TOO = "NeighboursFailToo"
    UNKNOWN = "NeighboursUnknown"
    WAITING = "Waiting"


def findings_by_rail(snapshot: Snapshot) -> dict[str, list[Finding]]:
    """Group the critical findings about the fabric by rail."""
    by_rail = defaultdict(list)
    for finding in critical(snapshot.findings):
        if finding.component in FABRIC_COMPONENTS:
            for rail in snapshot.rails_of(finding) or [NO_RAIL]:
                by_rail[rail].append(finding)
    return dict(by_rail)


def failing_rails(snapshot: Snapshot, config: NodeConfig) -> dict[str, bool]:
    """Return whether each rail fails here, for the neighbours to compare with.

    In doubt a rail counts as failing. The result is empty if the ports cannot be read.
    """
    if config.rails is None:
        return {}
    failing = set(findings_by_rail(snapshot))
    failing.update(name for name, rail in config.rails.items() if rail.up is False)
    for lane in snapshot.lanes:
        if any(fault.kind is Kind.DOWN and fault.scope is not Scope.PATH for fault in lane.faults):
            failing.add(lane.rail)
    return {rail: rail in failing for rail in config.rails} | {NO_RAIL: bool(failing)}


def doubt(rail: str, neighbours: Sequence[Profile | None]) -> Withheld | None:
    """Return why this node cannot be blamed for the rail, or None if its neighbours are healthy there.

    A neighbour without the rail has no vote.
    """
    answers = [profile.failing for profile in neighbours if profile and profile.failing]
    votes = [failing[rail] for failing in answers if rail in failing]
    if any(votes):
        return Withheld.FAIL_TOO
    return None if len(votes) > len(neighbours) - len(answers) else Withheld.UNKNOWN


@dataclass
class _RailHistory:
    alone_since: float = math.inf  # on the monotonic clock
    last_shared: float = -math.inf  # on the wall clock, like the probes' history


class FabricJudge:
    """Blames this node for a rail once it alone has failed for `delay`. Conditions and drains use it."""

    def __init__(self, delay: float) -> None:
        self._delay = delay
        self._histories: dict[str, _RailHistory] = {}

    def verdict(
        self, snapshot: Snapshot, neighbours: Mapping[str, Sequence[Profile | None]], now: float
    ) -> ConditionValue:
        """Decide the condition. `neighbours` has their current answers, for each rail with a finding."""
        by_rail, withheld = findings_by_rail(snapshot), self._judge(snapshot, neighbours, now)
        if not by_rail:
            return HEALTHY if snapshot.readings.rdma and snapshot.readings.netdev else NO_READINGS
        if own := [finding for rail in by_rail if not withheld[rail] for finding in by_rail[rail]]:
            return ConditionValue.faulty(own)
        reason = next(reason for reason in Withheld if reason in withheld.values())
        every = [finding for findings in by_rail.values() for finding in findings]
        return ConditionValue(FALSE, reason, _summary(every))

    def own_findings(
        self, snapshot: Snapshot, neighbours: Mapping[str, Sequence[Profile | None]], now: float
    ) -> list[Finding]:
        """Return the findings that would set the condition."""
        by_rail, withheld = findings_by_rail(snapshot), self._judge(snapshot, neighbours, now)
        return [finding for rail in by_rail if not withheld[rail] for finding in by_rail[rail]]

    def _judge(
        self, snapshot: Snapshot, neighbours: Mapping[str, Sequence[Profile | None]], now: float
    ) -> dict[str, Withheld | None]:
        by_rail = findings_by_rail(snapshot)
        self._histories = {rail: self._histories.get(rail) or _RailHistory() for rail in by_rail}
        return {
            rail: self._withheld(snapshot, rail, findings, neighbours[rail], now)
            for rail, findings in by_rail.items()
        }

    def _withheld(
        self,
        snapshot: Snapshot,
        rail: str,
        findings: Sequence[Finding],
        neighbours: Sequence[Profile | None],
        now: float,
    ) -> Withheld | None:
        history = self._histories[rail]
        is_shared = any(
            each.cause == DOMAIN_FAULT.name or each in snapshot.fitness.shared for each in findings
        )
        if reason := Withheld.FAIL_TOO if is_shared else doubt(rail, neighbours):
            # The wait starts over, or the last node to recover from a long outage would be blamed for it.
            history.alone_since = math.inf
            if reason is Withheld.FAIL_TOO:
                history.last_shared = snapshot.time
            return reason
        last_seen = _last_seen(snapshot, rail, findings)
        if last_seen < history.last_shared:
            return Withheld.FAIL_TOO
        if last_seen == -math.inf:  # It failed before a restart, and others may have failed then too.
            return Withheld.WAITING
        history.alone_since = min(history.alone_since, now)
        return Withheld.WAITING if now - history.alone_since < self._delay else None


def _last_seen(snapshot: Snapshot, rail: str, findings: Sequence[Finding]) -> float:
    """Return when the fault was last observed. A ring's fault lasts until a retest, which jobs can delay."""
    faulty = [lane for lane in snapshot.lanes if lane.rail == rail and lane.faults]
    if not faulty or any(finding.cause not in FOUND_BY_PROBES for finding in findings):
        return snapshot.time
    failures = (probe.time for lane in faulty for probe in lane.history if probe.result.failed)
    return max(failures, default=-math.inf)


RECHECK = 600  # how often to read the Node while there is nothing to write
REMOVAL_GRACE = 300  # outlasts the pod of a release that is being uninstalled
TRIES = 3


class NodeWriter:
    """Keeps the Node's conditions and events up to date for the reporter, with few calls to the API."""

    def __init__(
        self,
        api: KubernetesApi,
        node: str,
        manager: str,
        settling: float,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._api = api
        self._name = node
        self._manager = manager
        self._now = now
        self._settling = settling
        self._started = now()
        self._last_known = dict.fromkeys(TYPES, now())
        self._recheck_at = self._silent_until = now()
        self._node: NodeObject | None = None
        self._current: dict[str, Condition] = {}
        self._announced: set[tuple[str, str]] = set()

    async def write(self, verdicts: Mapping[str, ConditionValue]) -> None:
        """Write the conditions that have changed. `verdicts` are by condition type. Raises ApiError."""
        verdicts = self._without_brief_unknowns(verdicts)
        if self._now() < self._silent_until:
            return
        if self._now() < self._recheck_at and not self._changes(verdicts):
            return
        for tries_left in reversed(range(TRIES)):
            try:
                await self._read_and_write(verdicts)
                return
            except ApiError as error:
                if error.status != HTTPStatus.CONFLICT or not tries_left:
                    raise

    async def announce(self, findings: Sequence[Finding]) -> None:
        """File an event for each finding that is new."""
        current = {(each.cause, each.place): each for each in findings}
        self._announced &= current.keys()
        for key, finding in current.items():
            if key not in self._announced and self._node and self._now() >= self._silent_until:
                await nodes.file_event(self._api, self._node, finding)
                self._announced.add(key)

    async def _read_and_write(self, verdicts: Mapping[str, ConditionValue]) -> None:
        node = await nodes.read_node(self._api, self._name)
        is_same_node = self._node and self._node.metadata.uid == node.metadata.uid
        before, self._node, self._current = self._current, node, node.conditions(TYPES)
        if is_same_node and before.keys() - self._current.keys():
            log.info("the node's conditions have been removed, and stay so for %d s", REMOVAL_GRACE)
            self._silent_until = self._now() + REMOVAL_GRACE
            return
        if changes := self._changes(verdicts):
            await nodes.write_conditions(self._api, node, changes, self._manager)
            self._current |= {each.type: each for each in changes}
        for each in changes:
            log.info("%s is %s (%s): %s", each.type, each.status, each.reason, each.message)
        self._recheck_at = self._now() + RECHECK * random.uniform(0.8, 1.2)

    def _without_brief_unknowns(self, verdicts: Mapping[str, ConditionValue]) -> dict[str, ConditionValue]:
        now = self._now()
        self._last_known |= {kind: now for kind, verdict in verdicts.items() if verdict.status != UNKNOWN}
        return {
            kind: verdict
            for kind, verdict in verdicts.items()
            if verdict.status != UNKNOWN or now - self._last_known[kind] >= self._settling
        }

    def _changes(self, verdicts: Mapping[str, ConditionValue]) -> list[Condition]:
        just_started = self._now() - self._started < self._settling
        return [
            _condition(kind, verdict, self._current.get(kind))
            for kind, verdict in verdicts.items()
            if verdict.replaces(self._current.get(kind), just_started=just_started)
        ]


def _condition(kind: str, verdict: ConditionValue, current: Condition | None) -> Condition:
    now = nodes.timestamp()
    since = current.last_transition_time if current and current.status == verdict.status else now
    return Condition(kind, *verdict, last_transition_time=since, last_heartbeat_time=now)


AskNeighbours = Callable[[str], Awaitable[Sequence[Profile | None]]]  # takes a rail
SETTLING_INTERVALS = 4  # time for an agent that has lost its state file to find a fault again
MIN_INTERVAL = 2


class ConditionReporter:
    """Takes each snapshot from the agent, and updates the Node in a CollectorLoop of its own."""

    def __init__(
        self,
        api: KubernetesApi,
        settings: Settings,
        ask_neighbours: AskNeighbours,
        changed: Callable[[], None],
    ) -> None:
        interval = max(settings.collect_interval, MIN_INTERVAL)
        self._ask_neighbours = ask_neighbours
        self._watches_gpus = "gpu" not in settings.disable_collectors
        manager = manager_of(api, settings.kubernetes_service)
        self._writer = NodeWriter(api, settings.node, manager, SETTLING_INTERVALS * interval)
        self._fabric = FabricJudge(settings.fabric_condition_delay)
        self._collector = CollectorLoop("conditions", self, interval, changed)
        self._snapshot: Snapshot | None = None
        self._has_snapshot = asyncio.Event()

    async def run(self) -> None:
        await self._has_snapshot.wait()
        await self._collector.run()

    def status(self) -> CollectorStatus | None:
        return self._collector.status()

    def note(self, snapshot: Snapshot) -> None:
        if self._snapshot and _urgent(snapshot) != _urgent(self._snapshot):
            self._collector.read_soon()
        self._snapshot = snapshot
        self._has_snapshot.set()

    async def read(self) -> Snapshot:
        snapshot = self._snapshot
        assert snapshot, "`run` waits for one"
        rails = list(findings_by_rail(snapshot))
        neighbours = dict(zip(rails, await asyncio.gather(*map(self._ask_neighbours, rails)), strict=True))
        has_readings = snapshot.readings.gpu is not None
        gpu = gpu_verdict(
            snapshot.findings, snapshot.fitness, has_readings=has_readings, is_watched=self._watches_gpus
        )
        fabric = self._fabric.verdict(snapshot, neighbours, time.monotonic())
        await self._writer.write({GPU_FAULT: gpu, FABRIC_FAULT: fabric})
        await self._writer.announce(critical(snapshot.findings))
        return snapshot

    async def close(self) -> None:
        """Leave the conditions on the Node, since a fault does not end with the agent."""


def _urgent(snapshot: Snapshot) -> set[tuple[str, str, bool]]:
    return {(each.cause, each.place, each in snapshot.fitness.own) for each in critical(snapshot.findings)}
