"""The `nccl` backend: one worker for each lane, pinned to the port and to the nearest GPU.

This module also sets the worker's environment, and reads from NCCL's log which path the bytes took.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

from msgspec.structs import replace

from ringwatch import isolation
from ringwatch.collectors.pci import pci_path_of
from ringwatch.config.settings import Settings
from ringwatch.isolation import Worker
from ringwatch.model.backends import NCCL
from ringwatch.model.catalogue import ring as causes
from ringwatch.model.findings import Finding
from ringwatch.model.gpu import Gpu
from ringwatch.model.rings import AdmissionOverride, End, Lane, Obstacle, Report, SkipReason
from ringwatch.probes.admission import GpuAdmission
from ringwatch.probes.backends.base import (
    Backend,
    Launch,
    NodeView,
    interface_obstacle,
    memlock_caveat,
    port_obstacle,
    roce_mtu,
)
from ringwatch.probes.backends.library import NcclLibrary
from ringwatch.topology.rails import Rail, gid_family, management_interface

# The probe's environment. /etc/nccl.conf fills in whatever is unset, so everything that matters is set.
# A site may replace these through `nccl_env`.
DEFAULTS = {
    # Plugins have their own settings and messages. A fabric that needs one names it in `nccl_env`.
    "NCCL_NET_PLUGIN": "none",
    "NCCL_TUNER_PLUGIN": "none",
    "NCCL_PROFILER_PLUGIN": "none",
    # Report a dead path in about 2 s, and a refused connection in 1.5 s, not in 30 and 60.
    "NCCL_IB_TIMEOUT": "16",
    "NCCL_IB_RETRY_CNT": "7",
    "NCCL_SOCKET_RETRY_CNT": "5",
    "NCCL_IB_MQP_RETRY_CNT": "5",
}

# These describe a job's communicator, or write to a job's files.
UNSET = dict.fromkeys(["NCCL_COMM_ID", "NCCL_GRAPH_FILE", "NCCL_GRAPH_DUMP_FILE", "NCCL_TOPO_DUMP_FILE"])
# A site cannot replace these.
FIXED: dict[str, str | None] = {
    # Leave the bytes no way round the port under test.
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_PXN_DISABLE": "1",
    "NCCL_IB_MERGE_NICS": "0",
    # One small, predictable data path. The sizes must be equal on all ranks.
    "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "Simple",
    "NCCL_P2P_LL_THRESHOLD": "0",
    "NCCL_MIN_NCHANNELS": "1",
    "NCCL_MAX_NCHANNELS": "1",
    "NCCL_BUFFSIZE": "1048576",
    "NCCL_LL128_BUFFSIZE": "76800",
    "NCCL_LL_BUFFSIZE": "65536",
    "NCCL_COMM_BLOCKING": "0",  # the variable overrides the worker's config structure
    "NCCL_RAS_ENABLE": "0",  # would compete with jobs for localhost:28028
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV,BOOTSTRAP",
    **UNSET,
    "NCCL_NET_FORCE_MERGE": None,  # describes a job's communicator too
}


def probe_environment(
    rail: Rail, *, gpu_uuid: str, host_id: str, management: str | None, site: Mapping[str, str]
) -> dict[str, str | None]:
    pinned = {"CUDA_VISIBLE_DEVICES": gpu_uuid, "NCCL_HOSTID": host_id, **FIXED}
    if not rail.is_rdma:
        return {
            **DEFAULTS,
            **site,
            **pinned,
            "NCCL_NET": "Socket",
            "NCCL_SOCKET_IFNAME": f"={rail.nic.netdev}",
        }
    # Without NCCL_NET a ring on a broken port would pass over TCP. Bootstrapping on the management
    # network makes a dead rail fail as a hop, not as the setup.
    route = {"NCCL_NET": "IB"} | ({"NCCL_SOCKET_IFNAME": f"={management}"} if management else {})
    port = {"NCCL_IB_HCA": f"={rail.nic.device}:{rail.nic.port}", "NCCL_IB_DISABLE": "0"}
    return {**DEFAULTS, **route, **site, **pinned, **port}


CHANNEL = re.compile(r"NCCL INFO Channel \d+/\d+ : .*? via (\S.*)")
NETWORK = re.compile(r"NCCL INFO Using network (.+)")
IB_DEVICES = re.compile(r"NCCL INFO NET/IB ?: Using(.*?); OOB")
NO_VERBS = re.compile(r"NET/IB ?: (No device found|Unable to open device.*)|Failed to open libibverbs.*")
WARNING = re.compile(r"NCCL WARN (?!Could not find real path)(.*\S)")
# Recent releases warn of a failed completion twice, and only the second line has its status.
COMPLETION = re.compile(r"NCCL WARN (NET/IB ?: Got completion .*\S)")
SEARCHED_CHARACTERS = 32_768  # this runs on the event loop
LOG_TAIL_CHARACTERS = 2000


class NcclLog(NamedTuple):
    """What NCCL's log says about a probe.

    A passed ring proves nothing unless the log shows the right path.
    """

    network: str  # IB, Socket or a plugin's name
    ib_ports: tuple[str, ...]  # as DEVICE:PORT
    channels: tuple[str, ...]  # such as NET/IB/0/GDRDMA/Shared
    no_verbs: str  # NCCL's words, if it could not use verbs
    error: str  # the first one, since later ones follow from it; `explained` adds its likely cause

    @property
    def gpudirect(self) -> bool | None:
        """Whether every channel used GPUDirect. "GPU Direct RDMA Enabled" only says that the NIC could."""
        return all("/GDRDMA" in channel for channel in self.channels) if self.channels else None

    def doubt(self, port: str | None) -> str | None:
        """Return why the log does not prove that the bytes crossed the network through `port`, or None."""
        if not self.network or not self.channels:
            return "NCCL's log does not say which transport it used"
        off_network = (each for each in self.channels if not each.startswith(f"NET/{self.network}/"))
        if bypass := next(off_network, None):
            return f"NCCL sent the bytes via {bypass}"
        if self.network == "IB" and self.ib_ports != (port,):
            return f"NCCL used {', '.join(self.ib_ports) or 'no port'}, not {port} alone"
        return None


def parse_log(log: str) -> NcclLog:
    def first(pattern: re.Pattern[str], group: int = 1) -> str:
        match = pattern.search(log)
        return match[group].strip() if match else ""

    # A card with a direct path to the GPU is listed a second time, as NAME_dma.
    ports = re.findall(r"\[\d+\](\S+?)(?:_dma)?(:\d+)/", first(IB_DEVICES))
    return NcclLog(
        network=first(NETWORK),
        ib_ports=tuple(dict.fromkeys(map("".join, ports))),
        channels=tuple(CHANNEL.findall(log)),
        no_verbs=first(NO_VERBS, group=0),
        error=explained(first(COMPLETION) or first(WARNING), log),
    )


def explained(error: str, log: str = "") -> str:
    """Append the likely cause to a probe's error, if the signatures of `diagnose` know one."""
    if not error:
        return ""
    from ringwatch.diagnose.ranking import root_cause  # noqa: PLC0415 - a healthy node never loads it

    finding = root_cause(f"{error}\n{log[-SEARCHED_CHARACTERS:]}")
    return f"{error} [likely cause: {finding.cause}]" if finding else error


class NcclBackend(Backend):
    """NCCL rings. Each needs idle GPUs, so the backend asks `GpuAdmission` before and during a probe."""

    spec = NCCL
    library: NcclLibrary

    def __init__(self, settings: Settings, admission: GpuAdmission, library: NcclLibrary) -> None:
        super().__init__(settings)
        self._admission = admission
        self.library = library
        self._gpus: tuple[Gpu, ...] = ()  # the last that were seen, so that lanes outlast a hung NVML
        # NCCL assumes that ranks with equal IDs share a host, and would then bypass the network.
        self._host_id = f"{settings.node}-{secrets.token_hex(4)}"

    @classmethod
    def create(cls, settings: Settings, admission: GpuAdmission, changed: Callable[[], None]) -> Self:
        return cls(settings, admission, NcclLibrary.create(settings, changed))

    @property
    def nccl_version(self) -> str:
        return self.library.version

    def update(self, node: NodeView) -> None:
        super().update(node)
        self._gpus = node.readings.gpus or self._gpus
        self._admission.observe(node.readings.gpu)

    def is_picked_by_auto(self, rail: Rail) -> bool:
        return bool(self._gpus) and not (rail.is_tcp_only or (rail.optional and rail.without_rdma))

    def lane(self, rail: Rail, override: AdmissionOverride | None = None) -> Lane:
        self.library.wanted.set()
        network = f"{rail.nic.link_layer} {gid_family(rail)}".strip() if rail.is_rdma else "sockets"
        return Lane(
            backend=NCCL.name,
            rail=rail.name,
            device=rail.nic.device,
            fabric=f"{rail.fabric} {network}, NCCL {self.library.version}".strip(),
            obstacle=self._obstacle(rail, override),
            mtu=roce_mtu(rail),
            caveat=memlock_caveat() if rail.is_rdma else "",
        )

    def launch(self, rails: Sequence[Rail]) -> Launch:
        (rail,) = rails
        gpu_uuid = self._nearest_gpu(rail).uuid
        management = management_interface(self.node.readings, self.node.address)
        return Launch(
            argv=isolation.command("nccl", python=self.settings.python, site_packages=True),
            lanes={rail.name: self.port_settings(rail) if rail.is_rdma else self.socket_settings(rail)},
            gpu_uuid=gpu_uuid,
            pinned=probe_environment(
                rail,
                gpu_uuid=gpu_uuid,
                host_id=self._host_id,
                management=management.name if management else None,
                site=self._site_variables(),
            ),
        )

    def review(self, rail: Rail, report: Report, log: str) -> Report | Obstacle:
        seen = parse_log(log)
        if rail.is_rdma and (seen.network == "Socket" or (seen.no_verbs and not seen.network)):
            words = seen.no_verbs or "Using network Socket"
            return Obstacle(
                SkipReason.SOCKET_FALLBACK, f"NCCL did not use {rail.nic.device}; its log says: {words}"
            )
        report = replace(
            report, transport=seen.network, gpudirect=seen.gpudirect, log_tail=log[-LOG_TAIL_CHARACTERS:]
        )
        if not report.sent.error and not report.received.error:
            doubt = seen.doubt(f"{rail.nic.device}:{rail.nic.port}")
            return Obstacle(SkipReason.UNPROVEN, doubt) if doubt else report

        def with_log_error(end: End) -> End:
            return replace(end, error=": ".join(filter(None, [end.error, seen.error])))

        return replace(report, sent=with_log_error(report.sent), received=with_log_error(report.received))

    def findings(self) -> list[Finding]:
        missing = self.library.error and self._gpus
        return [causes.NCCL_LIBRARY_MISSING.found(self.library.error)] if missing else []

    async def admit(self, override: AdmissionOverride | None = None) -> Obstacle | None:
        return await self._admission.admit(override)

    async def guard(self, launch: Launch, worker: Worker, override: AdmissionOverride | None) -> Obstacle:
        return await self._admission.watch([launch.gpu_uuid], worker.pid, override)

    def _obstacle(self, rail: Rail, override: AdmissionOverride | None) -> Obstacle | None:
        if not self._gpus:
            return Obstacle(SkipReason.NO_GPU, "NVML shows no GPU on this node")
        if not self.library.version:
            return Obstacle(SkipReason.NO_LIBRARY, self.library.error or "NCCL has not been loaded yet")
        if rail.port and rail.port.driver == "efa" and "NCCL_NET" not in self.settings.nccl_env:
            return Obstacle(SkipReason.UNSUPPORTED, "EFA needs NCCL_NET and NCCL_NET_PLUGIN in nccl_env")
        card = port_obstacle(rail) if rail.is_rdma else interface_obstacle(rail, self.node.address)
        return self._admission.obstacle(override) or card

    def _site_variables(self) -> dict[str, str]:
        settings = self.settings
        from_settings = {"NCCL_IB_TC": settings.traffic_class, "NCCL_IB_SL": settings.service_level}
        return settings.nccl_env | {
            name: str(value) for name, value in from_settings.items() if value is not None
        }

    def _nearest_gpu(self, rail: Rail) -> Gpu:
        card = pci_path_of(self.settings.sysfs, rail.nic.pci_address)

        def closeness(gpu: Gpu) -> tuple[int, bool]:
            place = pci_path_of(self.settings.sysfs, gpu.pci_address)
            shared_bridges = len(set(card.path) & set(place.path))
            return shared_bridges, card.numa_node == place.numa_node

        best = max(map(closeness, self._gpus))
        nearest = [gpu for gpu in self._gpus if closeness(gpu) == best]
        # Where the bus shows no nearest GPU, as in a virtual machine, the rails take the GPUs in turn.
        names = [each.name for each in self.node.rails]
        return nearest[names.index(rail.name) % len(nearest) if rail.name in names else 0]
