"""What keeps agents from testing each other, or from keeping their state, never reads as health."""

import pytest

from tests.labs.agent import TOKEN, Agent, ringwatch
from tests.labs.cluster import loopback_cluster
from tests.labs.hostile import WallClock
from tests.labs.support import wait_for

pytestmark = pytest.mark.lab


def test_half_the_nodes_have_another_token(tmp_path):
    cluster = loopback_cluster(tmp_path, 4)
    for number in (3, 4):
        cluster[number].environment["RINGWATCH_TOKEN"] = "another token"
    with cluster:
        for agent in cluster:
            wait_for(lambda agent=agent: agent.findings("token_mismatch"), cluster.logs, timeout=60)
        status = ringwatch("status", "--cluster", "--agent", cluster[1].address)
        assert (status.returncode, status.stdout.count("WARNING token_mismatch")) == (1, 4)
        assert ringwatch("probe", "--agent", cluster[1].address, RINGWATCH_TOKEN=TOKEN).returncode == 3


def test_a_clock_that_is_ten_minutes_off(tmp_path):
    cluster, clock = loopback_cluster(tmp_path, 3), WallClock(tmp_path / "clock", 600)
    cluster[3].environment |= clock.environment
    with cluster:
        (finding,) = wait_for(lambda: cluster[3].findings("clock_skew"), cluster.logs, timeout=60)
        assert "s ahead of that of the agent at" in finding["evidence"]
        clock.set_offset(0)
        cluster.wait_until_healthy()
        wait_for(lambda: not cluster[3].findings(), cluster.logs, timeout=60)
        assert cluster.findings_ever() == {("node3", "clock_skew")}


def test_a_second_agent_on_one_state_directory_refuses_to_start(tmp_path):
    with Agent(tmp_path / "first") as first:
        second = Agent(tmp_path / "second", "other", state_dir=first.settings["state_dir"])
        result = ringwatch("run", *second.flags)
        assert result.returncode == 2
        assert "another agent is running with the state_dir" in result.stderr
