"""Stray connections to the ports on which the real libnccl sets up a ring."""

import contextlib
import itertools
import socket

import pytest

from tests.labs.agent import is_running
from tests.labs.cluster import nccl_cluster
from tests.labs.strays import leaving, probe_ports, resetting, silent, talkative
from tests.labs.support import wait_for

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with nccl_cluster(tmp_path_factory.mktemp("cluster"), 3, interval="4s") as cluster, cluster:
        cluster.wait_until_healthy()
        yield cluster


def visit_the_next_worker(agent, habits):
    """Connect to each port that it opens, and stay until it ends. Return how many connections were made."""
    wait_for(lambda: not agent.workers("nccl.py"), "the last worker to go", timeout=60)
    (worker,) = wait_for(lambda: agent.workers("nccl.py"), "a worker", timeout=60, pause=0.005)
    habits, visited = itertools.cycle(habits), set()
    with contextlib.ExitStack() as connections:

        def has_ended():
            for port in probe_ports(agent) - visited:
                with contextlib.suppress(OSError):  # NCCL has closed it already
                    connection = connections.enter_context(socket.create_connection((agent.host, port), 1))
                    visited.add(port)
                    next(habits)(connection)
            return not is_running(worker)

        wait_for(has_ended, "the worker to end", timeout=60, pause=0.005)
    return len(visited)


def spoilt_rings(agent):
    metrics = agent.metrics()
    return metrics.value("ring_probes_total") - metrics.value("ring_probes_total", result="ok")


def wait_for_a_pass(agent):
    passes = agent.probes("ok")
    agent.wait_for(lambda m: m.value("ring_probes_total", result="ok") > passes, "a pass", timeout=120)


@pytest.mark.alone  # other load can spoil a ring too
def test_strays_that_talk_or_leave_spoil_no_ring(cluster):
    agent, before = cluster[2], spoilt_rings(cluster[2])
    wait_for(lambda: visit_the_next_worker(agent, [talkative, leaving, resetting]) >= 3, "three strays", 60)
    wait_for_a_pass(agent)
    assert spoilt_rings(agent) == before


def test_silent_strays_that_spoil_a_ring_cause_no_fault(cluster):
    agent, before = cluster[2], spoilt_rings(cluster[2])

    def has_spoilt_one():
        visit_the_next_worker(agent, [silent])
        wait_for_a_pass(agent)
        return spoilt_rings(agent) > before

    wait_for(has_spoilt_one, "a stray to come before a member", timeout=120)
    cluster.wait_until_healthy()
    assert cluster.findings_ever() == set()
