"""Four agents watch a job of NVIDIA's libnccl, in scenes that hang it and scenes that only seem to."""

import subprocess
import time

import pytest

from tests.labs.agent import TOKEN, ringwatch
from tests.labs.jobs import CULPRIT, Job, ask_jobs, job_cluster, jobs_of, list_ranks, wait_for_state
from tests.labs.support import soak, wait_for

pytestmark = [pytest.mark.lab, pytest.mark.timeout(600)]

STALL_TIME = 6
DEADLINE = 3 * (STALL_TIME + 30)
NODES = ["node1", "node2", "node3", "node4"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with job_cluster(tmp_path_factory.mktemp("jobs"), gpus=2) as cluster, cluster:
        yield cluster


def runs(job):
    def has_all_nodes():
        listed = ([each for each in jobs_of(agent) if not each["ended"]] for agent in job.agents)
        return all([(each["job"], each["nodes"]) for each in jobs] == [(job.name, NODES)] for jobs in listed)

    wait_for(has_all_nodes, lambda: f"one job, not {list(map(jobs_of, job.agents))}", DEADLINE, pause=0.5)
    wait_for_state(job.agents, "running", job=job.name)


def stalls(job):
    """Return the job as `ringwatch jobs` shows it."""
    wait_for_state(job.agents, "stalled", job=job.name, timeout=DEADLINE)
    status, answer = ask_jobs(job.agents[0])
    assert (status, [each["cause"] for each in answer["findings"]]) == (1, ["job_stalled"])
    return next(each for each in answer["jobs"] if each["job"] == job.name)


def culprit(job, state):
    return [{"node": "node3", "rank": CULPRIT, "pid": job.pids[CULPRIT], "gpu": 0, "state": state}]


def never_stalls(job, agents, stall_times):
    end = time.monotonic() + stall_times * STALL_TIME
    wait_for(lambda: has_stalled(job, agents) or time.monotonic() > end, "the scene's end", 120, pause=1)
    assert not has_stalled(job, job.agents)


def has_stalled(job, agents):
    return any(f"job {job.name} has stalled" in agent.log for agent in agents)


def test_a_checkpoint_raises_nothing_and_then_an_absent_rank_is_named_and_remembered(cluster):
    first = cluster[1]
    with Job(cluster) as job:
        runs(job)
        job.play("checkpoint")
        waiting = wait_for_state(job.agents, "waiting", job=job.name)
        never_stalls(job, job.agents, 1.5)
        assert waiting["last_stall"] is None

        job.play("absent")
        assert stalls(job)["waiting_for"] == culprit(job, "idle")
        labels = "owner_job", "rank", "rank_node", "rank_gpu"
        for agent in cluster:
            assert agent.metrics().labels("job_stall_info", *labels) == {(job.name, "2", "node3", "0")}
            assert agent.status()["fitness"]["own"] == []
        assert "rank 2 on node3, GPU 0, has not entered the collective" in first.get("/")
        assert jobs_of(first)[0]["waiting_for"][0]["pid"] is None
        probe = ringwatch("probe", "--agent", first.address, RINGWATCH_TOKEN=TOKEN)
        assert (probe.returncode, "job_stalled" in probe.stdout) == (0, False), probe.stdout

    wait_for(lambda: jobs_of(first)[0]["ended"], "the job's end", DEADLINE, pause=0.5)
    first.restart().wait_for(lambda metrics: metrics.value("gpu_info"), "the GPU to be read")
    status, answer = ask_jobs(first)
    assert (status, answer["findings"]) == (0, [])
    assert (answer["jobs"][0]["state"], answer["jobs"][0]["waiting_for"]) == ("stalled", culprit(job, "idle"))


@pytest.mark.parametrize(
    ("scene", "state", "options"),
    [
        ("died", "gone", {}),
        soak("frozen", "stopped", {}),
        soak("absent", "idle", {"shape": "grid"}),
        soak("absent", "idle", {"shape": "pipeline"}),
        soak("absent", "idle", {"pods": True}),
    ],
    ids=str,
)
def test_the_rank_that_the_others_wait_for_is_named(cluster, scene, state, options):
    with Job(cluster, **options) as job:
        runs(job)
        job.play(scene)
        assert stalls(job)["waiting_for"] == culprit(job, state)
        if scene != "died":
            job.heal()
            runs(job)


@pytest.mark.soak
@pytest.mark.parametrize("timeout", [20, 14], ids=["nccl retries", "nccl gives up at once"])
def test_a_cut_rail_is_named_and_no_rank(cluster, timeout):
    cluster.wait_until_healthy()
    with Job(cluster, NCCL_IB_TIMEOUT=timeout) as job:
        runs(job)
        job.play("cut")
        assert stalls(job)["waiting_for"] == []
        wait_for(lambda: "link_down on node3" in stalls(job)["detail"], "the link's name", DEADLINE)
        assert not any(" on node" in line and "GPU 0," in line for line in stall_lines(job))
    cluster.wait_for_faults(timeout=180)


def stall_lines(job):
    return [line for line in job.agents[0].log.splitlines() if f"job {job.name} has stalled" in line]


@pytest.mark.soak
def test_a_stuck_gpu_is_a_stall_with_no_name(cluster):
    with Job(cluster) as job:
        runs(job)
        job.play("stuck-gpu")
        stalled = stalls(job)
        assert (stalled["waiting_for"], stalled["detail"]) == (
            [],
            "4 of 4 ranks waiting; cannot tell for whom",
        )


@pytest.mark.soak
@pytest.mark.parametrize(
    ("scene", "state"),
    [
        ("healthy", "running"),
        ("slow-host", "running"),
        ("slow-gpu", "running"),
        ("checkpoint", "waiting"),
        ("evaluate", "waiting"),
        ("idle", "idle"),
        ("suspended", "idle"),
        ("management-cut", "running"),
        ("finished", None),
    ],
)
def test_a_harmless_scene_raises_nothing(cluster, scene, state):
    with Job(cluster) as job:
        runs(job)
        job.play(scene)
        never_stalls(job, job.agents, 5)
        if state:
            wait_for_state([cluster[1]], state, job=job.name)
            job.heal()
            job.wait_for_steps(2)
        else:
            assert job.name not in [each["job"] for each in jobs_of(cluster[1])]


@pytest.mark.soak
def test_of_two_jobs_on_the_same_nodes_only_the_stalled_one_is_reported(cluster):
    with Job(cluster) as job, Job(cluster, gpu=1) as other:
        wait_for_state(job.agents, "running", job=job.name)
        job.play("absent")
        assert stalls(job)["waiting_for"] == culprit(job, "idle")
        wait_for_state(other.agents, "running", job=other.name)
        assert not has_stalled(other, other.agents)


@pytest.mark.soak
def test_slurms_ranks_are_joined_by_their_job(cluster):
    def srun(_, rank):
        return {"SLURM_JOB_ID": 4711, "SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": len(NODES)}

    with Job(cluster, launcher=srun) as job:
        job.name = "4711"
        runs(job)
        job.play("frozen")
        assert stalls(job)["waiting_for"] == culprit(job, "stopped")


@pytest.mark.soak
def test_a_job_has_its_leafs_fault_whichever_node_tests_the_leaf(tmp_path):
    def causes(agent):
        return {each["cause"] for job in jobs_of(agent) for each in job["findings"]}

    with (
        job_cluster(tmp_path, leaves=[[1, 4], [2], [3]], interval="1s") as cluster,
        cluster,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={}) as rank,
    ):
        mates = cluster[1], cluster[4]
        for agent in mates:
            list_ranks(agent, [rank.pid])
        wait_for(
            lambda: any(agent.metrics().value("fabric_uplinks", state="ok") for agent in mates),
            cluster.logs,
            timeout=120,
            pause=1,
        )
        cluster.network.drop_on_uplink(0, 1)
        wait_for(lambda: all("uplink_fault" in causes(agent) for agent in mates), cluster.logs, 120, pause=1)
