"""Real agents on Soft-RoCE devices that are cabled to Linux routers, with a subnet for each leaf.

    rxe0 - eth0 (10.80.0.1) - sw0 - leaf0 - spine - leaf1 - sw1 - eth1 (10.80.1.2) - rxe1

Soft-RoCE works only in the guest's first network namespace, so all devices are there, and the routers
have namespaces of their own. Each agent's /sys shows one device, as its node's would.
"""

import contextlib

from tests.labs import roce
from tests.labs.cluster import Cluster
from tests.labs.roce_cluster import guest_agents
from tests.labs.support import wait_for

FABRIC = "10.80.0.0/16"
ONLY_ONE_DEVICE = """
device=$(readlink -f /sys/class/infiniband/$0)
mount -t tmpfs none /sys/class/infiniband
ln -s $device /sys/class/infiniband
exec "$@"
"""


class RoutedGuest:
    """`leaves` has the node numbers on each leaf. Node n has rxe<n-1>."""

    def __init__(self, guest, leaves):
        self.guest = guest
        self.leaf_of = {node: leaf for leaf, nodes in enumerate(leaves) for node in nodes}
        script = [_router("spine"), *map(_leaf, range(len(leaves)))]
        guest.run("\n".join([*script, *(self._node(node) for node in sorted(self.leaf_of))]))
        for node in self.leaf_of:
            wait_for(lambda node=node: guest.gid_index(node - 1, self.rail_address(node)), "a GID")

    def subnet(self, leaf):
        return f"10.80.{leaf}.0/24"

    def rail_address(self, node):
        return f"10.80.{self.leaf_of[node]}.{node}"

    def bytes_to_spines(self, leaf):
        return int(self.guest.run(f"ip netns exec leaf{leaf} cat /sys/class/net/uplink/statistics/tx_bytes"))

    def blackhole(self, node):
        """The leaf forwards nothing to or from the port, which stays ACTIVE."""
        self.guest.run(f"ip -n leaf{self.leaf_of[node]} link set sw{node - 1} nomaster")

    def _node(self, node):
        device, leaf = node - 1, self.leaf_of[node]
        # Soft-RoCE looks for a route among those of its own interface.
        return f"""
            ip link add eth{device} up type veth peer name sw{device} netns leaf{leaf}
            ip -n leaf{leaf} link set sw{device} master vlan up
            ip address add {self.rail_address(node)}/24 dev eth{device}
            ip route add {FABRIC} via 10.80.{leaf}.254 dev eth{device} metric {node}
            rdma link add rxe{device} type rxe netdev eth{device}
        """


def _router(name):
    return f"ip netns add {name}; ip netns exec {name} sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'"


def _leaf(leaf):
    name, upper, lower = f"leaf{leaf}", f"10.100.{leaf}.0", f"10.100.{leaf}.1"
    return f"""
        {_router(name)}
        ip -n {name} link add vlan up type bridge
        ip -n {name} address add 10.80.{leaf}.254/24 dev vlan
        ip -n {name} link add uplink up type veth peer name {name} netns spine
        ip -n {name} address add {lower}/31 dev uplink
        ip -n spine link set {name} up
        ip -n spine address add {upper}/31 dev {name}
        ip -n spine route add 10.80.{leaf}.0/24 via {lower}
        ip -n {name} route add {FABRIC} via {upper}
    """


@contextlib.contextmanager
def routed_roce_cluster(folder, leaves):
    """Yields a running cluster. No setting tells the agents of rails, leaves or backends."""
    with roce.boot(folder, devices=0) as guest:
        net = RoutedGuest(guest, leaves)
        wrapper = ["unshare", "--mount", "sh", "-ec", ONLY_ONE_DEVICE]
        own = {number: {"wrapper": [*wrapper, f"rxe{number - 1}"]} for number in net.leaf_of}
        with Cluster(guest_agents(guest, own), net) as cluster:
            yield cluster
