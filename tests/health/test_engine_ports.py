"""Two ports of one device, from the rules to the log, the ticket, the rows and the scrape."""

import logging

import msgspec
import pytest
from msgspec.structs import replace

from ringwatch.health.engine import Engine
from ringwatch.health.monitor import Journal
from ringwatch.metrics.agent import agent_metrics
from ringwatch.model.health import Cable
from ringwatch.model.network import RdmaReading
from ringwatch.model.node import Nic
from ringwatch.model.snapshot import Readings
from ringwatch.topology.cabling import Locator
from ringwatch.views.rows import port_rows
from tests.health.network_support import Node, card, down, infiniband, roce, virtual
from tests.health.support import NETWORK_RULES
from tests.labs.snapshots import snapshot

FIRST, SECOND = infiniband(), infiniband(port=2, netdev="eth1")
NICS = [Nic(device="mlx5_0", port=each.port, netdev=each.netdev) for each in (FIRST, SECOND)]


@pytest.fixture
def node():
    node = Node()
    node.see(FIRST, SECOND)
    return node


def places(node):
    return sorted(finding.place for finding in node.engine.findings())


def test_each_port_has_its_own_finding_and_is_cleared_alone(node):
    node.see(down(FIRST), down(SECOND))
    assert places(node) == ["mlx5_0:1", "mlx5_0:2"]
    node.engine.clear("ib_port_down", "mlx5_0", 2)
    node.restart()
    node.see(down(FIRST), down(SECOND))
    assert places(node) == ["mlx5_0:1"]
    node.clear("ib_port_down", "mlx5_0")
    assert not node.see(down(FIRST), down(SECOND))


def test_a_port_that_cannot_be_read_keeps_only_its_own_finding(node):
    node.see(down(FIRST), down(SECOND))
    node.see(FIRST, replace(SECOND, up=None))
    assert places(node) == ["mlx5_0:2"]
    node.see(rdma=RdmaReading(stalled=("mlx5_0",)))
    assert places(node) == ["mlx5_0:2"]


def test_a_saved_finding_that_names_no_port_goes_on_without_a_gap(node):
    slow = infiniband(port=2, gigabits=100)
    node.see(FIRST, slow, seconds=60)
    memory = node.engine.saved_states()["port_slow"]
    (symptom,) = memory.symptoms.values()
    old = replace(symptom, finding=replace(symptom.finding, port=None))
    assert b'"port"' not in msgspec.json.encode(old)
    node.engine = Engine(NETWORK_RULES, {"port_slow": replace(memory, symptoms={"mlx5_0": old})})
    node.see(FIRST, slow)
    assert places(node) == ["mlx5_0:2"]


def test_the_log_tells_of_each_port(node, caplog):
    journal = Journal()
    caplog.set_level(logging.INFO)
    for ports in ((down(FIRST), SECOND), (down(FIRST), down(SECOND)), (FIRST, down(SECOND))):
        node.see(*ports)
        journal.note(node.engine.findings())
    first, second, cleared = caplog.messages
    assert "port 1 was active" in first
    assert "port 2 was active" in second
    assert cleared == "ib_port_down has cleared on mlx5_0:1"


@pytest.mark.parametrize("written", [("mlx5_0:1", "mlx5_0:2"), ("eth0", "eth1"), ("mlx5_0", "mlx5_0:2")])
def test_only_the_dead_ports_row_turns_red_and_it_shows_its_own_cable(node, written):
    cabling = [Cable(device=name, switch=f"leaf-{number}") for number, name in enumerate(written, start=1)]
    locator = Locator(node.parts, NICS, (), cabling)
    node.see(FIRST, down(SECOND))
    finding = locator.located(node.finding)
    assert finding.evidence.endswith("[PCI 0000:10:00.0, cabled to leaf-2]")

    readings = Readings(rdma=RdmaReading(ports=(FIRST, down(SECOND))))
    shown = snapshot(readings=readings, findings=(finding,), cables=locator.cables(), rails=())
    assert [(row.name, row.status.level, row.cable) for row in port_rows(shown)] == [
        ("mlx5_0", "ok", "leaf-1"),
        ("mlx5_0/2", "critical", "leaf-2"),
    ]
    labels = {family.name: [each.labels for each in family.samples] for family in agent_metrics(shown)}
    assert [(each["device"], each["port"]) for each in labels["ringwatch_finding"]] == [("mlx5_0", "2")]
    assert [(each["port"], each["switch"]) for each in labels["ringwatch_cabling_info"]] == [
        ("1", "leaf-1"),
        ("2", "leaf-2"),
    ]


def test_the_first_ports_cable_is_not_lent_to_a_port_that_the_file_leaves_out(node):
    locator = Locator(node.parts, NICS, (), [Cable(device="mlx5_0", switch="leaf-1")])
    node.see(FIRST, down(SECOND))
    assert "cabled" not in locator.located(node.finding).evidence


def test_a_port_whose_address_is_on_a_bridge_has_its_cards_counters():
    node, port, bridge = Node(), roce(netdev="br0"), virtual("br0", "bridge")
    for errors in (0, 500):
        node.see(port, bridge, card(master="br0", addresses=(), crc_errors=errors), seconds=90)
    assert (node.finding.cause, node.finding.place) == ("port_errors", "mlx5_0:1")
