"""One node's state, in 80 columns."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from ringwatch.cli import report
from ringwatch.cli.agent_calls import TIMEOUT, read_agent
from ringwatch.cli.exit_status import ExitStatus
from ringwatch.cli.layout import Line, finding_lines, print_lines, table, wrapped
from ringwatch.config.values import Address
from ringwatch.model.rings import Result
from ringwatch.model.snapshot import Snapshot
from ringwatch.web.overview import Overview, overview
from ringwatch.web.overview.status import Level, Status
from ringwatch.web.overview.units import ABSENT
from ringwatch.web.overview.verdict import fitness_in_words
from ringwatch.web.status_messages import STATUS_PATH

COLOURS = {Level.CRITICAL: "red", Level.WARNING: "yellow", Level.UNKNOWN: "cyan"}
MARKS = {Result.OK: "+", Result.SKIPPED: ".", Result.SLOW: "s"}
FAILED = "X"
LEGEND = "Rounds, oldest first: + passed, X failed, s slow, . skipped"


def show_node(agent: Address, token_file: Path | None, *, as_json: bool) -> ExitStatus:
    snapshot = read_agent(token_file, lambda client: client.read(agent, STATUS_PATH, Snapshot, TIMEOUT))
    if as_json:
        report.print_json(**msgspec.structs.asdict(snapshot))
    else:
        print_lines(node_lines(snapshot))
    could_tell = overview(snapshot).verdict.level is not Level.UNKNOWN
    return report.exit_status(snapshot.findings, could_tell=could_tell)


def node_lines(snapshot: Snapshot) -> list[Line]:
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


def _section(heads: Sequence[str], rows: Sequence[tuple[Status, Sequence[str]]]) -> list[Line]:
    """A table whose second column is the state, and beneath it each reason once."""
    if not rows:
        return []
    cells = [(name, status.text, *rest) for status, (name, *rest) in rows]
    lines = table(heads, cells, [COLOURS.get(status.level) for status, _ in rows])
    reasons: dict[str, list[str]] = {}
    for status, (name, *_) in rows:
        if status.detail:
            reasons.setdefault(status.detail, []).append(name)
    return lines + [
        line for why, names in reasons.items() for line in wrapped("  ", f"{_list(names)}: {why}")
    ]


def _list(items: Sequence[str]) -> str:
    return ", ".join(items) or ABSENT
