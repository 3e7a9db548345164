"""Builds every part of the agent, runs them, and gathers their results into one snapshot.

This is the only module that knows all the parts. `Agent._publish` shows how data flows between them.
"""

import asyncio
import contextlib
import logging
import os
import random
import time
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ringwatch import __version__
from ringwatch.acceptance.member import NodeTester
from ringwatch.api.client import AgentClient
from ringwatch.api.messages import Members
from ringwatch.blocking import wait_for_event
from ringwatch.cluster.conditions import critical, failing_rails
from ringwatch.cluster.discovery import is_loopback
from ringwatch.collectors.base import STALE_INTERVALS, CollectorError
from ringwatch.collectors.ib_switches import InfinibandSwitches
from ringwatch.collectors.lldp import LldpListener
from ringwatch.collectors.manager import CollectorManager
from ringwatch.config.nccl import job_traffic
from ringwatch.config.settings import Settings
from ringwatch.daemon.cluster import ClusterParts
from ringwatch.daemon.jobs import CountedProber, JobParts
from ringwatch.drain.node import AgentNode
from ringwatch.drain.service import DrainService
from ringwatch.fabric.service import FabricService, ports_of
from ringwatch.health.fitness import FitnessKeeper, with_leaf_fixes
from ringwatch.health.monitor import HealthMonitor, Journal, StuckWorkers
from ringwatch.health.soak import LinkHealth
from ringwatch.history.recorder import Recorder
from ringwatch.history.store import History
from ringwatch.jobs.slurm import SlurmController
from ringwatch.model.backends import RDMA
from ringwatch.model.findings import Finding
from ringwatch.model.health import Fitness
from ringwatch.model.jobs import OwnTraffic
from ringwatch.model.node import NodeConfig
from ringwatch.model.rings import Member, Profile
from ringwatch.model.snapshot import CollectorStatus, LaneStatus, Platform, RailStatus, Readings, Snapshot
from ringwatch.model.state import SavedState
from ringwatch.probes.admission import Holds
from ringwatch.probes.manager import ProbeManager
from ringwatch.rings.service import RingService
from ringwatch.server.app import SnapshotCache
from ringwatch.server.handlers import (
    ClearHandler,
    HistoryHandler,
    HoldHandler,
    NvidiaSmiHandler,
    PrologHandler,
)
from ringwatch.server.node_page import PeerWatch, page_handler
from ringwatch.server.routes import Handlers
from ringwatch.server.runs import AcceptHandler, ProbeHandler
from ringwatch.state import LAST_SAVE_TIMEOUT, LOAD_TIMEOUT, StateKeeper, boot_id
from ringwatch.topology.rail_table import RailTable
from ringwatch.topology.switch_table import SwitchTable

log = logging.getLogger(__name__)

FIRST_READINGS_WAIT = 0.7  # a collector that is slower than this joins a later snapshot
PUBLISH_PAUSE = 0.2  # gathers a burst of changes, such as all collectors' readings, into one snapshot
SETTLING_INTERVALS = 5  # of `collect_interval`, until a restarted agent knows that a finding has gone
SLURM_NAME_TIMEOUT = 30
SLURM_NAME_WAITS = 15, 3600  # the first and the longest; at a boot, slurmd may start after the agent
KERNEL = "{0.sysname} {0.release} {0.machine}".format(os.uname())


class Agent:
    """The whole agent except its HTTP server, which `process` starts with `handlers`."""

    def __init__(
        self, settings: Settings, client: AgentClient, state: StateKeeper, saved: SavedState, bound: str
    ) -> None:
        self._settings = settings
        self._changed = asyncio.Event()
        self._published = asyncio.Event()
        self._health = HealthMonitor(settings, saved)
        self._rule_inputs: object = None  # as the health rules last saw them
        self._journal = Journal()
        self._stuck_workers = StuckWorkers()
        changed = self._changed.set
        self._state = state
        self._history = History(settings.state_dir, settings.node, boot_id(), changed)
        self._holds = Holds(saved.holds, time.time, time.monotonic)
        loopback = ["lo"] if settings.peers and all(is_loopback(each.host) for each in settings.peers) else []
        self._collector_manager = CollectorManager(settings, [*settings.rails.values(), *loopback], changed)
        self._collector_manager.kernel_log.restore(saved.gpu_checkpoints)
        self._recorder = Recorder(
            self._history,
            self._collector_manager.kernel_log.excerpts,
            SETTLING_INTERVALS * max(settings.collect_interval, 1),
        )
        self._slurm_name = ""
        self._cluster = ClusterParts(
            settings,
            bound=bound,
            saved_place=saved.place,
            known_gpus=self._collector_manager.known_gpus,
            ask_neighbours=self._ask_neighbours,
            changed=changed,
        )
        self._discovery = self._cluster.discovery
        self._rails = RailTable(settings, saved.nics, saved.layouts)
        self._lldp = LldpListener(changed)
        self._infiniband = InfinibandSwitches(changed)
        self._switches = SwitchTable(settings.domain, saved.switch_ports)
        self._probe_manager = ProbeManager(
            settings,
            self._rails,
            self._holds,
            self._collector_manager.read_gpu_use,
            self._cluster.owners_collector.read,
            changed,
            saved.local_ring,
            self._cluster.scheduler,
        )
        own_traffic = OwnTraffic()
        self.rings = RingService(
            node=settings.node,
            cluster=self._discovery,
            network=client,
            probers=[CountedProber(each, own_traffic) for each in self._probe_manager.probers],
            health=LinkHealth(
                self._health, settings, self._commit, self._history.record, self._recorder.dated
            ),
            assess=self._assess,
            remembered=saved.lanes,
            max_bytes=settings.max_probe_bytes,
            wall=time.time,
            rng=random.Random(),
            changed=changed,
            peers_lag=2 * settings.collect_interval,
        )
        self._fabric = FabricService(
            peers=self.rings,
            network=client,
            interval=self._shortest_interval,
            remembered=saved.leaves,
            infiniband=self._infiniband,
            own_traffic=own_traffic,
            wall=time.time,
            rng=random.Random(),
            changed=changed,
        )
        self._jobs = JobParts(settings, self._cluster, client, self._fabric, own_traffic, saved.jobs, changed)
        self._fitness = FitnessKeeper(
            self.rings.ask_sample, self.rings.ask_neighbours, 4 * settings.collect_interval, changed
        )
        self._drain_node = AgentNode(
            settings=settings,
            members=self._cluster.agents,
            ask_neighbours=self.rings.ask_neighbours,
            assess=self._assess,
            probe=lambda request: self.rings.preflight(request).run(),
            run_local_ring_soon=self._probe_manager.local_ring.run_soon,
        )
        self._drain = DrainService(
            settings,
            self._cluster.drain_backend,
            self._drain_node,
            saved.drain,
            save=self._save,
            history=self._history,
            wall=time.time,
            rng=random.Random(),
            changed=changed,
        )
        clearers = (
            self._health.clear,
            self._rails.clear,
            self.rings.clear,
            self._fabric.clear,
            self._clear_local_ring,
        )
        self._snapshots = SnapshotCache(
            max_age=STALE_INTERVALS * max(settings.collect_interval, 1),
            detail=settings.detailed_metrics,
            dcgm=settings.dcgm_metrics,
        )
        nvidia_smi = NvidiaSmiHandler(lambda: self._holds.stop_readings)
        tester = NodeTester(
            settings=settings,
            rings=self.rings,
            probes=self._probe_manager,
            collectors=self._collector_manager,
            health=self._health,
            assess=self._assess,
            record=self._history.record,
        )
        self.rings.serve_acceptance(tester.run)
        peer_watch = PeerWatch(client, self.rings.node_names)
        self.handlers = Handlers(
            snapshots=self._snapshots,
            page=page_handler(self._snapshots.snapshot, self._members, peer_watch.states),
            rings=self.rings,
            fabric=self._fabric,
            jobs=self._jobs.service,
            list_jobs=lambda: self._jobs.reply(self._snapshots.snapshot()),
            probes=ProbeHandler(self.rings.preflight),
            acceptances=AcceptHandler(self.rings),
            prolog=PrologHandler(self._drain, self._drain_node),
            holds=HoldHandler(
                self._holds, self._probe_manager, self._collector_manager, self._commit, state, nvidia_smi
            ),
            clearing=ClearHandler(clearers, self._findings, self._commit),
            history=HistoryHandler(
                self._history, self._recorder.silencer, self._snapshots.snapshot, self._publish
            ),
            nvidia_smi=nvidia_smi,
            list_members=lambda: Members(
                self._snapshots.snapshot().member,
                list(self._members()),
                self.rings.node_names(),
                self._cluster.other_groups(),
            ),
        )

    async def run(self) -> None:
        if not self._settings.peers:
            log.info("no peers are set, so this agent only watches its own node")
        if self._holds.stop_readings:
            await self._collector_manager.release_gpus()
        try:
            async with asyncio.TaskGroup() as tasks:
                for part in (
                    self._history,
                    self._collector_manager,
                    self._cluster,
                    self._probe_manager,
                    self._lldp,
                    self._infiniband,
                ):
                    tasks.create_task(part.run())
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(FIRST_READINGS_WAIT):
                        await self._collector_manager.first_readings()
                await wait_for_event(self._history.loaded, LOAD_TIMEOUT)
                for job in (
                    self._keep_publishing(),
                    self._keep_saving(),
                    self._find_slurm_name(),
                    self.rings.run(),
                    self._fabric.run(),
                    self._jobs.run(),
                    self._fitness.run(),
                    self._drain.run(),
                    self.handlers.probes.run(),
                    self.handlers.acceptances.run(),
                ):
                    tasks.create_task(job)
        finally:
            await asyncio.gather(
                self._state.save(self._saved_state(), LAST_SAVE_TIMEOUT),
                self._history.save(LAST_SAVE_TIMEOUT),
            )

    def _members(self) -> Collection[Member]:
        return self._discovery.members.values()

    async def _ask_neighbours(self, rail: str) -> list[Profile | None]:
        """Ask through the ring service, which is built after the cluster's parts that call this."""
        return await self.rings.ask_neighbours(rail)

    async def _find_slurm_name(self) -> None:
        """Learn the name that `sbatch` takes for this node, for `ringwatch nodes`."""
        slurm, (wait, longest) = SlurmController(self._settings.node), SLURM_NAME_WAITS
        while True:
            with contextlib.suppress(CollectorError, TimeoutError):
                async with asyncio.timeout(SLURM_NAME_TIMEOUT):
                    found = await slurm.find_node()
                if found and found[0].has_slurmd:
                    self._slurm_name = "" if found[1] == self._settings.node else found[1]
                    return
            await asyncio.sleep(wait)
            wait = min(2 * wait, longest)

    def _shortest_interval(self) -> float:
        running = (each.timing.interval for each in self._probe_manager.probers if each.lanes())
        return min(running, default=RDMA.default_interval)

    def _clear_local_ring(self, finding: Finding) -> None:
        self._probe_manager.local_ring.clear(finding.cause, finding.device)

    async def _assess(self) -> Fitness:
        """Judge from fresh data whether this node can take a job, for `ringwatch probe`."""
        await self._publish()
        return self._recorder.advised(await self._fitness.ask_now())

    async def _commit(self) -> None:
        """Publish and save at once, so that the reply to a request can rely on its effect."""
        self._rule_inputs = None
        await self._publish()
        await self._save()

    async def _keep_saving(self) -> None:
        while True:
            await self._published.wait()
            self._published.clear()
            await self._save()

    async def _save(self) -> None:
        error = self._state.error
        await self._state.save(self._saved_state())
        if self._state.error != error:
            self._changed.set()

    def _saved_state(self) -> SavedState:
        return SavedState(
            nics=self._rails.nics,
            layouts=self._rails.layouts,
            lanes=self.rings.saved_states(),
            holds=self._holds.active(),
            parts=self._health.parts,
            equipment=self._health.equipment.items,
            rules=self._health.engine.saved_states(),
            place=self._discovery.place,
            switch_ports=self._switches.ports,
            leaves=self._fabric.saved_states(),
            jobs=self._jobs.service.saved_states(),
            local_ring=self._probe_manager.local_ring.saved_state(),
            drain=self._drain.state,
            gpu_checkpoints=self._collector_manager.kernel_log.checkpoints(),
        )

    async def _keep_publishing(self) -> None:
        while True:
            self._changed.clear()
            try:
                await self._publish()
            except Exception:
                log.exception("internal error in making a snapshot")  # if it lasts, /healthz fails
            await wait_for_event(self._changed, self._settings.collect_interval)
            await asyncio.sleep(PUBLISH_PAUSE)

    async def _publish(self) -> None:
        """Pass the readings to the rails and the rules, and the new snapshot to the server."""
        if not self._holds.stop_readings:
            self._collector_manager.resume_gpus()
        readings = self._collector_manager.readings()
        self._probe_manager.allocations.observe(self._cluster.owners)
        peers_met = self.rings.peers_met()
        self._update_rails(readings, peers_met)
        collectors = self._collector_manager.statuses()
        rails = self._probe_manager.rails(self.rings.place)
        self._run_rules(readings, collectors, rails)
        lanes = self.rings.statuses()
        self._update_fabric(lanes)
        owners = self._cluster.all_owners()
        self._jobs.service.update(readings, self._rails.rails, owners, self._discovery.me.address)
        findings, config, place = self._findings(), self.rings.config, self.rings.place
        self._journal.note(findings)
        snapshot = Snapshot(
            findings=findings,
            node=self._settings.node,
            slurm_name=self._slurm_name,
            member=self._discovery.me.name,
            version=__version__,
            time=time.time(),
            members=self.rings.members,
            group=place.group or "",
            platform=Platform(product=config.product, kernel=KERNEL, nccl=config.nccl),
            holds=self._holds.active(),
            backends=self._probe_manager.backends(),
            rails=rails,
            lanes=lanes,
            leaves=self._fabric.statuses(),
            local_ring=self._probe_manager.local_ring.status(),
            collectors=(*collectors, *self._cluster.statuses(), *self._drain.statuses()),
            readings=readings,
            parts=self._health.parts,
            cables=self._health.cables(),
            neighbors=self._health.neighbors,
            owners=owners,
            jobs=self._jobs.publish(findings),
            known_gpus=self._collector_manager.known_gpus(),
            isolated_rails=self.rings.isolated_rails(),
            awaited=tuple(self._health.equipment.awaited()),
        )
        snapshot = with_leaf_fixes(snapshot, leaves := self.rings.leaves())
        snapshot = replace(snapshot, fitness=self._fitness.judge(snapshot, peers_met, leaves))
        snapshot = self._recorder.observe(snapshot)
        self.rings.update_health(
            critical=(each.cause for each in critical(findings)), failing=failing_rails(snapshot, config)
        )
        self._cluster.report(snapshot)
        self._drain_node.snapshot = snapshot
        await self._snapshots.publish(snapshot)
        self._published.set()

    def _update_rails(self, readings: Readings, peers_met: Collection[NodeConfig]) -> None:
        equipment, address = self._health.equipment, self._discovery.me.address
        if equipment.start_afresh_if_moved(readings):
            log.info("none of the GPUs was here before the reboot, so this counts as another machine")
            self.rings.start_afresh()
            self._switches.start_afresh()
        self._rails.await_only({item.slot for item in equipment.items})
        self._rails.update(readings, address, peers_met, self.rings.slots_without_rdma())
        self._probe_manager.update(readings, address)
        self._update_switches(readings)
        config = self._switches.described(
            self._probe_manager.config(readings), names_match=self._health.names_match
        )
        self.rings.update_node(config, self._rails.leaves(), self._switches.by_rail)

    def _update_switches(self, readings: Readings) -> None:
        if readings.netdev:
            self._lldp.watch(readings.interfaces)
        if readings.rdma:
            self._infiniband.watch(readings.ports, readings.rdma.stalled)
        self._switches.forget(self._lldp.contested())
        self._switches.update(
            [*self._lldp.switch_ports(), *self._infiniband.switch_ports()],
            readings,
            nics=self._rails.nics,
            rails=self._rails.rails,
            place=self.rings.place,
            peers=self.rings.peer_configs(),
            failing=[rail for rail, fails in self.rings.failing.items() if fails],
            now=time.monotonic(),
        )

    def _update_fabric(self, lanes: Sequence[LaneStatus]) -> None:
        traffic_class = job_traffic(self._settings).traffic_class
        ports = ports_of(
            self._rails.rails, lanes, self.rings.place, self._discovery.me.address, traffic_class
        )
        self._fabric.update(ports, is_held=bool(self._holds.obstacle(on_gpus=False)))

    def _run_rules(
        self, readings: Readings, collectors: tuple[CollectorStatus, ...], rails: tuple[RailStatus, ...]
    ) -> None:
        # The rules are most of a snapshot's cost. Skip them when only a ring result has changed.
        if (inputs := (readings, collectors, self.rings.config, self._switches.ports)) == self._rule_inputs:
            return
        self._rule_inputs = inputs
        self._health.look(
            readings,
            collectors=collectors,
            nics=self._rails.nics,
            rails=rails,
            config=self.rings.config,
            peers=self.rings.peer_configs(),
            held=self._holds.stop_readings,
            switch_ports=self._switches.ports,
            leaf_peers=self._switches.peers,
            leaf_mates={rail: len(self.rings.leaf_mates(rail)) for rail in self._switches.by_rail},
        )

    def _findings(self) -> tuple[Finding, ...]:
        unkillable_workers = (
            self._collector_manager.unkillable_workers()
            | self._probe_manager.unkillable_workers()
            | self._infiniband.unkillable_workers()
        )
        stuck = self._stuck_workers.findings(unkillable_workers, time.monotonic())
        parts = (self._state, self._probe_manager, self.rings, self._fabric, self._jobs.service, self._drain)
        others = [*stuck, *(finding for part in parts for finding in part.findings())]
        others += [] if self._state.error else self._history.findings()  # one disk, one finding
        return self._recorder.dated(self._health.findings(others))
