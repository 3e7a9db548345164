"""The production watch of jobs at its default timings, on a virtual clock and modelled ranks."""

import asyncio
import functools

import pytest

from benchmarks.simulator import clock
from benchmarks.simulator.job_nodes import TRAINING_RATE, Doing, ModelJob, ModelRank, World
from ringwatch.jobs.registry import registrars_of
from ringwatch.model.catalogue.fabric import UPLINK_FAULT
from ringwatch.model.catalogue.gpu import GPU_SLOWDOWN
from ringwatch.model.catalogue.ring import LINK_DOWN
from ringwatch.model.gpu import Throttle
from ringwatch.model.jobs import JobFinding, JobId
from ringwatch.model.protocol import Gathered

STALL_TIME, GOAL, SETTLING = 120, 150, 100
CULPRIT = 5  # GPU 1 of the third node
STUCK_BUSY = {"memory_utilization_ratio": 0.45, "power_watts": 690}
STUCK_SPINNING = {"memory_utilization_ratio": 0, "power_watts": 70}
each_gpu = pytest.mark.parametrize(
    "gpu", [None, STUCK_BUSY, STUCK_SPINNING], ids=["live", "busy", "spinning"]
)


def simulated(test):
    @functools.wraps(test)
    def run(**arguments):
        clock.run(test(**arguments))

    return run


async def started(nodes, **options):
    job = ModelJob(nodes, **{"gpus": range(2)} | options)
    await asyncio.sleep(SETTLING)
    assert states(job) == {"running"}
    assert {each.nodes for each in job.views()} == {tuple(node.name for node in nodes)}
    return job


def states(job):
    return {each and each.state for each in job.views()}


def named(job):
    (view,) = {(each.state, each.waiting_for) for each in job.views()}
    assert view[0] == "stalled"
    return [(each.rank, each.node, each.gpu, each.state) for each in view[1]]


def has_stalled(world):
    return any(node.stalled_at for node in world.nodes)


def registrar(world):
    return world.by_member[registrars_of(JobId("4711"), world.nodes[0])[0]]


@each_gpu
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("doing", "state"), [(Doing.GONE, "gone"), (Doing.STOPPED, "stopped"), (Doing.SLEEPS, "idle")]
)
@simulated
async def test_a_rank_is_named_in_time_and_no_sooner(doing, state, seed, gpu):
    async with World(4, seed, gpu) as world:
        job = await started(world.nodes)
        await asyncio.sleep(world.rng.uniform(0, 30))
        job.play(exceptions={CULPRIT: doing})
        await asyncio.sleep(STALL_TIME - 15)
        assert not has_stalled(world)
        await asyncio.sleep(GOAL - STALL_TIME + 15)
        assert named(job) == [(CULPRIT, "gpu0002", 1, state)]
        assert [each.cause for each in world.nodes[0].service.findings()] == ["job_stalled"]


@simulated
async def test_a_dead_rank_stays_named_for_as_long_as_the_others_wait():
    async with World(2) as world:
        job = await started(world.nodes)
        job.play(exceptions={2: Doing.GONE, 3: Doing.GONE})
        await asyncio.sleep(2 * 3600)
        assert named(job) == [(2, "gpu0001", 0, "gone"), (3, "gpu0001", 1, "gone")]


@each_gpu
@pytest.mark.parametrize(
    ("others", "culprit", "state"),
    [
        (Doing.TRAINS, Doing.TRAINS, "running"),
        (Doing.WAITS, Doing.SAVES, "waiting"),
        (Doing.WAITS, Doing.EVALUATES, "waiting"),
        (Doing.SLEEPS, Doing.SLEEPS, "idle"),
        (Doing.STOPPED, Doing.STOPPED, "idle"),
        (Doing.GONE, Doing.SAVES, "running"),
        (Doing.GONE, Doing.LOST_THREADS, "running"),
        (Doing.GONE, Doing.GONE, None),
    ],
)
@simulated
async def test_a_harmless_scene_raises_nothing(others, culprit, state, gpu):
    async with World(4, stuck_gpu_readings=gpu) as world:
        job = await started(world.nodes)
        job.play(others, {CULPRIT: culprit})
        await asyncio.sleep(5 * STALL_TIME)
        assert not has_stalled(world)
        assert getattr(job.views()[2], "state", None) == state


@simulated
async def test_an_evaluation_on_a_gpu_raises_nothing_and_a_wait_on_nvlink_is_seen():
    async with World(1) as world:
        job = await started(world.nodes, gpus=range(8))
        job.play(Doing.WAITS_ON_NVLINK, {CULPRIT: Doing.EVALUATES_ON_GPU})
        await asyncio.sleep(5 * STALL_TIME)
        assert (states(job), has_stalled(world)) == ({"waiting"}, False)
        job.ranks[CULPRIT].do(Doing.SLEEPS)
        await asyncio.sleep(GOAL)
        assert named(job) == [(CULPRIT, "gpu0000", CULPRIT, "idle")]


@pytest.mark.parametrize(
    ("name", "of_first", "of_others"),
    [
        ("4711", {"SLURM_JOB_ID": "4711"}, {"SLURM_JOB_ID": "4711"}),
        ("gpu0000/127.0.0.1:29500", {}, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}),
    ],
)
@simulated
async def test_a_rank_that_started_the_others_may_save_a_checkpoint(name, of_first, of_others):
    async with World(1) as world:
        job = ModelJob(world.nodes, name, range(4))
        first, *others = job.ranks
        first.identity = first.identity._replace(variables=of_first)
        for rank in others:
            rank.identity = rank.identity._replace(ancestors=(first.pid,), variables=of_others)
        await asyncio.sleep(SETTLING)
        job.play(Doing.WAITS_ON_NVLINK, {0: Doing.SAVES})
        await asyncio.sleep(5 * STALL_TIME)
        assert (states(job), has_stalled(world)) == ({"waiting"}, False)


@pytest.mark.parametrize(("doing", "state"), [(Doing.GONE, "gone"), (Doing.SLEEPS, "idle")])
@simulated
async def test_a_bystander_on_the_jobs_gpus_is_no_rank(doing, state):
    async with World(4) as world:
        job = await started(world.nodes)
        world.nodes[0].ranks[2000] = bystander = ModelRank(2000, 2, {"SLURM_JOB_ID": "4711"}, serves=False)
        bystander.do(Doing.SLEEPS)
        await asyncio.sleep(SETTLING)
        job.play(exceptions={CULPRIT: doing})
        await asyncio.sleep(2 * GOAL)
        assert named(job) == [(CULPRIT, "gpu0002", 1, state)]


@simulated
async def test_a_peer_whose_answers_are_always_partial_keeps_nobody_busy():
    async def answer(_request):
        return Gathered(is_partial=True)

    async with World(4) as world:
        await started(world.nodes)
        first = registrar(world)
        odd = next(node for node in world.nodes if node is not first)
        odd.service.answer = answer
        odd.costs.clear()
        await asyncio.sleep(60)
        assert 0 < odd.costs["calls"] <= 15


@simulated
async def test_the_log_says_that_proc_does_not_answer(caplog):
    async def summaries(_started):
        raise TimeoutError

    async with World(1) as world:
        await started(world.nodes)
        world.nodes[0].summaries = summaries
        await asyncio.sleep(30)
        assert "cannot read the jobs' processes: /proc does not answer" in caplog.text


@pytest.mark.parametrize("victim", [Doing.GAVE_UP, Doing.LOST_THREADS])
@pytest.mark.parametrize("retries_for", [0, 30])
@pytest.mark.parametrize("is_found", [True, False])
@simulated
async def test_ranks_that_nccl_has_given_up_on_are_not_named(is_found, retries_for, victim):
    async with World(4, stuck_gpu_readings=STUCK_BUSY) as world:
        job = await started(world.nodes)
        job.play()
        await asyncio.sleep(retries_for)
        job.play(exceptions={3: victim, CULPRIT: victim})
        world.nodes[2].findings = [JobFinding.of(LINK_DOWN.found("", "mlx5_0"), "gpu0002")] * is_found
        await asyncio.sleep(GOAL - retries_for)
        assert named(job) == []
        reason = "its hardware has link_down on gpu0002 mlx5_0" if is_found else "cannot tell for whom"
        assert job.views()[0].detail == f"8 of 8 ranks waiting; {reason}"


@simulated
async def test_a_fault_of_a_gpu_or_a_leaf_is_given_beside_the_rank():
    async with World(4) as world:
        world.nodes[2].findings = [JobFinding.of(GPU_SLOWDOWN.found("", "GPU-1"), "gpu0002")]
        for node in world.nodes[:2]:
            node.findings = [JobFinding.of(UPLINK_FAULT.found("", "leaf7"))]
        job = await started(world.nodes)
        job.play(exceptions={CULPRIT: Doing.SLEEPS})
        await asyncio.sleep(GOAL)
        assert len(named(job)) == 1
        assert job.views()[3].detail.endswith("has gpu_slowdown on gpu0002 GPU-1, uplink_fault on leaf7")


@simulated
async def test_a_server_raises_nothing_until_a_rank_is_lost():
    async with World(4) as world:
        job = await started(world.nodes, serves=True)
        job.play(exceptions={0: Doing.SLEEPS})
        await asyncio.sleep(5 * STALL_TIME)
        assert (states(job), has_stalled(world)) == ({"idle"}, False)
        job.ranks[0].do(Doing.GONE)
        await asyncio.sleep(GOAL)
        assert named(job) == [(0, "gpu0000", 0, "gone")]


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize("silent", range(4))
@simulated
async def test_with_a_silent_node_nobody_is_named(silent, numbered):
    async with World(4) as world:
        job = await started(world.nodes, numbered=numbered)
        job.play(exceptions={CULPRIT: Doing.SLEEPS})
        await world.nodes[silent].stop()
        await asyncio.sleep(GOAL)
        assert named(job) == []
        assert job.views()[0].detail.endswith(f"cannot tell for whom: no answer from gpu000{silent}")


@simulated
async def test_a_job_with_ranks_that_no_agent_sees_is_unknown():
    async with World(4) as world:
        await world.nodes[3].stop()
        job = ModelJob(world.nodes, gpus=range(2))
        await asyncio.sleep(SETTLING)
        job.play(exceptions={CULPRIT: Doing.SLEEPS})
        await asyncio.sleep(5 * STALL_TIME)
        assert {(each.state, each.waiting_for) for each in job.views()} == {("unknown", ())}


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize("seed", range(4))
@simulated
async def test_restarting_each_agent_during_a_long_checkpoint_raises_nothing(seed, numbered):
    async with World(4, seed) as world:
        job = await started(world.nodes, numbered=numbered)
        job.play(exceptions={CULPRIT: Doing.SAVES})
        await asyncio.sleep(2 * STALL_TIME)
        for node in world.nodes:
            await node.stop()
            await asyncio.sleep(world.rng.uniform(0, 40))
            node.start()
            await asyncio.sleep(world.rng.uniform(60, 120))
        await asyncio.sleep(STALL_TIME)
        assert (states(job), has_stalled(world)) == ({"waiting"}, False)


@simulated
async def test_the_next_registrar_takes_over_and_hands_back():
    async with World(12) as world:
        first = registrar(world)
        job = await started([node for node in world.nodes if node is not first][:4])
        job.play(exceptions={CULPRIT: Doing.GONE})
        await first.stop()
        await asyncio.sleep(GOAL)
        assert len(named(job)) == 1
        first.start()
        first.costs.clear()
        await asyncio.sleep(2 * GOAL)
        assert len(named(job)) == 1
        assert first.costs["calls"] > len(job.nodes)
        assert not any(each.last_stall.until for each in job.views())


@simulated
async def test_bursts_on_single_nodes_and_the_agents_probes_hide_no_stall():
    async with World(4) as world:
        job = await started(world.nodes)
        job.play(exceptions={CULPRIT: Doing.SLEEPS})
        for second in range(0, GOAL, 10):
            for node in world.nodes:
                node.own_traffic.begin(8 << 20)
                is_burst = node is world.nodes[0] and second % 60 == 50
                node.traffic.set_rate(TRAINING_RATE if is_burst else 8 << 20)
            await asyncio.sleep(1)
            for node in world.nodes:
                node.traffic.set_rate(0)
                node.own_traffic.end(8 << 20)
            await asyncio.sleep(9)
        assert len(named(job)) == 1


@simulated
async def test_a_part_of_the_job_that_keeps_sending_is_no_stall():
    async with World(6, stuck_gpu_readings=STUCK_BUSY) as world:
        job = await started(world.nodes)
        job.play()
        for node in world.nodes[:2]:
            node.traffic.set_rate(TRAINING_RATE)
        await asyncio.sleep(5 * STALL_TIME)
        assert not has_stalled(world)


@pytest.mark.parametrize("gpu", [None, STUCK_BUSY], ids=["live", "busy"])
@simulated
async def test_another_jobs_traffic_hides_no_absent_rank(gpu):
    async with World(4, stuck_gpu_readings=gpu) as world:
        job, other = ModelJob(world.nodes, gpus=range(2)), ModelJob(world.nodes, "4712", range(2, 4))
        await asyncio.sleep(5 * STALL_TIME)
        assert not has_stalled(world)
        job.play(exceptions={CULPRIT: Doing.SLEEPS})
        other.play(Doing.TRAINS)
        await asyncio.sleep(GOAL)
        assert named(job) == [(CULPRIT, "gpu0002", 1, "idle")]
        assert not any(each.last_stall for each in other.views())


@simulated
async def test_the_verdict_outlives_the_job_its_teardown_and_the_agent():
    async with World(4) as world:
        job = await started(world.nodes)
        job.play(exceptions={CULPRIT: Doing.SLEEPS})
        await asyncio.sleep(600)
        job.ranks[0].do(Doing.GONE)
        await asyncio.sleep(45)
        job.play(Doing.GONE)
        await asyncio.sleep(60)
        await world.nodes[0].stop()
        world.nodes[0].start()
        assert named(job) == [(CULPRIT, "gpu0002", 1, "idle")]
        assert all(each.ended for each in job.views())
        assert not any(node.service.findings() for node in world.nodes)

        again = await started(world.nodes)
        assert again.views()[0].last_stall.waiting_for[0].rank == CULPRIT


@simulated
async def test_a_job_that_went_on_does_not_end_as_stalled_and_is_forgotten_in_a_week():
    async with World(2) as world:
        job = await started(world.nodes)
        job.play(exceptions={1: Doing.STOPPED})
        await asyncio.sleep(GOAL)
        job.play(Doing.TRAINS)
        await asyncio.sleep(GOAL)
        assert (states(job), world.nodes[0].service.findings()) == ({"running"}, [])
        job.play(Doing.GONE)
        await asyncio.sleep(GOAL)
        assert {(each.state, each.last_stall.went_on) for each in job.views()} == {("idle", True)}
        await world.nodes[0].stop()
        await world.nodes[1].stop()
        await asyncio.sleep(7 * 24 * 3600)
        world.nodes[0].start()
        assert job.views() == [None]


@simulated
async def test_a_running_job_costs_few_calls_and_no_thread_is_read():
    async with World(80) as world:
        await started(world.nodes)
        for node in world.nodes:
            node.costs.clear()
        await asyncio.sleep(120)
        assert max(node.costs["calls"] for node in world.nodes) <= 4 * 17
        assert not any(node.costs["looks"] for node in world.nodes)


SLOW = {"sm_clock_hertz": 1200e6}


@simulated
async def test_the_busiest_gpu_is_no_straggler_while_its_power_cap_lifts_for_a_moment():
    is_set = {"clock_is_set": True}
    async with World(2) as world:
        for node in world.nodes:
            node.gpu_changes = {0: is_set, 1: is_set}
        world.nodes[1].gpu_changes[1] = is_set | SLOW | {"throttles": (Throttle.POWER_CAP,)}
        await started(world.nodes)
        await asyncio.sleep(6 * STALL_TIME)
        world.nodes[1].gpu_changes[1] = is_set
        await asyncio.sleep(60)
        assert world.nodes[1].service.findings() == []


@pytest.mark.parametrize(
    ("reading", "everywhere", "reason"),
    [
        (SLOW | {"power_limit_watts": 400}, {}, "its power limit is 400 W, and theirs 700 W"),
        (SLOW | {"clock_is_set": True}, {}, "its clock is set lower"),
        (SLOW | {"throttles": (Throttle.SW_THERMAL,)}, {}, "it is too hot"),
        (SLOW | {"throttles": (Throttle.POWER_CAP,)}, {}, None),
        (SLOW | {"throttles": (Throttle.POWER_CAP,)}, {"clock_is_set": True}, None),
        (SLOW, {"power_limit_watts": 400}, None),
        ({"power_limit_watts": 400}, {}, None),
    ],
)
@simulated
async def test_a_straggler_is_slow_and_has_a_reason_of_its_own(reading, everywhere, reason):
    def found():
        return [(each.device, each.evidence) for node in world.nodes for each in node.service.findings()]

    async with World(4) as world:
        for node in world.nodes:
            node.gpu_changes = {0: everywhere, 1: everywhere}
        world.nodes[2].gpu_changes[1] = everywhere | reading
        await started(world.nodes)
        await asyncio.sleep(4 * STALL_TIME)
        assert found() == []
        await asyncio.sleep(1.5 * STALL_TIME)
        evidence = f"GPU 1 runs at 1200 MHz, and the median of the 8 GPUs of job 4711 is 1830 MHz: {reason}"
        assert found() == ([("GPU-gpu0002-1", evidence)] if reason else [])
        world.nodes[2].gpu_changes[1] = everywhere
        await asyncio.sleep(3.5 * STALL_TIME)
        assert found() == []
