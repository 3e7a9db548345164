"""Starts a probe on the agent, asks after it until it is done, and calls it off on the way out."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable

from ringwatch.cli.agent_calls import TIMEOUT
from ringwatch.config.values import Address
from ringwatch.model.preflight import Order, Progress
from ringwatch.model.rings import Member
from ringwatch.rings.surroundings import PeerError
from ringwatch.web.client import AgentClient
from ringwatch.web.probe_messages import CANCEL_PATH, POLL_PATH, PROBES_PATH, ProbeId, ProbeReply
from ringwatch.web.transport import UnreachableError

CANCEL_TIMEOUT = 2
ADDRESSES_TRIED = 4
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


async def converse(
    client: AgentClient, agent: Address, order: Order, show: Callable[[Progress], None]
) -> ProbeReply:
    loop = asyncio.get_running_loop()
    talk = asyncio.create_task(_talk(client, agent, order, show))
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, talk.cancel)
    await asyncio.wait([talk])
    if talk.cancelled():
        raise PeerError("interrupted; the probe is called off")
    return talk.result()


async def _talk(
    client: AgentClient, agent: Address, order: Order, show: Callable[[Progress], None]
) -> ProbeReply:
    chosen, reply = await _begin(client, agent, order)
    probe = ProbeId(reply.id)
    try:
        while reply.nodes is None and not reply.refusal:
            reply = await client.post(chosen, POLL_PATH, probe, ProbeReply, TIMEOUT)
            show(reply.progress)
    except asyncio.CancelledError:
        with contextlib.suppress(PeerError):  # its lease ends it a little later
            await client.post(chosen, CANCEL_PATH, probe, type(None), CANCEL_TIMEOUT)
        raise
    return reply


async def _begin(client: AgentClient, agent: Address, order: Order) -> tuple[Member, ProbeReply]:
    """A name may stand for every agent, as a headless Service's does, and only one will know the probe."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(agent.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UnreachableError(f"cannot look up the agent at {agent}: {error.args[-1]}") from None
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))[:ADDRESSES_TRIED]
    *others, last = (Member(str(agent), address, agent.port) for address in addresses)
    for member in others:
        with contextlib.suppress(UnreachableError):
            return member, await client.post(member, PROBES_PATH, order, ProbeReply, TIMEOUT)
    return last, await client.post(last, PROBES_PATH, order, ProbeReply, TIMEOUT)
