"""Builds and runs the parts of the agent that talk to the cluster."""

import asyncio
import functools
import os
from collections.abc import Callable

from ringwatch.cluster.conditions import AskNeighbours, ConditionReporter
from ringwatch.cluster.discovery import Discovery
from ringwatch.cluster.kubernetes.api import KubernetesApi
from ringwatch.cluster.kubernetes.discovery import KubernetesDiscovery
from ringwatch.cluster.kubernetes.oom_group import keep_oom_group_off
from ringwatch.collectors.base import CollectorLoop
from ringwatch.config.settings import Settings
from ringwatch.drain.kubernetes import KubernetesBackend
from ringwatch.drain.service import DrainBackend
from ringwatch.drain.slurm import SlurmBackend
from ringwatch.jobs.owners import OwnersCollector, is_in_pod, kubelet_socket
from ringwatch.jobs.scheduler import Scheduler, Sources, api_in_pod
from ringwatch.jobs.slurm import SlurmController, list_peers
from ringwatch.model.backends import BACKENDS, NCCL
from ringwatch.model.gpu import GpuReading
from ringwatch.model.node import Location, Owner, OwnersReading
from ringwatch.model.rings import Member
from ringwatch.model.snapshot import CollectorStatus, Snapshot

MAX_DISCOVERY_INTERVAL = 30


def _may_probe_gpus(settings: Settings) -> bool:
    return any(name == "auto" or (name in BACKENDS and BACKENDS[name].on_gpus) for name in settings.backend)


class ClusterParts:
    """The parts that talk to the cluster: discovery, the job scheduler and node conditions.

    `Agent` owns it. A part that the settings do not need is left out.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        bound: str,
        saved_place: Location | None,
        known_gpus: Callable[[], GpuReading],
        ask_neighbours: AskNeighbours,
        changed: Callable[[], None],
    ) -> None:
        """Raises SettingsError if the settings need the Kubernetes API, and this is no pod."""
        api = KubernetesApi(settings.service_account_dir) if settings.needs_kubernetes else None
        slurm = SlurmController(settings.node)
        refresh = min(settings.collect_interval, MAX_DISCOVERY_INTERVAL)
        self.discovery: Discovery | KubernetesDiscovery
        if api and settings.has_kubernetes_peers:
            self.discovery = KubernetesDiscovery(api, settings, bound, refresh, saved_place, changed)
        else:
            place = Location(domains=settings.domain, group=settings.group or "")
            self.discovery = Discovery(
                settings.peers, settings.listen, bound, refresh, place, functools.partial(list_peers, slurm)
            )
        self._conditions = None
        if api and settings.node_conditions:
            self._conditions = ConditionReporter(api, settings, ask_neighbours, changed)
        self.owners_collector = OwnersCollector(
            kubelet_socket(settings, os.environ), settings.sysfs, known_gpus
        )
        self._owners = CollectorLoop("owners", self.owners_collector, settings.collect_interval, changed)
        self._settings = settings
        self._known_gpus = known_gpus
        pods_api = api or api_in_pod(settings, os.environ)
        self._api = pods_api if isinstance(pods_api, KubernetesApi) else None
        self.drain_backend: DrainBackend = SlurmBackend(slurm, self.agents)
        if api and settings.drain == "kubernetes":
            self.drain_backend = KubernetesBackend(api, settings, self.agents)
        self.scheduler = Scheduler(
            Sources(slurm, pods_api, settings.node_name),
            settings.timing(NCCL),
            agents=lambda: len(self.discovery.members),
            changed=changed,
        )

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for part in (self.discovery, self._owners, self._conditions):
                    if part:
                        tasks.create_task(part.run())
                if _may_probe_gpus(self._settings):
                    tasks.create_task(self.scheduler.recheck_while(self._needs_scheduler))
                if is_in_pod(os.environ):
                    tasks.create_task(keep_oom_group_off(self._settings.sysfs / "fs" / "cgroup"))
        finally:
            if self._api:
                await self._api.aclose()

    def agents(self) -> int:
        """Return the size of the cluster, with all of its groups."""
        discovery = self.discovery
        return discovery.agents if isinstance(discovery, KubernetesDiscovery) else len(discovery.members)

    def other_groups(self) -> list[Member]:
        return self.discovery.other_groups if isinstance(self.discovery, KubernetesDiscovery) else []

    @property
    def owners(self) -> OwnersReading | None:
        return self._owners.reading

    def all_owners(self) -> tuple[Owner, ...]:
        """Return the owners that the node shows, and those that only the scheduler knows."""
        return *self._owners_on_node(), *self._owners_only_in_answer()

    def _owners_on_node(self) -> tuple[Owner, ...]:
        return self.owners.owners if self.owners else ()

    def _owners_only_in_answer(self) -> list[Owner]:
        on_node = {each.name for each in self._owners_on_node()}
        return [each for each in self.scheduler.answer.owners if each.name not in on_node]

    def _needs_scheduler(self) -> bool:
        """Whether only a new answer can show that the GPUs are free again."""
        answer = self.scheduler.answer
        # Before Kubernetes 1.34, the kubelet goes on listing a pod that has finished.
        has_pod = any(each.pod and each.name not in answer.finished for each in self._owners_on_node())
        may_have_finished = has_pod and not any(gpu.use.processes for gpu in self._known_gpus().gpus)
        return bool(answer.error or self._owners_only_in_answer() or may_have_finished)

    def statuses(self) -> tuple[CollectorStatus, ...]:
        statuses = (
            self.discovery.status() if isinstance(self.discovery, KubernetesDiscovery) else None,
            self._owners.status() if self.owners_collector.has_source else None,
            self.scheduler.status(),
            self._conditions.status() if self._conditions else None,
        )
        return tuple(filter(None, statuses))

    def report(self, snapshot: Snapshot) -> None:
        if self._conditions:
            self._conditions.note(snapshot)
