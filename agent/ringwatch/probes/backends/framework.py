"""Rings through the jobs' own framework. Its build picks the transport: NCCL, as in `nccl`, or else gloo."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self

from msgspec import Struct
from msgspec.structs import replace

from ringwatch import isolation
from ringwatch.config.settings import Settings
from ringwatch.isolation import Worker
from ringwatch.model.catalogue.ring import NCCL_LIBRARY_MISSING
from ringwatch.model.findings import Cause, Finding
from ringwatch.model.rings import AdmissionOverride, Lane, Obstacle, Report, SkipReason
from ringwatch.probes.admission import GpuAdmission
from ringwatch.probes.backends.base import Backend, Launch, NodeView
from ringwatch.probes.backends.library import FrameworkLibrary
from ringwatch.probes.backends.nccl import NcclBackend
from ringwatch.topology.rails import Rail

GLOO = "gloo"
# A thread for each core would take them from a job, and copy no faster.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
ON_CPU: dict[str, str | None] = {**ONE_THREAD, "CUDA_VISIBLE_DEVICES": "", "GLOO_DEVICE_TRANSPORT": None}
ON_GPU: dict[str, str | None] = {
    **ONE_THREAD,
    "NCCL_COMM_BLOCKING": "1",  # the frameworks take "in progress" for an error
    "CUDA_MODULE_LOADING": "LAZY",
    "CUDA_LAUNCH_BLOCKING": None,  # a call would wait for the GPU, and so for a dead rail
}


class Framework(Struct, frozen=True, kw_only=True):
    """What the agent must know of one framework."""

    name: str  # in messages
    unusable: Cause  # if it does not load
    nccl_fix: str  # if it loads, and its NCCL does not
    store_has_ipv6: bool
    not_inherited: tuple[str, ...]  # prefixes of a job's variables, which the worker must not inherit
    on_cpu: Mapping[str, str | None]  # the worker's variables; None unsets one
    on_gpu: Mapping[str, str | None]


class FrameworkBackend(Backend):
    """A framework's rings. With a GPU build it delegates to an `NcclBackend` that uses the framework's NCCL.

    A subclass sets `spec` and `framework`. Its workers are `NAME_ring.py` and `NAME_library.py`.
    """

    framework: ClassVar[Framework]
    library: FrameworkLibrary

    def __init__(self, settings: Settings, admission: GpuAdmission, library: FrameworkLibrary) -> None:
        super().__init__(settings)
        self.library = library
        self._nccl = NcclBackend(settings, admission, library)
        # Fixed at a probe's admission, since the framework can be replaced while the probe runs.
        self._probe_is_on_gpu = False

    @classmethod
    def create(cls, settings: Settings, admission: GpuAdmission, changed: Callable[[], None]) -> Self:
        return cls(settings, admission, FrameworkLibrary(cls.framework.name, cls.spec, settings, changed))

    def update(self, node: NodeView) -> None:
        super().update(node)
        self._nccl.update(node)

    def lane(self, rail: Rail, override: AdmissionOverride | None = None) -> Lane:
        self.library.wanted.set()
        lane = self._nccl.lane(rail, override) if self.library.found.cuda else self._gloo_lane(rail)
        return replace(
            lane,
            backend=self.spec.name,
            fabric=", ".join(filter(None, [lane.fabric, self.library.description])),
            obstacle=self._obstacle() or lane.obstacle,
        )

    async def admit(self, override: AdmissionOverride | None = None) -> Obstacle | None:
        self._probe_is_on_gpu = self.library.found.cuda
        return self._obstacle() or (await self._nccl.admit(override) if self._probe_is_on_gpu else None)

    def launch(self, rails: Sequence[Rail]) -> Launch:
        (rail,) = rails
        argv = isolation.command(f"{self.spec.name}_ring", python=self.settings.python, site_packages=True)
        own = {"store_address": self.node.address, "on_gpu": self._probe_is_on_gpu}
        framework = self.framework
        dropped = dict.fromkeys(name for name in os.environ if name.startswith(framework.not_inherited))
        if not self._probe_is_on_gpu:
            # The framework was found with `nccl_env`, which may hold its library path.
            pinned = {**dropped, **self.settings.nccl_env, **ON_CPU, **framework.on_cpu}
            pinned["GLOO_SOCKET_IFNAME"] = rail.nic.netdev
            return Launch(argv=argv, lanes={rail.name: own}, pinned=pinned)
        launch = self._nccl.launch(rails)
        lanes = {rail.name: {**launch.lanes[rail.name], **own}}
        pinned = {**dropped, **launch.pinned, **ON_GPU, **framework.on_gpu}
        return replace(launch, argv=argv, lanes=lanes, pinned=pinned)

    async def guard(
        self, launch: Launch, worker: Worker, override: AdmissionOverride | None
    ) -> Obstacle | None:
        return await self._nccl.guard(launch, worker, override) if launch.gpu_uuid else None

    def review(self, rail: Rail, report: Report, log: str) -> Report | Obstacle:
        if self._probe_is_on_gpu:
            return self._nccl.review(rail, report, log)
        return replace(report, transport=GLOO)

    def findings(self) -> list[Finding]:
        found, python = self.library.found, self.settings.python or sys.executable
        if not (error := self.library.error):
            return []
        if found.cuda:
            evidence = f"{self.framework.name} {found.release} in {python}: {error}"
            return [NCCL_LIBRARY_MISSING.found(evidence, fix=self.framework.nccl_fix)]
        return [self.framework.unusable.found(f"{python}: {error}")]

    def _obstacle(self) -> Obstacle | None:
        name = self.framework.name
        if not self.library.description:
            return Obstacle(SkipReason.NO_LIBRARY, self.library.error or f"{name} has not been loaded yet")
        if ":" in self.node.address and not self.framework.store_has_ipv6:
            return Obstacle(
                SkipReason.UNSUPPORTED, f"{name}'s store needs IPv4, and peers reach this agent by IPv6"
            )
        return None

    def _gloo_lane(self, rail: Rail) -> Lane:
        name = self.framework.name
        lane = replace(self.socket_lane(rail), device=rail.nic.device)
        if self.library.description:
            caveat = f"this {name} is a CPU build, so the ring ran over gloo and TCP, without NCCL or RDMA"
            lane = replace(lane, caveat=caveat)
        if len(rail.nic.netdev) == 1:  # gloo would test the host name's interface instead
            why = Obstacle(SkipReason.UNSUPPORTED, f"{name} ignores an interface whose name is one letter")
            return replace(lane, obstacle=why)
        return lane
