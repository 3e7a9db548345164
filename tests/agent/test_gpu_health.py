"""Eight H100s behind the running agent: its findings, and dcgm-exporter's dashboard on its series."""

import json
from functools import partial
from types import SimpleNamespace

import pynvml
import pytest

from tests.labs import support
from tests.labs.agent import Agent
from tests.labs.kmsg import KernelLog, xid
from tests.labs.nvml import EVERY_CALL, NvmlLab, h100_busy, h100_node, links
from tests.labs.prometheus import prometheus
from tests.labs.support import wait_for
from tests.labs.sysfs import SysfsTree

pytestmark = pytest.mark.lab

GPUS = h100_node(h100_busy)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    sysfs, nvml = SysfsTree(folder / "sys"), NvmlLab(folder / "nvml")
    for gpu in GPUS:
        sysfs.add_gpu(gpu.pci_address)
    nvml.set_gpus(GPUS)
    settings = {"RINGWATCH_DCGM_METRICS": "true", "RINGWATCH_EXPECT": "gpus=8,nvlinks=18,pcie_width=16"}
    environment = nvml.environment | settings | {"LD_LIBRARY_PATH": nvml.library_dir}
    with Agent(folder, environment=environment, backend="none") as agent:
        yield SimpleNamespace(agent=agent, nvml=nvml)


@pytest.fixture
def node(running):
    """Healthy before each test, and again after it."""
    wait_until_healthy(running.agent)
    yield running
    running.nvml.set_gpus(GPUS)
    running.nvml.repair()
    wait_until_healthy(running.agent)


def gpu_findings(metrics):
    return metrics.labels("finding", "cause", "severity", "device", component="gpu")


def wait_until_healthy(agent):
    agent.wait_for(lambda metrics: metrics.value("gpu_readable") == 8 and not gpu_findings(metrics), "health")


def test_the_first_scrape_that_shows_a_lost_gpu_has_its_finding(node):
    node.nvml.fail(EVERY_CALL, pynvml.NVML_ERROR_GPU_IS_LOST, gpu=5)
    metrics = node.agent.wait_for(lambda metrics: metrics.value("gpu_readable") == 7 and metrics, "the loss")
    assert gpu_findings(metrics) == {("gpu_lost", "critical", GPUS[5].uuid)}
    assert len(metrics.series("gpu_temperature_celsius")) == 7
    (finding,) = node.agent.findings("gpu_lost")
    assert f"PCI {GPUS[5].pci_address}, serial {GPUS[5].serial}" in finding["evidence"]


def test_faults_in_the_readings_become_findings(node):
    node.nvml.change(1, nvlinks=links(18, down=[4]))
    node.nvml.change(2, uncorrected_errors=1, remap_pending=1)
    expected = {
        ("nvlink_down", "critical", GPUS[1].uuid),
        ("gpu_ecc_uncorrectable", "critical", GPUS[2].uuid),
        ("gpu_remap_pending", "warning", GPUS[2].uuid),
    }
    node.agent.wait_for(lambda metrics: gpu_findings(metrics) == expected, "the findings")


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        (pynvml.NVML_ERROR_UNKNOWN, "has lost access"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "load the nvidia"),
    ],
)
def test_a_driver_out_of_reach_costs_the_series_and_blames_no_gpu(node, code, advice):
    node.nvml.fail(EVERY_CALL, code)
    wait_for(lambda: advice in node.agent.log, "the advice")
    metrics = node.agent.wait_for(
        lambda metrics: metrics.value("collector_success", collector="gpu") == 0 and metrics, "the failure"
    )
    assert (gpu_findings(metrics), metrics.series("gpu_temperature_celsius")) == (set(), [])
    assert "DCGM_FI_DEV_GPU_TEMP" not in metrics.text


def test_scrapes_do_not_reach_the_driver(node):
    hangs = node.nvml.count("hang")
    node.nvml.hang()
    wait_for(lambda: node.nvml.count("hang") > hangs, "the hang")
    assert all(node.agent.metrics().value("build_info") for _ in range(5))


@pytest.fixture(scope="module")
def query(running, tmp_path_factory):
    with prometheus(tmp_path_factory.mktemp("server") / "prometheus", [running.agent]) as query:
        yield query


@pytest.mark.usefixtures("node")
def test_prometheus_takes_the_dcgm_series(query):
    for expression, value in {
        "sum(DCGM_FI_DEV_GPU_UTIL)": 8 * 98,
        'DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{gpu="3"}': 0.6,
        "max(DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION)": GPUS[0].energy_millijoules,
    }.items():
        assert [each for _, each in wait_for(partial(query, expression), expression, timeout=60)] == [value]


def test_every_query_of_the_dcgm_dashboard_returns_data(node, query):
    dashboard = json.loads((support.third_party_data("gpu") / "dashboard-12239.json").read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(expressions) == 8
    series = wait_for(lambda: query("DCGM_FI_DEV_GPU_TEMP"), "the source of the variables", timeout=60)
    assert {(labels["instance"], labels["gpu"]) for labels, _ in series} == {
        (node.agent.address, str(index)) for index in range(8)
    }
    for template in expressions:
        expression = template.replace("$instance", node.agent.address).replace("$gpu", "0|7")
        results = wait_for(partial(query, expression), expression)
        assert len(results) == (1 if template.startswith(("sum", "avg")) else 2)
        assert all(value > 0 for _, value in results)


def test_a_reset_while_the_agent_was_stopped_clears_that_gpus_xid(tmp_path):
    nvml, log = NvmlLab(tmp_path / "nvml"), KernelLog(tmp_path / "kmsg")
    nvml.set_gpus(GPUS[:2])
    environment = nvml.environment | {"LD_LIBRARY_PATH": nvml.library_dir}
    fatal = [("xid_fatal", "critical", gpu.uuid) for gpu in GPUS[:2]]
    with Agent(tmp_path, environment=environment, backend="none") as agent:
        agent.wait_for(lambda metrics: metrics.value("gpu_readable") == 2, "the GPUs")
        log.print(*(xid(gpu.pci_address, 48) for gpu in GPUS[:2]))
        agent.wait_for(lambda metrics: gpu_findings(metrics) == set(fatal), "the Xids")
        agent.stop()
        nvml.change(0, energy_millijoules=5000)
        agent.start()
        agent.wait_for(lambda metrics: gpu_findings(metrics) == {fatal[1]}, "the reset to be seen")
