from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest

from ringwatch.metrics.netdev import netdev_metrics
from ringwatch.model.network import KEPT_STATISTICS, Interface, NetdevReading
from tests.labs.ethtool import mlx5_statistics
from tests.labs.prometheus import promtool_verdict

BUSY = Interface(
    name="eth0",
    index=2,
    up=True,
    mtu_bytes=9000,
    receive_bytes=10,
    transmit_bytes=11,
    receive_errors=12,
    transmit_errors=13,
    receive_drops=14,
    transmit_drops=15,
    carrier_changes=16,
)


def card(**options):
    statistics = {
        name: value for name, value in mlx5_statistics(**options).items() if name in KEPT_STATISTICS
    }
    return Interface(name="ens1", index=4, up=True, mtu_bytes=9000, crc_errors=1, ethtool=statistics)


def scrape(*interfaces, detail=()):
    metrics = netdev_metrics(NetdevReading(interfaces=interfaces), detail)
    return generate_latest(SimpleNamespace(collect=lambda: metrics)).decode()


def series(text):
    return [line.removeprefix("ringwatch_netdev_") for line in text.splitlines() if not line.startswith("#")]


def test_every_value_has_its_series():
    assert series(scrape(BUSY)) == [
        'up{device="eth0"} 1.0',
        'mtu_bytes{device="eth0"} 9000.0',
        'receive_bytes_total{device="eth0"} 10.0',
        'transmit_bytes_total{device="eth0"} 11.0',
        'receive_errors_total{device="eth0"} 12.0',
        'transmit_errors_total{device="eth0"} 13.0',
        'receive_drops_total{device="eth0"} 14.0',
        'transmit_drops_total{device="eth0"} 15.0',
        'carrier_changes_total{device="eth0"} 16.0',
    ]


def test_what_was_not_read_is_absent_and_down_is_zero():
    silent = Interface(name="ib0", index=3, up=False, mtu_bytes=2044)
    assert series(scrape(silent)) == ['up{device="ib0"} 0.0', 'mtu_bytes{device="ib0"} 2044.0']


def test_a_cards_statistics_are_summed_over_its_priorities():
    busy = card(
        paused=["prio3", "prio4"],
        rx_prio3_pause=2,
        rx_prio4_pause=3,
        tx_prio3_pause_duration=1_500_000,
        tx_pause_storm_error_events=6,
        rx_discards_phy=7,
        rx_corrected_bits_phy=8,
        rx_pcs_symbol_err_phy=9,
        module_unplug=4,
        module_high_temp=6,
    )
    assert series(scrape(busy))[2:] == [
        'crc_errors_total{device="ens1"} 1.0',
        'pause_frames_total{device="ens1",direction="receive"} 5.0',
        'pause_frames_total{device="ens1",direction="transmit"} 0.0',
        'pause_seconds_total{device="ens1",direction="receive"} 0.0',
        'pause_seconds_total{device="ens1",direction="transmit"} 1.5',
        'pause_storms_total{device="ens1"} 6.0',
        'receive_discards_total{device="ens1"} 7.0',
        'fec_corrections_total{device="ens1"} 8.0',
        'symbol_errors_total{device="ens1"} 9.0',
        'module_events_total{device="ens1"} 10.0',
    ]


def test_global_pause_counts_and_a_card_without_pauses_has_no_such_series():
    text = scrape(card(paused=["global"], rx_global_pause=2))
    assert 'pause_frames_total{device="ens1",direction="receive"} 2.0' in series(text)
    assert not [line for line in series(scrape(card(paused=[]))) if "direction" in line]


def test_each_detail_adds_its_own_series():
    busy = card(rx_prio3_pause_duration=500_000, rx_prio5_marked=2, rx_prio0_buf_discard=3, module_unplug=4)

    def added(detail):
        lines = set(series(scrape(busy, detail=[detail]))) - set(series(scrape(busy)))
        return {line for line in lines if not line.endswith(" 0.0")}

    assert added("priority") == {
        'priority_pause_seconds_total{device="ens1",direction="receive",priority="3"} 0.5',
        'priority_ecn_marks_total{device="ens1",priority="5"} 2.0',
        'priority_discards_total{counter="buf_discard",device="ens1",priority="0"} 3.0',
    }
    assert added("counters") == {'ethtool_total{counter="module_unplug",device="ens1"} 4.0'}


@pytest.mark.parametrize(("state", "up"), [("active", 1), ("standby", 1), ("down", 0), ("unaggregated", 0)])
def test_a_bonds_member(state, up):
    member = Interface(name="eth0", index=2, up=True, mtu_bytes=1500, master="bond0", bond_state=state)
    assert series(scrape(member))[-1] == f'bond_member_up{{bond="bond0",device="eth0"}} {up}.0'


@pytest.mark.lab
def test_promtool_accepts_the_text():
    text = scrape(BUSY, card(), detail=["priority", "counters"])
    assert promtool_verdict(text) == (0, "")
