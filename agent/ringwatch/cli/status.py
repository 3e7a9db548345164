"""`ringwatch status`: prints one node's state, or with `--cluster` every member's verdict."""

import sys
from collections import Counter
from collections.abc import Sequence

import click
import msgspec

from ringwatch.api.messages import STATUS_PATH, SUMMARY_PATH, Summary
from ringwatch.cli.agent import TIMEOUT, read_agent
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.jobs import job_lines
from ringwatch.cli.members import Silent, ask_all, silent_lines
from ringwatch.cli.options import reader_options
from ringwatch.cli.output import (
    LEVEL_COLOURS,
    ExitStatus,
    Line,
    exit_status,
    finding_lines,
    findings_of,
    fix_lines,
    headline,
    json_option,
    print_json,
    print_lines,
    wrapped,
)
from ringwatch.cli.tables import column, table
from ringwatch.model.findings import Finding, Level
from ringwatch.model.rings import Result
from ringwatch.model.snapshot import Snapshot
from ringwatch.model.text import counted, natural_key
from ringwatch.views.rows import RowStatus, rank
from ringwatch.views.summary import Overview, fitness_in_words, overview, silence_in_words
from ringwatch.views.units import ABSENT, utc

EXAMPLES = """\b
Examples:
  ringwatch status
  ringwatch status --agent gpu07 --json
  ringwatch status --cluster
"""

MARKS = {Result.OK: "+", Result.SKIPPED: ".", Result.SLOW: "s"}
FAILED = "X"
LEGEND = "Rounds, oldest first: + passed, X failed, s slow, . skipped"


@click.command(epilog=EXAMPLES)
@click.option("--cluster", is_flag=True, help="Ask every member, and show the worst first.")
@json_option
@reader_options
def status(agent: AgentConnection, cluster: bool, as_json: bool) -> None:
    """Show a node's findings, GPUs, ports and latest rings.

    It starts no probe. Exit status 1 is a finding, and 3 is something that the agent cannot see.
    """
    sys.exit((_show_cluster if cluster else _show_node)(agent, as_json=as_json))


def _show_node(agent: AgentConnection, *, as_json: bool) -> ExitStatus:
    snapshot = read_agent(agent, lambda client: client.read(agent.address, STATUS_PATH, Snapshot, TIMEOUT))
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
    first = wrapped("", f"{snapshot.node}: {view.verdict}", LEVEL_COLOURS.get(view.verdict.level, "green"))
    others = [
        wrapped("", fitness_in_words(snapshot)),
        wrapped("", silence_in_words(snapshot.silence), "cyan"),
        *map(_finding, snapshot.findings),
        [line for notice in notices for line in wrapped("", notice)],
        *map(job_lines, view.jobs),
        _gpus(view),
        _ports(view),
        _lanes(view),
    ]
    return [*first, *(line for section in others if section for line in (Line(""), *section))]


def _finding(finding: Finding) -> list[Line]:
    return finding_lines(finding) + wrapped("  Since: ", utc(finding.since) if finding.since else "")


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
    cabled = (port for port in view.ports if port.cable != ABSENT)
    cables = [line for port in cabled for line in wrapped("  ", f"{port.name} is cabled to {port.cable}")]
    return _section(("PORT", "STATE", "LINK", "RATE", "RAIL", "MOST ERRORS"), rows) + cables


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
    cells = [((name, status.text, *rest), LEVEL_COLOURS.get(status.level)) for status, (name, *rest) in rows]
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


TITLES = {
    Level.CRITICAL: "critical",
    Level.WARNING: "with warnings",
    Level.UNKNOWN: "cannot tell",
    Level.OK: "with no fault found",
}


def _show_cluster(agent: AgentConnection, *, as_json: bool) -> ExitStatus:
    nodes, silent = ask_all(agent, SUMMARY_PATH, Summary)
    nodes.sort(key=_worst_first)
    findings = findings_of(nodes)
    if as_json:
        print_json(findings=findings, nodes=nodes, silent=silent)
    else:
        print_lines(cluster_lines(nodes, silent))
    could_tell = not silent and all(each.level is not Level.UNKNOWN for each in nodes)
    return exit_status(findings, could_tell=could_tell)


def _worst_first(node: Summary) -> tuple[int, int, list[str]]:
    count_at_level = sum(finding.severity.value == node.level.value for finding in node.findings)
    return rank(node.level), -count_at_level, natural_key(node.node)


def cluster_lines(nodes: Sequence[Summary], silent: Sequence[Silent]) -> list[Line]:
    """Lay out the members' verdicts. `nodes` has the worst first."""
    levels = Counter(each.level for each in nodes)
    counts = [f"{levels[level]} {title}" for level, title in TITLES.items() if levels[level]]
    counts += [f"{len(silent)} silent"] if silent else []
    silenced = [each for each in nodes if each.silence]
    counts += [f"{len(silenced)} silenced for repair"] if silenced else []
    lines = wrapped("", f"{counted(len(nodes) + len(silent), 'node')}: {', '.join(counts)}")
    with_findings = [each for each in nodes if each.level in (Level.CRITICAL, Level.WARNING)]
    by_verdict: dict[str, list[Summary]] = {}
    for each in nodes:
        if each.silence or each.level in (Level.CRITICAL, Level.WARNING):
            lines += [Line(""), *_node(each)]
        else:
            by_verdict.setdefault(each.verdict, []).append(each)
    lines += silent_lines(silent)
    for verdict, group in by_verdict.items():
        lines += [Line(""), *wrapped("", f"{verdict}:", LEVEL_COLOURS.get(group[0].level, "green"))]
        lines += wrapped("  ", " ".join(each.node for each in group))
    return lines + fix_lines(finding for each in with_findings for finding in each.findings)


def _node(node: Summary) -> list[Line]:
    lines = wrapped("", f"{node.node}: {node.verdict}", LEVEL_COLOURS.get(node.level))
    lines += wrapped("  ", silence_in_words(node.silence), "cyan")
    for finding in node.findings:
        lines += [*wrapped("  ", headline(finding)), *wrapped("    ", finding.evidence)]
    return lines
