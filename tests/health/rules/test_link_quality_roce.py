"""PFC, discards, end-to-end checksums and devlink's reporters."""

import pytest

from ringwatch.model.network import HealthReporter, Qos, RdmaReading
from ringwatch.model.snapshot import RailStatus
from tests.health.network_support import Node, address, card, roce, virtual
from tests.labs.ethtool import mlx5_statistics

BY_DSCP = {dscp: dscp >> 3 for dscp in range(64)}
RAILS = tuple(
    RailStatus(name=f"r{each}", matched_by="position", device=f"mlx5_{each}", port=1) for each in (0, 1)
)
HOUR = 3600


@pytest.mark.parametrize(
    ("qos", "traffic", "warns"),
    [
        (Qos(pfc=(3,), dscp_priorities=BY_DSCP), {}, True),
        (Qos(pfc=(3,), dscp_priorities=BY_DSCP), {"traffic_class": 106}, False),
        (Qos(pfc=(3,), dscp_priorities=BY_DSCP), {"service_level": 3}, True),
        (Qos(pfc=(3,), dscp_priorities=BY_DSCP | {10: 3}), {"traffic_class": 41}, False),
        (Qos(pfc=(3,), dscp_priorities={26: 3}), {}, False),
        (Qos(pfc=(3,)), {"traffic_class": 106}, True),
        (Qos(pfc=(3,)), {"service_level": 3}, False),
        (Qos(dscp_priorities=BY_DSCP), {}, False),
        (None, {}, False),
    ],
)
def test_pfc_that_is_on_only_for_other_priorities_is_one_warning(qos, traffic, warns):
    parts = [each for number in (0, 1) for each in (roce(number, **traffic), card(number, qos=qos))]
    assert Node(rails=RAILS).see(*parts, seconds=400) == ({("pfc_mismatch", "")} if warns else set())


def test_pfc_is_judged_on_a_bonds_members_and_on_rails_alone():
    qos = Qos(pfc=(3,), dscp_priorities=BY_DSCP)
    node = Node(rails=RAILS)
    bonded = roce(netdev="bond0"), virtual("bond0", "bond"), card(master="bond0", qos=qos)
    node.see(*bonded, roce(5), card(5, qos=qos), seconds=400)
    assert (
        node.finding.evidence == "eth0 trusts DSCP and puts traffic class 0 in priority 0, but has PFC on 3"
    )


@pytest.mark.parametrize(
    ("risen", "causes"),
    [
        ({"rx_prio3_buf_discard": 500}, {"lossless_discards"}),
        ({"rx_prio3_discards": 500}, {"lossless_discards"}),
        ({"rx_prio3_discards": 5}, set()),
        ({"rx_prio0_discards": 500}, set()),
        ({"rx_prio3_discards": 500, "tx_pause_storm_error_events": 1}, {"pfc_storm"}),
    ],
)
def test_discards_count_only_in_a_lossless_priority(risen, causes):
    node = Node()
    node.see(roce(), card(ethtool=mlx5_statistics()), seconds=30)
    later = roce(), card(ethtool=mlx5_statistics(**risen))
    assert {cause for cause, _ in node.see(*later, seconds=75)} == causes
    assert not node.see(*later, seconds=960)


@pytest.mark.parametrize(("crc_errors", "cause"), [(0, "roce_icrc_errors"), (500, "port_errors")])
def test_bad_checksums_are_put_down_to_the_path_only_if_the_own_link_is_clean(crc_errors, cause):
    node = Node()
    assert not node.see(roce(hw_counters={"rx_icrc_encapsulated": 900}), card(), seconds=90)
    later = roce(hw_counters={"rx_icrc_encapsulated": 1400}), card(crc_errors=crc_errors)
    assert node.see(*later, seconds=90) == {(cause, "mlx5_0")}


def reported(name, errors, *, healthy=False, up=True):
    reporter = HealthReporter(pci_address=address(0), name=name, healthy=healthy, errors=errors)
    return RdmaReading(ports=(roce(up=up),), reporters=(reporter,))


def test_a_new_firmware_syndrome_warns_for_an_hour_and_an_old_one_does_not():
    node = Node()
    assert not node.see(rdma=reported("fw", 1), seconds=300)
    node.see(rdma=reported("fw", 2), seconds=150)
    assert (node.finding.cause, node.finding.device, node.finding.severity) == (
        "nic_health_error",
        "mlx5_0",
        "warning",
    )
    assert not node.see(rdma=reported("fw", 2), seconds=HOUR + 150)


def test_a_fatal_error_is_critical_until_the_card_has_recovered():
    node = Node()
    node.see(rdma=reported("fw_fatal", 0, healthy=True))
    node.see(rdma=reported("fw_fatal", 1, up=None), seconds=150)
    node.see(rdma=RdmaReading(ports=(roce(),), reporters=None))
    assert node.finding.severity == "critical"
    node.see(rdma=reported("fw_fatal", 1))
    assert node.finding.severity == "warning"
