"""The series under dcgm-exporter's names."""

import re
from types import SimpleNamespace

from prometheus_client import generate_latest

from ringwatch.metrics.dcgm import FIELDS, DcgmInputs, dcgm_metrics
from ringwatch.model.kernel import KernelReading, XidCount
from ringwatch.model.node import Owner
from ringwatch.model.snapshot import Readings
from tests.health.gpu_support import h100, h100_mig, lost, memory, node, nvlinks
from tests.labs import support
from tests.labs.agent import Metrics

LABELS = {
    "gpu": "0",
    "UUID": "GPU-0",
    "pci_bus_id": "00000000:1B:00.0",
    "device": "nvidia0",
    "modelName": "NVIDIA H100",
    "Hostname": "node-a",
    "hostname": "node-a",
    "DCGM_FI_DRIVER_VERSION": "590.48.01",
}


def scrape(gpus, *, is_fresh=True, xids=(), owners=()):
    readings = Readings(gpu=gpus if is_fresh else None, kmsg=KernelReading(xids=xids))
    snapshot = SimpleNamespace(node="node-a", readings=readings, known_gpus=gpus, owners=owners, parts=())
    return Metrics(
        generate_latest(SimpleNamespace(collect=lambda: dcgm_metrics(DcgmInputs.of(snapshot)))).decode(),
        "DCGM_FI_",
    )


def test_names_and_units():
    errors = memory(corrected_errors=1, uncorrected_errors=2, corrected_rows=3, uncorrected_rows=4)
    metrics = scrape(node(h100(0, memory=errors, nvlinks=nvlinks(crc=5, replay=6, recovery=7))))
    names = (field.name.removeprefix("DCGM_FI_") for field in FIELDS)
    profiling = (
        "GR_ENGINE_ACTIVE SM_ACTIVE SM_OCCUPANCY PIPE_TENSOR_ACTIVE DRAM_ACTIVE PCIE_TX_BYTES PCIE_RX_BYTES"
    )
    assert {name: metrics.value(name, **LABELS) for name in names} == {
        "DEV_SM_CLOCK": 1830,
        "DEV_MEM_CLOCK": 2619,
        "DEV_GPU_TEMP": 68,
        "DEV_MEMORY_TEMP": 75,
        "DEV_POWER_USAGE": 689.4,
        "DEV_TOTAL_ENERGY_CONSUMPTION": 6_000_000_500,
        "DEV_GPU_UTIL": 98,
        "DEV_MEM_COPY_UTIL": 45,
        "DEV_ENC_UTIL": 3,
        "DEV_DEC_UTIL": 4,
        "DEV_FB_USED": 72_000,
        "DEV_FB_FREE": 9080,
        "DEV_FB_RESERVED": 479,
        "DEV_ECC_SBE_VOL_TOTAL": 1,
        "DEV_ECC_DBE_VOL_TOTAL": 2,
        "DEV_CORRECTABLE_REMAPPED_ROWS": 3,
        "DEV_UNCORRECTABLE_REMAPPED_ROWS": 4,
        "DEV_ROW_REMAP_FAILURE": 0,
        "DEV_PCIE_REPLAY_COUNTER": 9,
        "DEV_NVLINK_BANDWIDTH_TOTAL": 2,
        "DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": 5,
        "DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL": 6,
        "DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL": 7,
        "DEV_XID_ERRORS": 0,
        **{f"PROF_{name}": 0.5 for name in profiling.split()},
    }
    assert metrics.series("DEV_GPU_TEMP")[0].labels == LABELS


def test_the_default_fields_of_dcgm_exporter_are_there_and_no_name_is_made_up():
    counters = (support.third_party_data("gpu") / "dcgm-default-counters.csv").read_text()
    default = set(re.findall(r"^(DCGM_FI_\w+) *, *(?:gauge|counter)", counters, re.MULTILINE))
    ours = {field.name for field in FIELDS}
    assert default - ours == {"DCGM_FI_DEV_VGPU_LICENSE_STATUS"}
    assert ours <= set(re.findall(r"DCGM_FI_\w+", counters))


def test_an_owned_gpu_has_one_series_with_its_owner():
    owners = (
        Owner(uuid="GPU-0", namespace="ml", pod="train-1", container="main"),
        Owner(uuid="GPU-0", namespace="ml", pod="train-0", container="main"),
        Owner(uuid="GPU-1", job="4711"),
    )
    series = scrape(node(*map(h100, range(3))), owners=owners).series("DEV_GPU_UTIL")
    assert [
        {name: value for name, value in each.labels.items() if name not in LABELS} for each in series
    ] == [
        {"namespace": "ml", "pod": "train-0", "container": "main"},
        {"hpc_job": "4711"},
        {},
    ]


def test_under_mig_each_instance_has_the_series():
    metrics = scrape(node(h100_mig(0, count=3)))
    assert {each.labels["GPU_I_ID"]: each.value for each in metrics.series("DEV_FB_USED")} == {
        "7": 0,
        "8": 1,
        "9": 2,
    }
    instance = {"GPU_I_ID": "9", "GPU_I_PROFILE": "1g.10gb", **LABELS}
    assert metrics.value("DEV_FB_FREE", **instance) == 9984 - 2
    assert metrics.value("PROF_PIPE_TENSOR_ACTIVE", **instance) == 0.125
    assert metrics.value("DEV_GPU_TEMP", **instance) == 68
    assert metrics.value("DEV_GPU_UTIL") is None


def test_the_last_xid_shows_for_a_lost_gpu_and_while_nvml_hangs():
    xids = tuple(
        XidCount(pci_address=lost(1).pci_address, code=code, count=1, last_seen=when)
        for code, when in [(79, 20), (13, 10)]
    )
    metrics = scrape(node(h100(0), lost(1)), is_fresh=False, xids=xids)
    assert {each.labels["UUID"]: each.value for each in metrics.series("DEV_XID_ERRORS")} == {
        "GPU-0": 0,
        "GPU-1": 79,
    }
    assert metrics.labels("DEV_XID_ERRORS", "err_code", "err_msg") == {("79", "the GPU fell off the bus")}
    assert metrics.value("DEV_GPU_TEMP") is None
