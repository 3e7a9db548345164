"""The kernel's own OOM killer, in a cgroup that holds only one agent and the test's ballast."""

import contextlib
import subprocess
import sys

import pytest

from tests.labs.agent import is_running
from tests.labs.cgroups import CGROUPS, can_make_cgroups, child_cgroup, inside, own_cgroups
from tests.labs.cluster import nccl_cluster
from tests.labs.support import require, wait_for

pytestmark = [pytest.mark.lab, pytest.mark.soak]

LIMIT_BYTES, PIECE_BYTES = 256 << 20, 8 << 20
# Each is smaller than the daemon, which by size alone would be the one to go.
BALLAST = [sys.executable, "-uSc", f"piece = b'x' * {PIECE_BYTES}; print(); open(0).read()"]


@pytest.fixture
def cgroup():
    require(can_make_cgroups(), "a writable cgroup v1")
    (parent,) = (each for each in own_cgroups() if each.is_relative_to(CGROUPS / "memory"))
    with child_cgroup(parent) as cgroup:
        (cgroup / "memory.limit_in_bytes").write_text(str(LIMIT_BYTES))
        (cgroup / "memory.swappiness").write_text("0")
        yield cgroup


def kills(cgroup):
    figures = dict(line.split() for line in (cgroup / "memory.oom_control").read_text().splitlines())
    return int(figures["oom_kill"])


def fill_until_a_kill(cgroup):
    with contextlib.ExitStack() as pieces:
        for _ in range(LIMIT_BYTES // PIECE_BYTES):
            piece = subprocess.Popen(
                [*inside(cgroup), *BALLAST], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            pieces.enter_context(piece).stdout.readline()
            if kills(cgroup):
                return
    pytest.fail("the cgroup's limit was passed without a kill")


def test_the_killer_takes_a_worker_in_mid_probe_and_the_agent_goes_on(tmp_path, cgroup):
    with nccl_cluster(tmp_path, 2, interval="1s", probe_timeout="60s") as cluster:
        agent, hardware = cluster[1], cluster[1].hardware
        agent.wrapper = [*inside(cgroup), *agent.wrapper]
        hardware.nccl.fail_cuda("hang")
        with cluster:
            wait_for(hardware.nccl.cuda_inits, "a worker on the GPU")
            workers = agent.workers()
            fill_until_a_kill(cgroup)
            wait_for(lambda: not all(map(is_running, workers)), "a worker to be gone", timeout=3)
            assert agent.get("/healthz") == "ok\n"

            hardware.nccl.fail_cuda(None)
            cluster.wait_until_healthy()
            assert cluster.findings_ever() == set()
