"""What Kubernetes discovery costs a real API server that has 4,096 synthetic nodes, all in one group."""

import asyncio
import contextlib
import re
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.figure import Figure
from ringwatch.cluster.kubernetes.api import FROM_CACHE, KubernetesApi
from ringwatch.cluster.kubernetes.discovery import (
    LISTS_PER_LABEL_READING,
    NODES,
    labels_of,
    list_slices,
    members_of,
    nodes_alike,
    pause_between_lists,
)
from ringwatch.config.values import Service
from ringwatch.model.rings import Member
from tests.cluster import kubernetes_objects as objects
from tests.cluster.kubernetes_objects import FABRIC, LEAF
from tests.labs.kubernetes.control_plane import control_plane
from tests.labs.kubernetes.programs import install_programs
from tests.labs.own_namespace import own_namespace

AGENTS, PER_SLICE, PER_LEAF = 4096, 100, 32
FEATURE_LABELS = 100  # about what Node Feature Discovery and the GPU Operator put on a node
REPEATS, SLOW_REPEATS = 100, 5
MAX_CORES = 1
NAMES = [f"gpu-node-{number:04}" for number in range(AGENTS)]
SLICES = f"/apis/discovery.k8s.io/v1/namespaces/{objects.NAMESPACE}/endpointslices"


class Cost(NamedTuple):
    """Of one call on a new connection."""

    kilobytes: float
    server_seconds: float
    agent_seconds: float

    def __str__(self):
        return (
            f"{self.kilobytes:.0f} kB, {self.server_seconds * 1000:.0f} ms of the server's CPU "
            f"and {self.agent_seconds * 1000:.0f} ms of the agent's"
        )


def synthetic_node(number):
    features = {f"feature.node.kubernetes.io/cpu-cpuid.F{each}": "true" for each in range(FEATURE_LABELS)}
    return objects.node(NAMES[number], {**features, LEAF: f"leaf{number // PER_LEAF}", FABRIC: "east"})


def synthetic_endpoint(number):
    address = f"10.1.{number >> 8}.{number & 0xFF}"
    uid = str(uuid.uuid4())
    pod = {"kind": "Pod", "namespace": objects.NAMESPACE, "name": f"ringwatch-{uid[:5]}", "uid": uid}
    listed = objects.endpoint(NAMES[number], address, ready=True, serving=True, terminating=False)
    return listed | {"targetRef": pod}


async def populate(api):
    for start in range(0, AGENTS, PER_SLICE):
        numbers = range(start, min(start + PER_SLICE, AGENTS))
        await asyncio.gather(*(api.create(NODES, synthetic_node(number)) for number in numbers))
        endpoints = list(map(synthetic_endpoint, numbers))
        await api.create(SLICES, objects.endpoint_slice("ringwatch", endpoints, start))


async def list_peers(api):
    assert len(members_of(await list_slices(api, Service(None, "ringwatch")), Member("", "", 0))) == AGENTS


async def read_own_labels(api):
    assert (await labels_of(api, NAMES[0]))[LEAF] == "leaf0"


async def list_group(api):
    assert len(await nodes_alike(api, {FABRIC: "east"}, FABRIC)) == AGENTS


async def list_all_metadata(api):
    await api.get(NODES, msgspec.Raw, FROM_CACHE, "PartialObjectMetadataList")


def server_seconds(plane):
    metrics = plane.kubectl("get", "--raw=/metrics")
    return float(re.search(r"^process_cpu_seconds_total (\S+)", metrics, re.MULTILINE)[1])


def loopback_bytes():
    return int(re.search(r"\blo: *(\d+)", Path("/proc/thread-self/net/dev").read_text())[1])


def call(plane, account, action):
    async def connected():
        async with contextlib.aclosing(KubernetesApi(account, objects.pod_variables(plane))) as api:
            await action(api)

    asyncio.run(connected())


def cost_of(plane, account, action, repeats=REPEATS):
    """The server's idle work is counted in, so this errs high."""
    server, traffic, agent = server_seconds(plane), loopback_bytes(), time.process_time()
    for _ in range(repeats):
        call(plane, account, action)
    agent, traffic = time.process_time() - agent, loopback_bytes() - traffic
    return Cost(traffic / 1000 / repeats, (server_seconds(plane) - server) / repeats, agent / repeats)


def run(folder):
    install_programs()
    with own_namespace() as ip:
        ip("link set lo up")
        with control_plane(folder / "plane") as plane:
            call(plane, objects.account(plane, "builder", [("*", "*", ["create"])]), populate)
            account = objects.account(plane, "agent", objects.AGENT_RULES)
            peers, own, group = (
                cost_of(plane, account, each) for each in (list_peers, read_own_labels, list_group)
            )
            metadata = cost_of(plane, account, list_all_metadata, SLOW_REPEATS)
    rate = AGENTS / pause_between_lists(AGENTS, 15, lists=AGENTS, failures=0)
    label_rate = rate / LISTS_PER_LABEL_READING
    for name, calls in {
        "peers": [(peers, rate)],
        "peers and both labels": [(peers, rate), (own, label_rate), (group, label_rate)],
    }.items():
        cores = sum(cost.server_seconds * per_second for cost, per_second in calls)
        megabytes = sum(cost.kilobytes * per_second for cost, per_second in calls) / 1000
        yield Figure(
            f"API server load of {AGENTS} agents, {name}",
            f"{cores:.2f} cores and {megabytes:.1f} MB/s, multiplied out from: "
            + "; ".join(f"{per_second:.1f} calls a second of {cost}" for cost, per_second in calls),
            f"at most {MAX_CORES} core",
            cores <= MAX_CORES,
        )
    share = (own.server_seconds + group.server_seconds) / metadata.server_seconds
    yield Figure(
        "reading the labels, against a list of every Node's metadata",
        f"{share:.0%} of the server's CPU; that list takes {metadata}",
        "at most 25%",
        share <= 0.25,
    )
