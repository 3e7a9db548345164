"""The `paddle` backend. Paddle's build picks the transport: NCCL, pinned as `nccl` pins it, or else gloo."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Self

from msgspec.structs import replace

from ringwatch import isolation
from ringwatch.config.settings import Settings
from ringwatch.isolation import Worker
from ringwatch.model.backends import PADDLE
from ringwatch.model.catalogue.ring import NCCL_LIBRARY_MISSING, PADDLE_UNUSABLE
from ringwatch.model.findings import Finding
from ringwatch.model.rings import AdmissionOverride, Lane, Obstacle, Report, SkipReason
from ringwatch.probes.admission import GpuAdmission
from ringwatch.probes.backends.base import Backend, Launch, NodeView
from ringwatch.probes.backends.library import PaddleLibrary
from ringwatch.probes.backends.nccl import NcclBackend
from ringwatch.topology.rails import Rail

GLOO = "gloo"
ON_GLOO = "this Paddle is a CPU build, so the ring ran over gloo and TCP, without NCCL or RDMA"
FIX_NCCL = (
    "Paddle opens the unversioned `libnccl.so`: link it to `libnccl.so.2`, and put that directory on "
    "`LD_LIBRARY_PATH`, for the agent and for the jobs."
)
# A launcher sets these for a job's ranks. An agent that was started in such a shell must not pass them on.
LAUNCHERS_VARIABLES = ("PADDLE_", "MASTER_ADDR", "MASTER_PORT")
ON_GPU: dict[str, str | None] = {
    "PADDLE_DISTRI_BACKEND": "nccl",
    "FLAGS_selected_gpus": "0",
    "NCCL_COMM_BLOCKING": "1",  # Paddle takes "in progress" for an error
    # The other strategies take most of the GPU's memory at once.
    "FLAGS_allocator_strategy": "auto_growth",
    "FLAGS_auto_growth_chunk_size_in_mb": None,
    "CUDA_MODULE_LOADING": "LAZY",
    # Each makes a call wait for the GPU, and a dead rail would then fail as the setup.
    "FLAGS_benchmark": None,
    "FLAGS_benchmark_nccl": None,
    "FLAGS_nccl_blocking_wait": None,
    "FLAGS_enable_async_trace": None,
    "FLAGS_enable_nccl_dynamic_check": None,
    "FLAGS_eager_communication_connection": None,
}


class PaddleBackend(Backend):
    """Paddle rings. With a GPU build it delegates to an `NcclBackend` that uses Paddle's own NCCL."""

    spec = PADDLE
    library: PaddleLibrary

    def __init__(self, settings: Settings, admission: GpuAdmission, library: PaddleLibrary) -> None:
        super().__init__(settings)
        self.library = library
        self._nccl = NcclBackend(settings, admission, library)
        # Fixed at a probe's admission, since Paddle can be replaced while the probe runs.
        self._probe_is_on_gpu = False

    @classmethod
    def create(cls, settings: Settings, admission: GpuAdmission, changed: Callable[[], None]) -> Self:
        return cls(settings, admission, PaddleLibrary(settings, changed))

    def update(self, node: NodeView) -> None:
        super().update(node)
        self._nccl.update(node)

    def suits(self, rail: Rail) -> bool:
        return False

    def lane(self, rail: Rail, override: AdmissionOverride | None = None) -> Lane:
        self.library.wanted.set()
        lane = self._nccl.lane(rail, override) if self.library.found.cuda else self._gloo_lane(rail)
        return replace(
            lane,
            backend=PADDLE.name,
            fabric=", ".join(filter(None, [lane.fabric, self.library.description])),
            obstacle=self._obstacle() or lane.obstacle,
        )

    async def admit(self, override: AdmissionOverride | None = None) -> Obstacle | None:
        self._probe_is_on_gpu = self.library.found.cuda
        return self._obstacle() or (await self._nccl.admit(override) if self._probe_is_on_gpu else None)

    def launch(self, rails: Sequence[Rail]) -> Launch:
        (rail,) = rails
        argv = isolation.command("paddle_ring", python=self.settings.python, site_packages=True)
        store = {"store_address": self.node.address}
        inherited = dict.fromkeys(name for name in os.environ if name.startswith(LAUNCHERS_VARIABLES))
        if not self._probe_is_on_gpu:
            gloo = {"PADDLE_DISTRI_BACKEND": GLOO, "GLOO_SOCKET_IFNAME": rail.nic.netdev}
            pinned = {**inherited, **gloo, "CUDA_VISIBLE_DEVICES": ""}
            return Launch(argv=argv, lanes={rail.name: store}, pinned=pinned)
        launch = self._nccl.launch(rails)
        lanes = {rail.name: {**launch.lanes[rail.name], **store}}
        return replace(launch, argv=argv, lanes=lanes, pinned={**inherited, **launch.pinned, **ON_GPU})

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
            return [NCCL_LIBRARY_MISSING.found(f"Paddle {found.paddle} in {python}: {error}", fix=FIX_NCCL)]
        return [PADDLE_UNUSABLE.found(f"{python}: {error}")]

    def _obstacle(self) -> Obstacle | None:
        if not self.library.description:
            return Obstacle(SkipReason.NO_LIBRARY, self.library.error or "Paddle has not been loaded yet")
        if ":" in self.node.address:
            return Obstacle(
                SkipReason.UNSUPPORTED, "Paddle's store needs IPv4, and peers reach this agent by IPv6"
            )
        return None

    def _gloo_lane(self, rail: Rail) -> Lane:
        caveat = ON_GLOO if self.library.description else ""
        lane = replace(self.socket_lane(rail), device=rail.nic.device, caveat=caveat)
        if len(rail.nic.netdev) == 1:  # gloo would use the host name's interface instead, and pass on that
            why = Obstacle(SkipReason.UNSUPPORTED, "Paddle ignores an interface whose name is one letter")
            return replace(lane, obstacle=why)
        return lane
