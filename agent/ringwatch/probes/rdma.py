"""The `rdma` backend: RDMA writes through verbs. It needs no GPU, so it keeps watch while jobs run."""

from collections.abc import Sequence

from ringwatch import isolation
from ringwatch.config.nccl_variables import job_traffic
from ringwatch.model.backends import RDMA
from ringwatch.model.rdma import Gid
from ringwatch.model.rings import Lane, Obstacle, Skip, Waiver
from ringwatch.probes.addresses import within
from ringwatch.probes.driver import Driver, Launch, port_obstacle, roce_mtu
from ringwatch.probes.memlock import memlock_caveat
from ringwatch.probes.rails import Rail

NO_RELIABLE_CONNECTION = Obstacle(Skip.UNSUPPORTED, "EFA has no reliable-connected queue pairs")


class RdmaDriver(Driver):
    backend = RDMA

    def suits(self, rail: Rail) -> bool:
        return rail.is_rdma and not rail.is_tcp_only

    def lane(self, rail: Rail, waiver: Waiver | None = None) -> Lane:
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
                **port_settings(self, rail),
                "traffic_class": jobs.traffic_class,
                "service_level": jobs.service_level,
                "pkey": jobs.pkey,
                "pkey_index": jobs.pkey_index,
            }
            for rail in rails
        }
        return Launch(argv=isolation.command("rdma"), lanes=lanes)


def probe_gid(rail: Rail) -> Gid | None:
    """The GID that probes on a RoCE rail send from."""
    gids = rail.port.gids if rail.port else ()
    return next((gid for gid in gids if not rail.subnet or within(gid.address, rail.subnet)), None)


def gid_family(rail: Rail) -> str:
    """What a lane's fabric must say of its address. Empty for IPv4, as for InfiniBand."""
    # A port that has lost its address stays on its fabric, where peers can see that it is missing.
    has_lost_address = rail.nic.subnet and not (rail.port and rail.port.roce_v2_gid)
    if not has_lost_address and (gid := probe_gid(rail)):
        return "" if gid.family == "IPv4" else gid.family
    return "IPv6" if ":" in rail.nic.subnet and rail.nic.link_layer == "Ethernet" else ""


def port_settings(driver: Driver, rail: Rail) -> dict[str, object]:
    """What every worker that uses verbs is told of its port."""
    settings: dict[str, object] = {"port_folder": driver.port_folder(rail)}
    if rail.nic.link_layer == "Ethernet":
        gid = probe_gid(rail)
        settings["gid"] = {"address": gid.address, "netdev": gid.netdev} if gid else None
    return settings
