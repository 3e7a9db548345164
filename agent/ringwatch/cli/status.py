"""`ringwatch status`: prints one node's state, or with `--cluster` every member's verdict."""

import asyncio
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import msgspec

from ringwatch.api.client import StatusClient
from ringwatch.api.messages import MEMBERS_PATH, STATUS_PATH, SUMMARY_PATH, Members, Summary
from ringwatch.cli.agent import TIMEOUT, read_agent, reader_options
from ringwatch.cli.output import (
    WIDTH,
    ExitStatus,
    Line,
    exit_status,
    finding_lines,
    findings_of,
    headline,
    json_option,
    print_json,
    print_lines,
    wrapped,
)
from ringwatch.cli.tables import column, table
from ringwatch.config.values import Address
from ringwatch.model.findings import Level
from ringwatch.model.protocol import PeerError
from ringwatch.model.rings import Member, Result
from ringwatch.model.snapshot import Snapshot
from ringwatch.model.text import counted, host_of, natural_key
from ringwatch.views.rows import RowStatus
from ringwatch.views.summary import Overview, fitness_in_words, overview
from ringwatch.views.units import ABSENT

EXAMPLES = """\b
Examples:
  ringwatch status
  ringwatch status --agent gpu07 --json
  ringwatch status --cluster
"""

COLOURS = {Level.CRITICAL: "red", Level.WARNING: "yellow", Level.UNKNOWN: "cyan"}
MARKS = {Result.OK: "+", Result.SKIPPED: ".", Result.SLOW: "s"}
FAILED = "X"
LEGEND = "Rounds, oldest first: + passed, X failed, s slow, . skipped"


@click.command(epilog=EXAMPLES)
@click.option("--cluster", is_flag=True, help="Ask every member, and show the worst first.")
@json_option
@reader_options
def status(agent: Address, token_file: Path | None, cluster: bool, as_json: bool) -> None:
    """Show a node's findings, GPUs, ports and latest rings.

    It starts no probe. Exit status 1 is a finding, and 3 is something that the agent cannot see.
    """
    sys.exit((_show_cluster if cluster else _show_node)(agent, token_file, as_json=as_json))


def _show_node(agent: Address, token_file: Path | None, *, as_json: bool) -> ExitStatus:
    snapshot = read_agent(token_file, lambda client: client.read(agent, STATUS_PATH, Snapshot, TIMEOUT))
    if as_json:
        print_json(**msgspec.structs.asdict(snapshot))
    else:
        print_lines(node_lines(snapshot))
    could_tell = overview(snapshot).verdict.level is not Level.UNKNOWN
    return exit_status(snapshot.findings, could_tell=could_tell)


def node_lines(snapshot: Snapshot) -> list[Line]:
    """Lay out a node's state in 80 columns. `ringwatch bundle` saves the same lines."""
    view = overview(snapshot)
    notices = [
        *(f"The {name} collector fails: {text}" for name, text in view.failed_collectors),
        *(f"The hold {name}: {text}" for name, text in view.holds),
    ]
    first, *others = [
        wrapped("", f"{snapshot.node}: {view.verdict}", COLOURS.get(view.verdict.level, "green")),
        wrapped("", fitness) if (fitness := fitness_in_words(snapshot)) else [],
        *map(finding_lines, snapshot.findings),
        [line for notice in notices for line in wrapped("", notice)],
        _gpus(view),
        _ports(view),
        _lanes(view),
    ]
    return [*first, *(line for section in others if section for line in (Line(""), *section))]


def _gpus(view: Overview) -> list[Line]:
    rows = [
        (
            gpu.status,
            (str(gpu.number), gpu.temperature, gpu.power, gpu.memory, gpu.utilization, _list(gpu.owners)),
        )
        for gpu in view.gpus
    ]
    lines = _section(("GPU", "STATE", "TEMP", "POWER", "MEMORY", "BUSY", "OWNER"), rows)
    if models := dict.fromkeys(gpu.model for gpu in view.gpus if gpu.model != ABSENT):
        lines += wrapped("  ", f"Model: {', '.join(models)}")
    if ring := view.local_ring:
        lines += wrapped("  ", f"The ring among them: {ring.text}" + (ring.detail and f", {ring.detail}"))
    return lines


def _ports(view: Overview) -> list[Line]:
    rows = [
        (port.status, (port.name, port.link, port.rate, port.rail, _list(port.errors[:1])))
        for port in view.ports
    ]
    return _section(("PORT", "STATE", "LINK", "RATE", "RAIL", "MOST ERRORS"), rows)


def _lanes(view: Overview) -> list[Line]:
    rows = []
    for lane in view.lanes:
        rounds = "".join(MARKS.get(each.result, FAILED) for each in lane.rounds) or ABSENT
        name = f"{lane.backend} {lane.device}"
        rows.append((lane.status, (name, lane.bandwidth, lane.latency, rounds, _list(lane.partners))))
    lines = _section(("LANE", "STATE", "BANDWIDTH", "LATENCY", "ROUNDS", "LATEST PARTNERS"), rows)
    return lines + (wrapped("  ", LEGEND) if any(lane.rounds for lane in view.lanes) else [])


def _section(heads: Sequence[str], rows: Sequence[tuple[RowStatus, Sequence[str]]]) -> list[Line]:
    """Lay out a table whose second column is the state, and below it each state's reason once."""
    if not rows:
        return []
    cells = [((name, status.text, *rest), COLOURS.get(status.level)) for status, (name, *rest) in rows]
    lines = table([column(head) for head in heads], cells)
    reasons: dict[str, list[str]] = {}
    for status, (name, *_) in rows:
        if status.detail:
            reasons.setdefault(status.detail, []).append(name)
    return lines + [
        line for why, names in reasons.items() for line in wrapped("  ", f"{_list(names)}: {why}")
    ]


def _list(items: Sequence[str]) -> str:
    return ", ".join(items) or ABSENT


MAX_CONCURRENT = 256
MEMBER_TIMEOUT = 5
TITLES = {
    Level.CRITICAL: "critical",
    Level.WARNING: "with warnings",
    Level.UNKNOWN: "cannot tell",
    Level.OK: "with no fault found",
}


class Silent(msgspec.Struct, frozen=True):
    """A member that did not answer."""

    node: str  # or its host, if the listing agent does not know the node's name
    member: str
    why: str


class Answers(NamedTuple):
    nodes: list[Summary]
    silent: list[Silent]


def _show_cluster(agent: Address, token_file: Path | None, *, as_json: bool) -> ExitStatus:
    answers = read_agent(token_file, lambda client: _ask_all(client, agent))
    findings = findings_of(answers.nodes)
    if as_json:
        print_json(findings, nodes=answers.nodes, silent=answers.silent)
    else:
        print_lines(cluster_lines(answers))
    could_tell = not answers.silent and all(each.level is not Level.UNKNOWN for each in answers.nodes)
    return exit_status(findings, could_tell=could_tell)


async def _ask_all(client: StatusClient, agent: Address) -> Answers:
    """Get the members from one agent, and then each one's summary directly, so that no agent fans out."""
    listed = await client.read(agent, MEMBERS_PATH, Members, TIMEOUT)
    slots = asyncio.Semaphore(MAX_CONCURRENT)

    async def ask(name: str, address: Address | Member) -> Summary | Silent:
        try:
            async with slots:
                return await client.read(address, SUMMARY_PATH, Summary, MEMBER_TIMEOUT)
        except PeerError as error:
            return Silent(listed.nodes.get(name) or host_of(name), name, str(error))

    # The agent's own listed address may be a wildcard, or beyond a port forward.
    others = (member for member in listed.members if member.name != listed.me)
    answers = await asyncio.gather(ask(listed.me, agent), *(ask(member.name, member) for member in others))
    return Answers(
        sorted((each for each in answers if isinstance(each, Summary)), key=_worst_first),
        sorted(
            (each for each in answers if isinstance(each, Silent)), key=lambda each: natural_key(each.node)
        ),
    )


def _worst_first(node: Summary) -> tuple[int, int, list[str]]:
    count_at_level = sum(finding.severity.value == node.level.value for finding in node.findings)
    return list(Level).index(node.level), -count_at_level, natural_key(node.node)


def cluster_lines(answers: Answers) -> list[Line]:
    nodes, silent = answers
    levels = Counter(each.level for each in nodes)
    counts = [f"{levels[level]} {title}" for level, title in TITLES.items() if levels[level]]
    counts += [f"{len(silent)} silent"] if silent else []
    lines = wrapped("", f"{counted(len(nodes) + len(silent), 'node')}: {', '.join(counts)}")
    with_findings = [each for each in nodes if each.level in (Level.CRITICAL, Level.WARNING)]
    for each in with_findings:
        lines += [Line(""), *_node(each)]
    if silent:
        lines += [Line(""), Line("Silent, which says nothing of their links:", "yellow")]
        lines += [line for each in silent for line in _silent(each)]
    by_verdict: dict[str, list[Summary]] = {}
    for each in nodes[len(with_findings) :]:
        by_verdict.setdefault(each.verdict, []).append(each)
    for verdict, group in by_verdict.items():
        lines += [Line(""), *wrapped("", f"{verdict}:", COLOURS.get(group[0].level, "green"))]
        lines += wrapped("  ", " ".join(each.node for each in group))
    return lines + _fixes(with_findings)


def _node(node: Summary) -> list[Line]:
    lines = wrapped("", f"{node.node}: {node.verdict}", COLOURS[node.level])
    for finding in node.findings:
        lines += [*wrapped("  ", headline(finding)), *wrapped("    ", finding.evidence)]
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
