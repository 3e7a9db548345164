"""One backend on this node: its lanes, its workers, and what goes wrong with them."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from ringwatch.isolation import Worker
from ringwatch.model.findings import Finding
from ringwatch.model.rings import Lane, Obstacle, Skip, Waiver
from ringwatch.probes.driver import Driver, Node
from ringwatch.probes.holds import Holds
from ringwatch.probes.probe import WorkerProbe
from ringwatch.probes.rails import Rail


class WorkerProber:
    def __init__(self, driver: Driver, holds: Holds) -> None:
        self._holds = holds
        self._driver = driver
        most = min(driver.backend.max_workers, driver.settings.max_workers)
        self.backend = replace(driver.backend, max_workers=most)
        self.timing = driver.settings.timing(driver.backend)
        self._rails: dict[str, Rail] = {}
        self._lanes: dict[str, Lane] = {}
        self._probes: set[WorkerProbe] = set()
        self._stuck: set[Worker] = set()

    def update(self, node: Node) -> None:
        self._driver.update(node)
        chosen = self._driver.settings.backend
        self._rails = {
            rail.name: rail
            for rail in node.rails
            if self.backend.name in chosen or ("auto" in chosen and self._driver.suits(rail))
        }
        self._lanes = self._list_lanes(None)

    def lanes(self, waiver: Waiver | None = None) -> dict[str, Lane]:
        lanes = self._list_lanes(waiver) if waiver else self._lanes
        obstacle = self._holds.obstacle()
        if stuck := self.survivors():
            obstacle = Obstacle(Skip.WORKER_STUCK, f"process {stuck[0]} has been killed, and is still there")
        if obstacle:
            return {rail: replace(lane, obstacle=obstacle) for rail, lane in lanes.items()}
        return lanes

    def open(self, rails: Sequence[str], waiver: Waiver | None = None) -> WorkerProbe:
        probe = WorkerProbe(self._driver, [self._rails[rail] for rail in rails], self.timing, waiver)
        self._probes.add(probe)
        return probe

    async def close(self, probe: WorkerProbe) -> None:
        await probe.finish()
        self._probes.discard(probe)
        self._note_survivor(probe)

    async def interrupt(self, reason: Obstacle) -> None:
        """Return once every worker is gone, or has outlived SIGKILL."""
        probes = list(self._probes)
        await asyncio.gather(*(probe.end(reason) for probe in probes))
        for probe in probes:
            self._note_survivor(probe)

    def findings(self) -> list[Finding]:
        return self._driver.findings() if self._lanes else []

    def survivors(self) -> list[int]:
        """The pids of the workers that SIGKILL has not ended yet."""
        self._stuck = {worker for worker in self._stuck if worker.alive}
        return sorted(worker.pid for worker in self._stuck)

    def _list_lanes(self, waiver: Waiver | None) -> dict[str, Lane]:
        return {name: self._lane(rail, waiver) for name, rail in self._rails.items()}

    def _lane(self, rail: Rail, waiver: Waiver | None) -> Lane:
        lane = self._driver.lane(rail, waiver)
        on_port = rail.is_rdma and lane.device == rail.nic.device  # a `tcp` lane goes by the interface
        return replace(
            lane,
            slot=rail.nic.slot,
            port=rail.nic.port if on_port else None,
            optional=rail.optional and on_port,
            expected=self._driver.settings.expect.rails is not None,
        )

    def _note_survivor(self, probe: WorkerProbe) -> None:
        if probe.worker and probe.worker.alive:
            self._stuck.add(probe.worker)
