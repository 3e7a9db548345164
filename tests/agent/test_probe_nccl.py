"""A probe on request, on NVIDIA's libnccl: it waives the idle wait, and no owner but its caller."""

import json
import os

import pytest

from tests.labs.agent import TOKEN, ringwatch
from tests.labs.cluster import nccl_cluster

pytestmark = pytest.mark.lab


def test_it_waives_the_wait_and_the_callers_allocation_and_nothing_else(tmp_path):
    with nccl_cluster(tmp_path, 2, gpu_idle_time="1h", probe_timeout="20s") as cluster, cluster:
        agent, hardware = cluster[2], cluster[2].hardware

        def wait_until_kept_off_by(each, words):
            def reasons():
                return [
                    lane["why_unknown"]["detail"] for lane in each.status()["lanes"] if lane["why_unknown"]
                ]

            each.wait_for(lambda _: any(words in reason for reason in reasons()), words)

        def probe(**variables):
            arguments = "probe", "--agent", cluster[1].address, "--json"
            result = ringwatch(*arguments, RINGWATCH_TOKEN=TOKEN, **{"SLURM_JOB_ID": ""} | variables)
            (lane,) = json.loads(result.stdout)["nodes"][1]["lanes"]
            return result.returncode, lane["obstacle"]["detail"] if lane["obstacle"] else lane["grade"]

        for each in cluster:
            wait_until_kept_off_by(each, "idle for less than")
        processes = hardware.sysfs.root / "fs/cgroup/system.slice/slurmstepd.scope/job_7/cgroup.procs"
        processes.parent.mkdir(parents=True)
        processes.write_text(f"{os.getpid()}\n")
        wait_until_kept_off_by(agent, "Slurm job 7")
        assert probe() == probe(SLURM_JOB_ID=8) == (3, "Slurm job 7 has an allocation here")

        hardware.nvml.change(0, processes=((4242, 30_000),), memory_used_mib=30_000)
        status, reason = probe(SLURM_JOB_ID=7)
        assert (status, reason.partition(" is not free: ")[2]) == (3, "process 4242 uses it")
        assert hardware.nccl.cuda_inits() == []

        processes.write_text("")
        hardware.nvml.change(0, processes=(), memory_used_mib=0)
        wait_until_kept_off_by(agent, "idle for less than")
        processes.write_text(f"{os.getpid()}\n")
        wait_until_kept_off_by(agent, "Slurm job 7")
        assert probe(SLURM_JOB_ID=7) == (0, "passed")

        cluster.wait_for_rounds(1)
        assert len(hardware.nccl.cuda_inits()) == 1
        wait_until_kept_off_by(cluster[1], "idle for less than")  # scheduled rings still wait
