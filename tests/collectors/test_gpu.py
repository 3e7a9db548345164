"""The GPU collector and its worker, on the real pynvml over the NVML stand-in."""

import asyncio
import contextlib
import ctypes.util
import math
import os
import random
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pynvml
import pytest
from msgspec.structs import replace

from ringwatch.collectors.base import CollectorError, CollectorHungError, CollectorLoop
from ringwatch.collectors.gpu import GpuCollector
from ringwatch.model.gpu import GpuProcess, GpuReading, GpuUse, UnreadableGpu
from tests.labs import support
from tests.labs.hostile import opening_hangs
from tests.labs.nvml import EVERY_CALL, NvmlLab, h100, h100_mig, l40s
from tests.labs.support import until
from tests.labs.sysfs import SysfsTree

pytestmark = pytest.mark.lab

MIB = 1 << 20
SLACK = 3
SHORT_TIMEOUT = 1
CLOSE_SECONDS = 1
IDLE = GpuUse(processes=(), memory_used_bytes=0, utilization_ratio=0, mig=False, shareable=True)


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    lab = NvmlLab(tmp_path / "nvml")
    # Without the rates, which a first read lacks, two reads of an unchanged GPU are equal.
    lab.set_gpus([h100(index, activity_percent=None, nvlink_transmit_kib=None) for index in range(2)])
    for name, value in {**lab.environment, "LD_LIBRARY_PATH": str(lab.library_dir)}.items():
        monkeypatch.setenv(name, value)
    return lab


@pytest.fixture
def no_library(monkeypatch):
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has NVML")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


@pytest.fixture
def sysfs(tmp_path):
    return SysfsTree(tmp_path / "sys")


@pytest.fixture
async def make_collector(sysfs, monkeypatch):
    # On a busy machine, a hang would pass for want of CPU.
    monkeypatch.setattr("ringwatch.collectors.nvml_client.STARVED_SHARE", math.inf)
    collectors = []

    def make(timeout=30):
        collectors.append(GpuCollector(sysfs.root, timeout))
        return collectors[-1]

    yield make
    for collector in collectors:
        await collector.close()


@pytest.fixture
def collector(make_collector):
    return make_collector()


def worker_pids():
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    return [int(pid) for pid in children if b"workers/nvml.py" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def uuids(gpus):
    return [gpu.uuid for gpu in gpus]


# What is read


async def test_utilisation_is_absent_under_mig(nvml, collector):
    nvml.set_gpus([h100_mig(0)])
    (gpu,) = (await collector.read()).gpus
    assert (gpu.temperature_celsius, gpu.power_watts) == (42, 71.27)
    assert gpu.use == replace(IDLE, mig=True, utilization_ratio=None, memory_used_bytes=59 * MIB)


async def test_a_card_that_lacks_mig_has_it_off(nvml, collector):
    nvml.set_gpus([l40s(0)])
    (gpu,) = (await collector.read()).gpus
    assert (gpu.model, gpu.temperature_celsius, gpu.power_watts) == ("NVIDIA L40S", 64, 183.28)
    assert gpu.use == replace(IDLE, utilization_ratio=1)


@pytest.mark.parametrize(("preset", "card"), [(h100, "h100"), (h100_mig, "h100-mig"), (l40s, "l40s")])
def test_presets_match_the_captures_of_real_cards(preset, card):
    capture = (support.third_party_data("gpu") / f"nvidia-smi-{card}.txt").read_text()
    names, values = re.search(r"^(timestamp, driver_version.*)\n(.*)", capture, re.MULTILINE).groups()
    queried = dict(zip(names.split(", "), values.split(", "), strict=True))
    report = capture.partition("# idle :: query (-q)")[2]

    def shown(label, section=""):
        return re.search(rf"{section}.*?{label} +: ([^\n]+)", report, re.DOTALL)[1]

    gpu = preset(0)
    modes = {None: "N/A", 0: "Disabled", 1: "Enabled"}
    utilization = "N/A" if gpu.utilization_percent is None else f"{gpu.utilization_percent} %"
    assert shown("Product Name") == gpu.model
    assert shown("Driver Version") == gpu.driver_version
    assert shown("GPU Current Temp") == f"{gpu.temperature_celsius} C"
    assert shown("Average Power Draw") == f"{gpu.power_milliwatts / 1000} W"
    assert shown("GPU T.Limit Temp") == f"{gpu.margin_celsius} C"
    assert shown("Current Power Limit") == f"{gpu.power_limit_milliwatts / 1000:.2f} W"
    assert shown("SM", "\n    Max Clocks") == f"{gpu.max_sm_clock_mhz} MHz"
    assert shown("Current", "PCIe Generation") == str(gpu.pcie_generation)
    assert shown("Total", "\n    FB Memory Usage") == f"{gpu.memory_total_mib} MiB"
    assert shown("Reserved", "\n    FB Memory Usage") == f"{gpu.memory_reserved_mib} MiB"
    assert shown("Used", "\n    FB Memory Usage") == f"{gpu.memory_used_mib} MiB"
    assert shown("GPU", "\n    Utilization") == utilization
    assert shown("Current", "MIG Mode") == modes[gpu.mig]
    assert shown("Pending", "MIG Mode") == modes[gpu.mig_pending]
    assert queried["compute_cap"] == f"{gpu.capability_major}.{gpu.capability_minor}"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"processes": [(7, 512), (8, None)]}, {"processes": (GpuProcess(7, 512 * MIB), GpuProcess(8))}),
        ({"memory_used_mib": 70_000}, {"memory_used_bytes": 70_000 * MIB}),
        ({"utilization_percent": 87}, {"utilization_ratio": 0.87}),
        ({"mig_pending": 1}, {"mig": True}),
        ({"compute_mode": pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS}, {"shareable": False}),
        ({"compute_mode": pynvml.NVML_COMPUTEMODE_PROHIBITED}, {"shareable": False}),
    ],
)
async def test_use_follows_the_gpu(nvml, collector, change, expected):
    first, second = uuids(nvml.gpus)
    assert await collector.read_use() == {first: IDLE, second: IDLE}
    nvml.change(1, **change)
    assert await collector.read_use() == {first: IDLE, second: replace(IDLE, **expected)}


async def test_reading_use_makes_no_other_call(nvml, collector):
    for call in ("nvmlDeviceGetTemperature", "nvmlDeviceGetPowerUsage", "nvmlSystemGetDriverVersion"):
        nvml.segfault(call)
    assert list(await collector.read_use()) == uuids(nvml.gpus)


# What a failed call costs


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_UNKNOWN])
async def test_a_failed_call_costs_that_value_only(nvml, collector, code):
    first, second = (await collector.read()).gpus
    nvml.fail("nvmlDeviceGetPowerUsage", code, gpu=1)
    assert (await collector.read()).gpus == (first, replace(second, power_watts=None))


@pytest.mark.parametrize(
    ("call", "field"),
    [("nvmlDeviceGetMigMode", "mig"), ("nvmlDeviceGetComputeRunningProcesses", "processes")],
)
async def test_a_refused_signal_is_unknown_and_not_idle(nvml, collector, call, field):
    nvml.fail(call, pynvml.NVML_ERROR_NO_PERMISSION)
    assert set((await collector.read_use()).values()) == {replace(IDLE, **{field: None})}


async def test_a_name_that_is_not_utf8_costs_the_name_only(nvml, collector):
    nvml.change(0, model=os.fsdecode(b"\xff\xff"))
    gpu = (await collector.read()).gpus[0]
    assert (gpu.model, gpu.temperature_celsius) == ("", 41)


async def test_a_gpu_that_cannot_be_opened_costs_that_gpu_only(nvml, collector):
    nvml.fail("nvmlDeviceGetHandleByIndex", pynvml.NVML_ERROR_NO_PERMISSION, gpu=0)
    reading = await collector.read()
    assert uuids(reading.gpus) == [nvml.gpus[1].uuid]
    assert reading.unreadable == (UnreadableGpu(0, "Insufficient Permissions", denied=True),)
    with pytest.raises(CollectorError, match="cannot open GPU 0: Insufficient Permissions"):
        await collector.read_use()


@pytest.mark.parametrize("call", [EVERY_CALL, "nvmlDeviceGetTemperature"])
async def test_a_lost_gpu_keeps_its_identity_even_for_a_new_worker(nvml, collector, call):
    healthy = await collector.read()
    await collector.close()
    nvml.fail(call, pynvml.NVML_ERROR_GPU_IS_LOST, gpu=1)
    lost = UnreadableGpu(1, "GPU is lost", True, nvml.gpus[1].uuid, nvml.gpus[1].pci_address)
    assert await collector.read() == replace(healthy, gpus=healthy.gpus[:1], unreadable=(lost,))
    nvml.repair()
    assert await collector.read() == healthy


async def test_an_unreadable_gpu_does_not_take_the_identity_of_one_that_moved(nvml, collector):
    await collector.read()
    nvml.set_gpus(reversed(nvml.gpus))
    nvml.fail(EVERY_CALL, pynvml.NVML_ERROR_GPU_IS_LOST, gpu=1)
    reading = await collector.read()
    assert reading.unreadable[0].uuid not in uuids(reading.gpus)


async def test_the_worker_stays_when_every_gpu_is_lost(nvml, collector):
    nvml.fail("nvmlDeviceGetHandleByIndex", pynvml.NVML_ERROR_GPU_IS_LOST)
    for _ in range(2):
        assert [gpu.lost for gpu in (await collector.read()).unreadable] == [True, True]
    assert nvml.count("init") == 1


@pytest.mark.parametrize(
    "calls",
    [[EVERY_CALL], ["nvmlDeviceGetHandleByIndex"], ["nvmlDeviceGetTemperature", "nvmlDeviceGetMemoryInfo"]],
)
async def test_unknown_errors_from_every_gpu_are_lost_access(nvml, collector, calls):
    healthy = await collector.read()
    for call in calls:
        nvml.fail(call, pynvml.NVML_ERROR_UNKNOWN)
    with pytest.raises(CollectorError, match=r"Unknown Error.*lost access.*restart the agent's container"):
        await collector.read()
    nvml.repair()
    assert await collector.read() == healthy
    assert nvml.count("init") == 2


async def test_a_gpu_that_needs_a_reset_says_so(nvml, collector):
    nvml.fail(EVERY_CALL, pynvml.NVML_ERROR_RESET_REQUIRED, gpu=1)
    assert [(gpu.index, gpu.needs_reset) for gpu in (await collector.read()).unreadable] == [(1, True)]


# NVML's list and the PCI bus


@pytest.mark.parametrize(("visible", "unlisted"), [("all", ("0000:db:00.0",)), ("0,1", ())])
async def test_a_gpu_is_unlisted_unless_the_container_hides_it(
    nvml, sysfs, collector, monkeypatch, visible, unlisted
):
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", visible)
    for address in [*(gpu.pci_address for gpu in nvml.gpus), "0000:db:00.0"]:
        sysfs.add_gpu(address)
    for address, driver in [
        ("0000:e1:00.0", "vfio-pci"),
        ("0000:e2:00.0", "nouveau"),
        ("0000:e3:00.0", None),
    ]:
        sysfs.add_pci_function(address, vendor="0x10de", device="0", pci_class="0x030200", driver=driver)
    for _ in range(2):
        reading = await collector.read()
        assert (reading.unlisted, reading.passed_through) == (unlisted, ("0000:e1:00.0",))
    assert nvml.count("init") == 1


async def test_a_new_worker_looks_for_a_gpu_that_left_the_list(nvml, sysfs, collector):
    for gpu in nvml.gpus:
        sysfs.add_gpu(gpu.pci_address)
    await collector.read()
    nvml.set_gpus(nvml.gpus[:1])
    for _ in range(3):
        assert len((await collector.read()).gpus) == 1
    assert (nvml.count("init"), nvml.count("shutdown")) == (2, 1)


# No GPU, no driver, or a broken one


@pytest.mark.usefixtures("no_library")
@pytest.mark.parametrize("lender", ["vfio-pci", "nvgrace_gpu_vfio_pci", "pci-stub", "pciback"])
async def test_a_node_without_gpus_reads_empty_and_keeps_no_worker(sysfs, collector, lender):
    for bus, vendor, pci_class, driver in [
        (1, "0x1a03", "0x030000", "ast"),  # the management controller's display
        (2, "0x10de", "0x068000", None),  # an NVSwitch
        (3, "0x10de", "0x030200", lender),
    ]:
        sysfs.add_pci_function(
            f"0000:0{bus}:00.0", vendor=vendor, device="0", pci_class=pci_class, driver=driver
        )
    assert await collector.read() == GpuReading(passed_through=("0000:03:00.0",))
    assert await collector.read_use() == {}
    assert worker_pids() == []


@pytest.mark.usefixtures("no_library")
async def test_gpus_without_the_library_are_an_error_that_says_what_to_set(sysfs, collector):
    settings = r"has 1 NVIDIA GPU.*Library Not Found.*gpu\.driverPath.*runtimeClassName.*_CAPABILITIES"
    sysfs.add_gpu("0000:1b:00.0")
    with pytest.raises(CollectorError, match=settings):
        await collector.read()


async def test_gpus_that_nvml_does_not_list_are_an_error(nvml, sysfs, collector):
    nvml.set_gpus([])
    sysfs.add_gpu("0000:1b:00.0")
    with pytest.raises(CollectorError, match=r"NVML lists none.*NVIDIA_VISIBLE_DEVICES"):
        await collector.read()


async def test_a_driver_that_arrives_later_is_found_without_a_worker_for_each_read(nvml, collector):
    nvml.fail("nvmlInit", pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    assert await collector.read() == GpuReading()
    nvml.repair()
    assert await collector.read() == GpuReading()
    async with asyncio.timeout(30):
        while not (gpus := (await collector.read()).gpus):  # noqa: ASYNC110 - nothing announces a driver
            await asyncio.sleep(0.05)
    assert uuids(gpus) == uuids(nvml.gpus)


@pytest.mark.parametrize(
    ("code", "fix"),
    [
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "load the nvidia kernel module"),
        (pynvml.NVML_ERROR_NO_PERMISSION, "open /dev/nvidia"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "complete the upgrade"),
        (pynvml.NVML_ERROR_UNKNOWN, "nvidia-smi"),
    ],
)
async def test_readings_come_back_after_an_init_error(nvml, sysfs, collector, code, fix):
    sysfs.add_gpu(nvml.gpus[0].pci_address)
    nvml.fail("nvmlInit", code)
    with pytest.raises(CollectorError, match=fix):
        await collector.read()
    assert worker_pids() == []
    nvml.repair()
    assert uuids((await collector.read()).gpus) == uuids(nvml.gpus)


@pytest.mark.parametrize("call", [EVERY_CALL, "nvmlDeviceGetPowerUsage"])
async def test_readings_come_back_after_the_driver_went_away(nvml, sysfs, collector, call):
    sysfs.add_gpu(nvml.gpus[0].pci_address)
    healthy = await collector.read()
    nvml.fail(call, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    with pytest.raises(CollectorError, match="Driver Not Loaded"):
        await collector.read()
    assert nvml.shut_down_in_order
    nvml.repair()
    assert await collector.read() == healthy


# Hangs and crashes


@pytest.mark.parametrize(
    ("fault", "message"),
    [(NvmlLab.hang, "did not answer"), (NvmlLab.segfault, "signal 11"), (NvmlLab.print_garbage, "garbage")],
)
async def test_readings_come_back_after_the_library_misbehaved(nvml, make_collector, fault, message):
    collector = make_collector(SHORT_TIMEOUT)
    healthy = await collector.read()
    fault(nvml, "nvmlDeviceGetTemperature", gpu=1)
    with pytest.raises(CollectorError, match=message):
        await collector.read()
    assert worker_pids() == []
    nvml.repair()
    assert await collector.read() == healthy


@pytest.mark.parametrize(("fault", "is_hung"), [(NvmlLab.hang, True), (NvmlLab.segfault, False)])
async def test_the_collector_tells_a_hang_from_other_failures(nvml, make_collector, fault, is_hung):
    collector = CollectorLoop("gpu", make_collector(SHORT_TIMEOUT), 0.2, lambda: None)
    fault(nvml, "nvmlDeviceGetTemperature")
    running = asyncio.create_task(collector.run())
    await collector.tried.wait()
    assert (collector.status().success, collector.status().hung) == (False, is_hung)
    nvml.repair()
    await until(lambda: collector.status().success and not collector.status().hung, "a reading")
    running.cancel()
    await asyncio.wait([running])


@pytest.mark.usefixtures("nvml")
async def test_a_hung_disk_under_the_interpreter_is_no_hung_driver(make_collector, monkeypatch, tmp_path):
    monkeypatch.setattr("ringwatch.collectors.nvml_client.LOAD_TIMEOUT", SHORT_TIMEOUT)
    monkeypatch.setattr(sys, "executable", shutil.copy(sys.executable, tmp_path))
    with opening_hangs(sys.executable), pytest.raises(CollectorError, match="did not load") as failure:
        await make_collector().read()
    assert not isinstance(failure.value, CollectorHungError)


async def test_reads_that_queue_behind_a_hang_share_one_deadline(nvml, make_collector):
    collector = make_collector(SHORT_TIMEOUT)
    await collector.read()
    nvml.hang()
    async with asyncio.timeout(SLACK * (SHORT_TIMEOUT + CLOSE_SECONDS)):
        errors = await asyncio.gather(*(collector.read_use() for _ in range(20)), return_exceptions=True)
    assert {repr(error) for error in errors} == {
        repr(CollectorHungError("cannot read NVML: the worker did not answer within 1 s"))
    }


@pytest.mark.parametrize("slow_call", ["nvmlInit", "nvmlDeviceGetHandleByIndex"])
async def test_the_start_may_take_longer_than_a_read(nvml, make_collector, slow_call):
    nvml.hang(slow_call)
    read = asyncio.create_task(make_collector(SHORT_TIMEOUT).read())
    await until(lambda: nvml.count("hang"), "the slow call")
    await asyncio.wait([read], timeout=2 * SHORT_TIMEOUT)
    nvml.repair()
    assert uuids((await read).gpus) == uuids(nvml.gpus)


async def test_the_start_has_a_deadline_too(nvml, make_collector, monkeypatch):
    monkeypatch.setattr("ringwatch.collectors.nvml_client.START_TIMEOUT", 1)
    nvml.hang("nvmlInit")
    with pytest.raises(CollectorError, match="did not answer within 1 s"):
        await make_collector().read()


async def test_a_worker_killed_between_reads_is_replaced(nvml, collector):
    healthy = await collector.read()
    (pid,) = worker_pids()
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(CollectorError):  # This read races with the news of the worker's death.
        await collector.read()
    assert await collector.read() == healthy


async def test_no_worker_starts_behind_one_that_cannot_be_killed(nvml, make_collector, monkeypatch):
    collector = make_collector(SHORT_TIMEOUT)
    healthy = await collector.read()
    (pid,) = worker_pids()
    assert collector.stuck_pid is None
    nvml.hang()
    # Only the kernel can put a process into state D. Signals that do nothing look the same from outside.
    with monkeypatch.context() as state_d:
        state_d.setattr(os, "kill", lambda *_: None)
        state_d.setattr(os, "killpg", lambda *_: None)
        with pytest.raises(CollectorError, match="did not answer"):
            await collector.read()
        await collector.close()
        with pytest.raises(CollectorHungError, match=f"pid {pid}.*survived SIGKILL"):
            await collector.read()
        assert [collector.stuck_pid] == worker_pids() == [pid]
    os.kill(pid, signal.SIGKILL)
    # A worker that is on its way out is no longer stuck, but is still in the way.
    await until(lambda: not Path(f"/proc/{pid}").exists() and not collector.stuck_pid, "the worker's end")
    nvml.repair()
    assert await collector.read() == healthy


# Closing, concurrency and cancellation


async def test_one_worker_serves_until_close_shuts_nvml_down(nvml, collector):
    healthy = await collector.read()
    await collector.read_use()
    assert (nvml.initialised, nvml.count("init")) == (True, 1)
    await collector.close()
    assert (nvml.initialised, nvml.shut_down_in_order, worker_pids()) == (False, True, [])
    assert await collector.read() == healthy


@pytest.mark.parametrize("hung_call", ["nvmlInit", "nvmlDeviceGetUUID"])
async def test_close_ends_hung_reads_promptly(nvml, collector, hung_call):
    nvml.hang(hung_call)
    reads = [asyncio.create_task(read()) for read in (collector.read, collector.read_use)]
    await until(lambda: nvml.count("hang"), "the hang")
    started = time.monotonic()
    await asyncio.gather(collector.close(), collector.close())
    assert time.monotonic() - started < SLACK * CLOSE_SECONDS
    assert worker_pids() == []
    for read in reads:
        with pytest.raises(CollectorError, match="closed"):
            await read


async def test_a_read_that_starts_during_close_gets_a_new_worker(nvml, collector):
    healthy = await collector.read()
    assert await asyncio.gather(collector.close(), collector.read()) == [None, healthy]
    assert (nvml.count("init"), nvml.count("shutdown")) == (2, 1)


async def test_concurrent_reads_each_get_their_own_reply(nvml, collector):
    replies = await asyncio.gather(*(read() for read in [collector.read, collector.read_use] * 20))
    assert replies == [await collector.read(), await collector.read_use()] * 20
    assert nvml.count("init") == 1


async def test_the_reply_to_a_cancelled_read_goes_to_nobody(nvml, collector):
    nvml.hang("nvmlDeviceGetUUID", gpu=1)
    read = asyncio.create_task(collector.read())
    await until(lambda: nvml.count("hang"), "GPU 0 to have been read")
    read.cancel()
    nvml.change(0, temperature_celsius=90)
    nvml.repair()
    assert (await collector.read()).gpus[0].temperature_celsius == 90
    assert nvml.count("init") == 1


async def test_a_hung_worker_is_stopped_even_if_its_caller_gave_up(nvml, make_collector):
    nvml.hang("nvmlDeviceGetUUID")
    read = asyncio.create_task(make_collector(SHORT_TIMEOUT).read())
    await until(lambda: nvml.count("hang"), "the hang")
    read.cancel()
    await until(lambda: not nvml.initialised, "the worker's end")
    assert nvml.count("init") == 1


async def test_replies_stay_in_step_wherever_calls_are_cancelled(nvml, collector):
    dice = random.Random(0)
    for temperature in range(60):
        calls = dice.choices([collector.read, collector.read_use, collector.close], weights=[3, 3, 1], k=4)
        tasks = [asyncio.create_task(call()) for call in calls]
        for task in dice.sample(tasks, k=3):
            for _ in range(dice.randrange(6)):
                await asyncio.sleep(0)
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert all("closed" in str(outcome) for outcome in outcomes if isinstance(outcome, Exception))
        nvml.change(0, temperature_celsius=temperature)
        assert (await collector.read()).gpus[0].temperature_celsius == temperature
        assert len(worker_pids()) == 1
