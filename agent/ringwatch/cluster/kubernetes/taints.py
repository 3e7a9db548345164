"""Sets and removes ringwatch's taint on a Node, and the Leases that cap how many Nodes have it."""

import re
from http import HTTPStatus

from msgspec import Struct, field

from ringwatch.cluster.kubernetes.api import KubernetesApi, ignoring
from ringwatch.cluster.kubernetes.discovery import NODES
from ringwatch.cluster.kubernetes.nodes import NodeObject, read_node
from ringwatch.config.values import Service

KEY, EFFECT = "ringwatch/unfit", "NoSchedule"
SECOND_DRAIN = "needs-person"
VALUE = re.compile(rf"({SECOND_DRAIN}\.)?([a-z0-9_]+)(?:\.(.+))?")  # then the cause, and the device
MAX_VALUE = 63
TRIES = 5
SLOT_LABEL = "ringwatch/drain-slot-of"


def as_value(text: str) -> str:
    """Make outside text fit the syntax of a label's value."""
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII)[:MAX_VALUE].rstrip("_.-")


def _is_ours(taint: dict[str, str | None]) -> bool:
    return (taint.get("key"), taint.get("effect")) == (KEY, EFFECT)


def value_on(node: NodeObject) -> str | None:
    return next((each.get("value") or "" for each in node.spec.taints if _is_ours(each)), None)


async def change(api: KubernetesApi, name: str, old: str | None, new: str | None, manager: str) -> bool:
    """Set the taint's value to `new`, if it is `old`. None is no taint. Return whether that was done.

    A patch replaces the whole list of taints, so it names the version of the Node that the list came from.
    """
    for _ in range(TRIES):
        node = await read_node(api, name)
        if value_on(node) != old:
            return False
        others = [each for each in node.spec.taints if not _is_ours(each)]
        ours = [] if new is None else [{"key": KEY, "value": new, "effect": EFFECT}]
        unchanged = {"resourceVersion": node.metadata.resource_version}
        patch = {"metadata": unchanged, "spec": {"taints": [*others, *ours]}}
        with ignoring(HTTPStatus.CONFLICT):
            await api.patch(f"{NODES}/{name}", patch, {"fieldManager": manager})
            return True
    return False


class _LeaseMetadata(Struct):
    name: str
    uid: str


class _LeaseSpec(Struct, rename="camel"):
    holder_identity: str = ""


class _Lease(Struct):
    metadata: _LeaseMetadata
    spec: _LeaseSpec = field(default_factory=_LeaseSpec)


class _LeaseList(Struct):
    items: list[_Lease] | None = None


class Slots:
    """One installation's numbered Leases. The API server lets only one node create each. None expires."""

    def __init__(self, api: KubernetesApi, service: Service) -> None:
        self._api = api
        self._path = f"/apis/coordination.k8s.io/v1/namespaces/{service.namespace or api.namespace}/leases"
        self._service = service.name
        self._prefix = f"{service.name}-drain-"
        self._listed: dict[int, _Lease] = {}

    async def holders(self) -> dict[int, str]:
        """Return each slot's node. This does not read the API server's cache, which can lag."""
        listed = await self._api.get(
            self._path, _LeaseList, {"labelSelector": f"{SLOT_LABEL}={self._service}"}
        )
        numbered = ((each.metadata.name.removeprefix(self._prefix), each) for each in listed.items or ())
        self._listed = {int(number): lease for number, lease in numbered if number.isdecimal()}
        return {number: lease.spec.holder_identity for number, lease in self._listed.items()}

    async def take(self, number: int, node: NodeObject) -> bool:
        name, uid = node.metadata.name, node.metadata.uid
        metadata = {
            "name": f"{self._prefix}{number}",
            "labels": {SLOT_LABEL: self._service},
            # Kubernetes then deletes the Lease together with the Node.
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}],
        }
        with ignoring(HTTPStatus.CONFLICT):
            await self._api.create(self._path, {"metadata": metadata, "spec": {"holderIdentity": name}})
            return True
        return False

    async def free(self, number: int) -> bool:
        """Delete the Lease that `holders` last saw, and no later one of the same name."""
        metadata = self._listed[number].metadata
        with ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            await self._api.delete(f"{self._path}/{metadata.name}", metadata.uid)
        return True
