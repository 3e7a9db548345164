"""An operator's day with a finding: paste it into a ticket, clear it, or turn it off."""

import pytest

from tests.labs.agent import Agent, ringwatch
from tests.labs.sysfs import SysfsTree

pytestmark = pytest.mark.lab

TOKENS = {"RINGWATCH_TOKEN": "for peers", "RINGWATCH_PROBE_TOKEN": "for prologs"}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    sysfs = SysfsTree(folder / "sys")
    for number in range(3):
        sysfs.add_rdma_device(f"mlx5_{number}", pci_address=f"0000:{number + 1}8:00.0")
    (folder / "cables.csv").write_text("node,device,switch,switch_port\nnode,mlx5_0,leaf-7,1/12\n")
    settings = {"cabling_file": folder / "cables.csv", "disable_rules": "ib_port_down=*_2"}
    with Agent(folder, environment=TOKENS, expect="firmware=28.43", **settings) as agent:
        agent.wait_for(lambda metrics: metrics.value("rdma_port_up") == 3, "the ports")
        yield agent, sysfs


def clear(agent, *arguments, **tokens):
    return ringwatch("clear", *arguments, "--agent", agent.address, **tokens or TOKENS)


def test_a_port_that_was_unplugged_for_good_is_located_and_stays_cleared(node):
    agent, sysfs = node
    for device in ("mlx5_0", "mlx5_2"):
        sysfs.set_port_state(device, up=False)
    agent.wait_for(lambda metrics: metrics.value("rdma_port_up") == 1, "the ports to go down")
    agent.wait_for(lambda metrics: metrics.value("finding", cause="ib_port_down"), "the finding")
    (finding,) = agent.findings("ib_port_down")  # the other port's is turned off
    assert "[PCI 0000:18:00.0, " in finding["evidence"]
    assert finding["evidence"].endswith("cabled to leaf-7 port 1/12]")
    assert agent.metrics().labels("cabling_info", "device", "switch") == {("mlx5_0", "leaf-7")}

    result = clear(agent, "ib_port_down", "mlx5_0")
    assert (result.returncode, result.stdout[:22]) == (0, "cleared ib_port_down: ")
    agent.restart()
    assert agent.metrics().labels("rail_info", "device") == {("mlx5_1",), ("mlx5_2",)}
    assert clear(agent, "ib_port_down").stdout == "the agent has no finding ib_port_down\n"


def test_what_still_holds_comes_straight_back_and_says_how_it_clears(node):
    result = clear(node[0], "version_differs", "mlx5_1")
    told = " ".join(result.stdout.split())
    assert (result.returncode, max(map(len, result.stdout.splitlines())) <= 80) == (1, True)
    assert "version_differs still holds: the firmware is 28.41.1000, but `expect` says 28.43" in told
    assert "Clears: When the node matches" in result.stdout


def test_a_wrong_device_is_answered_with_the_right_ones(node):
    told = " ".join(clear(node[0], "version_differs", "1").stdout.split())
    devices = ", ".join(finding["device"] for finding in node[0].findings("version_differs"))
    assert "mlx5_1, mlx5_2" in devices
    assert told == f"the agent has no finding version_differs on 1; it has one on {devices}"


def test_a_prologs_token_clears_nothing(node):
    result = clear(node[0], "version_differs", RINGWATCH_TOKEN=TOKENS["RINGWATCH_PROBE_TOKEN"])
    assert (result.returncode, result.stdout) == (2, "")


def test_a_misspelt_cause_is_refused_with_the_right_one(node):
    result = clear(node[0], "mtu_differ")
    assert result.returncode == 2
    assert "mtu_differs" in result.stderr


def test_a_bad_cabling_file_stops_the_start_and_names_its_line(tmp_path):
    (tmp_path / "cables.csv").write_text("node,device,switch,switch_port\nnode,mlx5_0,leaf-7\n")
    result = ringwatch("run", *Agent(tmp_path, cabling_file=tmp_path / "cables.csv").flags)
    assert result.returncode == 2
    assert "cables.csv, line 2: it has 3 fields" in result.stderr
    assert "Traceback" not in result.stderr
