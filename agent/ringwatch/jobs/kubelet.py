"""Asks the kubelet's pod-resources socket which devices it has given to which containers.

Importing gRPC and protobuf costs memory, so only a node with a kubelet imports this module.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from ringwatch.collectors.base import CollectorError

METHOD = "/v1.PodResourcesLister/List"
# The fields that are read of k8s.io/kubelet/pkg/apis/podresources/v1. A type in a list is repeated.
MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Request": {},
    "Response": {"pods": (1, ["Pod"])},
    "Pod": {"name": (1, "string"), "namespace": (2, "string"), "containers": (3, ["Container"])},
    "Container": {"name": (1, "string"), "devices": (2, ["Devices"]), "claims": (5, ["Claim"])},
    "Devices": {"resource": (1, "string"), "ids": (2, ["string"])},
    "Claim": {"devices": (4, ["ClaimedDevice"])},
    "ClaimedDevice": {"cdi_devices": (1, ["CdiDevice"]), "driver": (2, "string"), "name": (4, "string")},
    "CdiDevice": {"name": (1, "string")},
}


class Allocation(NamedTuple):
    namespace: str
    pod: str
    container: str
    kind: str  # a device plugin's resource, or a DRA driver
    device: str


class Kubelet:
    """A client of the pod-resources socket, for the owners collector."""

    def __init__(self, socket: Path) -> None:
        self._socket = socket
        classes = _message_classes()
        self._request, self._response = classes["Request"], classes["Response"]

    async def allocations(self) -> list[Allocation]:
        try:
            # A connection for each call, since a kubelet that restarts makes a new socket.
            async with Channel(path=str(self._socket)) as channel:
                method = UnaryUnaryMethod(channel, METHOD, self._request, self._response)
                response = await method(self._request())
        except OSError as error:
            raise CollectorError(
                f"cannot reach the kubelet at {self._socket}: {error.strerror or error}; "
                "mount its folder, run as root, and check pod_resources"
            ) from None
        except GRPCError as error:
            raise CollectorError(f"the kubelet answered {error.status.name}: {error.message}") from None
        except (ProtocolError, StreamTerminatedError, DecodeError) as error:
            raise CollectorError(f"the call to the kubelet at {self._socket} broke off: {error}") from None
        return [
            Allocation(pod.namespace, pod.name, container.name, kind, device)
            for pod in response.pods
            for container in pod.containers
            for kind, device in _devices_of(container)
        ]


def _devices_of(container: Any) -> Iterator[tuple[str, str]]:
    for devices in container.devices:
        yield from ((devices.resource, each) for each in devices.ids)
    for claimed in (each for claim in container.claims for each in claim.devices):
        if claimed.driver:
            yield claimed.driver, claimed.name
        else:  # before Kubernetes 1.31 there is only VENDOR/CLASS=NAME
            yield from (cdi.name.partition("=")[::2] for cdi in claimed.cdi_devices)


def _message_classes() -> dict[str, Any]:
    """Build the protobuf classes. Generated code would be tied to one range of protobuf's versions."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="podresources.proto", syntax="proto3")
    for message_name, fields in MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            label = kinds.LABEL_REPEATED if isinstance(kind, list) else kinds.LABEL_OPTIONAL
            element = kind[0] if isinstance(kind, list) else kind
            typed = {"type": kinds.TYPE_STRING} if element == "string" else {"type_name": element}
            message.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in MESSAGES}
