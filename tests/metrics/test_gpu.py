"""The GPU series, as a scrape shows them."""

import re
from collections import Counter
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest

from ringwatch.metrics.gpu import READINGS, gpu_metrics
from ringwatch.model.gpu import Fabric, Gpu, GpuReading, MemoryHealth, NvLink, NvLinks
from tests.health.gpu_support import MIB, h100, h100_mig, lost, memory, node, nvlinks
from tests.labs.agent import Metrics
from tests.labs.prometheus import promtool_verdict

MAX_SERIES = 33
OLD_CARD = h100(2, fan_ratio=0.4, memory=MemoryHealth(corrected_pages=1, uncorrected_pages=2))
EVERY_KIND = node(h100(0), h100_mig(1), OLD_CARD, lost(3))


def scrape(reading, detail=()):
    return generate_latest(SimpleNamespace(collect=lambda: gpu_metrics(reading, detail))).decode()


def series(reading, detail=()):
    """By name and labels, less those of the first GPU."""
    lines = (line.rpartition(" ") for line in scrape(reading, detail).splitlines() if line[0] != "#")
    usual = r'ringwatch_gpu_|gpu="0",|,uuid="GPU-0"|\{gpu="0",uuid="GPU-0"\}'
    return {re.sub(usual, "", name): float(value) for name, _, value in lines}


def test_the_default_series():
    gpu = h100(
        0, memory=memory(corrected_errors=3, uncorrected_rows=2), nvlinks=nvlinks(down=[0], crc=4, replay=1)
    )
    assert series(node(gpu, cuda_version="13.1")) == {
        'info{model="NVIDIA H100",pci_bus_id="0000:1b:00.0",serial="1650",vbios="96.00"}': 1,
        'driver_info{cuda="13.1",version="590.48.01"}': 1,
        "readable": 1,
        "temperature_celsius": 68,
        "memory_temperature_celsius": 75,
        "temperature_margin_celsius": 19,
        "power_watts": 689.4,
        "power_limit_watts": 700,
        "energy_joules_total": 6_000_000.5,
        "utilization_ratio": 0.98,
        "processes": 0,
        "sm_active_ratio": 0.5,
        "tensor_active_ratio": 0.5,
        "sm_clock_hertz": 1830e6,
        'throttled{reason="power_cap"}': 1,
        'throttled{reason="sw_thermal"}': 0,
        'throttled{reason="hw_thermal"}': 0,
        'throttled{reason="hw_power_brake"}': 0,
        'throttled{reason="hw_slowdown"}': 0,
        "memory_used_bytes": 72_000 * MIB,
        "memory_total_bytes": 81_559 * MIB,
        'ecc_errors_total{kind="corrected"}': 3,
        'ecc_errors_total{kind="uncorrected"}': 0,
        'remapped_rows_total{kind="corrected"}': 0,
        'remapped_rows_total{kind="uncorrected"}': 2,
        "mig_enabled": 0,
        "pcie_link_generation": 5,
        "pcie_link_width": 16,
        "pcie_replays_total": 9,
        "nvlinks_active": 17,
        "nvlink_errors_total": 5,
        "nvlink_transmit_bytes_total": 5000,
        "nvlink_receive_bytes_total": 6000,
        "fabric_ready": 1,
    }


def test_no_kind_of_gpu_exceeds_its_share_of_series():
    counts = Counter(
        sample.labels.get("gpu") for metric in gpu_metrics(EVERY_KIND) for sample in metric.samples
    )
    assert max(counts.values()) == MAX_SERIES, "declare a new metric with `_detailed`"


def test_detail_adds_the_rest():
    reading = node(h100(0, nvlinks=nvlinks(down=[0], crc=4)))
    added = dict(series(reading, ["nvlink"]).items() - series(reading).items())
    assert len(added) == 18 * 4
    assert (added['nvlink_link_up{link="0"}'], added['nvlink_link_errors_total{kind="crc",link="3"}']) == (
        0,
        4,
    )
    in_a_rack = h100(4, fabric=Fabric(state="completed", cluster_uuid="ab-cd", clique=7))
    metrics = Metrics(scrape(node(*EVERY_KIND.every, in_a_rack), ["gpu", "nvlink"]))
    assert metrics.labels("gpu_fabric_info", "gpu", "cluster_uuid", "clique") == {("4", "ab-cd", "7")}
    absent = [family.name for family in READINGS if not metrics.series(family.name)]
    assert absent == [], "give the new field a healthy value in h100(), in tests/health/gpu_support.py"
    assert metrics.value("gpu_mig_memory_used_bytes", mig_uuid="MIG-2", gpu_instance="9") == 2 * MIB


def test_an_unread_value_is_absent_and_not_zero():
    names = series(GpuReading(gpus=(Gpu(index=0, uuid="GPU-0"),)), ["gpu", "nvlink"])
    assert [name.partition("{")[0] for name in names] == ["info", "readable"]


def test_a_sum_that_lacks_a_link_is_absent():
    links = (NvLink(active=True, errors={"crc": 1, "replay": 2}), NvLink(errors={"crc": 1}))
    assert (
        not {"nvlink_errors_total", "nvlinks_active"}
        & series(node(h100(0, nvlinks=NvLinks(links=links)))).keys()
    )


def test_a_lost_gpu_keeps_a_series():
    assert Metrics(scrape(EVERY_KIND)).value("gpu_readable", gpu="3", uuid="GPU-3") == 0


def test_a_node_without_gpus_has_no_series():
    assert series(GpuReading()) == {}


@pytest.mark.lab
def test_promtool_accepts_the_text():
    assert promtool_verdict(scrape(EVERY_KIND, ["gpu", "nvlink"])) == (0, "")
