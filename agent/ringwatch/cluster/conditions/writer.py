"""Keeps this node's conditions and events in step with the verdicts, at the cost of few calls."""

import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus

from ringwatch.cluster.conditions.verdict import TYPES, UNKNOWN, Verdict
from ringwatch.cluster.kubernetes import nodes
from ringwatch.cluster.kubernetes.api import ApiError, KubernetesApi
from ringwatch.cluster.kubernetes.nodes import Condition, Node
from ringwatch.model.findings import Finding

log = logging.getLogger(__name__)

RECHECK = 600  # how often to read the Node while there is nothing to write
REMOVAL_GRACE = 300  # outlasts the pod of a release that is being uninstalled
TRIES = 3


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
        self._node: Node | None = None
        self._standing: dict[str, Condition] = {}
        self._announced: set[tuple[str, str]] = set()

    async def write(self, verdicts: Mapping[str, Verdict]) -> None:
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

    async def _read_and_write(self, verdicts: Mapping[str, Verdict]) -> None:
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

    def _without_brief_unknowns(self, verdicts: Mapping[str, Verdict]) -> dict[str, Verdict]:
        now = self._now()
        self._last_known |= {kind: now for kind, verdict in verdicts.items() if verdict.status != UNKNOWN}
        return {
            kind: verdict
            for kind, verdict in verdicts.items()
            if verdict.status != UNKNOWN or now - self._last_known[kind] >= self._settling
        }

    def _changes(self, verdicts: Mapping[str, Verdict]) -> list[Condition]:
        just_started = self._now() - self._started < self._settling
        return [
            _condition(kind, verdict, self._standing.get(kind))
            for kind, verdict in verdicts.items()
            if verdict.replaces(self._standing.get(kind), just_started=just_started)
        ]


def _condition(kind: str, verdict: Verdict, standing: Condition | None) -> Condition:
    now = nodes.timestamp()
    since = standing.last_transition_time if standing and standing.status == verdict.status else now
    return Condition(kind, *verdict, last_transition_time=since, last_heartbeat_time=now)
