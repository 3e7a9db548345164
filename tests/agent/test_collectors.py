"""A node of eight H100s, read by the running agent and seen on /metrics, in health and while it breaks."""

import time
from types import SimpleNamespace

import pytest

from ringwatch.model.snapshot import Readings
from tests.labs.agent import Agent
from tests.labs.kmsg import KernelLog, xid
from tests.labs.nvml import NvmlLab, h100
from tests.labs.own_namespace import own_namespace
from tests.labs.pci import PciLab
from tests.labs.prometheus import promtool_verdict
from tests.labs.sysfs import H100_INFINIBAND, SysfsTree

pytestmark = pytest.mark.lab

MIB = 1 << 20
GPUS = [
    h100(n, temperature_celsius=40 + n, power_milliwatts=70_500 + 1000 * n, memory_used_mib=n)
    for n in range(8)
]
DEVICES = [*H100_INFINIBAND, "mlx5_bond_0"]
OTHER_COLLECTORS = tuple(name for name in Readings.__struct_fields__ if name != "gpu")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    tree = SysfsTree(folder / "sys").h100_node()
    nvml = NvmlLab(folder / "nvml")
    nvml.set_gpus(GPUS)
    environment = nvml.environment | {"LD_LIBRARY_PATH": nvml.library_dir}
    with own_namespace() as ip:
        ip("link set lo up", "link add ib0 mtu 4092 type veth peer name switch")
        with Agent(folder, environment=environment, collect_interval="1s", include_interfaces="ib0") as agent:
            yield SimpleNamespace(agent=agent, tree=tree, nvml=nvml, ip=ip)


def scrape_when(node, condition, what):
    return node.agent.wait_for(lambda metrics: condition(metrics) and metrics, what)


def healthy_scrape(node):
    return scrape_when(node, lambda m: m.value("collector_success") == len(OTHER_COLLECTORS) + 1, "readings")


def table(metrics, name, *keys):
    """A metric's values by its labels, which must be `keys` and no others."""
    series = metrics.series(name)
    assert all(sample.labels.keys() == set(keys) for sample in series)
    return {tuple(sample.labels[key] for key in keys): sample.value for sample in series}


def test_gpus(node):
    metrics = healthy_scrape(node)
    gpus = {(str(index), gpu.uuid): gpu for index, gpu in enumerate(GPUS)}
    for name, value_of in {
        "gpu_temperature_celsius": lambda gpu: gpu.temperature_celsius,
        "gpu_power_watts": lambda gpu: gpu.power_milliwatts / 1000,
        "gpu_memory_used_bytes": lambda gpu: gpu.memory_used_mib * MIB,
    }.items():
        assert table(metrics, name, "gpu", "uuid") == {labels: value_of(gpu) for labels, gpu in gpus.items()}
    assert metrics.labels("gpu_info", "gpu", "uuid", "pci_bus_id", "model") == {
        (*labels, gpu.pci_address, gpu.model) for labels, gpu in gpus.items()
    }


def test_rdma_ports(node):
    metrics = healthy_scrape(node)

    def words(device, counter):
        return int((node.tree.port(device) / "counters" / counter).read_text())

    for name, value_of in {
        "rdma_port_up": lambda _: 1,
        "rdma_port_rate_bytes_per_second": lambda device: 25e9 if "bond" in device else 50e9,
        "rdma_port_receive_bytes_total": lambda device: 4 * words(device, "port_rcv_data"),
        "rdma_port_transmit_bytes_total": lambda device: 4 * words(device, "port_xmit_data"),
    }.items():
        assert table(metrics, name, "device", "port") == {(each, "1"): value_of(each) for each in DEVICES}

    errors = table(metrics, "rdma_port_errors_total", "device", "port", "counter")
    assert errors.keys() >= {
        (each, "1", name) for each in DEVICES for name in ("symbol_error", "packet_seq_err")
    }
    assert set(errors.values()) == {0}  # so no traffic counter is among them

    of_probes = "traffic_class", "service_level", "pkey"
    info = table(metrics, "rdma_port_info", "device", "port", "netdev", "link_layer", *of_probes, "rail")
    assert {labels[:4] for labels in info} == {
        *((device, "1", f"ib{n}", "InfiniBand") for n, device in enumerate(H100_INFINIBAND)),
        ("mlx5_bond_0", "1", "bond0", "Ethernet"),
    }
    assert len({rail for *_, rail in info if rail}) == len(DEVICES)


def test_interfaces(node):
    metrics = healthy_scrape(node)
    assert table(metrics, "netdev_mtu_bytes", "device") == {("ib0",): 4092}
    for name in ("netdev_up", "netdev_receive_bytes_total", "netdev_transmit_bytes_total"):
        assert table(metrics, name, "device") == {("ib0",): 0}

    node.ip("link set ib0 up", "link set switch up")
    scrape_when(node, lambda metrics: metrics.value("netdev_up", device="ib0"), "the link to come up")


def test_the_bus(node):
    metrics = healthy_scrape(node)
    cards = {(device, PciLab(node.tree).address(device)): 1 for device in DEVICES}
    assert table(metrics, "pci_card_link_ratio", "device", "pci_bus_id") == cards
    assert table(metrics, "pci_card_info", "device", "pci_bus_id", "state") == {
        (*labels, "present"): 1 for labels in cards
    }


def test_a_fatal_xid_is_counted_and_is_critical_until_the_gpu_is_reset(node):
    gpu = GPUS[3]

    def fatal(metrics):
        return metrics.labels("finding", "severity", "device", cause="xid_fatal")

    healthy_scrape(node)
    KernelLog(node.agent.settings["kmsg"]).print(*[xid(gpu.pci_address, 48)] * 2)
    metrics = scrape_when(node, lambda metrics: metrics.value("gpu_xid_errors_total") == 2, "the Xids")
    assert table(metrics, "gpu_xid_errors_total", "gpu", "uuid", "xid") == {("3", gpu.uuid, "48"): 2}
    assert fatal(metrics) == {("critical", gpu.uuid)}

    node.nvml.change(3, energy_millijoules=1000)
    scrape_when(node, lambda metrics: not fatal(metrics), "the reset to be seen")


def test_promtool_accepts_the_exposition(node):
    text = healthy_scrape(node).text
    assert promtool_verdict(text) == (0, "")


def test_an_unreadable_counter_costs_that_value_only(node):
    def rdma_series(metrics):
        lines = (line for line in metrics.text.splitlines() if line.startswith("ringwatch_rdma_port_"))
        return set(lines)

    before = rdma_series(healthy_scrape(node))
    node.tree.set_counter("mlx5_4", "symbol_error", "N/A (no PMA)")
    try:
        after = scrape_when(node, lambda m: m.value("rdma_device_read_errors_total"), "a read error")
    finally:
        node.tree.set_counter("mlx5_4", "symbol_error", 0)
    assert before ^ rdma_series(after) == {
        'ringwatch_rdma_port_errors_total{counter="symbol_error",device="mlx5_4",port="1"} 0.0'
    }
    scrape_when(node, lambda metrics: rdma_series(metrics) == before, "the value to return")


@pytest.mark.parametrize(
    ("fault", "error"),
    [("hang", "did not answer"), ("segfault", "Segmentation fault"), ("print_garbage", "not a message")],
)
def test_a_broken_nvml_costs_the_gpu_series_until_it_is_repaired(node, fault, error):
    healthy_scrape(node)
    getattr(node.nvml, fault)("nvmlDeviceGetPowerUsage", gpu=5)
    try:
        scrape_when(node, lambda _: error in gpu_error(node), "the collector to fail")
        failed = time.time()

        def others_have_been_read_since(metrics):
            name = "collector_last_success_timestamp_seconds"
            return all(metrics.value(name, collector=each) > failed for each in OTHER_COLLECTORS)

        metrics = scrape_when(node, others_have_been_read_since, "fresh readings")
        assert metrics.value("collector_success", collector="gpu") == 0
        assert metrics.labels("collector_success", "collector") == {(each,) for each in OTHER_COLLECTORS}
        for name in ("gpu_info", "gpu_temperature_celsius", "gpu_power_watts", "gpu_memory_used_bytes"):
            assert metrics.value(name) is None
        assert node.agent.get("/healthz") == node.agent.get("/readyz") == "ok\n"
        assert len(node.agent.workers("nvml")) <= 1
    finally:
        node.nvml.repair()
    assert healthy_scrape(node).value("gpu_info") == len(GPUS)


def gpu_error(node):
    return next(each["error"] for each in node.agent.status()["collectors"] if each["name"] == "gpu")
