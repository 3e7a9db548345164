"""The rules on links that are up, but drop, run slowly, damage data or stand paused."""

import pytest
from msgspec.structs import replace

from ringwatch.model.network import KEPT_STATISTICS
from tests.health.network_support import Node, card, down, infiniband, roce, virtual
from tests.labs.ethtool import mlx5_statistics
from tests.labs.sysfs import HW_COUNTERS, ROCE_HW_COUNTERS

QUIET = set()
FLAPPING, SLOW, ERRORS, STORM = (
    {(cause, "mlx5_0")} for cause in ("port_flapping", "port_slow", "port_errors", "pfc_storm")
)


@pytest.fixture
def node():
    return Node()


def mlx5(**options):
    return card(
        ethtool={name: value for name, value in mlx5_statistics(**options).items() if name in KEPT_STATISTICS}
    )


def counting(**counters):
    return infiniband(counters=counters)


@pytest.mark.parametrize(
    ("after", "device"),
    [
        (lambda drops: [counting(link_downed=drops), card(carrier_drops=drops)], "mlx5_0"),
        (lambda drops: [counting(link_downed=255), card(carrier_drops=drops)], "mlx5_0"),
        (lambda drops: [roce(), mlx5(link_down_events_phy=drops)], "mlx5_0"),
        (lambda drops: [card(carrier_drops=drops)], "eth0"),
        (
            lambda drops: [
                virtual("bond0", "bond", carrier_drops=drops),
                card(addresses=(), master="bond0", bond_state="active", carrier_drops=drops),
            ],
            "eth0",
        ),
    ],
    ids=["InfiniBand", "saturated", "RoCE", "Ethernet", "bond member"],
)
def test_the_third_drop_in_an_hour_is_flapping(after, device):
    node = Node(interval=120)
    for drops in (40, 41, 42):
        assert node.see(*after(drops), seconds=600) == QUIET
    assert node.see(*after(43)) == {("port_flapping", device)}
    assert "3 times" in node.finding.evidence
    assert node.see(*after(43), seconds=3600) == QUIET


def test_flapping_outlasts_a_restart_but_not_a_clear(node):
    node.see(counting())
    node.see(counting(link_downed=3))
    node.restart()
    assert node.see(counting(link_downed=3), seconds=60) == FLAPPING
    node.clear("port_flapping", "mlx5_0")
    assert node.see(counting(link_downed=3), seconds=60) == QUIET


def test_a_change_of_subnet_manager_is_no_drop(node):
    node.see(counting(), card())
    assert node.see(counting(), card(carrier_drops=5)) == QUIET


def test_tuning_a_card_is_no_drop(node):
    node.see(roce(), mlx5(link_down_events_phy=1))
    assert node.see(roce(), replace(mlx5(link_down_events_phy=1), carrier_drops=4)) == QUIET


def siblings(*gigabits):
    return [infiniband(number, gigabits=each) for number, each in enumerate(gigabits)]


def test_a_port_that_is_slower_than_its_siblings(node):
    assert node.see(*siblings(200, 400, 400), seconds=15) == SLOW
    assert node.finding.evidence == "mlx5_0 port 1 runs at 200 Gb/s, but 2 ports of its model at 400 Gb/s"
    assert node.finding.severity == "warning"
    assert node.see(*siblings(400, 400, 400)) == QUIET


def test_a_port_that_is_slower_than_it_was(node):
    node.see(*siblings(400))
    node.restart()
    assert node.see(*siblings(100), seconds=15) == SLOW
    assert "has run at 400 Gb/s" in node.finding.evidence


@pytest.mark.parametrize("before", [200, 400])
def test_a_slow_port_that_was_accepted_stays_so_until_it_slows_further(node, before):
    node.see(*siblings(before, 400, 400))
    assert node.see(*siblings(200, 400, 400), seconds=15) == SLOW
    node.clear("port_slow", "mlx5_0")
    assert node.see(*siblings(200, 400, 400), seconds=60) == QUIET
    assert node.see(*siblings(100, 400, 400), seconds=15) == SLOW


@pytest.mark.parametrize(
    "others",
    [
        [infiniband(2, gigabits=200, model="storage")],
        [roce(2, gigabits=100)],
        [infiniband(2, gigabits=200, subnet_prefix="fec0:0000:0000:0001")],
        [infiniband(2, gigabits=200), infiniband(3, gigabits=200)],
        [infiniband(2, gigabits=800)],
        [down(infiniband(2))],
    ],
    ids=["model", "link layer", "fabric", "two against two", "one faster", "uncabled"],
)
def test_ports_that_differ_by_design(node, others):
    assert node.see(*siblings(400, 400), *others, seconds=60) == QUIET


def test_a_slower_pair_may_be_the_storage_network(node):
    node.see(*siblings(200, 200, 400, 400, 400), seconds=60)
    assert [finding.severity for finding in node.engine.findings()] == ["info", "info"]


@pytest.mark.parametrize(
    ("after", "limit", "name"),
    [
        (lambda count: [counting(symbol_error=count)], 30, "symbol_error"),
        (lambda count: [counting(local_link_integrity_errors=count)], 0, "local_link_integrity_errors"),
        (lambda count: [roce(), card(crc_errors=count)], 30, "CRC errors"),
        (lambda count: [roce(), mlx5(rx_pcs_symbol_err_phy=count)], 360, "rx_pcs_symbol_err_phy"),
    ],
)
def test_errors_that_rise_past_their_limit(node, after, limit, name):
    node.see(*after(7))
    assert node.see(*after(7 + limit), seconds=120) == QUIET
    assert node.see(*after(8 + limit), seconds=60) == ERRORS
    assert f"{name} by {limit + 1} " in node.finding.evidence
    assert node.see(*after(8 + limit), seconds=945) == QUIET


def test_old_totals_resets_and_gaps_are_no_rise(node):
    for value in (60_000, None, 60_000, 0, 5):
        assert node.see(counting(symbol_error=value, excessive_buffer_overrun_errors=15), seconds=90) == QUIET


def test_a_counter_that_has_hit_its_ceiling_shows_no_recovery_until_it_is_reset(node):
    node.see(counting())
    assert node.see(counting(symbol_error=65535), seconds=1800) == ERRORS
    assert node.see(counting()) == QUIET


def test_the_burst_of_a_link_that_comes_up_is_no_finding(node):
    node.see(down(counting()), seconds=60)
    node.see(counting())
    for _ in range(80):
        assert node.see(counting(symbol_error=5000)) == QUIET


@pytest.mark.parametrize("port", [infiniband, roce])
def test_probes_of_a_dead_peer_and_congestion_do_not_blame_this_port(node, port):
    for step in range(30):
        count = step * 1000
        transport = dict.fromkeys(HW_COUNTERS + ROCE_HW_COUNTERS, count)
        del transport["rx_icrc_encapsulated"]  # That is damage, which neither of them causes.
        elsewhere = ("port_xmit_wait", "port_xmit_discards", "port_rcv_remote_physical_errors")
        interface = mlx5(rx_corrected_bits_phy=count * 10**6, rx_discards_phy=count, rx_prio3_pause=count)
        assert (
            node.see(port(hw_counters=transport, counters=dict.fromkeys(elsewhere, count)), interface)
            == QUIET
        )


def run(node, seconds, totals, paused=("prio3",), **per_second):
    for _ in range(seconds // node.interval):
        for name, rate in per_second.items():
            totals[name] = totals.get(name, 0) + int(rate * node.interval)
        found = node.see(roce(), mlx5(paused=paused, **totals))
    return found


@pytest.mark.parametrize(
    ("paused", "counter", "evidence", "fix"),
    [
        ("prio3", "tx_prio3_pause_duration", "has paused its switch for 90%", "Drain the node"),
        ("prio3", "rx_prio3_pause_duration", "was paused by its switch for 90%", "not in this node"),
        ("global", "rx_global_pause_duration", "(global)", "not in this node"),
    ],
)
def test_a_port_at_a_standstill(node, paused, counter, evidence, fix):
    totals = {}
    assert run(node, 180, totals, [paused], **{counter: 0.9e6}, rx_prio0_bytes=1e9) == STORM
    assert evidence in node.finding.evidence
    assert fix in node.finding.fix
    assert run(node, 120, totals, [paused]) == QUIET


def test_pauses_with_traffic_and_short_ones_are_flow_control(node):
    assert run(node, 300, {}, rx_prio3_pause_duration=0.8e6, tx_prio3_bytes=5e9) == QUIET
    assert run(Node(), 45, {}, rx_prio3_pause_duration=1e6) == QUIET


def test_a_storm_that_the_card_reports(node):
    assert node.see(roce(), mlx5(tx_pause_storm_error_events=4), seconds=60) == QUIET
    assert node.see(roce(), mlx5(tx_pause_storm_error_events=5)) == STORM
    assert node.see(roce(), card()) == STORM  # no statistics, so no news
    assert node.see(roce(), mlx5(tx_pause_storm_error_events=5), seconds=135) == QUIET
