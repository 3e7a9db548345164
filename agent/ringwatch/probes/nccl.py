"""The `nccl` backend: one worker for each lane, pinned to the port and to the GPU nearest to it."""

import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from ringwatch import isolation
from ringwatch.config.settings import Settings
from ringwatch.isolation import Worker
from ringwatch.model.backends import NCCL
from ringwatch.model.catalogue import ring as causes
from ringwatch.model.findings import Finding
from ringwatch.model.gpu import Gpu, GpuReading
from ringwatch.model.rings import End, Lane, Obstacle, Report, Skip, Waiver
from ringwatch.probes import nccl_log
from ringwatch.probes.admission import GpuAdmission
from ringwatch.probes.driver import Driver, Launch, Node, interface_obstacle, port_obstacle, roce_mtu
from ringwatch.probes.memlock import memlock_caveat
from ringwatch.probes.nccl_environment import probe_environment
from ringwatch.probes.nccl_library import NcclLibrary
from ringwatch.probes.rails import Rail, management_interface
from ringwatch.probes.rdma import gid_family, port_settings
from ringwatch.sensors.pci_place import place_of

LOG_TAIL_CHARACTERS = 2000


class NcclDriver(Driver):
    backend = NCCL

    def __init__(self, settings: Settings, admission: GpuAdmission, library: NcclLibrary) -> None:
        super().__init__(settings)
        self._admission = admission
        self._library = library
        self._gpus: tuple[Gpu, ...] = ()  # the last that were seen, so that lanes outlast a hung NVML
        # NCCL takes equal IDs for one host, and would then keep the bytes off the network.
        self._host_id = f"{settings.node}-{secrets.token_hex(4)}"

    def update(self, node: Node) -> None:
        super().update(node)
        self._gpus = (node.readings.gpu or GpuReading()).gpus or self._gpus
        self._admission.observe(node.readings.gpu)

    def suits(self, rail: Rail) -> bool:
        return bool(self._gpus) and not (rail.is_tcp_only or (rail.optional and rail.without_rdma))

    def lane(self, rail: Rail, waiver: Waiver | None = None) -> Lane:
        self._library.wanted.set()
        network = f"{rail.nic.link_layer} {gid_family(rail)}".strip() if rail.is_rdma else "sockets"
        return Lane(
            backend=NCCL.name,
            rail=rail.name,
            device=rail.nic.device,
            fabric=f"{rail.fabric} {network}, NCCL {self._library.version}".strip(),
            obstacle=self._obstacle(rail, waiver),
            mtu=roce_mtu(rail),
            caveat=memlock_caveat() if rail.is_rdma else "",
        )

    def launch(self, rails: Sequence[Rail]) -> Launch:
        (rail,) = rails
        gpu_uuid = self._nearest_gpu(rail).uuid
        management = management_interface(self.node.readings, self.node.address)
        return Launch(
            argv=isolation.command("nccl", python=self.settings.python, site_packages=True),
            lanes={rail.name: self._card_settings(rail)},
            gpu_uuid=gpu_uuid,
            pinned=probe_environment(
                rail,
                gpu_uuid=gpu_uuid,
                host_id=self._host_id,
                management=management.name if management else None,
                site=self._site_variables(rail),
            ),
        )

    def review(self, rail: Rail, report: Report, log: str) -> Report | Obstacle:
        seen = nccl_log.parse(log)
        if rail.is_rdma and (seen.network == "Socket" or (seen.no_verbs and not seen.network)):
            words = seen.no_verbs or "Using network Socket"
            return Obstacle(
                Skip.SOCKET_FALLBACK, f"NCCL did not use {rail.nic.device}; its log says: {words}"
            )
        report = replace(
            report, transport=seen.network, gpudirect=seen.gpudirect, log_tail=log[-LOG_TAIL_CHARACTERS:]
        )
        if not report.sent.error and not report.received.error:
            doubt = seen.doubt(f"{rail.nic.device}:{rail.nic.port}")
            return Obstacle(Skip.UNPROVEN, doubt) if doubt else report

        def explained(end: End) -> End:
            return replace(end, error=": ".join(filter(None, [end.error, seen.error])))

        return replace(report, sent=explained(report.sent), received=explained(report.received))

    def findings(self) -> list[Finding]:
        missing = self._library.error and self._gpus
        return [causes.NCCL_LIBRARY_MISSING.found(self._library.error)] if missing else []

    async def admit(self, waiver: Waiver | None = None) -> Obstacle | None:
        return await self._admission.admit(waiver)

    async def guard(self, launch: Launch, worker: Worker, waiver: Waiver | None) -> Obstacle:
        return await self._admission.watch(launch.gpu_uuid, worker.pid, waiver)

    def _obstacle(self, rail: Rail, waiver: Waiver | None) -> Obstacle | None:
        if not self._gpus:
            return Obstacle(Skip.NO_GPU, "NVML shows no GPU on this node")
        if not self._library.version:
            return Obstacle(Skip.NO_LIBRARY, self._library.error or "NCCL has not been loaded yet")
        if rail.port and rail.port.driver == "efa" and "NCCL_NET" not in self.settings.nccl_env:
            return Obstacle(Skip.UNSUPPORTED, "EFA needs NCCL_NET and NCCL_NET_PLUGIN in nccl_env")
        card = port_obstacle(rail) if rail.is_rdma else interface_obstacle(rail, self.node.address)
        return self._admission.obstacle(waiver) or card

    def _site_variables(self, rail: Rail) -> dict[str, str]:
        settings = self.settings
        from_settings = {
            "NCCL_IB_TC": settings.traffic_class,
            "NCCL_IB_SL": settings.service_level,
        }
        return settings.nccl_env | {
            name: str(value) for name, value in from_settings.items() if value is not None
        }

    def _card_settings(self, rail: Rail) -> dict[str, object]:
        if rail.is_rdma:
            return port_settings(self, rail)
        return {"interface": rail.nic.netdev, "address": rail.address(self.node.address)}

    def _nearest_gpu(self, rail: Rail) -> Gpu:
        card = place_of(self.settings.sysfs, rail.nic.pci_address)

        def closeness(gpu: Gpu) -> tuple[int, bool]:
            place = place_of(self.settings.sysfs, gpu.pci_address)
            shared_bridges = len(set(card.path) & set(place.path))
            return shared_bridges, card.numa_node == place.numa_node

        best = max(map(closeness, self._gpus))
        nearest = [gpu for gpu in self._gpus if closeness(gpu) == best]
        # Where the bus does not tell GPUs apart, as in a virtual machine, the rails take them in turn.
        names = [each.name for each in self.node.rails]
        return nearest[names.index(rail.name) % len(nearest) if rail.name in names else 0]
