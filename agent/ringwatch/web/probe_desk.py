"""Starts probes on request, and keeps each going for as long as its caller asks after it."""

import asyncio
import functools
import logging
import secrets
from collections.abc import Callable

from ringwatch.model.backends import BACKENDS
from ringwatch.model.preflight import Order
from ringwatch.rings.preflight.campaign import Campaign
from ringwatch.rings.preflight.errands import Errands
from ringwatch.rings.preflight.roll_call import UnknownNodeError
from ringwatch.web.probe_messages import ProbeId, ProbeReply

log = logging.getLogger(__name__)

LEASE_SECONDS = 10
POLL_WAIT = 0.5


class ProbeDesk:
    def __init__(self, campaign: Callable[[Order], Campaign]) -> None:
        self._campaign = campaign
        self._errands = Errands[ProbeReply](LEASE_SECONDS)
        self._running: dict[str, Campaign] = {}

    async def run(self) -> None:
        try:
            await asyncio.Future()
        finally:
            await self._errands.close()

    async def begin(self, order: Order) -> ProbeReply:
        if unknown := [name for name in order.backends if name not in BACKENDS]:
            return ProbeReply(refusal=f"the agent has no backend {unknown[0]}; it has {', '.join(BACKENDS)}")
        probe_id = secrets.token_hex(16)
        self._errands.begin(probe_id, probe_id, functools.partial(self._carry_out, probe_id, order))
        return ProbeReply(id=probe_id)

    async def poll(self, probe: ProbeId) -> ProbeReply:
        if reply := await self._errands.result(probe.id, POLL_WAIT):
            return reply
        campaign = self._running.get(probe.id)
        return ProbeReply(id=probe.id, progress=campaign.progress) if campaign else ProbeReply(id=probe.id)

    async def cancel(self, probe: ProbeId) -> None:
        self._errands.dismiss(probe.id)

    async def _carry_out(self, probe_id: str, order: Order) -> ProbeReply:
        log.info("asked to %s %s nodes", "soak" if order.soak_seconds else "probe", len(order.nodes) or "all")
        campaign = self._running[probe_id] = self._campaign(order)
        try:
            nodes = await campaign.run()
        except UnknownNodeError as error:
            return ProbeReply(id=probe_id, refusal=str(error))
        finally:
            del self._running[probe_id]
        return ProbeReply(id=probe_id, progress=campaign.progress, nodes=nodes)
