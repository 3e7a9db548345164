"""Gives the rings a prober for each backend, and keeps each prober's lanes in step with the readings."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence

from msgspec.structs import replace

from ringwatch.collectors.pci import is_in_a_pod
from ringwatch.config.settings import Settings
from ringwatch.isolation import Worker
from ringwatch.model.backends import NCCL
from ringwatch.model.catalogue import ring as causes
from ringwatch.model.findings import Finding
from ringwatch.model.gpu import GpuUse
from ringwatch.model.node import Location, NodeConfig
from ringwatch.model.rings import AdmissionOverride, Lane, Obstacle, SkipReason
from ringwatch.model.snapshot import RailStatus, Readings
from ringwatch.model.state import LocalRingState
from ringwatch.model.text import rail_and_device
from ringwatch.probes.admission import CachedScheduler, GpuAdmission, Holds, ReadOwners, stuck_obstacle
from ringwatch.probes.backends import BACKEND_CLASSES
from ringwatch.probes.backends.base import Backend, NodeView
from ringwatch.probes.local_ring.schedule import LocalRingSchedule, trial_variables
from ringwatch.probes.local_ring.trial import LocalTrialRunner
from ringwatch.probes.probe import WorkerProbe
from ringwatch.probes.stress.rail import RailLoad
from ringwatch.probes.stress.runner import ON_REQUEST, LoadRunner
from ringwatch.topology.rail_table import RailTable, config_of
from ringwatch.topology.rails import Rail

log = logging.getLogger(__name__)


class WorkerProber:
    """One backend's lanes and running workers. It is the `Prober` that the rings call."""

    def __init__(self, backend: Backend, holds: Holds) -> None:
        self._holds = holds
        self._backend = backend
        most = min(backend.spec.max_workers, backend.settings.max_workers)
        self.spec = replace(backend.spec, max_workers=most)
        self.timing = backend.settings.timing(backend.spec)
        self._rails: dict[str, Rail] = {}
        self._lanes: dict[str, Lane] = {}
        self._probes: set[WorkerProbe] = set()
        self._stuck: set[Worker] = set()

    def update(self, node: NodeView) -> None:
        self._backend.update(node)
        chosen = self._backend.settings.backend
        self._rails = {
            rail.name: rail
            for rail in node.rails
            if self.spec.name in chosen or ("auto" in chosen and self._backend.is_picked_by_auto(rail))
        }
        self._lanes = self._list_lanes(None)
        if self.spec.has_trains:
            for rail in self._rails.values():
                self._backend.loads[rail.nic.slot].update(rail, node.readings.interfaces)

    def lanes(self, override: AdmissionOverride | None = None) -> dict[str, Lane]:
        lanes = self._list_lanes(override) if override else self._lanes
        stuck = stuck_obstacle(self.unkillable_workers())
        if obstacle := stuck or self._holds.obstacle(on_gpus=self.spec.on_gpus):
            return {rail: replace(lane, obstacle=obstacle) for rail, lane in lanes.items()}
        return lanes

    def load(self, rail: str, seconds: float, runner: LoadRunner) -> RailLoad | Obstacle:
        """Start this node's end of a load of the rail."""
        if (lane := self._list_lanes(ON_REQUEST).get(rail)) is None:
            return Obstacle(SkipReason.NO_DEVICE, "it has no such rail")
        return lane.obstacle or RailLoad(runner, self._backend, self._rails[rail], seconds)

    def open(self, rails: Sequence[str], override: AdmissionOverride | None = None) -> WorkerProbe:
        probe = WorkerProbe(self._backend, [self._rails[rail] for rail in rails], self.timing, override)
        self._probes.add(probe)
        return probe

    async def close(self, probe: WorkerProbe) -> None:
        await probe.finish()
        self._probes.discard(probe)
        self._note_unkillable(probe)

    async def interrupt(self, reason: Obstacle) -> None:
        """End all probes, and return once every worker is gone or has outlived SIGKILL."""
        probes = list(self._probes)
        await asyncio.gather(*(probe.end(reason) for probe in probes))
        for probe in probes:
            self._note_unkillable(probe)

    def findings(self) -> list[Finding]:
        return self._backend.findings() if self._lanes else []

    def unkillable_workers(self) -> list[int]:
        """Return the pids of the workers that SIGKILL has not ended yet."""
        self._stuck = {worker for worker in self._stuck if worker.alive}
        return sorted(worker.pid for worker in self._stuck)

    def _list_lanes(self, override: AdmissionOverride | None) -> dict[str, Lane]:
        return {name: self._lane(rail, override) for name, rail in self._rails.items()}

    def _lane(self, rail: Rail, override: AdmissionOverride | None) -> Lane:
        lane = self._backend.lane(rail, override)
        on_port = rail.is_rdma and lane.device == rail.nic.device  # a `tcp` lane goes by the interface
        return replace(
            lane,
            slot=rail.nic.slot,
            port=rail.nic.port if on_port else None,
            optional=rail.optional and on_port,
            expected=self._backend.settings.expect.rails is not None,
        )

    def _note_unkillable(self, probe: WorkerProbe) -> None:
        if probe.worker and probe.worker.alive:
            self._stuck.add(probe.worker)


class ProbeManager:
    """Owns the backends, their probers and the local ring. The daemon updates it before each snapshot."""

    def __init__(
        self,
        settings: Settings,
        table: RailTable,
        holds: Holds,
        read_gpu_use: Callable[[], Awaitable[Mapping[str, GpuUse]]],
        read_owners: ReadOwners,
        changed: Callable[[], None],
        local_ring: LocalRingState | None = None,
        scheduler: CachedScheduler | None = None,
    ) -> None:
        self._named_rails = settings.rails
        self._sysfs = settings.sysfs
        self._announced: dict[str, list[str]] = {}
        self.table = table
        admission = GpuAdmission(read_gpu_use, read_owners, settings.gpu_idle_time, scheduler=scheduler)
        self._admission = admission
        self.allocations = admission.allocations
        timeout = settings.timing(NCCL).timeout
        runner = LocalTrialRunner(settings.python, trial_variables(settings), timeout, admission)
        self.local_ring = LocalRingSchedule(settings, admission, holds, local_ring, changed, runner=runner)
        self.loads = LoadRunner(admission, holds, self._stop_probes, changed)
        self._backends = [each.create(settings, admission, changed) for each in BACKEND_CLASSES]
        self._libraries = [backend.library for backend in self._backends if backend.library]
        self.probers = [WorkerProber(backend, holds) for backend in self._backends] if settings.peers else []

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for library in self._libraries:
                    tasks.create_task(library.run())
                tasks.create_task(self.local_ring.run())
        finally:
            await self.interrupt(Obstacle(SkipReason.PARTNER_LEFT, "the agent is stopping"))

    def update(self, readings: Readings, own_address: str) -> None:
        """Pass new readings to admission, the local ring and the probers. Update the rail table first."""
        node = NodeView(rails=self.table.rails, readings=readings, address=own_address)
        self._admission.observe(readings.gpu)
        self.loads.update(readings)
        self.local_ring.update(readings.gpu, readings.kmsg)
        for prober in self.probers:
            prober.update(node)
            self._announce(prober)

    async def interrupt(self, reason: Obstacle) -> None:
        await asyncio.gather(self.loads.interrupt(reason), self._stop_probes(reason, True))

    async def _stop_probes(self, reason: Obstacle, every: bool) -> None:
        """End the probes on GPUs. With `every`, end the other probes too."""
        probers = (each for each in self.probers if every or each.spec.on_gpus)
        await asyncio.gather(self.local_ring.interrupt(), *(prober.interrupt(reason) for prober in probers))

    def unkillable_workers(self) -> dict[int, str]:
        probes = {pid: prober.spec.name for prober in self.probers for pid in prober.unkillable_workers()}
        probes |= dict.fromkeys(self.local_ring.unkillable_workers(), "local ring")
        probes |= dict.fromkeys(self.loads.unkillable_workers(), "acceptance")
        return probes | {pid: each.name for each in self._libraries for pid in each.unkillable_workers()}

    def backends(self) -> tuple[str, ...]:
        return tuple(prober.spec.name for prober in self.probers if prober.lanes())

    def rails(self, place: Location) -> tuple[RailStatus, ...]:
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

    def config(self, readings: Readings) -> NodeConfig:
        nccl_version = next(filter(None, (backend.nccl_version for backend in self._backends)), "")
        return config_of(readings, self.table.rails, nccl_version, self.table.layouts)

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
        lanes = [rail_and_device(lane.rail, lane.device) for lane in prober.lanes().values()]
        if lanes != self._announced.get(prober.spec.name, []):
            self._announced[prober.spec.name] = lanes
            where = ", ".join(lanes) or "no rail"
            log.info("%s rings run every %g s on %s", prober.spec.name, prober.timing.interval, where)
