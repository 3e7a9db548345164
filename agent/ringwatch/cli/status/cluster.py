"""Every member's state, the worst first. Each is asked directly, so no agent does more than answer once."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from ringwatch.cli import report
from ringwatch.cli.agent_calls import TIMEOUT, read_agent
from ringwatch.cli.exit_status import ExitStatus
from ringwatch.cli.layout import WIDTH, Line, print_lines, wrapped
from ringwatch.cli.status.node import COLOURS
from ringwatch.config.values import Address
from ringwatch.model.rings import Member
from ringwatch.model.wording import counted
from ringwatch.rings.preflight.names import host_of
from ringwatch.rings.surroundings import PeerError
from ringwatch.web.overview.order import naturally
from ringwatch.web.overview.status import Level
from ringwatch.web.status_client import StatusClient
from ringwatch.web.status_messages import MEMBERS_PATH, SUMMARY_PATH, Members, Summary

AT_ONCE = 256
MEMBER_TIMEOUT = 5
TITLES = {
    Level.CRITICAL: "critical",
    Level.WARNING: "with warnings",
    Level.UNKNOWN: "cannot tell",
    Level.OK: "with no fault found",
}


class Silent(msgspec.Struct, frozen=True):
    node: str  # or its host, if the agent that lists it has never met it
    member: str
    why: str


class Answers(NamedTuple):
    nodes: list[Summary]
    silent: list[Silent]


def show_cluster(agent: Address, token_file: Path | None, *, as_json: bool) -> ExitStatus:
    answers = read_agent(token_file, lambda client: _ask_all(client, agent))
    findings = report.findings_of(answers.nodes)
    if as_json:
        report.print_json(findings, nodes=answers.nodes, silent=answers.silent)
    else:
        print_lines(cluster_lines(answers))
    could_tell = not answers.silent and all(each.level is not Level.UNKNOWN for each in answers.nodes)
    return report.exit_status(findings, could_tell=could_tell)


async def _ask_all(client: StatusClient, agent: Address) -> Answers:
    listed = await client.read(agent, MEMBERS_PATH, Members, TIMEOUT)
    turns = asyncio.Semaphore(AT_ONCE)

    async def ask(name: str, way: Address | Member) -> Summary | Silent:
        try:
            async with turns:
                return await client.read(way, SUMMARY_PATH, Summary, MEMBER_TIMEOUT)
        except PeerError as error:
            return Silent(listed.nodes.get(name) or host_of(name), name, str(error))

    # The agent's own listed address may be a wildcard, or beyond a port forward.
    others = (member for member in listed.members if member.name != listed.me)
    answers = await asyncio.gather(ask(listed.me, agent), *(ask(member.name, member) for member in others))
    return Answers(
        sorted((each for each in answers if isinstance(each, Summary)), key=_worst_first),
        sorted((each for each in answers if isinstance(each, Silent)), key=lambda each: naturally(each.node)),
    )


def _worst_first(node: Summary) -> tuple[int, int, str]:
    as_bad = sum(finding.severity.value == node.level.value for finding in node.findings)
    return list(Level).index(node.level), -as_bad, naturally(node.node)


def cluster_lines(answers: Answers) -> list[Line]:
    nodes, silent = answers
    levels = Counter(each.level for each in nodes)
    counts = [f"{levels[level]} {title}" for level, title in TITLES.items() if levels[level]]
    counts += [f"{len(silent)} silent"] if silent else []
    lines = wrapped("", f"{counted(len(nodes) + len(silent), 'node')}: {', '.join(counts)}")
    troubled = [each for each in nodes if each.level in (Level.CRITICAL, Level.WARNING)]
    for each in troubled:
        lines += [Line(""), *_node(each)]
    if silent:
        lines += [Line(""), Line("Silent, which says nothing of their links:", "yellow")]
        lines += [line for each in silent for line in _silent(each)]
    alike: dict[str, list[Summary]] = {}
    for each in nodes[len(troubled) :]:
        alike.setdefault(each.verdict, []).append(each)
    for verdict, group in alike.items():
        lines += [Line(""), *wrapped("", f"{verdict}:", COLOURS.get(group[0].level, "green"))]
        lines += wrapped("  ", " ".join(each.node for each in group))
    return lines + _fixes(troubled)


def _node(node: Summary) -> list[Line]:
    lines = wrapped("", f"{node.node}: {node.verdict}", COLOURS[node.level])
    for finding in node.findings:
        lines += [*wrapped("  ", report.headline(finding)), *wrapped("    ", finding.evidence)]
    return lines


def _silent(agent: Silent) -> list[Line]:
    if len(agent.node) > WIDTH // 3:
        return [*wrapped("  ", agent.node), *wrapped("    ", agent.why)]
    return wrapped(f"  {agent.node}  ", agent.why)


def _fixes(nodes: Sequence[Summary]) -> list[Line]:
    fixes = dict.fromkeys((finding.cause, finding.fix) for each in nodes for finding in each.findings)
    return [
        line for cause, fix in fixes for line in (Line(""), Line(f"To fix {cause}:"), *wrapped("  ", fix))
    ]
