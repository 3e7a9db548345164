"""The rules on the state of ports, interfaces and bonds."""

import asyncio
import subprocess

import pytest
from msgspec.structs import replace

from ringwatch.collectors.rdma import RdmaCollector
from ringwatch.model.network import Interface, NetdevReading, RdmaReading
from ringwatch.model.snapshot import RailStatus
from tests.health.network_support import Node, address, card, down, infiniband, roce, virtual
from tests.labs.support import third_party_data
from tests.labs.sysfs import SysfsTree

QUIET = set()
PORT_DOWN = {("ib_port_down", "mlx5_0")}
NETDEV_DOWN = {("netdev_down", "eth0")}
HOUR = 3600


@pytest.fixture
def node():
    return Node()


@pytest.mark.parametrize("port", [infiniband(), roce()], ids=["InfiniBand", "RoCE"])
def test_a_pulled_cable_is_one_critical_finding_at_once_and_after_a_restart(node, port):
    node.see(port, card())
    assert node.see(down(port), down(card())) == PORT_DOWN
    assert node.finding.severity == "critical"
    assert node.finding.evidence == "mlx5_0 port 1 was active, and is now DOWN (Polling)"
    node.restart()
    assert node.see(down(port), down(card()), seconds=60) == PORT_DOWN
    assert node.see(port, card()) == QUIET


@pytest.mark.parametrize("part", [infiniband(), card()], ids=["port", "interface"])
def test_a_link_that_drops_while_the_agent_is_stopped_and_is_then_retired(node, part):
    node.see(part)
    node.restart()
    ((cause, device),) = node.see(down(part))
    node.clear(cause, device)
    node.restart()
    assert node.see(down(part), seconds=60) == QUIET
    node.see(part)
    assert node.see(down(part)) == {(cause, device)}


@pytest.mark.parametrize(
    "blind",
    [None, RdmaReading(stalled=("mlx5_0",)), RdmaReading(ports=(infiniband(up=None, state=""),))],
    ids=["collector fails", "device stalls", "state is unreadable"],
)
def test_not_knowing_neither_raises_nor_clears(node, blind):
    node.see(infiniband(), card())
    assert node.see(down(card()), rdma=blind) == QUIET
    node.see(down(infiniband()))
    assert node.see(rdma=blind) == PORT_DOWN


def test_ports_that_were_never_up_are_no_faults(node):
    parts = [infiniband(0), down(infiniband(1)), down(roce(2), physical_state="Disabled"), down(card(2))]
    assert node.see(*parts, down(card(3)), seconds=HOUR) == QUIET


def test_a_name_that_passes_to_an_uncabled_card_takes_no_past_along(node):
    node.see(infiniband(0))
    assert node.see(down(infiniband(1), device="mlx5_0")) == QUIET


def test_each_port_of_a_card_has_its_own_past(node):
    assert node.see(infiniband(), down(infiniband(port=2))) == QUIET


@pytest.mark.parametrize(("matched_by", "found"), [("position", QUIET), ("setting", PORT_DOWN)])
def test_a_virtual_function_counts_only_if_the_operator_made_it_a_rail(matched_by, found):
    node = Node(rails=(RailStatus(name="rail", matched_by=matched_by, device="mlx5_0", port=1),))
    parts = [infiniband(virtual_function=True), card(1, virtual_function=True)]
    node.see(*parts)
    assert node.see(*map(down, parts)) == found


@pytest.mark.parametrize("addresses", [(), ("10.0.0.1/24",)], ids=["unaddressed", "addressed"])
@pytest.mark.parametrize("in_pod", [roce(netdev="", roce_v2_gid=False), roce(netdev="net1")])
def test_a_card_that_pods_take_and_hand_back_is_no_fault(node, addresses, in_pod):
    node.see(roce(), card(addresses=addresses))
    for stay in range(1, 5):
        back = card(addresses=(), arrived=node.uptime, carrier_drops=3 * stay, crc_errors=99 * stay)
        for parts in [
            (down(in_pod),),
            (in_pod,),
            (down(in_pod),),
            (down(roce()), down(back, enabled=False, training=True)),
            (down(roce()), down(back, training=True)),
            (roce(), back),
        ]:
            assert node.see(*parts, seconds=75) == QUIET
    assert node.see(down(roce()), down(back)) == PORT_DOWN


async def test_a_port_has_time_to_train_after_a_driver_reload(node, tmp_path):
    tree = SysfsTree(tmp_path)
    collector = RdmaCollector(tree.root, 30)
    tree.add_rdma_device("mlx5_0", pci_address=address(0))
    node.see(rdma=await collector.read())
    tree.remove_device("mlx5_0")
    assert node.see(rdma=await collector.read()) == QUIET
    tree.add_rdma_device("mlx5_0", pci_address=address(0))
    for state in ("1: DOWN", "2: INIT", "4: ACTIVE"):
        tree.set_port_file("mlx5_0", "state", state)
        assert node.see(rdma=await collector.read(), seconds=30) == QUIET
    tree.set_port_state("mlx5_0", up=False)
    assert node.see(rdma=await collector.read()) == PORT_DOWN


@pytest.mark.parametrize(
    ("parts", "found"),
    [
        ([infiniband()], PORT_DOWN),
        ([roce(), card(arrived=900)], PORT_DOWN),
        ([card(arrived=900)], NETDEV_DOWN),
    ],
    ids=["InfiniBand", "RoCE", "Ethernet"],
)
def test_a_link_that_does_not_come_back_with_its_driver_is_down(node, parts, found):
    node.see(*(replace(each, arrived=0) if isinstance(each, Interface) else each for each in parts))
    assert node.see(*(down(each, training=True) for each in parts), seconds=60) == QUIET
    assert node.see(*map(down, parts)) == found


def test_a_roce_port_waits_for_its_interfaces_reading(node):
    node.see(roce(), card())
    assert node.see(down(roce()), card()) == QUIET
    assert node.see(down(roce()), down(card(), enabled=False)) == PORT_DOWN
    assert "eth0 is switched off" in node.finding.evidence


@pytest.mark.parametrize(("was_active", "severity"), [(False, "warning"), (True, "critical")])
def test_a_link_without_a_subnet_manager(node, was_active, severity):
    waiting = down(infiniband(), state="INIT", physical_state="LinkUp")
    node.see(infiniband() if was_active else down(infiniband()))
    assert node.see(waiting) == QUIET
    assert node.see(waiting) == {("no_subnet_manager", "mlx5_0")}
    assert node.finding.severity == severity
    assert node.see(infiniband()) == QUIET


@pytest.mark.parametrize(
    "stack",
    [
        [card()],
        [card(addresses=()), virtual("eth0.7", "vlan", parent="eth0")],
        [card(addresses=(), master="br0"), virtual("br0", "bridge")],
        [virtual("eth0", "veth")],
    ],
    ids=["card", "under a VLAN", "in a bridge", "a container's only link"],
)
def test_an_interface_that_loses_its_carrier_is_one_finding(node, stack):
    node.see(*stack)
    assert node.see(*map(down, stack)) == NETDEV_DOWN
    assert (node.finding.severity, node.finding.evidence) == (
        "critical",
        "eth0 was up, and now has no carrier",
    )
    assert node.see(netdev=None) == NETDEV_DOWN
    assert node.see(*stack) == QUIET


def test_an_interface_stays_down_when_its_address_goes_with_the_carrier(node):
    node.see(card())
    assert node.see(down(card(addresses=()))) == NETDEV_DOWN


def test_unused_cards_and_pods_links_may_come_and_go(node):
    for pod in range(5):
        parts = [card(addresses=()), virtual("veth0", "veth", index=pod, addresses=(), master="cni0")]
        node.see(*parts)
        assert node.see(*(down(each, carrier_drops=pod) for each in parts)) == QUIET
        assert node.see() == QUIET
    assert node.engine.saved_states() == {}


def bond(*states, up=True):
    members = [
        card(number, up=state != "down", addresses=(), master="bond0", bond_state=state)
        for number, state in enumerate(states)
    ]
    return [virtual("bond0", "bond", up=up), *members]


@pytest.mark.parametrize(("state", "words"), [("down", "is down"), ("unaggregated", "outside the LACP")])
def test_a_bond_with_a_member_out_of_use(node, state, words):
    port = roce(device="mlx5_bond_0", netdev="bond0")
    assert node.see(port, *bond("active", "standby"), seconds=60) == QUIET
    halved = roce(device="mlx5_bond_0", netdev="bond0", gigabits=200)
    assert node.see(halved, *bond(state, "active"), seconds=60) == {("bond_degraded", "eth0")}
    assert words in node.finding.evidence
    assert "leaves bond0 1 of 2 members" in node.finding.evidence
    assert node.see(down(port), *bond("down", "down", up=False), seconds=60) == {
        ("ib_port_down", "mlx5_bond_0")
    }
    assert node.see(port, *bond("active", "active")) == QUIET


def test_a_member_with_a_port_of_its_own_is_one_finding(node):
    ports = [roce(number, netdev="bond0") for number in (0, 1)]
    node.see(*ports, *bond("active", "active"))
    assert node.see(down(ports[0]), ports[1], *bond("down", "active"), seconds=60) == PORT_DOWN


def test_a_bond_of_infiniband_ports_adds_nothing_to_their_findings(node):
    ports = [infiniband(0), infiniband(1)]
    node.see(*ports, *bond("active", "standby"))
    found = node.see(*map(down, ports), *bond("down", "down", up=False), seconds=60)
    assert found == {("ib_port_down", port.device) for port in ports}


def test_a_member_that_has_gone_is_missed_until_that_is_accepted(node):
    node.see(*bond("active", "active"))
    assert node.see(*bond("active"), seconds=60) == {("bond_degraded", "bond0")}
    node.clear("bond_degraded", "bond0")
    assert node.see(*bond("active"), seconds=60) == QUIET


@pytest.mark.parametrize(
    ("silent", "words"),
    [
        (RdmaReading(stalled=("mlx5_0",)), "its files"),
        (RdmaReading(ports=(roce(),), blocked={"mlx5_0": ("ports/1/rate",)}), "ports/1/rate"),
    ],
)
def test_a_card_that_stays_silent_is_one_finding(node, silent, words):
    node.see(roce(), card())
    netdev = NetdevReading(interfaces=(card(),), stalled="eth0")
    assert node.see(rdma=silent, netdev=netdev) == QUIET
    assert node.see(rdma=silent, netdev=netdev, seconds=30) == {("port_unresponsive", "mlx5_0")}
    assert words in node.finding.evidence
    assert node.see(roce(), card()) == QUIET


def test_a_driver_that_hangs_with_the_kernels_lock_is_named_although_the_collector_then_fails(node):
    assert node.see(netdev=None, seconds=60) == QUIET
    node.see(netdev=NetdevReading(interfaces=(card(),), stalled="eth0"))
    assert node.see(netdev=None, seconds=30) == {("port_unresponsive", "eth0")}
    assert node.see(card()) == QUIET


def test_a_node_without_rdma_or_readings(node):
    assert node.see(seconds=60) == node.see(rdma=None, netdev=None, seconds=60) == QUIET


def test_the_trees_of_other_projects_are_healthy(tmp_path):
    archives = sorted(third_party_data("sysfs").glob("*.tar.gz"))
    assert archives
    for archive in archives:
        (sysfs := tmp_path / archive.name).mkdir()
        subprocess.run(["tar", "-xzf", archive, "-C", sysfs], check=True)
        assert Node().see(rdma=asyncio.run(RdmaCollector(sysfs, 30).read()), seconds=600) == QUIET, (
            archive.name
        )
