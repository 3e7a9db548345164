"""What a probe came to: for people, for programs, and as an exit status."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from ringwatch.cli.exit_status import ExitStatus
from ringwatch.cli.layout import Line, finding_lines, print_lines, wrapped
from ringwatch.cli.probe.table import table
from ringwatch.cli.report import NodeFinding, exit_status, findings_of, print_json
from ringwatch.model.findings import Severity
from ringwatch.model.preflight import Grade, LaneResult, NodeResult

NOT_SINGLED_OUT = "This does not show that the node is at fault:"
AFTERWORDS = {
    Grade.FAULTY: "Its finding is turned off.",
    Grade.FAILED: "The checks that followed did not show that this node is the cause.",
    Grade.PASSED: "It then passed with other nodes.",
}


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
    print_lines(lines + wrapped("", _summary(nodes, soak=soak)))


def _finding(finding: NodeFinding) -> list[Line]:
    place = f"{finding.node} {finding.device}".rstrip()
    caveat = NOT_SINGLED_OUT if finding.severity is Severity.INFO else ""
    shown = replace(finding, device=place, evidence=f"{caveat} {finding.evidence}".lstrip())
    return [*finding_lines(shown), Line("")]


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
    """A lane that passed is listed too, unless a named node's trouble on that rail accounts for its hop."""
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
        f"{node.node}, {lane.backend} on {lane.rail}: {lane.failed_hop}. {AFTERWORDS.get(lane.grade, '')}"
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
