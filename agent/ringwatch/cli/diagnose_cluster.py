"""The part of `ringwatch diagnose --agent` that asks the members what happened while the job failed."""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ringwatch.api.messages import (
    HISTORY_PATH,
    MEMBERS_PATH,
    EmptyRequest,
    HistoryReply,
    HistoryRequest,
    Members,
)
from ringwatch.cli.agent import TIMEOUT, PrivateReader, read_privately
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.members import Silent, ask_each
from ringwatch.config.values import Address
from ringwatch.diagnose.incidents import NodeHistory, Period, incidents, nodes_of_job
from ringwatch.diagnose.ranking import LogFinding
from ringwatch.model.protocol import PeerError
from ringwatch.model.rings import Member
from ringwatch.model.text import first_few, host_of, natural_key
from ringwatch.views.units import utc

NODES_SHOWN = 8


class LookUp(NamedTuple):
    findings: list[LogFinding]
    summary: str


def look_up(agent: AgentConnection, hosts: Collection[str], periods: Sequence[Period]) -> LookUp:
    """Search the members' histories. If the agent does not answer, the summary says so, and nothing fails."""
    request = HistoryRequest(since=periods[0].since, until=periods[-1].until, kernel_lines=False)

    async def talk(read: PrivateReader) -> LookUp:
        try:
            listed = await read(agent.address, MEMBERS_PATH, EmptyRequest(), Members, TIMEOUT)
        except PeerError as error:
            return LookUp([], f"The cluster's history was not read: {error}.")

        async def history_of(member: Address | Member, timeout: float) -> NodeHistory:
            reply = await read(member, HISTORY_PATH, request, HistoryReply, timeout)
            name = member.name if isinstance(member, Member) else listed.me
            return NodeHistory(reply.node, (reply.node, host_of(name)), reply.leaves, reply.events)

        # Every member is asked, since any of them may test a switch that the job uses.
        return _judged(*await ask_each(listed, agent.address, history_of), hosts, periods)

    return read_privately(agent, talk)


def _judged(
    everyone: Sequence[NodeHistory],
    silent: Sequence[Silent],
    hosts: Collection[str],
    periods: Sequence[Period],
) -> LookUp:
    nodes = nodes_of_job(hosts, everyone)
    unanswered = nodes_of_job(
        hosts, (NodeHistory(each.node, (each.node, host_of(each.member)), (), ()) for each in silent)
    )
    if not nodes and not unanswered:
        return LookUp([], "The logs name no node that the agents know. Give the job's nodes with --nodes.")
    found = incidents(nodes, everyone, periods)
    when = " and ".join(f"from {utc(each.since)} to {utc(min(each.until, time.time()))}" for each in periods)
    what = "a fault" if found else "no fault of a GPU, link or switch"
    sentences = [f"The history of {_listed(nodes)} was searched {when}, and has {what}."] if nodes else []
    sentences += [f"No answer came from the agent of {_listed(unanswered)}."] if unanswered else []
    return LookUp(found, " ".join(sentences))


def _listed(nodes: Sequence[NodeHistory]) -> str:
    return first_few(sorted((each.node for each in nodes), key=natural_key), NODES_SHOWN)
