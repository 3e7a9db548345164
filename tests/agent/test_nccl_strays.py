"""Stray connections to the ports on which the real libnccl sets up a ring."""

import contextlib
import itertools
import socket
import time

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
    """Connect to each port that it opens, and stay until it ends.

    Return when it began, how many there were, and whether it hung up on one in good order.
    """
    wait_for(lambda: not agent.workers("nccl.py"), "the last worker to go", timeout=60)
    (worker,) = wait_for(lambda: agent.workers("nccl.py"), "a worker", timeout=60, pause=0.005)
    began, habits, visited = time.time(), itertools.cycle(habits), set()
    kept = []
    with contextlib.ExitStack() as connections:

        def has_ended():
            for port in probe_ports(agent) - visited:
                with contextlib.suppress(OSError):  # NCCL has closed it already
                    connection = connections.enter_context(socket.create_connection((agent.host, port), 1))
                    visited.add(port)
                    kept.append(connection)
                    next(habits)(connection)
            return not is_running(worker)

        wait_for(has_ended, "the worker to end", timeout=60, pause=0.005)
        return began, len(visited), any(map(was_hung_up_on, kept))


def was_hung_up_on(connection):
    """One that was never accepted is reset instead."""
    try:
        return connection.recv(1) == b""
    except OSError:
        return False


def first_result_after(agent, moment):
    def results():
        return [each["result"] for each in agent.status()["lanes"][0]["history"] if each["time"] > moment]

    return wait_for(results, "the ring's result")[-1]  # the latest come first


def test_strays_that_talk_or_leave_fail_no_ring(cluster):
    def passes_with_one_of_each():
        began, visits, _ = visit_the_next_worker(cluster[2], [talkative, leaving, resetting])
        result = first_result_after(cluster[2], began)
        assert result in ("ok", "skipped")  # other load can starve a ring
        return visits >= 3 and result == "ok"

    wait_for(passes_with_one_of_each, "a pass in spite of strays", timeout=120)


def test_silent_strays_on_every_port_fail_no_ring(cluster):
    def passes_after_waiting_for_one():
        began, visits, dropped = visit_the_next_worker(cluster[2], [silent])
        result = first_result_after(cluster[2], began)
        assert result in ("ok", "skipped")
        return visits and dropped and result == "ok"

    wait_for(passes_after_waiting_for_one, "a pass although a stray came before a member", timeout=120)
    assert cluster.findings_ever() == set()
