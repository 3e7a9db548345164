"""Asks every member of a cluster, for the commands that look at all of it."""

import asyncio
import gc
import resource
import time
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from ringwatch.api.client import StatusClient
from ringwatch.api.messages import MEMBERS_PATH, Members
from ringwatch.cli.agent import TIMEOUT, read_agent
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.output import WIDTH, Line, wrapped
from ringwatch.config.values import Address
from ringwatch.model.protocol import PeerError, Reply
from ringwatch.model.rings import Member
from ringwatch.model.text import host_of, natural_key

STARTED_AT_ONCE = 16  # in one turn of the event loop, so that no answer waits long for the CPU
SPARE_DESCRIPTORS, MAX_DESCRIPTORS = 64, 16_384
MEMBER_TIMEOUT, MIN_MEMBER_TIMEOUT = 5, 2
ALL_TIMEOUT = 7  # Among thousands, a member that is asked late gets the shorter timeout.
GC_THRESHOLD = 50_000  # With Python's 700, collecting garbage is a large part of asking thousands.


class Silent(msgspec.Struct, frozen=True):
    """A member that did not answer."""

    node: str  # or its host, if the listing agent does not know the node's name
    member: str
    why: str


def ask_all(agent: AgentConnection, path: str, reply: type[Reply]) -> tuple[list[Reply], list[Silent]]:
    """Get the members from one agent, and then each one's reply directly, so that no agent fans out."""

    async def read(client: StatusClient) -> tuple[list[Reply], list[Silent]]:
        listed = await client.read(agent.address, MEMBERS_PATH, Members, TIMEOUT)
        return await ask_each(
            listed, agent.address, lambda member, timeout: client.read(member, path, reply, timeout)
        )

    return read_agent(agent, read)


async def ask_each(
    listed: Members, agent: Address, read: Callable[[Address | Member, float], Awaitable[Reply]]
) -> tuple[list[Reply], list[Silent]]:
    """Read from each of the members that `agent` has listed. `read` takes the member and a timeout."""
    gc.set_threshold(GC_THRESHOLD)
    deadline = time.monotonic() + ALL_TIMEOUT
    slots = asyncio.Semaphore(_max_connections())
    replies: list[Reply] = []
    silent: list[Silent] = []

    async def ask(name: str, address: Address | Member) -> None:
        try:
            async with slots:
                left = round(deadline - time.monotonic(), 1)
                replies.append(await read(address, min(max(left, MIN_MEMBER_TIMEOUT), MEMBER_TIMEOUT)))
        except PeerError as error:
            silent.append(Silent(listed.nodes.get(name) or host_of(name), name, str(error)))

    # The agent's own listed address may be a wildcard, or beyond a port forward.
    others = (member for member in listed.members if member.name != listed.me)
    asking = [asyncio.create_task(ask(listed.me, agent))]
    for member in others:
        asking.append(asyncio.create_task(ask(member.name, member)))
        if len(asking) % STARTED_AT_ONCE == 0:
            await asyncio.sleep(0)
    await asyncio.gather(*asking)
    return replies, sorted(silent, key=lambda each: (natural_key(each.node), each.member))


def _max_connections() -> int:
    """Raise the limit on open files as far as allowed, so that members that hang hold up no others."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (allowed := min(hard, MAX_DESCRIPTORS)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(allowed - SPARE_DESCRIPTORS, 1)


def silent_lines(silent: Sequence[Silent]) -> list[Line]:
    lines = [Line(""), Line("Silent, which says nothing of their links:", "yellow")] if silent else []
    for agent in silent:
        if len(agent.node) > WIDTH // 3:
            lines += [*wrapped("  ", agent.node), *wrapped("    ", agent.why)]
        else:
            lines += wrapped(f"  {agent.node}  ", agent.why)
    return lines
