"""A worker that the real scheduler keeps from running is no hung driver."""

import asyncio
import contextlib
import os
import signal
import subprocess

import pytest

from ringwatch.collectors.base import CollectorError, CollectorHungError
from ringwatch.collectors.gpu import GpuCollector
from ringwatch.isolation import Worker
from tests.collectors.test_gpu import worker_pids
from tests.labs.cgroups import can_make_cgroups, child_cgroup, own_cgroups
from tests.labs.nvml import NvmlLab, h100_node
from tests.labs.support import require, until

pytestmark = pytest.mark.lab

TIMEOUT = 2


@pytest.fixture
def throttle():
    """A function that leaves a process next to no CPU time, and returns one that ends this."""
    require(can_make_cgroups(), "a writable cgroup v1")
    parent = next(each for each in own_cgroups() if (each / "cpu.cfs_quota_us").exists())
    with child_cgroup(parent) as cgroup, subprocess.Popen(["sh", "-c", "while :; do :; done"]) as neighbour:

        def throttle(pid):
            (cgroup / "cpu.cfs_period_us").write_text("1000000")
            (cgroup / "cpu.cfs_quota_us").write_text("1000")
            for each in (neighbour.pid, pid):
                (cgroup / "cgroup.procs").write_text(str(each))
            return release

        def release():
            (cgroup / "cpu.cfs_quota_us").write_text("-1")

        yield throttle
        release()
        neighbour.kill()


@pytest.fixture
async def collector(tmp_path, monkeypatch):
    nvml = NvmlLab(tmp_path / "nvml")
    nvml.set_gpus(h100_node())
    for name, value in {**nvml.environment, "LD_LIBRARY_PATH": str(nvml.library_dir)}.items():
        monkeypatch.setenv(name, value)
    collector = GpuCollector(tmp_path / "sys", TIMEOUT)
    yield collector
    await collector.close()


async def read_until_it_fails(collector):
    for _ in range(20):
        await collector.read()


async def read_until_it_works(collector):
    while True:
        with contextlib.suppress(CollectorError):
            return await collector.read()
        await asyncio.sleep(0.05)


async def test_a_throttled_worker_is_neither_hung_nor_stuck(throttle, collector, monkeypatch):
    await collector.read()
    (pid,) = worker_pids()
    release = throttle(pid)
    with monkeypatch.context() as patch:
        # A starved process cannot act on a signal. A recent kernel lets it exit even while it is throttled.
        patch.setattr(Worker, "_signal_group", lambda *_: True)
        for words in ("did not answer within 2 s", "has not ended yet"):
            with pytest.raises(CollectorError, match=f"{words}, for want of CPU") as failure:
                await read_until_it_fails(collector)
            assert not isinstance(failure.value, CollectorHungError)
            assert collector.stuck_pid is None
    os.kill(pid, signal.SIGKILL)
    release()
    await until(lambda: not worker_pids(), "the worker's end")
    async with asyncio.timeout(30):
        await read_until_it_works(collector)
