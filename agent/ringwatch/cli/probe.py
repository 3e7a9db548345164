"""`ringwatch probe`: starts a probe on the agent, polls it until it is done, and prints the result."""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import click
from msgspec.structs import replace
from rich.cells import cell_len

from ringwatch.api.messages import PROBES_PATH, PROLOG_PATH, ProbeReply, PrologReply, PrologRequest
from ringwatch.cli.agent import call_agent
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.options import agent_options, parsed, period_up_to
from ringwatch.cli.output import (
    WIDTH,
    ExitStatus,
    Line,
    NodeFinding,
    exit_status,
    finding_lines,
    findings_of,
    json_option,
    print_error,
    print_json,
    print_lines,
    printable,
    wrapped,
)
from ringwatch.cli.polling import minutes, run_on_agent
from ringwatch.cli.tables import column, table
from ringwatch.collectors.base import CollectorError
from ringwatch.config import host_lists, values
from ringwatch.config.settings import SettingsError
from ringwatch.jobs.slurm import find_commands
from ringwatch.model.backends import BACKENDS
from ringwatch.model.drain import DrainCause
from ringwatch.model.findings import Severity
from ringwatch.model.protocol import (
    DEFAULT_TIMEOUT,
    LONGEST_SOAK,
    LONGEST_TIMEOUT,
    Grade,
    LaneResult,
    NodeResult,
    ProbeRequest,
)
from ringwatch.model.text import natural_key
from ringwatch.views.units import gigabits

EXAMPLES = """\b
Examples:
  ringwatch probe                                # every node
  ringwatch probe --nodes 'gpu[01-16]'           # before a long job
  ringwatch probe --nodes gpu07 --backend rdma   # with any partners
  ringwatch probe --nodes gpu07 --soak 10m       # after a repair

\b
Exit status: 0 all passed, 1 a named node has a fault of its own,
2 bad input, 3 something was not probed, or failed for no known node.
"""


def _backends(raw: str) -> tuple[str, ...]:
    if not (names := values.choices("auto", *BACKENDS)(raw)):
        raise ValueError("the list is empty")
    return () if "auto" in names else names


@click.command(epilog=EXAMPLES)
@click.option(
    "--nodes", metavar="LIST", callback=parsed(host_lists.expand),
    help="Names, or a Slurm host list. Without it: every node, or in a soak the agent's own.",
)  # fmt: skip
@click.option(
    "--backend", "backends", metavar="LIST", callback=parsed(_backends),
    help=f"Of {', '.join(BACKENDS)}. Without it: those that each node runs.",
)  # fmt: skip
@click.option(
    "--soak", "soak_seconds", metavar="TIME", callback=period_up_to(LONGEST_SOAK),
    help="Probe for this long. With no failed hop and no new link error, clear the latched link findings.",
)  # fmt: skip
@click.option(
    "--job", metavar="ID", envvar="SLURM_JOB_ID", show_envvar=True, callback=parsed(values.text),
    help="The caller's own Slurm job, or pod as NAMESPACE/NAME. Its allocation blocks no probe.",
)  # fmt: skip
@click.option(
    "--timeout", "timeout_seconds", metavar="TIME", default=f"{DEFAULT_TIMEOUT // 60}m", show_default=True,
    callback=period_up_to(LONGEST_TIMEOUT), help="Then report what is known. A soak's time is added.",
)  # fmt: skip
@click.option(
    "--prolog", metavar="NODE", callback=parsed(values.text),
    help="For the prolog of this Slurm node: probe the agent's own node, and give 1 only once it is drained.",
)  # fmt: skip
@json_option
@agent_options
def probe(agent: AgentConnection, prolog: str | None, *, as_json: bool, **options: Any) -> None:
    """Run rings now on every rail, and say which nodes are fit for a job."""
    request = ProbeRequest(**{name: value for name, value in options.items() if value is not None})
    if prolog:
        if request.nodes or request.soak_seconds:
            raise SettingsError("--prolog goes with neither --nodes nor --soak")
        me = call_agent(agent, PROLOG_PATH, PrologRequest(node=prolog), PrologReply).member
        request = replace(request, nodes=(me,))
    verb = f"Soaking for {minutes(request.soak_seconds)}" if request.soak_seconds else "Probing"
    nodes = run_on_agent(agent, PROBES_PATH, request, ProbeReply, lambda _: verb).nodes or []
    if as_json:
        print_as_json(nodes)
    else:
        print_for_people(nodes, soak=bool(request.soak_seconds))
    status = status_of(nodes)
    if prolog and status is ExitStatus.FINDING and (why := _drain(agent, prolog, nodes)):
        print_error(f"the node is not drained, and the job starts: {why}")
        status = ExitStatus.CANNOT_TELL
    sys.exit(status)


def _drain(agent: AgentConnection, node: str, results: Sequence[NodeResult]) -> str:
    """Ask the agent to drain its node. Return why the node stays in service, or "" to fail the prolog."""
    found = tuple(DrainCause.of(each) for each in findings_of(results) if each.severity is not Severity.INFO)
    reply = call_agent(agent, PROLOG_PATH, PrologRequest(node=node, found=found), PrologReply)
    # Run by hand on a machine without Slurm, the prolog can drain nothing, and so it needs no slot.
    with contextlib.suppress(CollectorError):
        if not reply.has_slurm and not find_commands(os.environ):
            return ""
    return reply.refusal


UNPROVEN = "This does not show that the node is at fault:"
REMARKS = {
    Grade.FAULTY: "Its finding is turned off.",
    Grade.FAILED: "The checks that followed did not show that this node is the cause.",
    Grade.PASSED: "It then passed with other nodes.",
}


def status_of(nodes: Sequence[NodeResult]) -> ExitStatus:
    return exit_status(findings_of(nodes), could_tell=bool(nodes) and all(node.has_passed for node in nodes))


def print_as_json(nodes: Sequence[NodeResult]) -> None:
    print_json(findings=findings_of(nodes), nodes=nodes)


def print_for_people(nodes: Sequence[NodeResult], *, soak: bool) -> None:
    """Print the tables, and then what went wrong, so that it stays on the screen."""
    backends = sorted({lane.backend for node in nodes for lane in node.lanes})
    lines = [line for backend in backends for line in _rail_table(backend, nodes)]
    lines += _section("Cleared", _cleared(nodes))
    lines += _section("Not probed", _not_probed(nodes))
    lines += _section("Failed hops", _unexplained(nodes))
    for finding in findings_of(nodes):
        lines += _finding(finding)
    print_lines(lines + wrapped("", _summary(nodes, soak=soak)))


def _finding(finding: NodeFinding) -> list[Line]:
    place = f"{finding.node} {finding.device}".rstrip()
    caveat = UNPROVEN if finding.severity is Severity.INFO else ""
    shown = replace(finding, device=place, evidence=f"{caveat} {finding.evidence}".lstrip())
    return [*finding_lines(shown), Line("")]


def _cleared(nodes: Sequence[NodeResult]) -> list[str]:
    return [f"{node.node}: {each.cause} on {each.device}" for node in nodes for each in node.cleared]


def _not_probed(nodes: Sequence[NodeResult]) -> list[str]:
    """List why lanes were not probed. Rails with the same reason, such as a job, share one entry."""
    entries = []
    for node in nodes:
        entries += [f"{node.node}: {each.detail or each.reason}" for each in node.obstacles]
        rails = defaultdict(list)
        for lane in node.lanes:
            if lane.obstacle:
                rails[lane.backend, lane.obstacle].append(lane.rail)
        for (backend, obstacle), names in rails.items():
            why = ": ".join(filter(None, [obstacle.reason, obstacle.detail]))
            entries.append(f"{node.node}, {backend} on {', '.join(names)}: {why}")
    return entries


def _unexplained(nodes: Sequence[NodeResult]) -> list[str]:
    """List the failed hops that no finding explains.

    A lane that passed in the end is listed too, unless another probed node failed on that rail.
    """
    troubled = {
        (lane.backend, lane.rail)
        for node in nodes
        for lane in node.lanes
        if lane.grade in (Grade.FAULTY, Grade.FAILED)
    }

    def is_explained(node: NodeResult, lane: LaneResult) -> bool:
        if lane.grade is Grade.PASSED:
            return (lane.backend, lane.rail) in troubled
        return any(finding.device == lane.device for finding in node.findings)

    return [
        f"{node.node}, {lane.backend} on {lane.rail}: {lane.failed_hop}. {REMARKS.get(lane.grade, '')}"
        for node in nodes
        for lane in node.lanes
        if lane.failed_hop and not is_explained(node, lane)
    ]


def _summary(nodes: Sequence[NodeResult], *, soak: bool) -> str:
    statuses = [status_of([node]) for node in nodes]
    passed, faulty = statuses.count(ExitStatus.NOTHING_WRONG), statuses.count(ExitStatus.FINDING)
    noun = "node" if len(nodes) == 1 else "nodes"
    parts = [f"{passed} of {len(nodes)} {noun} passed" + (" the soak" if soak else "")]
    parts += [f"{faulty} faulty"] if faulty else []
    parts += [f"{unsure} unknown"] if (unsure := len(nodes) - passed - faulty) else []
    return ", ".join(parts) + "."


def _section(title: str, entries: Sequence[str]) -> list[Line]:
    lines = [line for entry in entries for line in wrapped("  - ", entry)]
    return [Line(title), *lines, Line("")] if lines else []


MAX_NAME_WIDTH = 24
MIN_CELL_WIDTH = 7  # with its gap; eight fit beside the widest name
MARKS = {Grade.FAULTY: "FAULT", Grade.FAILED: "failed", Grade.NOT_PROBED: "?"}
COLOURS = {Grade.FAULTY: "red", Grade.FAILED: "yellow", Grade.NOT_PROBED: "yellow", Grade.PASSED: "green"}
NO_SUCH_RAIL = "-"


def _rail_table(backend: str, nodes: Sequence[NodeResult]) -> Iterator[Line]:
    """Lay out one backend's results by node and rail.

    If the rails' names do not fit, they are numbered. Rails that still do not fit go into further tables.
    """
    rails = sorted(
        {lane.rail for node in nodes for lane in node.lanes if lane.backend == backend}, key=natural_key
    )
    names = [" ".join(printable(node.node).splitlines()) for node in nodes]
    margin = max(1, min(max(map(cell_len, names)), MAX_NAME_WIDTH))
    headings = {rail: printable(rail) for rail in rails}
    cell = max(MIN_CELL_WIDTH, *(cell_len(each) + 2 for each in headings.values()))
    yield Line(f"{backend} rings, in Gb/s")
    if cell > MIN_CELL_WIDTH and margin + cell * len(rails) > WIDTH:
        headings, cell = {rail: f"#{number}" for number, rail in enumerate(rails, 1)}, MIN_CELL_WIDTH
        for rail, heading in headings.items():
            yield from wrapped(f"  {heading} is ", rail)
    per_table = (WIDTH - margin) // cell
    for start in range(0, len(rails), per_table):
        shown = rails[start : start + per_table]
        columns = [column("", margin), *(column(headings[rail], cell, right=True) for rail in shown)]
        rows = []
        for node, name in zip(nodes, names, strict=True):
            marks, colour = _marks(node, backend, shown)
            rows.append(([name if cell_len(name) <= margin else "", *marks], colour))
        head, *lines = table(columns, rows, gap=0)
        yield head
        for name, line in zip(names, lines, strict=True):
            if cell_len(name) > margin:  # It gets a line of its own: names often differ only at one end.
                yield from wrapped("", name, line.colour)
            yield line
        yield Line("")


def _marks(node: NodeResult, backend: str, rails: Sequence[str]) -> tuple[list[str], str | None]:
    """Return a node's cell for each rail, and the colour of its worst lane."""
    lanes = {lane.rail: lane for lane in node.lanes if lane.backend == backend}
    absent = MARKS[Grade.NOT_PROBED] if node.obstacles and not lanes else NO_SUCH_RAIL
    worst = min((lane.grade for lane in lanes.values()), key=list(Grade).index, default=None)
    marks = [_mark(lanes[rail]) if rail in lanes else absent for rail in rails]
    return marks, COLOURS[worst] if worst else None


def _mark(lane: LaneResult) -> str:
    speed = lane.bandwidth_bytes_per_second
    return MARKS.get(lane.grade) or ("ok" if speed is None else gigabits(speed))
