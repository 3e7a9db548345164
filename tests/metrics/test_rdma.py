from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest

from ringwatch.collectors.rdma import RdmaCollector
from ringwatch.config.nccl import JobTraffic
from ringwatch.metrics.netdev import netdev_metrics
from ringwatch.metrics.rdma import rdma_metrics
from ringwatch.model.network import Interface, NetdevReading, RdmaPort, RdmaReading
from tests.labs.ethtool import mlx5_statistics
from tests.labs.prometheus import promtool_verdict
from tests.labs.sysfs import SysfsTree


@pytest.fixture
async def h100_reading(tmp_path):
    tree = SysfsTree(tmp_path).h100_node()
    tree.set_counter("mlx5_1", "link_downed", 255)
    return await RdmaCollector(tree.root, 30).read()


def samples(reading, family, detail=()):
    """A family's series, as (label values, value)."""
    return [
        (tuple(sample.labels.values()), sample.value)
        for metric in rdma_metrics(reading, {}, detail)
        for sample in metric.samples
        if sample.name == f"ringwatch_rdma_{family}"
    ]


def one_port(**fields):
    return RdmaReading(ports=(RdmaPort(device="hca", port=1, **fields),))


def by_counter(reading, family):
    return sorted((labels[-1], value) for labels, value in samples(reading, family, ["counters"]))


def scrape(reading, rails):
    return generate_latest(SimpleNamespace(collect=lambda: rdma_metrics(reading, rails))).decode()


def test_the_public_series(h100_reading):
    lines = scrape(h100_reading, {("mlx5_1", 1): "rail1"}).replace("ringwatch_rdma_", "").splitlines()
    assert {
        'port_up{device="mlx5_1",port="1"} 1.0',
        'port_rate_bytes_per_second{device="mlx5_1",port="1"} 5e+10',
        'port_receive_bytes_total{device="mlx5_1",port="1"} 8.000008e+06',
        'port_transmit_bytes_total{device="mlx5_1",port="1"} 8.000016e+06',
        'port_errors_total{counter="link_downed",device="mlx5_1",port="1"} 255.0',
        'port_info{device="mlx5_1",link_layer="InfiniBand",netdev="ib1",pkey="0x7fff",'
        'port="1",rail="rail1",service_level="0",traffic_class="0"} 1.0',
        'port_info{device="mlx5_bond_0",link_layer="Ethernet",netdev="bond0",pkey="",'
        'port="1",rail="",service_level="0",traffic_class="0"} 1.0',
    } <= set(lines)


@pytest.mark.parametrize(("device", "ethernet"), [("mlx5_1", False), ("mlx5_bond_0", True)])
def test_a_port_and_its_interface_have_at_most_41_series(h100_reading, device, ethernet):
    counters = {name: 0 for name in Interface.__struct_fields__ if name.startswith(("receive", "transmit"))}
    extras = {"crc_errors": 0, "ethtool": mlx5_statistics(paused=["prio3", "prio4"])} if ethernet else {}
    interface = Interface(
        name=device, index=2, up=True, mtu_bytes=9000, carrier_changes=0, **counters | extras
    )
    metrics = [*rdma_metrics(h100_reading, {}), *netdev_metrics(NetdevReading(interfaces=(interface,)))]
    assert sum(sample.labels["device"] == device for metric in metrics for sample in metric.samples) <= 41


def test_the_rarer_counters_are_a_detail(h100_reading):
    usual, every = (
        {labels[-1] for labels, _ in samples(h100_reading, "port_errors_total", detail)}
        for detail in ([], ["counters"])
    )
    assert {"symbol_error", "local_ack_timeout_err", "rx_icrc_encapsulated"} <= usual < every
    assert "resp_cqe_flush_error" in every - usual


@pytest.mark.lab
def test_promtool_accepts_the_text(h100_reading):
    text = scrape(h100_reading, {})
    assert promtool_verdict(text) == (0, "")


def test_efa_counts_bytes_not_words():
    reading = one_port(hw_counters={"rx_bytes": 123, "tx_bytes": 456, "rx_pkts": 0, "tx_pkts": 2})
    families = ("receive_bytes", "transmit_bytes", "receive_packets", "transmit_packets")
    assert [samples(reading, f"port_{family}_total")[0][1] for family in families] == [123, 456, 0, 2]


def test_errors_are_kept_apart_from_traffic_and_congestion():
    reading = one_port(
        counters={"symbol_error": 1, "VL15_dropped": 2, "port_xmit_wait": 3, "port_rcv_packets": 4},
        hw_counters={"out_of_sequence": 5, "np_cnp_sent": 6, "rx_write_requests": 7, "ip4InDiscards": 8},
    )
    assert by_counter(reading, "port_errors_total") == [
        ("VL15_dropped", 2),
        ("ip4InDiscards", 8),
        ("out_of_sequence", 5),
        ("symbol_error", 1),
    ]
    assert by_counter(reading, "port_congestion_total") == [("np_cnp_sent", 6), ("port_xmit_wait", 3)]


def test_a_name_in_both_folders_gives_one_series():
    reading = one_port(counters={"link_downed": 2}, hw_counters={"link_downed": 3})
    assert by_counter(reading, "port_errors_total") == [("link_downed", 2)]


def test_only_a_narrow_counter_at_its_own_ceiling_is_saturated():
    reading = one_port(
        counters={"local_link_integrity_errors": 15, "symbol_error": 255, "port_xmit_wait": 2**32 - 1},
        hw_counters={"link_downed": 255},
    )
    assert by_counter(reading, "port_saturated") == [
        ("local_link_integrity_errors", 1),
        ("port_xmit_wait", 1),
    ]


async def test_the_class_and_the_partition_of_probes_are_exported(tmp_path):
    traffic = JobTraffic(traffic_class=106, service_level=3)
    reading = await RdmaCollector(SysfsTree(tmp_path).h100_node().root, 30, traffic=traffic).read()
    (info,) = (each for each in rdma_metrics(reading, {}) if each.name == "ringwatch_rdma_port_info")
    labels = info.samples[0].labels
    assert (labels["traffic_class"], labels["service_level"], labels["pkey"]) == ("106", "3", "0x7fff")


def test_what_was_not_read_is_absent_and_down_is_zero():
    names = {sample.name for metric in rdma_metrics(one_port(), {}) for sample in metric.samples}
    assert {name for name in names if "_port_" in name} == {"ringwatch_rdma_port_info"}
    assert samples(one_port(up=False), "port_up") == [(("hca", "1"), 0)]


def test_devices_have_one_series_each_stalled_or_not():
    ports = (RdmaPort(device="dual", port=1), RdmaPort(device="dual", port=2))
    reading = RdmaReading(ports=ports, stalled=("stuck",), read_errors={"dual": 3, "stuck": 0})
    assert samples(reading, "device_stalled") == [(("dual",), 0), (("stuck",), 1)]
    assert samples(reading, "device_read_errors_total") == [(("dual",), 3), (("stuck",), 0)]
    assert len(samples(reading, "device_info")) == 1
    partly = RdmaReading(ports=ports, blocked={"dual": ("fw_ver",)})
    assert samples(partly, "device_stalled") == [(("dual",), 1)]
