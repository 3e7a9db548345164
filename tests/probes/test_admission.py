import asyncio
import os
import signal
import subprocess
import sys

import pytest
from msgspec.structs import replace

from benchmarks.simulator.clock import now
from ringwatch.collectors.base import CollectorError
from ringwatch.model.backends import MIB
from ringwatch.model.gpu import Gpu, GpuProcess, GpuReading, GpuUse, UnreadableGpu
from ringwatch.model.node import Owner, OwnersReading, SchedulerAnswer
from ringwatch.model.rings import AdmissionOverride, SkipReason
from ringwatch.probes import admission as admission_module
from ringwatch.probes.admission import PROBE_LINGER, START_TIME, GpuAdmission, owner_of
from tests.labs.support import require_root
from tests.rings.support import on_virtual_clock

IDLE = GpuUse(processes=(), memory_used_bytes=0, utilization_ratio=0, mig=False, shareable=True)
WORKER = 77
PROBED = replace(IDLE, processes=(GpuProcess(WORKER),), memory_used_bytes=600 * MIB, utilization_ratio=0.1)
TAKEN = replace(IDLE, processes=(GpuProcess(4242),))
POD = Owner(uuid="b", namespace="team", pod="train-0", container="main")


@pytest.fixture(autouse=True)
def see_host_processes(monkeypatch):
    """Starts as in a container without the host's PID namespace. Call it to change that."""
    monkeypatch.setattr(admission_module, "sees_host_processes", lambda: False)
    return lambda: monkeypatch.setattr(admission_module, "sees_host_processes", lambda: True)


class Controller:
    """A scheduler whose `truth` becomes known only by a request."""

    def __init__(self):
        self.answer = self.truth = SchedulerAnswer()
        self.age = self.requests = 0

    async def refresh(self, *, may_reuse=True):
        self.answer, self.age = self.truth, 0
        self.requests += 1


class Gpus:
    """Two GPUs, a scheduler and a clock."""

    def __init__(self, idle_time):
        self.uses = {"a": IDLE, "b": IDLE}
        self.owners = ()
        self.nvml_answers = asyncio.Event()
        self.nvml_answers.set()
        self.now = 1000
        self.reads = asyncio.Queue()
        self.scheduler = Controller()
        self.admission = GpuAdmission(
            self._read_use, self._read_owners, idle_time, lambda: self.now, scheduler=self.scheduler
        )
        self.admission.allocations.observe(OwnersReading())

    def collect(self, **fields):
        gpus = tuple(Gpu(index=0, uuid=uuid, use=use) for uuid, use in self.uses.items())
        self.admission.observe(GpuReading(gpus=gpus, **fields))
        return self.admission.obstacle()

    async def _read_owners(self):
        if self.owners is None:
            raise CollectorError("the kubelet is down")
        return OwnersReading(self.owners)

    async def _read_use(self):
        self.reads.put_nowait(None)
        await self.nvml_answers.wait()
        if self.uses is None:
            raise CollectorError("NVML hangs")
        return self.uses


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"processes": (GpuProcess(4242),)}, "process 4242"),
        ({"memory_used_bytes": 65 * MIB}, "65 MiB"),
        ({"mig": True}, "MIG"),
        ({"shareable": False}, "exclusive"),
        *(({name: None}, "cannot tell") for name in ("processes", "memory_used_bytes", "mig", "shareable")),
    ],
)
def test_any_one_signal_makes_an_owner(change, words):
    assert owner_of(IDLE) is None
    assert words in owner_of(replace(IDLE, **change))


def test_utilisation_that_a_killed_process_left_behind_is_no_job(see_host_processes):
    stuck = replace(IDLE, utilization_ratio=1)
    assert owner_of(stuck) is None
    see_host_processes()
    assert owner_of(stuck) is None
    assert "running kernels" in owner_of(replace(stuck, memory_used_bytes=900 * MIB))


@pytest.mark.parametrize("memory", [65 * MIB, 9000 * MIB, None])
def test_memory_is_no_job_where_every_process_is_listed(see_host_processes, memory):
    see_host_processes()
    assert owner_of(replace(IDLE, memory_used_bytes=memory)) is None
    assert owner_of(replace(PROBED, memory_used_bytes=memory), [WORKER]) is None
    assert "process 4242" in owner_of(replace(TAKEN, memory_used_bytes=memory))


def test_a_graphics_job_is_an_owner_and_an_idle_x_server_is_not(see_host_processes):
    see_host_processes()
    assert owner_of(replace(IDLE, graphics_memory_bytes=4 * MIB)) is None
    assert "graphics" in owner_of(replace(IDLE, graphics_memory_bytes=900 * MIB))


@pytest.mark.lab
def test_another_pid_namespace_is_not_taken_for_the_hosts():
    require_root()
    script = "from ringwatch.probes.admission import sees_host_processes as sees; print(sees())"
    command = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", script]
    assert subprocess.check_output(command, text=True) == "False\n"


def test_the_agents_own_probe_is_no_owner_but_hides_none():
    assert owner_of(PROBED, [WORKER]) is None
    assert owner_of(replace(PROBED, processes=(GpuProcess(WORKER), GpuProcess(4242))), [WORKER])
    assert owner_of(replace(PROBED, memory_used_bytes=30_000 * MIB), [WORKER])


def test_a_job_in_another_pid_namespace_shows_by_memory_that_is_not_the_probes():
    listed = replace(PROBED, processes=(GpuProcess(WORKER, 590 * MIB),))
    assert owner_of(listed, [WORKER]) is None
    assert "1100 MiB" in owner_of(replace(listed, memory_used_bytes=1100 * MIB), [WORKER])


async def test_a_worker_behind_a_wrapper_script_is_still_the_agents_own():
    gpus = Gpus(idle_time=0)
    with subprocess.Popen(  # noqa: ASYNC220
        ["sh", "-c", "sleep 60 & echo $!; wait"], stdout=subprocess.PIPE, process_group=0
    ) as wrapper:
        gpus.uses["a"] = replace(PROBED, processes=(GpuProcess(int(wrapper.stdout.readline())),))
        watching = asyncio.create_task(gpus.admission.watch(["a"], wrapper.pid))
        await gpus.reads.get()
        await gpus.reads.get()
        os.killpg(wrapper.pid, signal.SIGKILL)
    assert not watching.done()
    watching.cancel()


def test_the_idle_time_runs_from_the_start_and_again_after_each_job():
    gpus = Gpus(idle_time=300)
    for _job in range(2):
        assert "less than 300 s" in gpus.collect().detail
        gpus.now += 299
        assert gpus.collect()
        gpus.now += 1
        assert gpus.collect() is None
        gpus.uses["b"] = TAKEN
        assert "b is not free" in gpus.collect().detail
        gpus.uses["b"] = IDLE


async def test_a_gpu_that_cannot_be_read_counts_as_owned():
    gpus = Gpus(idle_time=0)
    assert gpus.admission.obstacle()
    assert gpus.collect() is None
    assert gpus.collect(unreadable=(UnreadableGpu(2, "lost"),))
    gpus.uses = None
    assert "NVML hangs" in (await gpus.admission.admit()).detail


async def test_an_old_reading_does_not_undo_a_fresh_look():
    gpus = Gpus(idle_time=0)
    old = GpuReading(gpus=(Gpu(index=0, uuid="a", use=IDLE),))
    gpus.admission.observe(old)
    gpus.uses["a"] = TAKEN
    assert await gpus.admission.admit()
    gpus.admission.observe(old)
    assert gpus.admission.obstacle()


async def test_a_probe_gives_way_to_a_job_on_another_gpu():
    gpus = Gpus(idle_time=0)
    gpus.uses["a"] = PROBED
    watching = asyncio.create_task(gpus.admission.watch(["a"], WORKER))
    await gpus.reads.get()
    await gpus.reads.get()
    assert not watching.done()
    gpus.uses["b"] = TAKEN
    assert "process 4242" in (await watching).detail


async def test_what_outlasts_a_probe_is_a_job_and_no_probe_starts_meanwhile():
    gpus = Gpus(idle_time=0)
    watching = asyncio.create_task(gpus.admission.watch(["a"], WORKER))
    await gpus.reads.get()
    watching.cancel()
    await asyncio.wait([watching])
    gpus.uses["a"] = PROBED
    assert gpus.collect() is None
    next_probe = asyncio.create_task(gpus.admission.admit())
    await gpus.reads.get()
    await gpus.reads.get()
    assert not next_probe.done()
    gpus.now += PROBE_LINGER
    assert await next_probe


@pytest.mark.parametrize(("owners", "words"), [((POD,), "pod team/train-0 has b"), (None, "kubelet is down")])
async def test_an_idle_gpu_is_not_probed_if_it_is_allocated_or_may_be(owners, words):
    gpus = Gpus(idle_time=0)
    assert gpus.collect() is None
    gpus.owners = owners
    assert words in (await gpus.admission.admit()).detail


def test_the_idle_time_runs_from_the_end_of_an_allocation():
    gpus = Gpus(idle_time=300)
    gpus.collect()
    for reading in (OwnersReading((POD,)), None):
        gpus.admission.allocations.observe(reading)
        gpus.now += 1000
        assert gpus.collect()
        gpus.admission.allocations.observe(OwnersReading())
        assert "less than 300 s" in gpus.collect().detail
        gpus.now += 300
        assert gpus.collect() is None


async def test_a_probe_gives_way_to_an_allocation_while_nvml_is_busy():
    gpus = Gpus(idle_time=0)
    gpus.collect()
    gpus.nvml_answers.clear()
    watching = asyncio.create_task(gpus.admission.watch(["a"], WORKER))
    await gpus.reads.get()
    gpus.owners = (POD,)
    assert "train-0" in (await watching).detail


async def test_an_override_lifts_the_wait_and_the_callers_own_allocation_only():
    gpus = Gpus(idle_time=300)
    admission = gpus.admission
    assert "idle for less" in gpus.collect().detail
    assert admission.obstacle(AdmissionOverride()) is None

    gpus.owners = (POD,)
    assert await admission.admit(AdmissionOverride("team/train-0")) is None
    for other in (None, AdmissionOverride(), AdmissionOverride("team/train-1")):
        assert "pod team/train-0" in admission.obstacle(other).detail
    assert "pod team/train-0" in (await admission.confirm_idle()).detail  # as the ring inside the node asks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"owners": (POD, Owner(job="8"))}, "Slurm job 8"),
        ({"owners": None}, "cannot be read"),
        ({"uses": {"a": IDLE, "b": TAKEN}}, "process 4242"),
    ],
)
async def test_a_probe_under_an_override_gives_way_like_any_other(change, words):
    gpus = Gpus(idle_time=300)
    gpus.owners = (POD,)
    watching = asyncio.create_task(gpus.admission.watch(["a"], WORKER, AdmissionOverride("team/train-0")))
    for _ in range(3):
        await gpus.reads.get()
    assert not watching.done()
    vars(gpus).update(change)
    assert words in (await watching).detail


async def test_a_late_look_stops_the_probe_and_leaves_the_idle_time_running(monkeypatch):
    monkeypatch.setattr(admission_module, "POLL_TIMEOUT", 0.01)
    gpus = Gpus(idle_time=300)
    gpus.collect()
    gpus.now += 300
    gpus.nvml_answers.clear()
    assert (await gpus.admission.admit()).reason is SkipReason.NO_READINGS
    assert "within 0.04 s" in (await gpus.admission.watch("abcdefgh", WORKER)).detail
    gpus.nvml_answers.set()
    assert await gpus.admission.admit() is None


async def test_a_slow_reading_that_still_shows_the_probe_leaves_the_idle_time_running():
    gpus = Gpus(idle_time=300)
    gpus.collect()
    gpus.now += 300
    watching = asyncio.create_task(gpus.admission.watch(["a"], WORKER))
    await gpus.reads.get()
    watching.cancel()
    await asyncio.wait([watching])
    gpus.now += 2 * PROBE_LINGER
    gpus.uses["a"] = PROBED
    assert gpus.collect() is None


async def test_an_allocation_that_only_the_scheduler_knows_stops_probes_until_the_idle_time_after_it():
    gpus = Gpus(idle_time=300)
    gpus.collect()
    gpus.now += 300
    gpus.scheduler.truth = SchedulerAnswer((Owner(job="7"),))
    assert "Slurm job 7" in (await gpus.admission.admit()).detail
    gpus.now += 1000
    assert "Slurm job 7" in (await gpus.admission.admit()).detail
    assert gpus.scheduler.requests == 1

    gpus.scheduler.answer = gpus.scheduler.truth = SchedulerAnswer()
    gpus.admission.allocations.observe(OwnersReading())
    assert "less than 300 s" in gpus.collect().detail
    gpus.now += 300
    assert await gpus.admission.admit() is None


async def test_the_scheduler_is_not_asked_about_a_node_that_is_plainly_busy():
    for change in ({"owners": (POD,)}, {"uses": {"a": TAKEN}}):
        gpus = Gpus(idle_time=0)
        vars(gpus).update(change)
        assert await gpus.admission.admit()
        assert gpus.scheduler.requests == 0


@pytest.mark.parametrize("old", [SchedulerAnswer((Owner(job="6"),)), SchedulerAnswer(error="it was down")])
async def test_a_prolog_is_judged_by_a_new_answer_in_which_its_own_job_does_not_count(old):
    gpus = Gpus(idle_time=300)
    gpus.collect()
    gpus.scheduler.answer, gpus.scheduler.age = old, 20
    gpus.scheduler.truth = SchedulerAnswer((Owner(job="7"),))
    assert gpus.admission.obstacle(AdmissionOverride("7")) is None
    assert await gpus.admission.confirm_idle(AdmissionOverride("7")) is None
    gpus.scheduler.age = 20
    assert "Slurm job 7" in (await gpus.admission.confirm_idle(AdmissionOverride("8"))).detail


async def test_a_finished_pod_that_the_kubelet_still_lists_is_no_owner():
    gpus = Gpus(idle_time=0)
    gpus.owners = (POD,)
    gpus.scheduler.answer = gpus.scheduler.truth = SchedulerAnswer(finished=frozenset([POD.name]))
    assert await gpus.admission.confirm_idle() is None
    gpus.scheduler.truth = SchedulerAnswer((replace(POD, uuid=""),))  # made anew under the same name
    assert "train-0" in (await gpus.admission.confirm_idle()).detail


FREE = GpuUse(processes=(), memory_used_bytes=0, utilization_ratio=0, mig=False, shareable=True)


def idle_admission():
    async def read_use():
        await asyncio.sleep(0.01)
        return {"a": FREE}

    async def read_owners():
        return OwnersReading()

    admission = GpuAdmission(read_use, read_owners, idle_time=0, now=now)
    admission.allocations.observe(OwnersReading())
    return admission


@on_virtual_clock
async def test_of_two_probes_that_ask_at_once_one_runs_until_its_watch_ends():
    admission = idle_admission()
    first, second = await asyncio.gather(admission.admit(), admission.admit())
    assert (first, second.reason) == (None, SkipReason.BUSY)
    watching = asyncio.create_task(admission.watch(["a"], 77))
    await asyncio.sleep(60)
    assert (await admission.admit()).reason is SkipReason.BUSY
    watching.cancel()
    await asyncio.wait([watching])
    assert await admission.admit() is None


@on_virtual_clock
async def test_a_probe_that_is_called_off_before_its_worker_starts_keeps_no_turn():
    admission = idle_admission()
    asking = asyncio.create_task(admission.admit())
    await asyncio.sleep(0.005)
    asking.cancel()
    await asyncio.wait([asking])
    assert await admission.admit() is None
    await asyncio.sleep(START_TIME)
    assert await admission.admit() is None
