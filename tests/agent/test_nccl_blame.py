"""Four agents on NVIDIA's libnccl, where one bad member fails the whole ring."""

import pytest

from tests.labs.cluster import PORT, Fault, nccl_cluster

pytestmark = [pytest.mark.lab, pytest.mark.timeout(600)]

TIMEOUT = 420  # a verdict takes twice as long beside another lab


@pytest.fixture
def cluster(tmp_path):
    with nccl_cluster(tmp_path, 4, interval="10s", probe_timeout="5s") as cluster, cluster:
        cluster.wait_until_healthy()
        yield cluster


def named(cluster, kind, cause):
    """Return the evidence against node 3, which must be the only one blamed."""
    cluster.wait_for_faults(Fault("node3", "mlx5_0", kind), timeout=TIMEOUT)
    assert cluster.findings_ever() == {("node3", cause)}
    return cluster[3].findings(cause)[0]["evidence"]


def test_a_blackhole_is_named_in_nccls_own_words(cluster):
    cluster.network.blackhole(3)
    assert "IBV_WC_RETRY_EXC_ERR(12)" in named(cluster, "down", "link_down")


@pytest.mark.soak  # monitoring/test_paging.py sees NCCL's fault clear too
def test_a_blackhole_clears_after_the_repair(cluster):
    cluster.network.blackhole(3)
    named(cluster, "down", "link_down")
    cluster.network.repair()
    cluster.wait_for_faults(timeout=TIMEOUT)


@pytest.mark.soak  # monitoring/test_paging.py pulls a cable too
def test_a_port_that_is_down(cluster):
    cluster[3].hardware.sysfs.set_port_state("mlx5_0", up=False)
    cluster.network.pull_cable(3)
    cluster.wait_for_faults(Fault("node3", "mlx5_0"), timeout=TIMEOUT)
    assert "mlx5_0 port 1 is DOWN" in cluster[3].findings("link_down")[0]["evidence"]
    # Drift sees it too, once the node has met enough of its peers.
    raised = cluster.findings_ever() - {("node3", "rail_differs")}
    assert raised == {("node3", "link_down"), ("node3", "ib_port_down")}


@pytest.mark.soak  # healthy hops must be five times as fast, which takes the whole machine
def test_a_slow_port(cluster):
    cluster.network.shape(3)
    assert "node3 -> node" in named(cluster, "slow", "link_slow")


@pytest.mark.soak
def test_flipped_bytes(cluster):
    cluster[3].hardware.nccl.corrupt_sends(True)
    assert "is wrong" in named(cluster, "corrupt", "link_corrupt")


@pytest.mark.soak
@pytest.mark.alone  # beside other work, workers that spin at a closed port are starved and give no verdict
def test_blocked_bootstrap_ports_are_a_setup_fault_not_a_dead_link(cluster):
    cluster.network.firewall(3, allowed_port=PORT)
    assert "in phase setup" in named(cluster, "setup", "ring_setup_failed")
