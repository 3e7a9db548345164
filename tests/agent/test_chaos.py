"""Storms of kills, freezes, partitions, restarts and link faults, each followed by a calm spell."""

import pytest

from tests.labs.agent import TOKEN, ringwatch
from tests.labs.chaos import Chaos
from tests.labs.cluster import tcp_cluster
from tests.labs.footprint import Footprint, processes_of
from tests.labs.support import wait_for

pytestmark = pytest.mark.lab

NODES, RAILS = 5, 2
LONG = [pytest.mark.soak, pytest.mark.timeout(3600)]
FLAPPING_DROPS = 3
CALM_TIMEOUT = 240  # a fault that keeps coming back takes 32 retests to clear


def footprints_of(cluster):
    """Taken over two rounds, so that each agent is also seen between probes."""
    footprints = [Footprint(cluster[number], host) for number, host in cluster.network.hosts.items()]
    goal = cluster[1].probes("ok") + 2 * RAILS

    def has_seen_enough():
        for footprint in footprints:
            footprint.look_again()
        return cluster[1].probes("ok") >= goal

    wait_for(has_seen_enough, cluster.logs, timeout=90, pause=0.02)
    return footprints


def clear_flapping(cluster, pulls):
    """A cable that was pulled often enough is rightly remembered for an hour."""
    for agent in cluster:
        for device in (finding["device"] for finding in agent.findings("port_flapping")):
            assert pulls[agent.name, device] >= FLAPPING_DROPS
            ringwatch("clear", "port_flapping", device, "--agent", agent.address, RINGWATCH_TOKEN=TOKEN)


@pytest.mark.parametrize(
    ("seed", "storms"), [(0, 1), *(pytest.param(seed, 20, marks=LONG) for seed in (1, 2, 3))]
)
def test_after_each_storm_the_faults_are_the_truth_and_nothing_has_leaked(tmp_path, seed, storms):
    with tcp_cluster(tmp_path, NODES, RAILS, interval="1.5s") as cluster:
        with cluster:
            cluster.wait_until_healthy()
            footprints, chaos = footprints_of(cluster), Chaos(cluster, RAILS, seed)
            for _ in range(storms):
                since, broken_before = {agent.name: len(agent.log) for agent in cluster}, chaos.truth
                chaos.storm(blows=5)
                cluster.wait_for_faults(*chaos.truth, timeout=CALM_TIMEOUT)
                cluster.wait_for_rounds(2)
                assert cluster.faults() == chaos.truth, cluster.logs()
                owned_up = {(node, "probe_worker_failed") for node in chaos.bereaved}
                blamed = {node for node, _ in cluster.findings_ever(since) - owned_up}
                assert blamed <= {fault.node for fault in broken_before | chaos.truth}, cluster.logs()

            chaos.repair()
            cluster.wait_until_healthy(timeout=CALM_TIMEOUT)
            clear_flapping(cluster, chaos.pulls)
            for footprint in footprints:
                footprint.assert_no_larger()
        hosts = cluster.network.hosts.values()
        wait_for(lambda: not any(map(processes_of, hosts)), "every process to end")
