"""Reads, writes and removes ringwatch's conditions on Nodes, and files events about them."""

import hashlib
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from http import HTTPStatus

from msgspec import Struct, field

from ringwatch.cluster.kubernetes.api import KubernetesApi, ignoring
from ringwatch.cluster.kubernetes.discovery import NODES
from ringwatch.config.values import Service
from ringwatch.model.findings import Finding

EVENTS = "/api/v1/namespaces/default/events"  # a Node has no namespace, and its events are kept here
MAX_MESSAGE = 1024
PAGE = 100
MANAGER_PREFIX = "ringwatch/"
MAX_MANAGER = 128


class Condition(Struct, frozen=True, rename="camel"):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None
    last_heartbeat_time: str | None = None


class _ManagedFields(Struct):
    manager: str = ""


class _NodeMetadata(Struct, rename="camel"):
    name: str
    uid: str
    resource_version: str
    managed_fields: list[_ManagedFields] = []


class _NodeStatus(Struct):
    conditions: list[Condition] = []


class _NodeSpec(Struct):
    taints: list[dict[str, str | None]] = []  # whole, since others' taints are written back


class NodeObject(Struct):
    metadata: _NodeMetadata
    spec: _NodeSpec = field(default_factory=_NodeSpec)
    status: _NodeStatus = field(default_factory=_NodeStatus)

    def conditions(self, types: Collection[str]) -> dict[str, Condition]:
        return {each.type: each for each in self.status.conditions if each.type in types}

    def is_managed_by_other_than(self, manager: str) -> bool:
        """Return whether only other installations have written to this Node.

        The API server forgets the oldest of many managers, so the absence of this one is not enough.
        """
        managers = {each.manager for each in self.metadata.managed_fields}
        return manager not in managers and any(each.startswith(MANAGER_PREFIX) for each in managers)


class _Page(Struct):
    next: str = field(name="continue", default="")


class _NodeList(Struct):
    metadata: _Page
    items: list[NodeObject]


def timestamp() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def reason_for(finding: Finding) -> str:
    return finding.cause.title().replace("_", "")


def manager_of(api: KubernetesApi, service: Service) -> str:
    """Return the field manager name of a Service's agents, which identifies their installation."""
    return f"{MANAGER_PREFIX}{service.namespace or api.namespace}/{service.name}"[:MAX_MANAGER]


async def read_node(api: KubernetesApi, name: str) -> NodeObject:
    return await api.get(f"{NODES}/{name}", NodeObject)


async def write_conditions(
    api: KubernetesApi, node: NodeObject, conditions: Iterable[Condition], manager: str
) -> None:
    """Patch the conditions. This fails with 409 if the Node has changed since it was read."""
    unchanged = {"resourceVersion": node.metadata.resource_version}
    patch = {"metadata": unchanged, "status": {"conditions": list(conditions)}}
    await api.patch(f"{NODES}/{node.metadata.name}/status", patch, {"fieldManager": manager})


async def list_nodes(api: KubernetesApi, manager: str | None) -> list[NodeObject]:
    """List every Node. With a manager, leave out other installations' nodes."""
    nodes: list[NodeObject] = []
    query = {"limit": str(PAGE)}
    while True:
        page = await api.get(NODES, _NodeList, query)
        nodes += [node for node in page.items if not (manager and node.is_managed_by_other_than(manager))]
        if not page.metadata.next:
            return nodes
        query["continue"] = page.metadata.next


async def remove_conditions(api: KubernetesApi, name: str, types: Iterable[str]) -> None:
    patch = {"status": {"conditions": [{"type": each, "$patch": "delete"} for each in types]}}
    with ignoring(HTTPStatus.NOT_FOUND):
        await api.patch(f"{NODES}/{name}/status", patch)


async def file_event(api: KubernetesApi, node: NodeObject, finding: Finding) -> None:
    """Create an event. Its name is a hash of the finding, so a restart or a flap adds no duplicate."""
    name, uid, now = node.metadata.name, node.metadata.uid, timestamp()
    identity = hashlib.blake2b(f"{uid} {finding.cause} {finding.place}".encode(), digest_size=12)
    event = {
        "metadata": {"name": f"ringwatch.{identity.hexdigest()}"},
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid},
        "source": {"component": "ringwatch", "host": name},
        "type": "Warning",
        "reason": reason_for(finding),
        "message": f"{finding.evidence}. Fix: {finding.fix}"[:MAX_MESSAGE],
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    with ignoring(HTTPStatus.CONFLICT):
        await api.create(EVENTS, event)
