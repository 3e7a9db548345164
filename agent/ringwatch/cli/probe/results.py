"""What a probe came to: for people, for programs, and as an exit status."""

import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

import click

from ringwatch.cli.exit_status import ExitStatus
from ringwatch.cli.probe.table import WIDTH, table
from ringwatch.cli.report import COLOURS, NodeFinding, exit_status, findings_of, print_json, printable
from ringwatch.model.findings import Severity
from ringwatch.model.preflight import Grade, LaneResult, NodeResult

NOT_SINGLED_OUT = "This does not show that the node is at fault."
NO_VERDICT = "The checks that followed did not show that this node is the cause."


def status_of(nodes: Sequence[NodeResult]) -> ExitStatus:
    return exit_status(findings_of(nodes), could_tell=bool(nodes) and all(node.has_passed for node in nodes))


def print_as_json(nodes: Sequence[NodeResult]) -> None:
    print_json(findings_of(nodes), nodes=nodes)


def print_for_people(nodes: Sequence[NodeResult], *, soak: bool) -> None:
    """What went wrong comes after the tables, where a terminal leaves it in sight."""
    backends = sorted({lane.backend for node in nodes for lane in node.lanes})
    lines = [line for backend in backends for line in table(backend, nodes)]
    lines += _section("Cleared", _cleared(nodes))
    lines += _section("Not probed", _not_probed(nodes))
    lines += _section("Failed hops", _unexplained(nodes))
    for finding in findings_of(nodes):
        lines += _finding(finding)
    lines += _wrapped(_summary(nodes, soak=soak))
    encoding = sys.stdout.encoding
    click.echo("\n".join(lines).encode(encoding, "replace").decode(encoding))


def _finding(finding: NodeFinding) -> Iterator[str]:
    place = " ".join(filter(None, [finding.node, finding.device]))
    for line in _wrapped(f"{finding.severity.upper()} {finding.cause} on {place}", rest="  "):
        yield click.style(line, fg=COLOURS[finding.severity])
    if finding.severity is Severity.INFO:
        yield f"  {NOT_SINGLED_OUT}"
    yield from _wrapped(finding.evidence, "  ", "  ")
    yield from _wrapped(finding.fix, "  Fix: ", "       ")
    yield ""


def _cleared(nodes: Sequence[NodeResult]) -> list[str]:
    return [f"{node.node}: {each.cause} on {each.device}" for node in nodes for each in node.cleared]


def _not_probed(nodes: Sequence[NodeResult]) -> list[str]:
    """A job on a node keeps all of its rails from being probed, which takes only one entry."""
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
    def is_unexplained(node: NodeResult, lane: LaneResult) -> bool:
        has_finding = any(finding.device == lane.device for finding in node.findings)
        return lane.grade in (Grade.FAULTY, Grade.FAILED) and bool(lane.failed_hop) and not has_finding

    return [
        f"{node.node}, {lane.backend} on {lane.rail}: {lane.failed_hop}. "
        + (NO_VERDICT if lane.grade is Grade.FAILED else "Its finding is turned off.")
        for node in nodes
        for lane in node.lanes
        if is_unexplained(node, lane)
    ]


def _summary(nodes: Sequence[NodeResult], *, soak: bool) -> str:
    statuses = [status_of([node]) for node in nodes]
    passed, faulty = statuses.count(ExitStatus.NOTHING_WRONG), statuses.count(ExitStatus.FINDING)
    noun = "node" if len(nodes) == 1 else "nodes"
    parts = [f"{passed} of {len(nodes)} {noun} passed" + (" the soak" if soak else "")]
    parts += [f"{faulty} faulty"] if faulty else []
    parts += [f"{unsure} unknown"] if (unsure := len(nodes) - passed - faulty) else []
    return ", ".join(parts) + "."


def _section(title: str, entries: Sequence[str]) -> list[str]:
    return (
        [title, *(line for entry in entries for line in _wrapped(entry, "  ", "    ")), ""] if entries else []
    )


def _wrapped(text: str, first: str = "", rest: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text), WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
