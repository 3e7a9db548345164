"""Real processes as /proc shows them, and the names of their jobs."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

from ringwatch.jobs import procfs
from ringwatch.jobs.ranks import RankWatch, job_of, number_of
from ringwatch.model.gpu import Gpu, GpuUse
from ringwatch.model.jobs import MAX_NAME, JobId, RankState
from ringwatch.model.node import Owner
from tests.labs.support import wait_for

START = "import os, subprocess, sys, threading, time\nprint(flush=True)\n"
SLEEP = "time.sleep(600)"
IN_A_THREAD = "def work():\n    while True: {}\nthreading.Thread(target=work).start()\n" + SLEEP
SAVE = "while True: open(os.devnull, 'wb').write(bytes(1 << 20)); time.sleep(0.1)"
BUILD = "subprocess.run(['/bin/sh', '-c', '(while :; do :; done) & wait'])"
POD = Owner(namespace="team", pod="llama-0")
TORCHRUN = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}


@contextlib.contextmanager
def process(code=SLEEP, *arguments, **variables):
    command = [sys.executable, "-c", START + code, *arguments]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, start_new_session=True) as child:
        try:
            child.stdout.readline()
            yield child.pid
        finally:
            os.killpg(child.pid, signal.SIGKILL)


def becomes(pid, state):
    watch = RankWatch(pid, procfs.identify(pid), Gpu(index=0, uuid="GPU-0"), time.monotonic())

    def look():
        watch.note_detail(procfs.read_detail(pid, watch.identity.started), time.monotonic(), is_paused=False)
        return watch.state is state

    wait_for(look, lambda: f"{state}, not {watch.state}", pause=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "state"),
    [
        (SLEEP, RankState.IDLE),
        ("while True: pass", RankState.WORKING),
        (SAVE, RankState.WORKING),
        (f"subprocess.run([sys.executable, '-c', '''{START}{SAVE}'''])", RankState.WORKING),
        (BUILD, RankState.WORKING),
        (IN_A_THREAD.format(BUILD), RankState.WORKING),
        (IN_A_THREAD.format("sum(range(10**6))"), RankState.WORKING),
        (IN_A_THREAD.format("os.sched_yield()"), RankState.WAITING),
    ],
    ids=[
        "sleeps",
        "computes",
        "saves",
        "its child saves",
        "its grandchild computes",
        "a thread's grandchild computes",
        "a thread computes",
        "a thread yields",
    ],
)
def test_what_a_process_does_is_told_from_outside(code, state):
    with process(code) as pid:
        becomes(pid, state)


def test_a_stopped_process_a_zombie_and_a_reused_id():
    with process() as pid:
        started = procfs.identify(pid).started
        assert procfs.read_summary(pid, started + 1) is None
        os.kill(pid, signal.SIGSTOP)
        becomes(pid, RankState.STOPPED)
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: procfs.read_detail(pid, started) is None, "its end")
        assert procfs.identify(pid) is None


@pytest.mark.parametrize(
    ("cgroups", "file", "frozen", "thawed"),
    [
        (
            b"0::/job_7/step_0\n",
            "job_7/step_0/cgroup.events",
            "populated 1\nfrozen 1\n",
            "populated 1\nfrozen 0\n",
        ),
        (b"5:cpu:/\n4:freezer:/job_7\n0::/\n", "freezer/job_7/freezer.state", "FROZEN\n", "THAWED\n"),
    ],
    ids=["v2", "v1"],
)
def test_a_frozen_cgroup_is_recognised(cgroups, file, frozen, thawed, tmp_path, monkeypatch):
    monkeypatch.setattr(procfs, "CGROUPS", str(tmp_path))
    assert not procfs.is_frozen(cgroups)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(thawed)
    assert not procfs.is_frozen(cgroups)
    (tmp_path / file).write_text(frozen)
    assert procfs.is_frozen(cgroups)


def test_a_frozen_process_counts_as_stopped(monkeypatch):
    monkeypatch.setattr(procfs, "is_frozen", lambda _: True)
    with process() as pid:
        becomes(pid, RankState.STOPPED)


def test_an_old_reading_of_a_gpu_shows_no_wait():
    def gpu(memory, watts):
        figures = {"memory_utilization_ratio": memory, "power_watts": watts, "power_limit_watts": 700}
        return Gpu(index=0, uuid="GPU-0", use=GpuUse(utilization_ratio=1), **figures)

    watch = RankWatch(2, procfs.Identity(1, (1,), 1, {}, serves=False), gpu(0, 70), 0)
    spins = []
    for reading in (gpu(0.5, 650), gpu(0, 120), None, gpu(0, 121)):
        watch.note_gpu(reading)
        spins.append(watch.spins_on_gpu)
    assert spins == [False, True, False, True]


def test_only_plain_values_of_a_few_variables_are_kept():
    variables = {
        "SECRET": "RANK=9",
        "LOCAL_RANK": "1",
        "RANK": "3",
        "MASTER_ADDR": "a\x1b[2J",
        "PMI_SIZE": "9" * 300,
    }
    with process(**variables, PADDLE_TRAINER_ENDPOINTS="10.0.0.1:6170,10.0.0.2:6170") as pid:
        assert procfs.identify(pid).variables == {"RANK": "3", "PADDLE_TRAINER_ENDPOINTS": "10.0.0.1:6170"}


@pytest.mark.parametrize(
    ("arguments", "serves"),
    [(["-m", "ipykernel_launcher"], True), (["/usr/bin/vllm", "serve"], True), (["/vllm/train.py"], False)],
)
def test_a_server_is_known_by_its_command_line(arguments, serves):
    with process(SLEEP, *arguments) as pid:
        assert procfs.identify(pid).serves is serves


def named(variables, owner=None, workload="", parent=77):
    return job_of(procfs.Identity(1, (parent,), 1, variables, serves=False), owner, workload, "gpu01")


def test_slurm_comes_before_the_workload_and_that_before_the_launcher():
    assert named(TORCHRUN, Owner(job="7")) == named(TORCHRUN | {"SLURM_JOB_ID": "7"}) == JobId("7")
    assert named(TORCHRUN, POD, "llama") == JobId("llama", "team")
    assert named(TORCHRUN, POD) == JobId("10.0.0.1:29500", "team")
    assert named(TORCHRUN) == JobId("10.0.0.1:29500")
    assert named({}, POD) == JobId("llama-0", "team", is_local=True)


@pytest.mark.parametrize("address", ["localhost", "127.0.1.1", "::1", "0.0.0.0"])
def test_a_loopback_address_joins_ranks_on_one_node_only(address):
    assert named(TORCHRUN | {"MASTER_ADDR": address}) == JobId(f"gpu01/{address}:29500", is_local=True)


def test_without_a_launcher_the_parent_joins_ranks_and_its_id_is_not_shown():
    assert named({}, parent=123456) == named({}, parent=123456) != named({})
    assert "123456" not in named({}, parent=123456).name


def test_the_name_of_an_mpi_job_hides_its_launchers_id():
    first, second = (named({"PMIX_NAMESPACE": f"prterun-gpu01-{pid}@1"}) for pid in (123456, 123457))
    assert first != second
    assert "123456" not in first.name
    assert not first.is_local


def test_the_longest_variables_make_a_name_that_peers_accept():
    assert len(named({"MASTER_ADDR": "a" * 200, "MASTER_PORT": "1" * 200}).name) <= MAX_NAME


def test_the_innermost_launcher_numbers_a_rank():
    assert number_of({"SLURM_PROCID": "1", "RANK": "9", "WORLD_SIZE": "16"}) == (9, 16)
    assert number_of({"RANK": "-1", "PMI_RANK": "0"}) == (0, 0)
    assert number_of({"RANK": "9" * 200}) == (None, 0)
