import asyncio

from benchmarks.simulator.clock import now
from ringwatch.model.gpu import GpuUse
from ringwatch.model.node import OwnersReading
from ringwatch.model.rings import SkipReason
from ringwatch.probes.admission import START_TIME, GpuAdmission
from tests.rings.support import on_virtual_clock

IDLE = GpuUse(processes=(), memory_used_bytes=0, utilization_ratio=0, mig=False, shareable=True)


def idle_admission():
    async def read_use():
        await asyncio.sleep(0.01)
        return {"a": IDLE}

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
