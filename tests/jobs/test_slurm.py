"""This node's jobs, from a real slurmctld."""

import os
import subprocess

import pytest

from ringwatch.collectors.base import CollectorError
from ringwatch.jobs.scheduler import Sources
from ringwatch.jobs.slurm import SlurmController, find_commands
from ringwatch.model.node import Owner
from tests.labs.own_namespace import own_namespace
from tests.labs.slurm import install_under, slurm
from tests.labs.support import wait_for

pytestmark = pytest.mark.lab

HERE = {"gpu1": ("127.0.0.1", ())}
NO_SLURM_ON_PATH = {"PATH": "/nonexistent"}


@pytest.fixture(autouse=True)
def loopback():
    with own_namespace() as ip:
        # Slurm resolves no address on a machine that has only loopback.
        ip("link set lo up", "link add eth0 up type bridge", "address add 10.76.0.254/24 dev eth0")
        yield


async def test_every_job_on_the_node_is_found_and_an_idle_node_costs_no_list_of_jobs(tmp_path):
    with slurm(HERE, prefix=install_under(tmp_path)) as cluster:
        controller = SlurmController("a name that Slurm does not know", NO_SLURM_ON_PATH)
        assert await controller.jobs() == []
        assert cluster.requests("REQUEST_JOB_INFO") == cluster.requests("REQUEST_NODE_INFO") == 0

        hidden = cluster.allocate("gpu1", "--gres=gpu:1", "--partition=hidden")
        without_gpus = cluster.allocate("gpu1")
        assert await controller.jobs() == [Owner(job=hidden), Owner(job=without_gpus)]
        cluster.cancel(without_gpus)
        cluster.run("scontrol", "suspend", hidden)
        assert await controller.jobs() == [Owner(job=hidden)]
        cluster.cancel(hidden)
        cluster.run("scontrol", "update", "NodeName=gpu1", "State=drain", "Reason=repair")
        assert await controller.jobs() == []

        (tmp_path / "bin/sinfo").unlink()
        assert await controller.jobs() == []
        (tmp_path / "bin/squeue").unlink()
        with pytest.raises(CollectorError, match="squeue is neither beside it"):
            await controller.jobs()


async def test_without_a_slurmd_the_name_comes_from_slurm_conf():
    with slurm(HERE) as cluster:
        job = cluster.allocate("gpu1")
        cluster.slurmds["gpu1"].stop()
        environment = {"PATH": os.defpath, **cluster.environment}
        wait_for(lambda: not find_commands(environment).has_slurmd, "slurmd to end")
        assert await SlurmController("another name", environment).jobs() == [Owner(job=job)]


async def test_a_machine_that_only_submits_jobs_is_no_slurm_node():
    with slurm({}, lines=["NodeName=far NodeAddr=127.0.0.2"]) as cluster:
        assert await SlurmController("login", {"PATH": os.defpath, **cluster.environment}).jobs() is None


async def test_a_controller_that_is_down_gives_no_empty_list():
    with slurm(HERE, lines=["MessageTimeout=2"]) as cluster:
        cluster.controller.stop()
        sources = Sources(SlurmController("gpu1", NO_SLURM_ON_PATH), None, None)
        assert "Unable to contact slurm controller" in (await sources.ask(30)).error
        assert "did not answer within 0.2 s" in (await sources.ask(0.2)).error


@pytest.mark.parametrize(("user", "counts"), [(0, True), (65534, False)])
def test_only_roots_process_counts_as_slurmd(user, counts):
    named = ["sh", "-c", "printf slurmd >/proc/$$/comm; echo; read line"]
    with subprocess.Popen(named, user=user, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        commands = find_commands({"PATH": os.defpath, "SLURM_CONF": "/nonexistent"})
    assert commands.has_slurmd is counts
