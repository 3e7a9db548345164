"""Real agents on Soft-RoCE ports that have an address only in a pod."""

import pytest

from tests.labs.cluster import Fault
from tests.labs.roce_cluster import roce_cluster

pytestmark = [pytest.mark.lab, pytest.mark.soak, pytest.mark.timeout(900)]

TIMEOUT = 300


def test_rings_pass_on_link_local_gids_and_name_a_blackhole(tmp_path):
    # A card is read without an address too, but the veth that stands for it is not.
    with roce_cluster(tmp_path, nodes=3, addresses=False, include_interfaces="eth*") as cluster:
        cluster.network.add_pod(0, "10.77.0.100")
        cluster.wait_until_healthy(TIMEOUT)
        assert cluster.findings_ever() == set()
        assert ("rxe0", "eth0") in cluster[1].metrics().labels("rdma_port_info", "device", "netdev")
        cluster.network.blackhole(1)
        cluster.wait_for_faults(Fault("node2", "rxe1"), timeout=TIMEOUT)
