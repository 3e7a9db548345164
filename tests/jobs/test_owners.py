"""GPU owners, from a gRPC server on a unix socket and from cgroup trees with real processes in them."""

import asyncio
import contextlib
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from grpclib.const import Status
from msgspec.structs import replace

from ringwatch.collectors.base import CollectorError
from ringwatch.config.settings import Settings
from ringwatch.jobs import owners as owners_module
from ringwatch.jobs import scheduler as scheduler_module
from ringwatch.jobs.owners import OwnersCollector, kubelet_socket
from ringwatch.jobs.scheduler import Scheduler, Sources
from ringwatch.jobs.slurm import SlurmController
from ringwatch.model.backends import NCCL
from ringwatch.model.gpu import Gpu, GpuProcess, GpuReading, GpuUse, MigInstance
from ringwatch.model.node import Owner, SchedulerAnswer
from tests.labs.kubelet import HANG, Kubelet, claim, devices, pod

FIRST, SECOND = (f"GPU-0000000{digit}-aaaa-bbbb-cccc-0123456789ab" for digit in "01")
SLICE = "MIG-12345678-aaaa-bbbb-cccc-0123456789ab"
USER_OF_FIRST = 1 << 23  # no process has this pid
GPUS = GpuReading(
    gpus=(
        Gpu(index=0, uuid=FIRST, minor_number=1, use=GpuUse(processes=(GpuProcess(USER_OF_FIRST),))),
        Gpu(index=1, uuid=SECOND, minor_number=0, mig_instances=(MigInstance(uuid=SLICE, gpu_instance=1),)),
    )
)
IN_ORDER = GpuReading(gpus=tuple(replace(gpu, minor_number=gpu.index, mig_instances=()) for gpu in GPUS.gpus))
SWAPPED = GpuReading(gpus=tuple(replace(gpu, mig_instances=()) for gpu in GPUS.gpus))
V2 = "system.slice/slurmstepd.scope"


@pytest.fixture
def kubelet(tmp_path):
    with Kubelet(tmp_path / "k.sock") as server:
        yield server


async def owners(folder, socket=None, gpus=GPUS):
    return (await OwnersCollector(socket, folder, lambda: gpus).read()).owners


@pytest.mark.parametrize(
    ("resources", "uuids"),
    [
        (devices("nvidia.com/gpu", FIRST, SECOND), [FIRST, SECOND]),
        (devices("nvidia.com/gpu.shared", f"{FIRST}::0", f"{FIRST}::3"), [FIRST]),
        (devices("example.com/renamed", SECOND), [SECOND]),
        (devices("nvidia.com/mig-1g.10gb", f"{SLICE}::1"), [SECOND]),
        (devices("nvidia.com/gpu", f"MIG-{FIRST}/1/0"), [FIRST]),
        (devices("nvidia.com/gpu", SLICE.replace("1234", "9999")), [""]),
        (devices("nvidia.com/gpu", "nvidia0/vgpu2", "nvidia0/gi1"), [SECOND]),
        (devices("nvidia.com/gpu", "an unknown form"), [""]),
        (claim("gpu.nvidia.com", "gpu-1"), [FIRST]),
        (claim("gpu.nvidia.com", "gpu-0-mig-19-0-1"), [SECOND]),
        (claim("gpu.nvidia.com", "gpu-vfio-0"), [""]),
        (claim("", "", "k8s.gpu.nvidia.com/device=gpu-1"), [FIRST]),
        (claim("compute-domain.nvidia.com", "channel-0"), []),
        (devices("nvidia.com/hostdev", "0000:10:00.2") + devices("rdma/shared", "0"), []),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
async def test_each_way_of_naming_a_gpu(kubelet, tmp_path, resources, uuids):
    kubelet.pods = [pod("dns"), pod("train-0", resources)]
    assert await owners(tmp_path, kubelet.socket) == tuple(
        Owner(uuid=uuid, namespace="team", pod="train-0", container="main") for uuid in uuids
    )


async def test_a_shared_gpu_has_several_owners(kubelet, tmp_path):
    kubelet.pods = [pod(f"p{n:03}", devices("nvidia.com/gpu", f"{FIRST}::{n}")) for n in range(1000)]
    assert [each.pod for each in await owners(tmp_path, kubelet.socket)] == [f"p{n:03}" for n in range(1000)]


@pytest.mark.parametrize(
    ("answer", "words"), [(Status.RESOURCE_EXHAUSTED, "RESOURCE_EXHAUSTED"), ([b"\x0a\x7f"], "broke off")]
)
async def test_a_bad_answer_is_no_empty_list(kubelet, tmp_path, answer, words):
    kubelet.pods = answer
    with pytest.raises(CollectorError, match=words):
        await owners(tmp_path, kubelet.socket)


async def test_a_kubelet_that_hangs(kubelet, tmp_path, monkeypatch):
    monkeypatch.setattr(owners_module, "TIMEOUT", 0.2)
    kubelet.pods = HANG
    with pytest.raises(CollectorError, match="did not answer"):
        await owners(tmp_path, kubelet.socket)


async def test_a_kubelet_that_restarts_is_found_again(tmp_path):
    collector = OwnersCollector(tmp_path / "k.sock", tmp_path, lambda: GPUS)
    for _life in range(2):
        with pytest.raises(CollectorError, match="mount its folder"):
            await collector.read()
        with Kubelet(tmp_path / "k.sock"):
            assert (await collector.read()).owners == ()


def test_a_pod_always_has_a_kubelet_to_ask_and_a_host_if_one_is_there(tmp_path, monkeypatch):
    usual = tmp_path / "kubelet.sock"
    monkeypatch.setattr("ringwatch.jobs.owners.KUBELET_SOCKET", usual)
    in_a_pod = {"KUBERNETES_SERVICE_HOST": "192.0.2.1"}
    assert kubelet_socket(Settings(), {}) is None
    assert kubelet_socket(Settings(), in_a_pod) == usual
    assert kubelet_socket(Settings(pod_resources=Path("k.sock")), in_a_pod) == Path("k.sock")
    usual.touch()
    assert kubelet_socket(Settings(), {}) == usual


@pytest.mark.lab
def test_grpc_is_not_imported_without_a_kubelet():
    script = (
        "import sys, ringwatch.daemon.process; "
        "sys.exit('grpclib' in sys.modules or 'google.protobuf' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.fixture
def cgroup(tmp_path):
    """Makes a cgroup that holds `pids`, or else a new process with these variables."""
    with contextlib.ExitStack() as processes:

        def make(path, pids=None, **variables):
            if pids is None:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                process = processes.enter_context(
                    subprocess.Popen(["/bin/sh", "-c", "echo; read line"], env=variables, **pipes)
                )
                process.stdout.readline()
                pids = [process.pid]
            folder = tmp_path / "fs/cgroup" / path
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "cgroup.procs").write_text("".join(f"{pid}\n" for pid in pids))

        yield make


@pytest.mark.parametrize(
    "job",
    [
        f"{V2}/job_77/step_0/user/task_0",
        "system.slice/gpu1_slurmstepd.scope/job_77/step_batch/user/task_0",
        f"{V2}/s5K1KKYAYG5D00/step_0/user/task_0",
        "freezer/slurm/uid_1000/job_77/step_0",
        "devices/slurm_gpu1/uid_1000/job_77/step_0/task_0",
    ],
)
async def test_a_slurm_job_in_each_layout(cgroup, tmp_path, job):
    cgroup(job, SLURM_JOB_ID="77", SLURM_STEP_GPUS="1", CUDA_VISIBLE_DEVICES="0")
    assert await owners(tmp_path, gpus=IN_ORDER) == (Owner(uuid=SECOND, job="77"),)


@pytest.mark.parametrize(
    ("gpus", "variables", "has_process", "uuids"),
    [
        (SWAPPED, {"SLURM_JOB_GPUS": "1"}, False, [""]),
        (SWAPPED, {"SLURM_JOB_GPUS": "1"}, True, [FIRST]),
        (SWAPPED, {"SLURM_JOB_GPUS": "1", "CUDA_VISIBLE_DEVICES": FIRST}, False, [FIRST]),
        (SWAPPED, {"SLURM_JOB_GPUS": "0,1"}, True, [FIRST, SECOND]),
        (IN_ORDER, {"SLURM_JOB_GPUS": "1"}, True, [FIRST]),
        (GPUS, {"SLURM_JOB_GPUS": "0,1", "CUDA_VISIBLE_DEVICES": SLICE}, False, [SECOND]),
    ],
)
async def test_slurms_numbers_name_a_gpu_only_where_that_is_no_guess(
    cgroup, tmp_path, gpus, variables, has_process, uuids
):
    cgroup(f"{V2}/job_1/step_batch", **variables)
    cgroup(f"{V2}/job_1/step_0", [USER_OF_FIRST] if has_process else [])
    assert [each.uuid for each in await owners(tmp_path, gpus=gpus)] == uuids


async def test_a_jobs_gpus_come_from_its_variables_or_its_processes_or_stay_unknown(cgroup, tmp_path):
    cgroup(f"{V2}/job_1/step_batch", SLURM_JOB_GPUS="0,1")
    cgroup(f"{V2}/job_2/step_0", [USER_OF_FIRST])
    cgroup(f"{V2}/job_3/step_extern", SLURM_JOB_GPUS="nonsense", SLURM_JOB_ID="1")
    found = {(each.job, each.uuid) for each in await owners(tmp_path, gpus=IN_ORDER)}
    assert found == {("1", FIRST), ("1", SECOND), ("2", FIRST), ("3", "")}


async def test_slurms_own_cgroup_and_those_that_it_left_behind_are_no_jobs(cgroup, tmp_path):
    cgroup(f"{V2}/system")
    cgroup(f"{V2}/job_5/step_0", [])
    assert await owners(tmp_path) == ()


async def test_a_cgroup_that_cannot_be_read_is_no_empty_list(tmp_path):
    (tmp_path / "fs/cgroup" / V2 / "job_5/cgroup.procs").mkdir(parents=True)
    with pytest.raises(CollectorError, match="job_5"):
        await owners(tmp_path)


TIMING = Settings().timing(NCCL)


class Asked:
    """A scheduler with a clock that only its sleeps advance."""

    def __init__(self, monkeypatch, agents):
        self.now, self.requests, self.answer = 0, [], SchedulerAnswer()
        self.scheduler = Scheduler(
            self, TIMING, agents=lambda: agents, changed=lambda: None, now=lambda: self.now
        )
        monkeypatch.setattr(scheduler_module.asyncio, "sleep", self._sleep)

    async def _sleep(self, seconds):
        self.now += seconds

    async def ask(self, timeout):
        self.requests.append((self.now, timeout))
        return self.answer


async def test_a_large_cluster_spreads_its_requests_within_half_of_an_offers_time(monkeypatch):
    requests = []
    for _agent in range(4096):
        asked = Asked(monkeypatch, agents=4096)
        await asked.scheduler.refresh()
        requests += asked.requests
    assert max(start + timeout for start, timeout in requests) <= TIMING.offer / 2
    assert max(sum(int(start) == second for start, _ in requests) for second in range(10)) < 600


@pytest.mark.parametrize(("agents", "requests"), [(4, 8), (4096, 1)])
async def test_only_a_large_cluster_uses_one_answer_for_several_rails(monkeypatch, agents, requests):
    asked = Asked(monkeypatch, agents)
    for _rail in range(8):
        await asked.scheduler.refresh()
        asked.now += 3
    assert len(asked.requests) == requests
    await asked.scheduler.refresh(may_reuse=False)
    assert len(asked.requests) == requests + 1


async def test_a_failure_shows_as_a_collector_until_a_recheck_succeeds(monkeypatch):
    asked = Asked(monkeypatch, agents=4)
    scheduler = asked.scheduler
    assert scheduler.status() is None
    asked.answer = SchedulerAnswer(error="it is down")
    await scheduler.refresh()
    assert (scheduler.status().success, scheduler.status().error) == (False, "it is down")

    def is_needed():
        if asked.now > 1000:
            raise asyncio.CancelledError
        return bool(scheduler.answer.error)

    asked.answer = SchedulerAnswer()
    with pytest.raises(asyncio.CancelledError):
        await scheduler.recheck_while(is_needed)
    assert (scheduler.status().success, len(asked.requests)) == (True, 2)


async def test_a_pod_without_an_account_has_no_answer():
    assert "no token" in (await Sources(None, "no token", "gpu1").ask(1)).error


async def test_a_search_for_squeue_that_hangs_says_so(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr("ringwatch.jobs.slurm.find_commands", lambda _: released.wait())
    monkeypatch.setattr("ringwatch.jobs.slurm.SEARCH_TIMEOUT", 0.05)
    try:
        with pytest.raises(CollectorError, match="cannot look for squeue: a folder on the PATH hangs"):
            await SlurmController("gpu01").jobs()
    finally:
        released.set()
