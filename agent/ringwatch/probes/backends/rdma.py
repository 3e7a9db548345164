"""The `rdma` backend: RDMA writes through verbs. It needs no GPU, so it also runs during jobs."""

from collections.abc import Sequence

from ringwatch import isolation
from ringwatch.config.nccl import job_traffic
from ringwatch.model.backends import RDMA
from ringwatch.model.rings import AdmissionOverride, Lane, Obstacle, SkipReason
from ringwatch.probes.backends.base import Backend, Launch, memlock_caveat, port_obstacle, roce_mtu
from ringwatch.topology.rails import Rail, gid_family

NO_RELIABLE_CONNECTION = Obstacle(SkipReason.UNSUPPORTED, "EFA has no reliable-connected queue pairs")


class RdmaBackend(Backend):
    spec = RDMA

    def is_picked_by_auto(self, rail: Rail) -> bool:
        return rail.is_rdma and not rail.is_tcp_only

    def lane(self, rail: Rail, override: AdmissionOverride | None = None) -> Lane:
        is_efa = rail.port is not None and rail.port.driver == "efa"
        return Lane(
            backend=RDMA.name,
            rail=rail.name,
            device=rail.nic.device,
            fabric=f"{rail.fabric} {rail.nic.link_layer} {gid_family(rail)}".strip(),
            obstacle=NO_RELIABLE_CONNECTION if is_efa else port_obstacle(rail),
            mtu=roce_mtu(rail),
            caveat=memlock_caveat(),
        )

    def launch(self, rails: Sequence[Rail]) -> Launch:
        jobs = job_traffic(self.settings)
        lanes = {
            rail.name: {
                "device": rail.nic.device,
                "port": rail.nic.port,
                **self.port_settings(rail),
                "traffic_class": jobs.traffic_class,
                "service_level": jobs.service_level,
                "pkey": jobs.pkey,
                "pkey_index": jobs.pkey_index,
            }
            for rail in rails
        }
        return Launch(argv=isolation.command("rdma"), lanes=lanes)
