"""Builds the agent's parts and runs them. This is the only file that knows them all."""

import asyncio
import contextlib
import logging
import os
import random
import time
from collections.abc import Collection

from msgspec.structs import replace

from ringwatch import __version__
from ringwatch.cluster.conditions.fabric import failing_rails
from ringwatch.cluster.conditions.verdict import critical
from ringwatch.cluster.discovery import is_loopback
from ringwatch.cluster.parts import ClusterParts
from ringwatch.config.settings import Settings
from ringwatch.health.fitness import FitnessKeeper
from ringwatch.health.journal import Journal
from ringwatch.health.links import LinkHealth
from ringwatch.health.monitor import HealthMonitor
from ringwatch.health.stuck_workers import StuckWorkers
from ringwatch.model.findings import Finding
from ringwatch.model.fitness import Fitness
from ringwatch.model.memory import Memory
from ringwatch.model.rings import Member, Profile
from ringwatch.model.snapshot import Platform, Readings, Snapshot
from ringwatch.model.traits import Traits
from ringwatch.probes.holds import Holds
from ringwatch.probes.rail_table import RailTable
from ringwatch.probes.station import ProbeStation
from ringwatch.rings.service import RingService
from ringwatch.sensors.collector import STALE_INTERVALS
from ringwatch.sensors.machine import Machine
from ringwatch.state import LAST_SAVE_TIMEOUT, StateKeeper
from ringwatch.web.clear_desk import ClearDesk
from ringwatch.web.client import AgentClient
from ringwatch.web.hold_desk import HoldDesk
from ringwatch.web.pages import Pages
from ringwatch.web.probe_desk import ProbeDesk
from ringwatch.web.signed_routes import Desks

log = logging.getLogger(__name__)

FIRST_READINGS_WAIT = 0.7  # a sensor that is slower than this joins a later snapshot
PUBLISH_PAUSE = 0.2  # gathers a burst of changes, such as all sensors' readings, into one snapshot
KERNEL = "{0.sysname} {0.release} {0.machine}".format(os.uname())


class Agent:
    def __init__(
        self, settings: Settings, client: AgentClient, state: StateKeeper, memory: Memory, bound: str
    ) -> None:
        self._settings = settings
        self._changed = asyncio.Event()
        self._published = asyncio.Event()
        self._health = HealthMonitor(settings, memory)
        self._judged: object = None  # what the health rules last looked at
        self._journal = Journal()
        self._stuck_workers = StuckWorkers()
        changed = self._changed.set
        self._state = state
        self._holds = Holds(memory.holds, time.time, time.monotonic)
        loopback = ["lo"] if settings.peers and all(is_loopback(each.host) for each in settings.peers) else []
        self._machine = Machine(settings, [*settings.rails.values(), *loopback], changed)
        self._machine.kernel_log.restore(memory.gpu_checkpoints)
        self._cluster = ClusterParts(
            settings,
            bound=bound,
            remembered=memory.place,
            known_gpus=self._machine.known_gpus,
            ask_neighbours=self._ask_neighbours,
            changed=changed,
        )
        self._discovery = self._cluster.discovery
        self._rails = RailTable(settings, memory.nics, memory.layouts)
        self._station = ProbeStation(
            settings,
            self._rails,
            self._holds,
            self._machine.read_gpu_use,
            self._cluster.owners_sensor.read,
            changed,
            memory.local_ring,
            self._cluster.scheduler,
        )
        self.rings = RingService(
            node=settings.node,
            cluster=self._discovery,
            network=client,
            probers=self._station.probers,
            health=LinkHealth(self._health, settings, self._commit),
            assess=self._assess,
            remembered=memory.lanes,
            max_bytes=settings.max_probe_bytes,
            wall=time.time,
            rng=random.Random(),
            changed=changed,
            peers_lag=2 * settings.collect_interval,
        )
        self._fitness = FitnessKeeper(
            self.rings.ask_sample, self.rings.ask_neighbours, 4 * settings.collect_interval, changed
        )
        keepers = self._health.clear, self._rails.clear, self.rings.clear, self._clear_local_ring
        self.desks = Desks(
            rings=self.rings,
            probes=ProbeDesk(self.rings.campaign),
            holds=HoldDesk(self._holds, self._station, self._machine, self._commit, state),
            clearing=ClearDesk(keepers, self._findings, self._commit),
        )
        self.pages = Pages(
            max_age=STALE_INTERVALS * max(settings.collect_interval, 1),
            detail=settings.detailed_metrics,
            dcgm=settings.dcgm_metrics,
        )

    async def run(self) -> None:
        if not self._settings.peers:
            log.info("no peers are set, so this agent only watches its own node")
        if self._holds.stop_readings:
            await self._machine.release_gpus()
        try:
            async with asyncio.TaskGroup() as tasks:
                for part in (self._machine, self._cluster, self._station):
                    tasks.create_task(part.run())
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._machine.first_readings(), FIRST_READINGS_WAIT)
                for job in (
                    self._keep_publishing(),
                    self._keep_saving(),
                    self.rings.run(),
                    self._fitness.run(),
                    self.desks.probes.run(),
                ):
                    tasks.create_task(job)
        finally:
            await self._state.save(self._memory(), LAST_SAVE_TIMEOUT)

    def members(self) -> Collection[Member]:
        return self._discovery.members.values()

    async def _ask_neighbours(self, rail: str) -> list[Profile | None]:
        return await self.rings.ask_neighbours(rail)

    def _clear_local_ring(self, finding: Finding) -> None:
        self._station.local_ring.clear(finding.cause, finding.device)

    async def _assess(self) -> Fitness:
        await self._publish()
        return await self._fitness.ask_now()

    async def _commit(self) -> None:
        self._judged = None
        await self._publish()
        await self._save()

    async def _keep_saving(self) -> None:
        while True:
            await self._published.wait()
            self._published.clear()
            await self._save()

    async def _save(self) -> None:
        error = self._state.error
        await self._state.save(self._memory())
        if self._state.error != error:
            self._changed.set()

    def _memory(self) -> Memory:
        return Memory(
            nics=self._rails.nics,
            layouts=self._rails.layouts,
            lanes=self.rings.memories(),
            holds=self._holds.active(),
            parts=self._health.parts,
            equipment=self._health.equipment.items,
            rules=self._health.engine.memories(),
            place=self._discovery.place,
            local_ring=self._station.local_ring.memory(),
            gpu_checkpoints=self._machine.kernel_log.checkpoints(),
        )

    async def _keep_publishing(self) -> None:
        while True:
            self._changed.clear()
            try:
                await self._publish()
            except Exception:
                log.exception("internal error in making a snapshot")  # if it lasts, /healthz fails
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._settings.collect_interval):
                    await self._changed.wait()
            await asyncio.sleep(PUBLISH_PAUSE)

    async def _publish(self) -> None:
        if not self._holds.stop_readings:
            self._machine.resume_gpus()
        readings = self._machine.readings()
        self._station.allocations.observe(self._cluster.owners)
        peers_met = self.rings.peers_met()
        self._update_rails(readings, peers_met)
        self._judge(readings)
        findings, traits, place = self._findings(), self.rings.traits, self.rings.place
        self._journal.note(findings)
        snapshot = Snapshot(
            findings=findings,
            node=self._settings.node,
            member=self._discovery.me.name,
            version=__version__,
            time=time.time(),
            members=self.rings.members,
            group=place.group or "",
            platform=Platform(product=traits.product, kernel=KERNEL, nccl=traits.nccl),
            holds=self._holds.active(),
            backends=self._station.backends(),
            rails=self._station.rails(place),
            lanes=self.rings.statuses(),
            local_ring=self._station.local_ring.status(),
            collectors=(*self._machine.statuses(), *self._cluster.statuses()),
            readings=readings,
            parts=self._health.parts,
            cables=self._health.cables(),
            owners=self._cluster.all_owners(),
            known_gpus=self._machine.known_gpus(),
            isolated_rails=self.rings.isolated_rails(),
            awaited=tuple(self._health.equipment.awaited()),
        )
        snapshot = replace(snapshot, fitness=self._fitness.judge(snapshot, peers_met))
        self.rings.critical = tuple({each.cause: None for each in critical(findings)})
        self.rings.failing = failing_rails(snapshot, traits)
        self._cluster.report(snapshot)
        await self.pages.publish(snapshot)
        self._published.set()

    def _update_rails(self, readings: Readings, peers_met: Collection[Traits]) -> None:
        equipment, address = self._health.equipment, self._discovery.me.address
        if equipment.start_afresh_if_moved(readings):
            log.info("none of the GPUs was here before the reboot, so this counts as another machine")
            self.rings.start_afresh()
        self._rails.await_only({item.slot for item in equipment.items})
        self._rails.update(readings, address, peers_met, self.rings.slots_without_rdma())
        self._station.update(readings, address)
        self.rings.describe_node(self._station.traits(readings), self._rails.leaves())
        self.rings.lanes_changed()

    def _judge(self, readings: Readings) -> None:
        collectors = self._machine.statuses()
        # The rules are most of a snapshot's cost, and the end of a ring gives them nothing new.
        if (facts := (readings, collectors, self.rings.traits)) == self._judged:
            return
        self._judged = facts
        self._health.look(
            readings,
            collectors=collectors,
            nics=self._rails.nics,
            rails=self._station.rails(self.rings.place),
            traits=self.rings.traits,
            peers=self.rings.peers_traits(),
            held=self._holds.stop_readings,
        )

    def _findings(self) -> tuple[Finding, ...]:
        survivors = self._machine.survivors() | self._station.survivors()
        stuck = self._stuck_workers.findings(survivors, time.monotonic())
        parts = (self._state, self._station, self.rings)
        return self._health.findings([*stuck, *(finding for part in parts for finding in part.findings())])
