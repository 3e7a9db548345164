"""Asks the API server which of this node's pods have GPUs, and which workloads they belong to.

The kubelet's own list leaves out init containers, DRA claims before Kubernetes 1.34, and every pod for a
while after a restart.
"""

import re
import socket
from collections.abc import Iterator
from http import HTTPStatus

from msgspec import Struct, field

from ringwatch.cluster.kubernetes.api import FROM_CACHE, ApiError, KubernetesApi, Metadata, ignoring
from ringwatch.model.node import Owner, SchedulerAnswer

# The names of resources and DRA drivers, such as nvidia.com/gpu, volcano.sh/vgpu-number and gpu.nvidia.com.
GPU_NAME = re.compile(r"gpu|^nvidia\.com/mig-", re.IGNORECASE)
FINISHED = ("Succeeded", "Failed")
DRA = "/apis/resource.k8s.io"
# The labels that together name a pod's workload. The first group that it has counts.
WORKLOAD_LABELS = (
    ("training.kubeflow.org/job-name",),
    ("jobset.sigs.k8s.io/jobset-name",),
    ("volcano.sh/job-name",),
    ("ray.io/cluster",),
    ("leaderworkerset.sigs.k8s.io/name", "leaderworkerset.sigs.k8s.io/group-index"),
)
WORKLOAD_KINDS = ("Job", "StatefulSet")  # a ReplicaSet's pods are independent of each other


class _Controller(Struct):
    kind: str
    name: str


class _PodMetadata(Metadata):
    owners: list[_Controller] = field(default_factory=list, name="ownerReferences")


class _Resources(Struct):
    limits: dict[str, str] = {}  # a request for a device must have an equal limit


class _Container(Struct):
    name: str
    resources: _Resources = field(default_factory=_Resources)


class _ClaimSource(Struct, rename="camel"):
    resource_claim_name: str | None = None


class _PodClaim(Struct, rename="camel"):
    name: str
    resource_claim_name: str | None = None
    source: _ClaimSource = field(default_factory=_ClaimSource)  # before Kubernetes 1.31


class _Spec(Struct, rename="camel"):
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    resource_claims: list[_PodClaim] = []


class _PodStatus(Struct, rename="camel"):
    phase: str = ""
    resource_claim_statuses: list[_PodClaim] = []  # the claims that were made from templates


class _Pod(Struct):
    metadata: _PodMetadata
    spec: _Spec
    status: _PodStatus = field(default_factory=_PodStatus)


class _PodList(Struct):
    items: list[_Pod] | None = None


class _Device(Struct, rename="camel"):
    driver: str
    admin_access: bool | None = None  # for monitoring; the device stays free for jobs


class _Devices(Struct):
    results: list[_Device] = []


class _Allocation(Struct):
    devices: _Devices = field(default_factory=_Devices)


class _ClaimStatus(Struct, rename="camel"):
    allocation: _Allocation | None = None
    driver_name: str = ""  # before Kubernetes 1.31


class _Claim(Struct):
    status: _ClaimStatus = field(default_factory=_ClaimStatus)


class _Version(Struct):
    version: str


class _Group(Struct, rename="camel"):
    preferred_version: _Version


async def gpu_pods(api: KubernetesApi, node_name: str | None) -> SchedulerAnswer:
    """List the node's pods from the API server's cache, which has an index by node. Raises ApiError."""
    node = node_name or socket.gethostname().lower()
    query = {**FROM_CACHE, "fieldSelector": f"spec.nodeName={node}"}
    pods = (await api.get("/api/v1/pods", _PodList, query)).items or []
    if not pods and not node_name:  # the agent's own pod is missing, so the guess was wrong
        raise ApiError(f"no pod is on a node called {node}; set node_name from spec.nodeName")
    owners, finished, workloads = [], set(), {}
    for pod in pods:
        owner = Owner(namespace=pod.metadata.namespace, pod=pod.metadata.name)
        if workload := _workload_of(pod.metadata):
            workloads[owner.name] = workload
        if pod.status.phase in FINISHED:
            finished.add(owner.name)
        elif containers := list(_containers_with_gpus(pod)):
            owners += [Owner(namespace=owner.namespace, pod=owner.pod, container=each) for each in containers]
        elif await _claims_a_gpu(api, pod):
            owners.append(owner)
    return SchedulerAnswer(tuple(owners), frozenset(finished), workloads=workloads)


def _workload_of(pod: _PodMetadata) -> str:
    for keys in WORKLOAD_LABELS:
        if all(names := [pod.labels.get(key, "") for key in keys]):
            return "-".join(names)
    return next((each.name for each in pod.owners if each.kind in WORKLOAD_KINDS), "")


def _containers_with_gpus(pod: _Pod) -> Iterator[str]:
    """Yield the containers with GPUs. Init containers count, since they run again if the pod restarts."""
    for container in (*pod.spec.init_containers, *pod.spec.containers):
        limits = container.resources.limits
        if any(GPU_NAME.search(resource) and amount != "0" for resource, amount in limits.items()):
            yield container.name


async def _claims_a_gpu(api: KubernetesApi, pod: _Pod) -> bool:
    """Return whether the pod has a DRA claim for a GPU. A missing or unallocated claim may be for one."""
    generated = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    for entry in pod.spec.resource_claims:
        name = entry.resource_claim_name or entry.source.resource_claim_name or generated.get(entry.name)
        if not name:
            if entry.name in generated:  # a status without a name says that no claim was needed
                continue
            return True
        status = await _status_of_claim(api, pod.metadata.namespace, name)
        if not status.allocation:
            return True
        drivers = (each.driver for each in status.allocation.devices.results if not each.admin_access)
        if any(map(GPU_NAME.search, (status.driver_name, *drivers))):
            return True
    return False


async def _status_of_claim(api: KubernetesApi, namespace: str, name: str) -> _ClaimStatus:
    with ignoring(HTTPStatus.NOT_FOUND):
        version = (await api.get(DRA, _Group)).preferred_version.version
        path = f"{DRA}/{version}/namespaces/{namespace}/resourceclaims/{name}"
        return (await api.get(path, _Claim, FROM_CACHE)).status
    return _ClaimStatus()
