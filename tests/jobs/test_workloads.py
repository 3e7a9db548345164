"""Which workload a pod belongs to, and how seldom the API server is asked."""

import asyncio

import msgspec
import pytest

from benchmarks.simulator import clock
from ringwatch.cluster.kubernetes.pods import gpu_pods
from ringwatch.jobs.scheduler import FIRST_RETRY, Workloads
from ringwatch.model.node import SchedulerAnswer

LWS = "leaderworkerset.sigs.k8s.io"


@pytest.mark.parametrize(
    ("labels", "kind", "workload"),
    [
        ({"training.kubeflow.org/job-name": "llama"}, "PyTorchJob", "llama"),
        ({"jobset.sigs.k8s.io/jobset-name": "llama"}, "Job", "llama"),
        ({"volcano.sh/job-name": "llama"}, "Job", "llama"),
        ({"ray.io/cluster": "llama"}, "RayCluster", "llama"),
        ({f"{LWS}/name": "llama", f"{LWS}/group-index": "0"}, "StatefulSet", "llama-0"),
        ({}, "Job", "its-owner"),
        ({}, "StatefulSet", "its-owner"),
        ({}, "ReplicaSet", None),
    ],
)
async def test_a_pods_workload(labels, kind, workload):
    class Api:
        async def get(self, _path, reply, _query):
            owners = [{"kind": kind, "name": "its-owner", "controller": True}]
            metadata = {"name": "pod", "namespace": "team", "labels": labels, "ownerReferences": owners}
            return msgspec.convert({"items": [{"metadata": metadata, "spec": {}}]}, reply)

    assert (await gpu_pods(Api(), "gpu01")).workloads.get("team/pod") == workload


def test_it_asks_once_for_each_new_pod_and_again_after_a_failure():
    answers = [
        SchedulerAnswer(error="503"),
        SchedulerAnswer(workloads={"team/a": "llama"}),
        SchedulerAnswer(),
    ]

    async def ask():
        return answers.pop(0)

    async def play():
        workloads = Workloads(ask)
        running = asyncio.create_task(workloads.run())
        assert workloads.of(["team/a"]) == {}
        for _ in range(5):
            await asyncio.sleep(FIRST_RETRY + 1)
            assert (workloads.of(["team/a"]), len(answers)) == ({"team/a": "llama"}, 1)
        for _ in range(5):
            known = workloads.of(["team/b"])
            await asyncio.sleep(1)
        assert (known, answers, running.done()) == ({"team/b": ""}, [], False)

    clock.run(play())
