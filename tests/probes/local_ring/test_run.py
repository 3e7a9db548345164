"""The ring inside a node, with real workers on scripted libraries."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest

from ringwatch.collectors.gpu import GpuCollector
from ringwatch.model.gpu import Gpu
from ringwatch.model.node import OwnersReading
from ringwatch.model.rings import SkipReason
from ringwatch.probes.local_ring.run import check_local_ring, examine, visible_gpus
from ringwatch.probes.local_ring.trial import Failure, LocalTrialRunner, Phase
from tests.labs.agent import is_running
from tests.labs.local_ring import BIND_FAILED, LocalRingLab
from tests.labs.nccl import NcclLab
from tests.labs.support import shell_script, until


@pytest.fixture
async def lab(tmp_path, monkeypatch):
    lab = LocalRingLab(tmp_path)
    for name, value in lab.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    collector = GpuCollector(tmp_path, timeout=30)

    async def no_owners():
        return OwnersReading()

    async def check(python=None, timeout=60, **variables):
        reading = await collector.read()
        return await check_local_ring(
            python,
            os.environ | variables,
            reading,
            collector.read_use,
            timeout=timeout,
            read_owners=no_owners,
        )

    lab.check = check
    yield lab
    await collector.close()


async def hanging(lab, **options):
    """A check, and its worker's pid once that hangs in ncclCommInitAll."""
    lab.fail("hang")
    check = asyncio.create_task(lab.check(**options))
    return check, (await until(lab.trials, "the worker"))[0][0]


@pytest.mark.lab
class TestWithWorkers:
    async def test_it_rings_the_gpus_that_are_visible_and_idle(self, lab):
        lab.nvml.change(2, processes=[(4242, 500)])
        outcome = await lab.check(CUDA_VISIBLE_DEVICES="3,2,0")
        assert outcome.passed
        assert outcome.summary.endswith("among GPUs 0 and 3; GPU 2: process 4242 uses it")
        assert [gpus for _, gpus in lab.trials()] == [(0, 3)]

    async def test_fewer_than_two_are_not_checked(self, lab):
        assert "only one is visible" in (await lab.check(CUDA_VISIBLE_DEVICES="1")).obstacle.detail
        lab.nvml.change(0, processes=[(4242, 500)])
        assert (await lab.check(CUDA_VISIBLE_DEVICES="0,1")).obstacle.reason is SkipReason.GPU_OWNED
        assert lab.trials() == []

    async def test_a_crash_with_any_three_blames_no_gpu_even_behind_a_wrapper(self, lab, tmp_path):
        wrapper = shell_script(tmp_path / "python", f'{sys.executable} "$@"; exit')
        lab.fail("segfault", least=3)
        finding = (await lab.check(python=str(wrapper))).finding
        assert (finding.cause, finding.severity, finding.device) == ("init_crash", "warning", "")
        assert "SIGSEGV. Smallest failing set: GPUs 0, 1 and 2. Any 3 GPUs" in finding.evidence

    @pytest.mark.parametrize(
        ("place", "call", "smallest"),
        [("exchange", "ncclSend", "GPUs 2 and 3"), ("allreduce", "ncclAllReduce", "GPU 2")],
    )
    async def test_one_wrong_bit_names_its_gpu(self, lab, place, call, smallest):
        lab.fail("corrupt", at=place, gpus=[2])
        finding = (await lab.check()).finding
        assert (finding.cause, finding.severity) == ("local_ring_failed", "critical")
        assert (finding.component, finding.device) == ("gpu", lab.uuids[2])
        assert call in finding.evidence
        assert f"wrong data arrived. Smallest failing set: {smallest}." in finding.evidence

    async def test_a_pair_is_named_with_nccls_warning(self, lab):
        lab.fail("error", gpus=[1, 3], warning="peer access is not supported")
        finding = (await lab.check()).finding
        assert (finding.cause, finding.component, finding.device) == ("local_ring_failed", "gpu", "")
        assert "peer access is not supported" in finding.evidence
        assert "GPUs 1 and 3 fail together" in finding.evidence

    @pytest.mark.soak
    @pytest.mark.parametrize(("behaviour", "place"), [("hang", "init"), ("stall", "allreduce")])
    async def test_a_hang_is_a_finding_and_leaves_no_worker(self, lab, behaviour, place):
        lab.fail(behaviour, at=place, least=2)
        outcome = await lab.check(timeout=8, CUDA_VISIBLE_DEVICES="0,1")
        assert "it hung for 8 s. Smallest failing set: GPUs 0 and 1." in outcome.summary
        assert outcome.finding.cause == "local_ring_failed"
        assert not any(is_running(pid) for pid, _ in lab.trials())

    async def test_a_worker_that_waits_for_a_cpu_is_no_finding(self, lab):
        check, pid = await hanging(lab, timeout=4, CUDA_VISIBLE_DEVICES="0,1")
        hog = await asyncio.create_subprocess_exec("sh", "-c", "while :; do :; done")
        try:
            for each in (pid, hog.pid):
                os.sched_setaffinity(each, [min(os.sched_getaffinity(0))])
            lab.fail("spin")
            assert (await check).obstacle.reason is SkipReason.STARVED
        finally:
            hog.kill()
            await hog.wait()

    async def test_it_gives_way_to_a_job(self, lab):
        check, pid = await hanging(lab)
        lab.nvml.change(3, processes=[(pid, 500), (4242, 500)])
        assert "process 4242" in (await check).obstacle.detail
        assert not is_running(pid)

    async def test_a_worker_dumps_no_core_and_a_kill_from_outside_is_no_finding(self, lab):
        check, pid = await hanging(lab)
        limits = await asyncio.to_thread(Path(f"/proc/{pid}/limits").read_text)
        assert int(limits.partition("Max core file size")[2].split()[0]) <= 1
        os.kill(pid, signal.SIGKILL)
        assert (await check).obstacle.reason is SkipReason.WORKER_FAILED

    async def test_what_keeps_it_from_running_is_no_finding(self, lab, tmp_path):
        assert "cannot start" in (await lab.check(python=str(tmp_path / "none"))).obstacle.detail
        lab.fail("error", warning="Cuda failure 2 'out of memory'")
        assert (await lab.check()).obstacle.reason is SkipReason.GPU_OWNED

    @pytest.mark.parametrize(
        ("status", "cause"),
        [(802, "fabric_manager_down"), (803, "cuda_driver_mismatch"), (999, "local_ring_failed")],
    )
    async def test_cuda_that_does_not_start_is_a_finding_even_without_nccl(self, lab, status, cause):
        lab.fail_cuda(status)
        libraries = ":".join(map(str, lab.library_dirs[1:]))
        finding = (await lab.check(LD_LIBRARY_PATH=libraries, CUDA_VISIBLE_DEVICES="0,1")).finding
        assert (finding.cause, finding.severity, finding.device) == (cause, "warning", "")
        assert f"cuInit failed with {status}" in finding.evidence

    async def test_cuda_that_sees_no_gpu_is_no_finding(self, lab):
        lab.fail_cuda(100)
        assert (await lab.check()).obstacle.reason is SkipReason.NO_GPU

    @pytest.mark.parametrize(
        "warning",
        [
            BIND_FAILED.format(401, "the operation cannot be performed in the present state"),
            BIND_FAILED.format(2, "out of memory"),
            "transport/nvls.cc:158 NCCL WARN Cuda failure 1 'invalid argument'",
        ],
    )
    async def test_a_failed_multicast_bind_is_the_fabric_managers_and_needs_no_search(self, lab, warning):
        lab.fail("error", least=3, warning=warning)
        finding = (await lab.check()).finding
        assert (finding.cause, finding.severity, len(lab.trials())) == ("fabric_manager_down", "warning", 2)

    async def test_an_nccl_that_goes_on_without_multicast_hides_neither_that_nor_a_bad_gpu(self, lab):
        lab.log_multicast(BIND_FAILED.format(1, "invalid argument") + " Proceeding without NVLS support.")
        assert (await lab.check()).finding.cause == "fabric_manager_down"
        lab.fail("corrupt", at="allreduce", gpus=[2])
        assert (await lab.check()).finding.device == lab.uuids[2]

    async def test_the_real_library_takes_the_workers_calls_for_one_gpu(self, lab, tmp_path):
        """Its stand-in for CUDA has no second GPU, so this is all that the real library can show."""
        real = NcclLab(tmp_path / "real")
        real.set_gpus({lab.uuids[0]: lab.nvml.gpus[0].pci_address})
        libraries = ":".join(map(str, [*real.library_dirs, lab.nvml.library_dir]))
        variables = {**real.environment, "LD_LIBRARY_PATH": libraries, "NCCL_NET": "Socket"}
        runner = LocalTrialRunner(None, variables, 60, IdleGpus())
        assert await runner.run(lab.uuids[:1]) is None
        assert len(real.cuda_inits()) == 1


class IdleGpus:
    async def confirm_idle(self, _override):
        return None

    async def watch(self, _uuids, _pid, _override):
        await asyncio.Event().wait()


GPUS = [
    Gpu(index=index, uuid=uuid, pci_address=f"0000:{index}0:00.0", model="H100")
    for index, uuid in enumerate(["GPU-aa11", "GPU-aa22", "GPU-bb33"])
]


@pytest.mark.parametrize(
    ("listed", "indices"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2, 0", [2, 0]),
        ("0,7,1", [0]),
        ("0,1,", [0, 1]),
        ("GPU-bb,GPU-aa22", [2, 1]),
        ("GPU-aa", []),
    ],
)
def test_visible_gpus_are_those_that_cuda_would_show(listed, indices):
    environment = {} if listed is None else {"CUDA_VISIBLE_DEVICES": listed}
    assert [gpu.index for gpu in visible_gpus(GPUS, environment)] == indices


@pytest.mark.parametrize(("listed", "words"), [("1,1", "twice"), ("MIG-aa11", "MIG"), ("0,1", "differ")])
def test_a_list_that_is_unclear_is_not_guessed_at(listed, words):
    gpus = [*GPUS, Gpu(index=3, uuid="GPU-cc44", pci_address="0000:90:00.0", model="T4")]
    order = {} if words == "differ" else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert words in visible_gpus(gpus, {"CUDA_VISIBLE_DEVICES": listed, **order}).detail


ISLAND_GPUS = [Gpu(index=index, uuid=str(index), pci_address="", model="H100") for index in range(8)]


async def finding_when_islands_cannot_meet(size, detail):
    async def run_trial(uuids):
        if len({int(uuid) // size for uuid in uuids}) > 1:
            return Failure(phase=Phase.INIT, detail=detail)
        return None

    return (await examine(ISLAND_GPUS, run_trial)).finding


async def test_bridged_pairs_that_cannot_reach_each_other_blame_no_single_gpu():
    finding = await finding_when_islands_cannot_meet(2, "unhandled system error")
    assert finding.device == ""
    assert "fail together" in finding.evidence


async def test_a_small_dev_shm_between_two_sockets_blames_no_gpu():
    finding = await finding_when_islands_cannot_meet(4, "failed to extend /dev/shm/nccl-x")
    assert (finding.severity, finding.device) == ("warning", "")
    assert "fail together" not in finding.evidence
