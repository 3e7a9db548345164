"""Connects `JobService` to the other parts of the agent."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence

from ringwatch.api.client import AgentClient
from ringwatch.api.messages import JobsReply
from ringwatch.config.settings import Settings
from ringwatch.daemon.cluster import ClusterParts
from ringwatch.fabric.service import FabricService
from ringwatch.jobs.procfs import Processes
from ringwatch.jobs.scheduler import Workloads
from ringwatch.jobs.service import JobDependencies, JobService
from ringwatch.model.catalogue.fabric import SPINE_FAULT, UPLINK_FAULT
from ringwatch.model.catalogue.gpu import GPU_STRAGGLER
from ringwatch.model.catalogue.job import JOB_STALLED
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.jobs import JobFinding, JobStatus, OwnTraffic
from ringwatch.model.rings import AdmissionOverride, Lane
from ringwatch.model.snapshot import Snapshot
from ringwatch.rings.interfaces import Probe, Prober

NOT_NODE_CAUSES = JOB_STALLED.name, UPLINK_FAULT.name, SPINE_FAULT.name
JOB_CAUSES = JOB_STALLED.name, GPU_STRAGGLER.name


class JobParts:
    """Builds `JobService`, and supplies the workloads and findings that it needs. `Agent` owns it."""

    def __init__(
        self,
        settings: Settings,
        cluster: ClusterParts,
        client: AgentClient,
        fabric: FabricService,
        own_traffic: OwnTraffic,
        saved: Iterable[JobStatus],
        changed: Callable[[], None],
    ) -> None:
        self._node, self._fabric = settings.node, fabric
        self._workloads = Workloads(cluster.scheduler.ask_once)
        self._findings: Sequence[Finding] = ()
        self._published: tuple[JobStatus, ...] = ()
        dependencies = JobDependencies(
            cluster=cluster.discovery,
            network=client,
            processes=Processes(),
            own_traffic=own_traffic,
            workloads=self._workloads.of,
            findings=self._hardware_findings,
            wall=time.time,
            changed=changed,
        )
        self.service = JobService(settings, dependencies, saved)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.service.run())
            tasks.create_task(self._workloads.run())

    def publish(self, findings: Sequence[Finding]) -> tuple[JobStatus, ...]:
        """Record a snapshot's findings, and return its jobs."""
        self._findings, self._published = findings, self.service.statuses()
        return tuple(each.without_pids() for each in self._published)

    def reply(self, snapshot: Snapshot) -> JobsReply:
        """Answer `ringwatch jobs`, with the processes' IDs that the snapshot lacks."""
        gpus = snapshot.readings.gpu
        return JobsReply(
            findings=tuple(each for each in self._findings if each.cause in JOB_CAUSES),
            node=self._node,
            jobs=self._published,
            sees_gpus=gpus is not None and all(gpu.use.processes is not None for gpu in gpus.gpus),
        )

    def _hardware_findings(self, ask_again: bool) -> list[JobFinding]:
        own = (
            JobFinding.of(each, self._node)
            for each in self._findings
            if each.severity is not Severity.INFO and each.cause not in NOT_NODE_CAUSES
        )
        return [*own, *self._fabric.leaves_faults(ask_again=ask_again)]


class CountedProber:
    """Passes the rings' calls on to a prober, and declares each probe's bytes as the agent's own."""

    def __init__(self, prober: Prober, traffic: OwnTraffic) -> None:
        self._prober, self._traffic = prober, traffic
        self.spec, self.timing = prober.spec, prober.timing
        self._sizes: dict[Probe, int] = {}

    def lanes(self, override: AdmissionOverride | None = None) -> dict[str, Lane]:
        return self._prober.lanes(override)

    def open(self, rails: Sequence[str], override: AdmissionOverride | None = None) -> Probe:
        probe = self._prober.open(rails, override)
        self._sizes[probe] = 2 * self.spec.bytes_per_probe * len(rails)  # in and out
        self._traffic.begin(self._sizes[probe])
        return probe

    async def close(self, probe: Probe) -> None:
        try:
            await self._prober.close(probe)
        finally:
            self._traffic.end(self._sizes.pop(probe, 0))
