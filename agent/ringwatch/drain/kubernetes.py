"""Drains this node in Kubernetes, with a taint that keeps new pods off and evicts none."""

from collections.abc import Callable

from ringwatch.cluster.kubernetes import nodes, taints
from ringwatch.cluster.kubernetes.api import KubernetesApi
from ringwatch.cluster.kubernetes.pods import gpu_pods
from ringwatch.cluster.kubernetes.taints import EFFECT, KEY, SECOND_DRAIN, Slots
from ringwatch.config.settings import Settings
from ringwatch.drain.decision import OwnReason, SchedulerView
from ringwatch.model.drain import DrainCause


class KubernetesBackend:
    """The `DrainBackend` for Kubernetes. The taint's value is the reason, and a slot is a Lease."""

    name = "kubernetes"

    def __init__(self, api: KubernetesApi, settings: Settings, members: Callable[[], int]) -> None:
        self._api = api
        self._node = settings.node
        self._members = members
        self._manager = nodes.manager_of(api, settings.kubernetes_service)
        self._slots = Slots(api, settings.kubernetes_service)

    async def read_view(self, *, with_jobs: bool) -> SchedulerView:
        value = taints.value_on(await nodes.read_node(self._api, self._node))
        pods = (await gpu_pods(self._api, self._node)).owners if with_jobs and value is not None else ()
        parsed = taints.VALUE.fullmatch(value or "")
        return SchedulerView(
            node=self._node,
            is_out=value is not None,
            reason=value or "",
            own_reason=OwnReason(parsed[2], parsed[3] or "", bool(parsed[1])) if parsed else None,
            busy=f"the pod {pods[0].name} has its GPUs" if pods else "",
            size=self._members(),
            slots=await self._slots.holders(),
        )

    async def take_slot(self, number: int) -> bool:
        return await self._slots.take(number, await nodes.read_node(self._api, self._node))

    async def free_slot(self, number: int) -> bool:
        return await self._slots.free(number)

    async def drain(self, reason: str) -> bool:
        return await taints.change(self._api, self._node, None, reason, self._manager)

    async def resume(self, reason: str) -> bool:
        return await taints.change(self._api, self._node, reason, None, self._manager)

    def reason_for(self, cause: DrainCause, *, needs_person: bool) -> str:
        parts = (SECOND_DRAIN if needs_person else "", cause.cause, cause.place)
        return taints.as_value(".".join(filter(None, parts)))

    def resume_command(self) -> str:
        return f"kubectl taint node {self._node} {KEY}:{EFFECT}-"
