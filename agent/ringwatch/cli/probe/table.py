"""The node-by-rail table of one backend."""

from collections.abc import Iterator, Sequence

from ringwatch.cli.layout import WIDTH, Line, wrapped
from ringwatch.cli.report import printable
from ringwatch.model.preflight import Grade, LaneResult, NodeResult
from ringwatch.rings.blame.witnesses import natural_key
from ringwatch.web.overview.units import gigabits

WIDEST_NAME = 24
NARROWEST_CELL = 7  # with its gap; eight fit beside the widest name
MARKS = {Grade.FAULTY: "FAULT", Grade.FAILED: "failed", Grade.NOT_PROBED: "?"}
COLOURS = {Grade.FAULTY: "red", Grade.FAILED: "yellow", Grade.NOT_PROBED: "yellow", Grade.PASSED: "green"}
NO_SUCH_RAIL = "-"


def table(backend: str, nodes: Sequence[NodeResult]) -> Iterator[Line]:
    """Rails go by number if their names do not fit, and on below if those do not."""
    rails = sorted(
        {lane.rail for node in nodes for lane in node.lanes if lane.backend == backend}, key=natural_key
    )
    margin = min(max(len(printable(node.node)) for node in nodes), WIDEST_NAME)
    headings = {rail: printable(rail) for rail in rails}
    cell = max(NARROWEST_CELL, *(len(each) + 2 for each in headings.values()))
    yield Line(f"{backend} rings, in Gb/s")
    if cell > NARROWEST_CELL and margin + cell * len(rails) > WIDTH:
        headings, cell = {rail: f"#{number}" for number, rail in enumerate(rails, 1)}, NARROWEST_CELL
        for rail, heading in headings.items():
            yield from wrapped(f"  {heading} is ", rail)
    columns = (WIDTH - margin) // cell
    for start in range(0, len(rails), columns):
        shown = rails[start : start + columns]
        yield Line(" " * margin + "".join(headings[rail].rjust(cell) for rail in shown))
        for node in nodes:
            lanes = {lane.rail: lane for lane in node.lanes if lane.backend == backend}
            absent = MARKS[Grade.NOT_PROBED] if node.obstacles and not lanes else NO_SUCH_RAIL
            cells = "".join((_mark(lanes[rail]) if rail in lanes else absent).rjust(cell) for rail in shown)
            worst = min((lane.grade for lane in lanes.values()), key=list(Grade).index, default=None)
            yield from _row(printable(node.node), margin, cells, COLOURS[worst] if worst else None)
        yield Line("")


def _row(name: str, margin: int, cells: str, colour: str | None) -> Iterator[Line]:
    """A long name has a line of its own, since names tend to differ only at one end."""
    if len(name) > margin:
        yield from wrapped("", name, colour)
        name = ""
    yield Line(name.ljust(margin) + cells, colour)


def _mark(lane: LaneResult) -> str:
    speed = lane.bandwidth_bytes_per_second
    return MARKS.get(lane.grade) or ("ok" if speed is None else gigabits(speed))
