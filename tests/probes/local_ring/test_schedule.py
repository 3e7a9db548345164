"""The schedule and the real admission on a virtual clock. A trial is a wait, in place of a worker."""

import asyncio
import contextlib
import itertools

import pytest

from benchmarks.simulator.clock import now
from ringwatch.config.settings import Settings
from ringwatch.model.gpu import Gpu, GpuProcess, GpuReading, GpuUse
from ringwatch.model.kernel import EventCount, KernelReading
from ringwatch.model.node import OwnersReading
from ringwatch.model.rings import AdmissionOverride, Obstacle, SkipReason
from ringwatch.probes.admission import GpuAdmission, Holds
from ringwatch.probes.local_ring import schedule
from ringwatch.probes.local_ring.schedule import RETRY, LocalRingSchedule
from ringwatch.probes.local_ring.trial import Failure, NodeFault, Phase
from tests.rings.support import on_virtual_clock

IDLE = GpuUse(processes=(), memory_used_bytes=0, utilization_ratio=0, mig=False, shareable=True)
CRASH = Failure(Phase.INIT, "it died of SIGSEGV", crashed=True)
NOT_READY = Failure(Phase.DRIVER, "cuInit failed with 802", node_fault=NodeFault.FABRIC_NOT_READY)
NO_MULTICAST = Failure(Phase.INIT, "Failed to bind NVLink SHARP", node_fault=NodeFault.MULTICAST)
HOUR, ROUND = 3600, 300


class Node:
    def __init__(self, gpus=4, memory=None, **settings):
        self.uses = {f"GPU-{index}": IDLE for index in range(gpus)}
        self.answer = lambda _uuids: None
        self.multicast_worked = False
        self.kernel = KernelReading()
        self.trial_seconds = 20
        self.starts = []
        self.on_gpus = 0
        self.holds = Holds({}, now)
        settings = Settings(**settings)
        self.admission = GpuAdmission(self._read_use, self._read_owners, settings.gpu_idle_time, now)
        self.schedule = LocalRingSchedule(
            settings, self.admission, self.holds, memory, lambda: None, runner=self, wall=now
        )

    async def live(self, seconds, *beside):
        tasks = list(map(asyncio.create_task, [self.schedule.run(), *beside]))
        for _ in range(seconds // 15):
            gpus = (Gpu(index=n, uuid=uuid, use=use) for n, (uuid, use) in enumerate(self.uses.items()))
            reading = GpuReading(gpus=tuple(gpus))
            self.admission.allocations.observe(OwnersReading())
            self.admission.observe(reading)
            self.schedule.update(reading, self.kernel)
            await asyncio.sleep(15)
        for task in tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        return self.schedule.status()

    def verdicts(self):
        return [(finding.cause, finding.severity) for finding in self.schedule.findings()]

    def log_nvlink_failure(self):
        line = EventCount(event="nvlink_failed", pci_address="", count=1, last_seen=now(), text="Rx Detect")
        self.kernel = KernelReading(events=(line,))

    async def run(self, uuids):
        self.starts.append(now())
        await self._occupy(self.trial_seconds)
        return self.answer(uuids)

    async def peer_ring(self, seconds):
        """Return whether it was admitted."""
        if await self.admission.admit():
            return False
        self.admission.gpu_lock.keep_for(seconds)
        await self._occupy(seconds)
        return True

    async def _occupy(self, seconds):
        assert not self.on_gpus, "two probes at once"
        self.on_gpus += 1
        try:
            await asyncio.sleep(seconds)
        finally:
            self.on_gpus -= 1

    async def _read_use(self):
        return self.uses

    async def _read_owners(self):
        return OwnersReading()


def crash_with_three(uuids):
    return CRASH if len(uuids) >= 3 else None


@on_virtual_clock
async def test_it_waits_for_the_idle_time_then_runs_once_in_an_interval_restarts_or_not():
    node = Node()
    assert (await node.live(HOUR // 2)).state == "ok"
    restarted = Node(memory=node.schedule.saved_state())
    assert (await restarted.live(HOUR)).state == "ok"
    (first,), (second,) = node.starts, restarted.starts
    assert (first, second - first) == (pytest.approx(300, abs=15), pytest.approx(HOUR, abs=40))


@on_virtual_clock
async def test_it_keeps_off_a_job_a_hold_and_a_single_gpu_and_says_why():
    busy, held, single = Node(), Node(), Node(gpus=1)
    busy.uses["GPU-3"] = GpuUse(processes=(GpuProcess(1),), memory_used_bytes=0, mig=False, shareable=True)
    held.holds.place("upgrade", 9 * HOUR, keep_readings=True)
    for node, reason in ((busy, "gpu_owned"), (held, "held"), (single, "no_gpu")):
        status = await node.live(HOUR)
        assert (status.state, status.why_unknown.reason, node.starts) == ("unknown", reason, [])


@pytest.mark.parametrize(
    "settings", [{"local_ring_interval": 0}, {"backend": ("rdma",)}, {"backend": ("none",)}]
)
@on_virtual_clock
async def test_turned_off_it_runs_nothing_and_forgets_its_finding(settings):
    broken = Node()
    broken.answer = crash_with_three
    assert (await broken.live(HOUR // 2)).state == "faulty"
    node = Node(memory=broken.schedule.saved_state(), **settings)
    assert (await node.live(HOUR), node.starts, node.schedule.findings()) == (None, [], [])


@on_virtual_clock
async def test_a_finding_is_retested_with_one_trial_outlasts_skips_and_clears_on_a_pass():
    node = Node(gpu_idle_time=0)
    node.answer = crash_with_three
    await node.live(RETRY)
    searched = len(node.starts)
    await node.live(RETRY)
    assert len(node.starts) == searched + 1
    node.answer = lambda _: Obstacle(SkipReason.STARVED, "short of CPU")
    assert (await node.live(RETRY)).results == {"ok": 0, "failed": 2, "skipped": 1}
    assert [finding.cause for finding in node.schedule.findings()] == ["init_crash"]
    node.answer = lambda _: None
    assert (await node.live(RETRY + 60)).state == "ok"
    assert node.schedule.findings() == []


@pytest.mark.parametrize(
    "answer",
    [
        Obstacle(SkipReason.GPU_OWNED, "3000 MiB of its memory are in use"),
        Failure(Phase.INIT, "Error: failed to extend /dev/shm/nccl-a1b2c3 to 9637892 bytes"),
    ],
)
@on_virtual_clock
async def test_what_is_no_fault_of_the_gpus_is_no_finding_and_is_tried_ever_more_rarely(answer):
    node = Node()
    node.answer = lambda _: answer
    assert (await node.live(4 * HOUR)).state == "unknown"
    pauses = [round((later - earlier) / RETRY) for earlier, later in itertools.pairwise(node.starts)]
    assert pauses == [1, 2, 4, 6, 6]


@on_virtual_clock
async def test_a_failure_that_does_not_repeat_is_neither_healthy_nor_a_finding():
    node = Node(gpu_idle_time=0)
    answers = iter([None, CRASH, None])
    node.answer = lambda _: next(answers)
    status = await node.live(HOUR + 150)
    assert (status.state, status.why_unknown.reason) == ("unknown", "unproven")


@on_virtual_clock
async def test_a_run_that_took_the_agent_with_it_is_not_begun_again_at_once():
    node = Node(gpu_idle_time=0)
    await node.live(15)
    restarted = Node(gpu_idle_time=0, memory=node.schedule.saved_state())
    await restarted.live(RETRY - 30)
    assert (len(node.starts), restarted.starts) == (1, [])


@on_virtual_clock
async def test_rings_with_peers_that_leave_no_gap_do_not_starve_it():
    node = Node(gpu_idle_time=0)

    async def peers():
        while True:
            if not await node.peer_ring(10):
                await asyncio.sleep(1)

    assert (await node.live(2 * ROUND, peers())).state == "ok"


@on_virtual_clock
async def test_a_long_search_never_costs_a_rail_two_rounds_running():
    node = Node(gpus=8, gpu_idle_time=0)
    node.answer, node.trial_seconds = crash_with_three, 80
    rounds = []

    async def peers():
        while True:
            await asyncio.sleep(ROUND - now() % ROUND)
            rounds.append(all([await node.peer_ring(10) for _rail in range(8)]))

    assert (await node.live(2 * HOUR, peers())).state == "faulty"
    assert False in rounds
    assert all(map(any, itertools.pairwise(rounds)))


def test_a_site_that_insists_on_ib_keeps_it():
    variables = schedule.trial_variables(Settings(nccl_env={"NCCL_NET": "IB"}))
    assert variables["NCCL_NET"] == "IB"
    assert "NCCL_IB_DISABLE" not in variables


@on_virtual_clock
async def test_the_override_of_a_ring_with_peers_does_not_let_it_in():
    node = Node()
    await node.live(240)
    assert node.admission.obstacle(AdmissionOverride()) is None
    assert node.starts == []


@on_virtual_clock
async def test_a_fabric_that_is_not_ready_is_critical_once_it_lasts_and_ends_when_a_job_runs():
    node = Node(gpu_idle_time=0)
    node.answer = lambda _: NOT_READY
    await node.live(120)
    assert (node.verdicts(), len(node.starts)) == ([("fabric_manager_down", "warning")], 2)
    await node.live(RETRY)
    assert node.verdicts() == [("fabric_manager_down", "critical")]
    node.uses["GPU-3"] = GpuUse(processes=(GpuProcess(1),), memory_used_bytes=0, mig=False, shareable=True)
    await node.live(15)
    assert node.verdicts() == []


@pytest.mark.parametrize(("worked", "severity"), [(True, "critical"), (False, "warning")])
@on_virtual_clock
async def test_failed_multicast_is_critical_only_where_it_worked_even_in_an_earlier_boot(worked, severity):
    before = Node(gpu_idle_time=0)
    before.multicast_worked = worked
    assert (await before.live(120)).state == "ok"
    node = Node(gpu_idle_time=0, memory=before.schedule.saved_state().after_reboot())
    node.answer = lambda _: NO_MULTICAST
    await node.live(120)
    assert node.verdicts() == [("fabric_manager_down", severity)]
    await node.live(2 * HOUR)
    assert node.verdicts() == [("fabric_manager_down", severity)]
    assert node.schedule.saved_state().after_reboot().finding is None


@on_virtual_clock
async def test_a_kernel_line_brings_the_ring_forward_and_its_failure_is_then_critical_until_it_passes():
    node = Node(gpu_idle_time=0)
    assert (await node.live(120)).state == "ok"
    node.log_nvlink_failure()
    node.answer = lambda uuids: Failure(Phase.INIT, "it hung") if len(uuids) > 1 else None
    await node.live(2 * RETRY)
    assert node.verdicts() == [("local_ring_failed", "critical")]
    await node.live(3 * HOUR)
    assert node.verdicts() == [("local_ring_failed", "critical")]
    node.answer = lambda _: None
    assert (await node.live(2 * RETRY)).state == "ok"


@on_virtual_clock
async def test_a_kernel_line_that_a_pass_has_followed_confirms_nothing():
    node = Node(gpu_idle_time=0, local_ring_interval=RETRY)
    node.log_nvlink_failure()
    assert (await node.live(120)).state == "ok"
    node.answer = lambda uuids: Failure(Phase.INIT, "it hung") if len(uuids) > 1 else None
    await node.live(2 * RETRY)
    assert node.verdicts() == [("local_ring_failed", "warning")]
