"""Agents on Soft-RoCE, behind routers with a subnet for each leaf. No setting names a rail or a backend."""

import pytest

from tests.labs.cluster import Fault
from tests.labs.roce_leaf_spine import routed_roce_cluster

pytestmark = [pytest.mark.lab, pytest.mark.soak, pytest.mark.timeout(1200)]

LEAVES = [[1, 3], [2, 4]]
PAYLOAD = 2**20
TIMEOUT = 300


def test_rings_cross_the_spine_and_a_cut_cable_is_named(tmp_path):
    with routed_roce_cluster(tmp_path, LEAVES) as cluster:
        net = cluster.network
        for number, leaf in net.leaf_of.items():
            rails = {(f"rxe{number - 1}", "position", net.subnet(leaf))}
            cluster[number].wait_for(
                lambda m, rails=rails: m.labels("rail_info", "device", "matched_by", "domain") == rails,
                "its leaf",
                TIMEOUT,
            )
        cluster.wait_until_healthy(TIMEOUT)
        cluster.wait_for_rounds(2, timeout=TIMEOUT)
        ((backend, _),) = {
            lane for agent in cluster for lane in agent.metrics().labels("ring_state", "backend", "rail")
        }
        assert backend == "rdma"
        assert all(net.bytes_to_spines(leaf) > PAYLOAD for leaf in range(len(LEAVES)))
        assert cluster.findings_ever() == set()

        net.blackhole(3)
        cluster.wait_for_faults(Fault("node3", "rxe2"), timeout=TIMEOUT)
        assert cluster[3].metrics().value("rdma_port_up", device="rxe2") == 1
        assert cluster.findings_ever() == {("node3", "link_down")}
