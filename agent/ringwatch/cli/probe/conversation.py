"""Starts a probe on the agent, asks after it until it is done, and calls it off on the way out."""

import asyncio
import contextlib
import signal
from collections.abc import Callable

from ringwatch.cli.agent_options import TIMEOUT
from ringwatch.config.values import Address
from ringwatch.model.preflight import Order, Progress
from ringwatch.rings.surroundings import PeerError
from ringwatch.web.client import AgentClient
from ringwatch.web.probe_messages import CANCEL_PATH, POLL_PATH, PROBES_PATH, ProbeId, ProbeReply

CANCEL_TIMEOUT = 2
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


async def converse(
    client: AgentClient, agent: Address, order: Order, show: Callable[[Progress], None]
) -> ProbeReply | None:
    """None if a signal has stopped it."""
    loop = asyncio.get_running_loop()
    talk = asyncio.create_task(_talk(client, agent, order, show))
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, talk.cancel)
    await asyncio.wait([talk])
    return None if talk.cancelled() else talk.result()


async def _talk(
    client: AgentClient, agent: Address, order: Order, show: Callable[[Progress], None]
) -> ProbeReply:
    reply = await client.post(agent, PROBES_PATH, order, ProbeReply, TIMEOUT)
    probe = ProbeId(reply.id)
    try:
        while reply.nodes is None and not reply.refusal:
            reply = await client.post(agent, POLL_PATH, probe, ProbeReply, TIMEOUT)
            show(reply.progress)
    except asyncio.CancelledError:
        with contextlib.suppress(PeerError):  # its lease ends it a little later
            await client.post(agent, CANCEL_PATH, probe, type(None), CANCEL_TIMEOUT)
        raise
    return reply
