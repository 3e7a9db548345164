"""`ringwatch accept`: has the agent test a delivery or a repair, prints the result and writes the report."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from msgspec.structs import replace

from ringwatch.acceptance import report
from ringwatch.api.messages import ACCEPT_PATH, AcceptReply
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.options import FILE, agent_options, parsed, period_up_to
from ringwatch.cli.output import (
    COLOURS,
    Line,
    echo,
    exit_status,
    findings_of,
    fix_lines,
    headline,
    json_option,
    print_error,
    print_json,
    print_lines,
    wrapped,
)
from ringwatch.cli.polling import run_on_agent
from ringwatch.cli.tables import column, table
from ringwatch.config import host_lists
from ringwatch.config.settings import SettingsError
from ringwatch.model.acceptance import (
    DEFAULT_DURATION,
    LONGEST_DURATION,
    WAITING_FOR_TURN,
    NodeAcceptance,
    Outcome,
    PartName,
)
from ringwatch.model.findings import Severity
from ringwatch.model.protocol import AcceptRequest
from ringwatch.model.text import first_few

EXAMPLES = """\b
Examples:
  ringwatch accept --nodes 'gpu[17-32]' --report rack2.html   # a delivery
  ringwatch accept --nodes gpu07 --duration 30m               # after a repair

\b
Exit status: 0 every part passed on every node, 1 a node failed,
2 bad input, 3 nothing failed, but some part was not tested.
"""
VERBS: dict[str, str] = {
    PartName.INVENTORY: "Comparing inventory and cabling",
    PartName.RINGS: "Running rings",
    WAITING_FOR_TURN: "Waiting for another test to leave the rails",
    PartName.BANDWIDTH: "Loading the rails' ports",
    PartName.GPU_LOAD: "Loading the GPUs",
    PartName.DCGM: "Running DCGM's diagnostic",
    PartName.HEALTH: "Reading error counters",
}
MARKS = {Outcome.FAILED: "FAILED", Outcome.NOT_TESTED: "?", Outcome.PASSED: "ok"}
ROW_COLOURS = {Outcome.FAILED: "red", Outcome.NOT_TESTED: "yellow", Outcome.PASSED: "green"}
NAMES_SHOWN = 6


@click.command(epilog=EXAMPLES)
@click.option(
    "--nodes", metavar="LIST", callback=parsed(host_lists.expand),
    help="Names, or a Slurm host list. Without it: every node.",
)  # fmt: skip
@click.option(
    "--duration", metavar="TIME", default=f"{DEFAULT_DURATION // 60}m", show_default=True,
    callback=period_up_to(LONGEST_DURATION), help="How long the GPUs are loaded. It also sets DCGM's level.",
)  # fmt: skip
@click.option(
    "--report", "file", metavar="FILE", type=FILE,
    help="Where to write the HTML report. Without it: ringwatch-accept-DATE-TIME.html, here.",
)  # fmt: skip
@json_option
@agent_options
def accept(
    agent: AgentConnection, nodes: tuple[str, ...] | None, duration: float, file: Path | None, as_json: bool
) -> None:
    """Test idle nodes under full load, after a delivery or a repair. It takes the peers' token."""
    started = time.time()
    file = file or Path(time.strftime("ringwatch-accept-%Y%m%d-%H%M%S.html", time.gmtime(started)))
    _check_writable(file)
    request = AcceptRequest(nodes=nodes or (), duration_seconds=duration)
    reply = run_on_agent(
        agent,
        ACCEPT_PATH,
        request,
        AcceptReply,
        lambda progress: VERBS.get(progress.stage, "Testing"),
        probe_token=False,  # `accept` needs the peers' token
    )
    results = report.worst_first(reply.nodes or ())
    is_written = _write(file, report.render(results, started=started, ended=time.time(), duration=duration))
    if as_json:
        print_json(findings=findings_of(results), nodes=results, report=str(file) if is_written else None)
    else:
        print_lines(lines_for_people(results))
        if is_written:
            echo(f"The report is in {file}")
    has_passed = bool(results) and all(each.outcome is Outcome.PASSED for each in results)
    sys.exit(exit_status(findings_of(results), could_tell=has_passed and is_written))


def _check_writable(file: Path) -> None:
    """Refuse an unwritable path before the test starts. Leave an existing report as it is."""
    try:
        existed = os.path.lexists(file)
        os.close(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
        if not existed:
            file.unlink()
    except OSError as error:
        raise SettingsError(
            f"cannot write the report to {file}: {error.strerror}; choose another with --report"
        ) from None


def _write(file: Path, page: str) -> bool:
    try:
        file.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        print_error(f"cannot write the report to {file}: {error.strerror}")
        return False
    return True


def lines_for_people(nodes: Sequence[NodeAcceptance]) -> list[Line]:
    """Lay out the table, and then what was not tested and what failed, so that it stays on the screen."""
    names = [name for name in PartName if any(part.name is name for node in nodes for part in node.parts)]

    def marks(node: NodeAcceptance) -> list[str]:
        outcomes = {part.name: MARKS[part.outcome] for part in node.parts}
        return [outcomes.get(name, "-") for name in names]

    columns = [column(""), *(column(name, max(len(name), len(MARKS[Outcome.FAILED]))) for name in names)]
    lines = table(columns, (([node.node, *marks(node)], ROW_COLOURS[node.outcome]) for node in nodes))
    if gaps := list(_gaps(nodes)):
        lines += [Line(""), Line("Not tested (?)"), *(line for gap in gaps for line in wrapped("  - ", gap))]
    findings = findings_of(nodes)
    for each in findings:
        title = headline(replace(each, device=f"{each.node} {each.device}".rstrip()))
        lines += [Line(""), *wrapped("", title, COLOURS[each.severity]), *wrapped("  ", each.evidence)]
    lines += fix_lines(each for each in findings if each.severity is not Severity.INFO)
    return [*lines, Line(""), *wrapped("", report.in_words(nodes)), *wrapped("", report.what_passed(nodes))]


def _gaps(nodes: Sequence[NodeAcceptance]) -> Iterator[str]:
    """List each reason once, with its parts and its nodes."""
    alike = defaultdict(list)
    for node in nodes:
        for gap, parts in report.gaps_of(node).items():
            alike[parts, gap].append(node.node)
    for (parts, gap), names in alike.items():
        yield f"{parts} on {first_few(names, NAMES_SHOWN)}: {gap}"
