"""Five agents in namespaces, on two rails: each fault is named, and nothing else is."""

import pytest

from tests.labs.cluster import Fault, tcp_cluster
from tests.labs.support import wait_for

pytestmark = pytest.mark.lab

EVERYONE = range(1, 6)
# When all nodes check themselves at once, their workers share this machine's few cores.
UNHURRIED = {"interval": "4s", "probe_timeout": "2s"}


def is_named_remembered_and_cleared(cluster, break_something, *expected, cause):
    """Return the findings of the first faulty node."""
    cluster.wait_until_healthy()
    break_something(cluster.network)
    cluster.wait_for_faults(*expected)
    reporter = next(agent for agent in cluster if agent.name == expected[0].node)
    findings = reporter.findings()
    assert reporter.metrics().labels("ring_state", "state", device=expected[0].device) == {("faulty",)}

    reporter.restart()
    assert cluster.faults() == set(expected)

    cluster.network.repair()
    cluster.wait_for_faults()
    cluster.wait_until_healthy()
    assert cluster.findings_ever() == {(fault.node, cause) for fault in expected}
    return findings


@pytest.fixture
def cluster(tmp_path):
    with tcp_cluster(tmp_path, 5, rails=2) as cluster, cluster:
        yield cluster


def test_a_blackhole_with_the_link_up(cluster):
    (finding,) = is_named_remembered_and_cleared(
        cluster, lambda net: net.blackhole(3, rail=1), Fault("node3", "rail1"), cause="link_down"
    )
    assert (finding["severity"], finding["component"], finding["device"]) == ("critical", "ring", "rail1")
    for words in ("node3 failed with node", "passed with node", "in phase connect: "):
        assert words in finding["evidence"]


@pytest.mark.soak  # the simulator has this case too
def test_one_direction(cluster):
    is_named_remembered_and_cleared(
        cluster, lambda net: net.drop_sent_by(2), Fault("node2", "rail0"), cause="link_down"
    )


@pytest.mark.soak
def test_one_pair(cluster):
    path = Fault("node2", "rail0", scope="path", peer="node4")
    is_named_remembered_and_cleared(cluster, lambda net: net.drop_between([2], [4]), path, cause="path_fault")


def test_a_switch_port_with_a_small_mtu(cluster):
    (finding,) = is_named_remembered_and_cleared(
        cluster, lambda net: net.shrink_switch_mtu(4), Fault("node4", "rail0"), cause="link_down"
    )
    assert "MTU" in finding["evidence"]


@pytest.mark.soak
def test_a_port_shaped_to_50_megabits(cluster):
    is_named_remembered_and_cleared(
        cluster, lambda net: net.shape(5, rail=1), Fault("node5", "rail1", kind="slow"), cause="link_slow"
    )


@pytest.mark.soak
def test_two_nodes_at_once(cluster):
    def break_two(net):
        net.blackhole(1)
        net.blackhole(4)

    faults = Fault("node1", "rail0"), Fault("node4", "rail0")
    is_named_remembered_and_cleared(cluster, break_two, *faults, cause="link_down")


@pytest.mark.soak
def test_a_whole_rail(tmp_path):
    faults = [Fault(f"node{number}", "rail1", scope="unresolved") for number in EVERYONE]
    with tcp_cluster(tmp_path, 5, rails=2, **UNHURRIED) as cluster, cluster:
        is_named_remembered_and_cleared(
            cluster,
            lambda net: net.drop_between(EVERYONE, EVERYONE, rail=1),
            *faults,
            cause="unresolved_fault",
        )


@pytest.mark.soak
def test_routed_rails(tmp_path):
    rails = "left=10.80.0.0/16,right=10.81.0.0/16"
    with tcp_cluster(tmp_path, 5, rails=2, routed=True, named_rails=rails) as cluster, cluster:
        is_named_remembered_and_cleared(
            cluster, lambda net: net.blackhole(2, rail=1), Fault("node2", "rail1"), cause="link_down"
        )
        assert cluster[2].metrics().labels("rail_info", "rail", "device") == {
            ("left", "rail0"),
            ("right", "rail1"),
        }


def test_a_cluster_of_two_cannot_tell_which_end(tmp_path):
    faults = [Fault(node, "rail0", scope="unresolved") for node in ("node1", "node2")]
    with tcp_cluster(tmp_path, 2, rails=2) as cluster, cluster:
        is_named_remembered_and_cleared(
            cluster, lambda net: net.blackhole(1), *faults, cause="unresolved_fault"
        )


@pytest.mark.soak
def test_a_cut_leaf_blames_its_domain_and_no_node(tmp_path):
    leaves = {"a": [1, 4], "b": [2, 5], "c": [3, 6]}
    with tcp_cluster(tmp_path, 6, **UNHURRIED) as cluster:
        for leaf, numbers in leaves.items():
            for number in numbers:
                cluster[number].settings["domain"] = f"rail0={leaf}"
        with cluster:
            cluster.wait_until_leaves_are_joined({each: leaf for leaf in leaves for each in leaves[leaf]})
            faults = [Fault(f"node{number}", "rail0", scope="domain") for number in leaves["a"]]
            is_named_remembered_and_cleared(
                cluster,
                lambda net: net.drop_between(leaves["a"], [2, 3, 5, 6]),
                *faults,
                cause="domain_fault",
            )


def test_a_port_that_drops_is_checked_without_waiting_for_a_round_or_a_reading(tmp_path):
    with tcp_cluster(tmp_path, 3, interval="24h", collect_interval="24h") as cluster, cluster:
        cluster.network.pull_cable(2)
        cluster.wait_for_faults(Fault("node2", "rail0"))
        assert "rail0 is down" in cluster[2].findings("link_down")[0]["evidence"]


def test_a_first_install_on_a_rail_that_leads_nowhere_pages_nobody(tmp_path):
    with tcp_cluster(tmp_path, 3, rails=2) as cluster:
        cluster.network.drop_between([1, 2, 3], [1, 2, 3], rail=1)
        with cluster:
            for agent in cluster:
                wait_for(lambda agent=agent: agent.findings("rail_never_passed"), cluster.logs, timeout=90)
                states = agent.metrics().labels("ring_state", "device", "state")
                assert ("rail1", "unknown") in states
            assert cluster.findings_ever() == {(agent.name, "rail_never_passed") for agent in cluster}


def test_rails_whose_names_differ_between_nodes_are_matched_by_subnet(tmp_path):
    with tcp_cluster(tmp_path, 3, rails=2, named_rails=None) as cluster:
        swap = [("rail0", "spare"), ("rail1", "rail0"), ("spare", "rail1")]
        for old, new in swap:
            cluster.network.hosts[2].ip(
                f"link set {old} down", f"link set {old} name {new}", f"link set {new} up"
            )
        with cluster:
            cluster.wait_until_healthy()
            rails = cluster[2].metrics().labels("rail_info", "rail", "device", "matched_by")
            assert rails == {
                ("management", "eth0", "management"),
                ("10.80.0.0/24", "rail1", "subnet"),
                ("10.81.0.0/24", "rail0", "subnet"),
            }
            cluster.network.blackhole(2, rail=0)
            cluster.wait_for_faults(Fault("node2", "rail1"))
