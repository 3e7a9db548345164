"""The ring inside a node, through a running agent that has no peers."""

import time

import pytest

from tests.labs.agent import Agent, is_running, ringwatch
from tests.labs.local_ring import BIND_FAILED, LocalRingLab
from tests.labs.support import wait_for

pytestmark = pytest.mark.lab


@pytest.fixture
def lab(tmp_path):
    return LocalRingLab(tmp_path / "gpus")


def agent_of(lab, **settings):
    settings = {"gpu_idle_time": "0", "local_ring_interval": "0.5s", "interval": "1s", **settings}
    return Agent(lab.folder.parent, environment=lab.environment, **settings)


def state_is(state):
    return lambda metrics: metrics.labels("local_ring_state", "state") == {(state,)}


def hanging_worker(lab):
    return wait_for(lambda: next((pid for pid, _ in lab.trials() if is_running(pid)), None), "a worker")


def test_a_crash_with_three_gpus_is_named_outlasts_a_restart_and_clears_on_a_pass(lab):
    lab.fail("segfault", least=3)
    with agent_of(lab) as agent:
        agent.wait_for(state_is("faulty"), "the finding")
        (finding,) = agent.findings()
        assert (finding["cause"], finding["severity"]) == ("init_crash", "warning")
        assert "Smallest failing set: GPUs 0, 1 and 2. Any 3 GPUs" in finding["evidence"]

        lab.nvml.change(0, processes=[(4242, 500)])
        lab.repair()
        agent.restart()
        assert agent.findings() == [finding]

        lab.nvml.change(0, processes=[])
        agent.wait_for(state_is("ok"), "a pass")
        assert agent.findings() == []
        metrics = agent.metrics()
        assert metrics.value("local_ring_last_success_timestamp_seconds")
        assert metrics.text.count("\nringwatch_local_ring_") <= 10


def test_it_is_no_use_of_the_gpus_and_leaves_for_a_job_a_hold_and_the_agents_end(lab):
    lab.fail("hang")
    with agent_of(lab, gpu_idle_time="1s") as agent:
        pid = hanging_worker(lab)
        for index in range(4):
            lab.nvml.change(index, processes=[(pid, 500)], memory_used_mib=500)
        agent.wait_for(lambda m: m.value("gpu_memory_used_bytes") == 2000 << 20, "the probe to show")
        assert agent.status()["local_ring"]["why_unknown"]["reason"] == "busy"
        assert is_running(pid)

        lab.nvml.change(2, processes=[(pid, 500), (4242, 500)])
        start = time.monotonic()
        wait_for(lambda: not is_running(pid), "the worker to give way", pause=0.01)
        assert time.monotonic() - start < 3
        agent.wait_for(lambda m: m.value("local_ring_runs_total", result="skipped"), "the skip")
        assert agent.metrics().labels("local_ring_unknown_info", "reason") == {("gpu_owned",)}

        for index in range(4):
            lab.nvml.change(index, processes=[], memory_used_mib=0)
        pid = hanging_worker(lab)
        assert ringwatch("hold", "--agent", agent.address).returncode == 0
        assert not is_running(pid)
        assert ringwatch("release", "--agent", agent.address).returncode == 0

        pid = hanging_worker(lab)
        assert agent.stop() == 0
        assert not is_running(pid)
        assert "WARNING" not in agent.log


def test_its_finding_can_be_cleared_by_hand_while_a_hold_keeps_it_from_running(lab):
    lab.fail("segfault", least=3)
    with agent_of(lab) as agent:
        agent.wait_for(state_is("faulty"), "the finding")
        assert ringwatch("hold", "--agent", agent.address).returncode == 0
        result = ringwatch("clear", "init_crash", "--agent", agent.address)
        assert (result.returncode, result.stdout[:20]) == (0, "cleared init_crash: ")
        assert agent.findings() == []
        assert state_is("unknown")(agent.metrics())


def test_multicast_that_worked_before_a_restart_and_now_fails_is_critical(lab):
    lab.log_multicast()
    with agent_of(lab) as agent:
        agent.wait_for(state_is("ok"), "a pass")
        lab.fail("error", least=3, warning=BIND_FAILED.format(2, "out of memory"))
        agent.restart()
        agent.wait_for(state_is("faulty"), "the finding")
        (finding,) = agent.findings()
        assert (finding["cause"], finding["severity"]) == ("fabric_manager_down", "critical")
        assert "It has worked on this node before" in finding["evidence"]
