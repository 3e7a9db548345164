"""Doctor's ring keeps off GPUs that a real Slurm, or a kubelet, has given to somebody else."""

import pytest

from tests.labs.kubelet import Kubelet, devices, pod
from tests.labs.slurm import slurm

pytestmark = pytest.mark.lab

IN_A_POD = {"KUBERNETES_SERVICE_HOST": "10.76.0.254"}


def ring_of(verdict):
    return verdict.status, verdict.checks["GPU ring"]["status"]


def test_under_slurm_the_ring_takes_an_unallocated_node_or_the_callers_own_gpus(node, gpus):
    with slurm({"gpu1": (node.host.address, node.host.wrapper)}, address="10.76.0.254") as cluster:
        theirs = cluster.allocate("gpu1", "--gres=gpu:2")
        verdict = node.doctor()
        assert ring_of(verdict) == (0, "not_checked")
        assert f"Slurm job {theirs}" in verdict.checks["GPU ring"]["detail"]

        mine = cluster.allocate("gpu1", "--gres=gpu:2")
        step = cluster.run("srun", f"--jobid={mine}", "env").splitlines()
        in_step = dict(line.split("=", 1) for line in step if line.startswith(("SLURM_", "CUDA_")))
        assert ring_of(node.doctor(**in_step | {"CUDA_VISIBLE_DEVICES": "0,1"})) == (0, "not_checked")
        assert ring_of(node.doctor(SLURM_JOB_ID=mine, SQUEUE_USERS="nobody")) == (0, "not_checked")
        assert gpus.trials() == []
        assert ring_of(node.doctor(**in_step)) == (0, "passed")
        assert [used for _, used in gpus.trials()] == [(2, 3)]

        cluster.cancel(theirs)
        assert ring_of(node.doctor(SLURM_JOB_ID=mine)) == (0, "passed")
        cluster.cancel(mine)
        assert ring_of(node.doctor()) == (0, "passed")

        cluster.controller.stop()
        before = gpus.trials()
        assert ring_of(node.doctor("--timeout=4s")) == (3, "no_answer")
        assert gpus.trials() == before


def test_on_a_kubernetes_node_the_ring_leaves_a_pods_gpus_alone(node, gpus, tmp_path):
    with Kubelet(tmp_path / "k.sock") as kubelet:
        kubelet.pods = [pod("train-0", devices("nvidia.com/gpu", gpus.uuids[0]))]
        verdict = node.doctor(RINGWATCH_POD_RESOURCES=kubelet.socket)
    assert "pod team/train-0" in verdict.checks["GPU ring"]["detail"]
    assert gpus.trials() == []


def test_in_a_jobs_pod_the_ring_takes_only_what_the_pod_was_given(node, gpus):
    assert ring_of(node.doctor(**IN_A_POD, NVIDIA_VISIBLE_DEVICES="all")) == (0, "not_checked")
    assert ring_of(node.doctor(**IN_A_POD, NVIDIA_VISIBLE_DEVICES=",".join(gpus.uuids[1:3]))) == (0, "passed")
    assert [used for _, used in gpus.trials()] == [(1, 2)]
