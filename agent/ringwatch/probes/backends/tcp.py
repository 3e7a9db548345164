"""The `tcp` backend: plain sockets on the rail's interface."""

from collections.abc import Sequence

from ringwatch import isolation
from ringwatch.model.backends import TCP
from ringwatch.model.rings import AdmissionOverride, Lane
from ringwatch.probes.backends.base import Backend, Launch
from ringwatch.topology.rails import Rail

# Under the GIL, a heap for each of the worker's threads would only add page faults.
PINNED = {"MALLOC_ARENA_MAX": "1"}


class TcpBackend(Backend):
    spec = TCP

    def is_picked_by_auto(self, rail: Rail) -> bool:
        if rail.is_tcp_only:
            return True
        if rail.is_rdma:
            return rail.without_rdma and rail.nic.link_layer == "Ethernet" and bool(rail.nic.subnet)
        # Until the RDMA collector has answered, any interface could have a port behind it.
        return bool(rail.nic.netdev) and self.node.readings.rdma is not None

    def lane(self, rail: Rail, override: AdmissionOverride | None = None) -> Lane:
        return self.socket_lane(rail)

    def launch(self, rails: Sequence[Rail]) -> Launch:
        folder = f"{self.settings.sysfs}/class/net"
        lanes = {
            rail.name: {**self.socket_settings(rail), "speed_file": f"{folder}/{rail.nic.netdev}/speed"}
            for rail in rails
        }
        return Launch(argv=isolation.command("tcp"), lanes=lanes, pinned=PINNED)
