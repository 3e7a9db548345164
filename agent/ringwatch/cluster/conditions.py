"""Node conditions: what they should say, and keeping the Node in step with that."""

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

GPU_FAULT, FABRIC_FAULT = TYPES = "RingwatchGpuFault", "RingwatchFabricFault"
TRUE, FALSE, UNKNOWN = "True", "False", "Unknown"
FABRIC_COMPONENTS = Component.RDMA, Component.NETDEV, Component.RING

NO_RAIL = ""  # stands for the devices that are on none
FOUND_BY_PROBES = LINK_DOWN.name, LINK_CORRUPT.name

log = logging.getLogger(__name__)

RECHECK = 600  # how often to read the Node while there is nothing to write
REMOVAL_GRACE = 300  # outlasts the pod of a release that is being uninstalled
TRIES = 3

AskNeighbours = Callable[[str], Awaitable[Sequence[Profile | None]]]  # takes a rail

SETTLING_INTERVALS = 4  # time for an agent that has lost its state file to find a fault again
MIN_INTERVAL = 2


# MERGED: What a condition should say.


class ConditionValue(NamedTuple):
    status: str
    reason: str
    message: str

    @classmethod
    def faulty(cls, findings: Sequence[Finding]) -> Self:
        return cls(TRUE, reason_for(findings[0]), summary(findings))

    def replaces(self, standing: Condition | None, *, just_started: bool) -> bool:
        """A fault is lifted once its devices are seen to be sound, which takes a new agent a while."""
        if standing and self == (standing.status, standing.reason, standing.message):
            return False
        if standing and standing.status == TRUE and self.status != TRUE:
            can_tell = self != NO_READINGS and not just_started
            return can_tell and _devices_in(self.message).isdisjoint(_devices_in(standing.message))
        return True


HEALTHY = ConditionValue(FALSE, "NoCriticalFinding", "ringwatch has no critical finding")
NO_READINGS = ConditionValue(UNKNOWN, "NoReadings", "ringwatch cannot read the devices, or is on hold")
NOT_WATCHED = ConditionValue(UNKNOWN, "NotWatched", "the gpu collector is disabled")


def summary(findings: Sequence[Finding]) -> str:
    """Without the evidence, whose changing numbers would each cost a write."""
    named = (f"{each.cause} on {each.device}" if each.device else each.cause for each in findings)
    return "; ".join(dict.fromkeys(named))[:MAX_MESSAGE]


def _devices_in(message: str) -> set[str]:
    """Read back from a summary, since the Node is all that a new agent has of the last one's verdict."""
    return {named.rpartition(" on ")[2] for named in message.split("; ")}


def critical(findings: Sequence[Finding]) -> list[Finding]:
    return [each for each in findings if each.severity is Severity.CRITICAL]


def gpu_verdict(
    findings: Sequence[Finding], fitness: Fitness, *, has_readings: bool, is_watched: bool = True
) -> ConditionValue:
    """It also takes what concerns the node as a whole: no switch can be behind that either."""
    found = [each for each in critical(findings) if each.component not in FABRIC_COMPONENTS]
    if own := [each for each in found if each in fitness.own]:
        return ConditionValue.faulty(own)
    if found:  # until the peers have answered, they are neither its own nor shared
        is_shared = any(each in fitness.shared for each in found)
        return ConditionValue(FALSE, "PeersFailToo" if is_shared else "Waiting", summary(found))
    if not is_watched:
        return NOT_WATCHED
    return HEALTHY if has_readings else NO_READINGS


# MERGED: Decides whether trouble on the fabric is this node's own. A switch that reboots must drain nothing.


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


def failing_rails(snapshot: Snapshot, config: NodeConfig) -> dict[str, bool]:
    """What to tell the neighbours. It errs towards failing, and is empty if the ports cannot be read."""
    if config.rails is None:
        return {}
    failing = {
        *findings_by_rail(snapshot),
        *(name for name, rail in config.rails.items() if rail.up is False),
        *(
            lane.rail
            for lane in snapshot.lanes
            if any(fault.kind is Kind.DOWN and fault.scope is not Scope.PATH for fault in lane.faults)
        ),
    }
    return {rail: rail in failing for rail in config.rails} | {NO_RAIL: bool(failing)}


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
    ) -> ConditionValue:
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
            return ConditionValue.faulty(own)
        reason = next(reason for reason in Withheld if reason in withheld.values())
        every = [finding for findings in by_rail.values() for finding in findings]
        return ConditionValue(FALSE, reason, summary(every))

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


# MERGED: Keeps this node's conditions and events in step with the verdicts, at the cost of few calls.


class NodeWriter:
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
        self._standing: dict[str, Condition] = {}
        self._announced: set[tuple[str, str]] = set()

    async def write(self, verdicts: Mapping[str, ConditionValue]) -> None:
        """Raises ApiError. `verdicts` are by the condition's type."""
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
        before, self._node, self._standing = self._standing, node, node.conditions(TYPES)
        if is_same_node and before.keys() - self._standing.keys():
            log.info("the node's conditions have been removed, and stay so for %d s", REMOVAL_GRACE)
            self._silent_until = self._now() + REMOVAL_GRACE
            return
        if changes := self._changes(verdicts):
            await nodes.write_conditions(self._api, node, changes, self._manager)
            self._standing |= {each.type: each for each in changes}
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
            _condition(kind, verdict, self._standing.get(kind))
            for kind, verdict in verdicts.items()
            if verdict.replaces(self._standing.get(kind), just_started=just_started)
        ]


def _condition(kind: str, verdict: ConditionValue, standing: Condition | None) -> Condition:
    now = nodes.timestamp()
    since = standing.last_transition_time if standing and standing.status == verdict.status else now
    return Condition(kind, *verdict, last_transition_time=since, last_heartbeat_time=now)


# MERGED: Turns snapshots into node conditions and events, for drain tools to act on.


class ConditionReporter:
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
        await self._writer.write(
            {
                GPU_FAULT: gpu_verdict(
                    snapshot.findings,
                    snapshot.fitness,
                    has_readings=has_readings,
                    is_watched=self._watches_gpus,
                ),
                FABRIC_FAULT: self._fabric.verdict(snapshot, neighbours, time.monotonic()),
            }
        )
        await self._writer.announce(critical(snapshot.findings))
        return snapshot

    async def close(self) -> None:
        """The conditions stay: a fault does not end with the agent."""


def _urgent(snapshot: Snapshot) -> set[tuple[str, str, bool]]:
    return {(each.cause, each.place, each in snapshot.fitness.own) for each in critical(snapshot.findings)}
