"""Asks members to trace, send and count flows on one rail, for a leaf's sweep."""

import asyncio
import contextlib
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from ringwatch.fabric.localize import Sample
from ringwatch.fabric.routes import Flow
from ringwatch.model.fabric import MAX_HOPS, MAX_PAYLOAD, MAX_TRAINS, Path, PortProfile, Train
from ringwatch.model.protocol import Collect, Exchange, FabricRequest, PeerError, Reply, Trace
from ringwatch.model.rings import Member

TIMEOUT = 8
HEADER_BYTES = 48  # IPv6's and UDP's

T = TypeVar("T")


class FabricClient(Protocol):
    async def call(self, member: Member, request: FabricRequest, reply: type[Reply], timeout: float) -> Reply:
        """Return the reply of a member, which may be this agent, or raise PeerError."""


class FlowEnd(NamedTuple):
    """A member's port on the rail."""

    member: Member
    port: PortProfile


class FlowRunner:
    """Runs flows among `ends`.

    If a member does not answer, its flows are left out, and not counted as lost.
    """

    def __init__(self, rail: str, me: FlowEnd, client: FabricClient) -> None:
        self._rail = rail
        self._me = me.member.name
        self._client = client
        self.ends = {self._me: me}  # by member

    async def trace(self, flows: Iterable[Flow], last_hop: int = MAX_HOPS) -> dict[Flow, Path]:
        async def ask(sender: str, some: Sequence[Flow]) -> list[Path]:
            trains = [self._train(flow, flow.receiver, 0) for flow in some]
            return await self._call(sender, Trace(self._rail, trains, last_hop), list[Path])

        return await _ask_each(_grouped(flows, lambda flow: flow.sender), ask)

    async def measure(self, packets: Mapping[Flow, int]) -> dict[Flow, Sample]:
        """Send each flow's number of full-sized packets, and return how many were sent and lost."""
        if not packets:
            return {}
        ticket, me = secrets.token_hex(8), self._me
        expected = _grouped(packets, lambda flow: flow.receiver)
        mtu = min(self.ends[name].port.mtu for flow in packets for name in flow.pair)
        size, counting = min(mtu - HEADER_BYTES, MAX_PAYLOAD), set()

        async def exchange(member: str, send: Sequence[Flow]) -> list[int]:
            expect = [] if member in counting else expected.get(member, [])
            request = Exchange(
                rail=self._rail,
                ticket=ticket,
                expect=[self._train(flow, flow.sender, packets[flow]) for flow in expect],
                send=[self._train(flow, flow.receiver, packets[flow]) for flow in send],
                size=size,
            )
            sent = await self._call(member, request, list[int])
            counting.add(member)
            return sent

        async def collect(member: str, _flows: Sequence[Flow]) -> list[int | None]:
            return await self._call(member, Collect(self._rail, ticket), list[int | None])

        # This node starts counting first. Then one call makes a partner both count and send to it.
        await _ask_each({me: []}, exchange)
        to_me = _grouped(expected.get(me, ()) if counting else (), lambda flow: flow.sender)
        sent = await _ask_each({name: [] for name in expected if name != me} | to_me, exchange)
        rest = (flow for flow in packets if flow.receiver != me and set(flow.pair) - {me} <= counting)
        sent |= await _ask_each(_grouped(rest, lambda flow: flow.sender), exchange)
        counts = await _ask_each({name: each for name, each in expected.items() if name in counting}, collect)
        return {
            flow: Sample(sent[flow], sent[flow] - count)
            for flow, count in counts.items()
            if count is not None and sent.get(flow) and 0 <= count <= sent[flow]
        }

    def _train(self, flow: Flow, other_end: str, packets: int) -> Train:
        member, port = self.ends[other_end]
        return Train(port.address, member.port, flow.source, packets)

    async def _call(self, member: str, request: FabricRequest, reply: type[Reply]) -> Reply:
        return await self._client.call(self.ends[member].member, request, reply, TIMEOUT)


def _grouped(flows: Iterable[Flow], key: Callable[[Flow], str]) -> dict[str, list[Flow]]:
    groups = defaultdict(list)
    for flow in flows:
        groups[key(flow)].append(flow)
    return {name: each[:MAX_TRAINS] for name, each in groups.items()}


async def _ask_each(
    flows: Mapping[str, Sequence[Flow]], ask: Callable[[str, Sequence[Flow]], Awaitable[list[T]]]
) -> dict[Flow, T]:
    """Ask each member about its flows, side by side."""
    results: dict[Flow, T] = {}

    async def ask_one(member: str) -> None:
        with contextlib.suppress(PeerError):
            if len(answers := await ask(member, flows[member])) == len(flows[member]):
                results.update(zip(flows[member], answers, strict=True))

    await asyncio.gather(*map(ask_one, flows))
    return results
