"""Agents on NVIDIA's libnccl, on a leaf-spine with a subnet for each leaf. No setting names a rail."""

import pytest

from tests.labs.cluster import Fault, nccl_cluster

pytestmark = [pytest.mark.lab, pytest.mark.soak, pytest.mark.timeout(900)]

LEAVES = [[1, 3], [2, 4]]
PAYLOAD = 4 * 2**20
TIMEOUT = 420


def test_rings_cross_the_spines_and_a_cut_cable_is_named(tmp_path):
    with nccl_cluster(tmp_path, 4, leaves=LEAVES, interval="10s", probe_timeout="5s") as cluster, cluster:
        net = cluster.network
        for number, leaf in net.leaf_of.items():
            rails = {("roce-15b3:1021-0", "mlx5_0", net.subnet(leaf))}
            cluster[number].wait_for(
                lambda m, rails=rails: m.labels("rail_info", "rail", "device", "domain") == rails,
                "the same rail name, and its leaf",
            )
        cluster.wait_until_healthy(TIMEOUT)
        cluster.wait_for_rounds(2)
        assert all(
            agent.metrics().labels("ring_transport_info", "transport") == {("IB",)} for agent in cluster
        )
        assert all(net.bytes_to_spines(leaf) > PAYLOAD for leaf in range(len(LEAVES)))
        assert cluster.findings_ever() == set()

        net.blackhole(3)
        cluster.wait_for_faults(Fault("node3", "mlx5_0"), timeout=TIMEOUT)
        assert "IBV_WC_RETRY_EXC_ERR(12)" in cluster[3].findings("link_down")[0]["evidence"]
        assert cluster.findings_ever() == {("node3", "link_down")}
