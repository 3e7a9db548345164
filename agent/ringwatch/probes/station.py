"""The node's rails and a prober for each backend, kept in step with the readings."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping

from ringwatch.config.settings import Settings
from ringwatch.model.backends import NCCL
from ringwatch.model.catalogue import ring as causes
from ringwatch.model.findings import Finding
from ringwatch.model.gpu import GpuUse
from ringwatch.model.local_ring import LocalRingMemory
from ringwatch.model.place import Place
from ringwatch.model.rings import Obstacle, Skip
from ringwatch.model.snapshot import RailStatus, Readings
from ringwatch.model.traits import Traits
from ringwatch.probes.admission import GpuAdmission
from ringwatch.probes.allocations import ReadOwners, SchedulerView
from ringwatch.probes.driver import Node
from ringwatch.probes.holds import Holds
from ringwatch.probes.local_ring_schedule import LocalRingSchedule, agents_runner
from ringwatch.probes.nccl import NcclDriver
from ringwatch.probes.nccl_library import NcclLibrary
from ringwatch.probes.paddle import PaddleDriver
from ringwatch.probes.paddle_library import PaddleLibrary
from ringwatch.probes.prober import WorkerProber
from ringwatch.probes.rail_table import RailTable
from ringwatch.probes.rdma import RdmaDriver
from ringwatch.probes.tcp import TcpDriver
from ringwatch.probes.traits import traits_of
from ringwatch.sensors.pci_place import is_in_a_pod

log = logging.getLogger(__name__)

LEAST_LIBRARY_INTERVAL = 30


class ProbeStation:
    def __init__(
        self,
        settings: Settings,
        table: RailTable,
        holds: Holds,
        read_gpu_use: Callable[[], Awaitable[Mapping[str, GpuUse]]],
        read_owners: ReadOwners,
        changed: Callable[[], None],
        local_ring: LocalRingMemory | None = None,
        scheduler: SchedulerView | None = None,
    ) -> None:
        self._named_rails = settings.rails
        self._sysfs = settings.sysfs
        self._announced: dict[str, list[str]] = {}
        self.table = table
        interval = max(settings.timing(NCCL).interval, LEAST_LIBRARY_INTERVAL)
        self._library = NcclLibrary(settings.python, interval, changed)
        admission = GpuAdmission(read_gpu_use, read_owners, settings.gpu_idle_time, scheduler=scheduler)
        self._admission = admission
        self.allocations = admission.allocations
        self.local_ring = LocalRingSchedule(
            settings, admission, holds, local_ring, changed, runner=agents_runner(settings, admission)
        )
        self._paddle = PaddleLibrary(settings, changed)
        drivers = [
            RdmaDriver(settings),
            NcclDriver(settings, admission, self._library),
            PaddleDriver(settings, admission, self._paddle),
            TcpDriver(settings),
        ]
        self.probers = [WorkerProber(driver, holds) for driver in drivers] if settings.peers else []

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._library.run())
                tasks.create_task(self._paddle.run())
                tasks.create_task(self.local_ring.run())
        finally:
            await self.interrupt(Obstacle(Skip.PARTNER_LEFT, "the agent is stopping"))

    def update(self, readings: Readings, own_address: str) -> None:
        """Call this after the table has been updated."""
        node = Node(rails=self.table.rails, readings=readings, address=own_address)
        self._admission.observe(readings.gpu)
        self.local_ring.update(readings.gpu, readings.kmsg)
        for prober in self.probers:
            prober.update(node)
            self._announce(prober)

    async def interrupt(self, reason: Obstacle) -> None:
        await asyncio.gather(
            self.local_ring.interrupt(), *(prober.interrupt(reason) for prober in self.probers)
        )

    def survivors(self) -> dict[int, str]:
        probes = {pid: prober.backend.name for prober in self.probers for pid in prober.survivors()}
        probes |= dict.fromkeys(self.local_ring.survivors(), "local ring")
        probes |= dict.fromkeys(self._paddle.survivors(), "Paddle version")
        return probes | dict.fromkeys(self._library.survivors(), "NCCL version")

    def backends(self) -> tuple[str, ...]:
        return tuple(prober.backend.name for prober in self.probers if prober.lanes())

    def rails(self, place: Place) -> tuple[RailStatus, ...]:
        return tuple(
            RailStatus(
                name=rail.name,
                matched_by=rail.matched_by,
                device=rail.nic.device,
                port=rail.nic.port,
                domain=place.domain(rail.name),
            )
            for rail in self.table.rails
        )

    def traits(self, readings: Readings) -> Traits:
        return traits_of(readings, self.table.rails, self._library.version, self.table.layouts)

    def findings(self) -> list[Finding]:
        missing = [
            causes.RAIL_MISSING.found(
                f"rail {rail.name} is set to {self._named_rails[rail.name]}, which this node does not have",
                rail.nic.device,
            )
            for rail in self.table.rails
            if rail.name in self._named_rails
            and rail.is_missing
            and not is_in_a_pod(self._sysfs, rail.nic.pci_address)
        ]
        of_probers = [finding for prober in self.probers for finding in prober.findings()]
        return missing + of_probers + self.local_ring.findings()

    def _announce(self, prober: WorkerProber) -> None:
        lanes = [f"{lane.rail} ({lane.device})" for lane in prober.lanes().values()]
        if lanes != self._announced.get(prober.backend.name, []):
            self._announced[prober.backend.name] = lanes
            where = ", ".join(lanes) or "no rail"
            log.info("%s rings run every %g s on %s", prober.backend.name, prober.timing.interval, where)
