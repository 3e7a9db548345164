"""Turns snapshots into node conditions and events, for drain tools to act on."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from ringwatch.cluster.conditions.fabric import FabricJudge, findings_by_rail
from ringwatch.cluster.conditions.verdict import FABRIC_FAULT, GPU_FAULT, critical, gpu_verdict
from ringwatch.cluster.conditions.writer import NodeWriter
from ringwatch.cluster.kubernetes.api import KubernetesApi
from ringwatch.cluster.kubernetes.nodes import manager_of
from ringwatch.config.settings import Settings
from ringwatch.model.rings import Profile
from ringwatch.model.snapshot import CollectorStatus, Snapshot
from ringwatch.sensors.collector import Collector

AskNeighbours = Callable[[str], Awaitable[Sequence[Profile | None]]]  # takes a rail

SETTLING_INTERVALS = 4  # time for an agent that has lost its state file to find a fault again
LEAST_INTERVAL = 2


class ConditionReporter:
    def __init__(
        self,
        api: KubernetesApi,
        settings: Settings,
        ask_neighbours: AskNeighbours,
        changed: Callable[[], None],
    ) -> None:
        interval = max(settings.collect_interval, LEAST_INTERVAL)
        self._ask_neighbours = ask_neighbours
        self._watches_gpus = "gpu" not in settings.disable_collectors
        manager = manager_of(api, settings.kubernetes_service)
        self._writer = NodeWriter(api, settings.node, manager, SETTLING_INTERVALS * interval)
        self._fabric = FabricJudge(settings.fabric_condition_delay)
        self._collector = Collector("conditions", self, interval, changed)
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
