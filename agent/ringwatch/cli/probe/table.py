"""The node-by-rail table of one backend."""

import textwrap
from collections.abc import Iterator, Sequence

import click

from ringwatch.cli.report import printable
from ringwatch.model.preflight import Grade, LaneResult, NodeResult
from ringwatch.rings.blame.witnesses import natural_key
from ringwatch.web.overview.units import gigabits

WIDTH = 80
WIDEST_NAME = 24
NARROWEST_CELL = 7  # with its gap; eight fit beside the widest name
MARKS = {Grade.FAULTY: "FAULT", Grade.FAILED: "failed", Grade.NOT_PROBED: "?"}
COLOURS = {Grade.FAULTY: "red", Grade.FAILED: "yellow", Grade.NOT_PROBED: "yellow", Grade.PASSED: "green"}
NO_SUCH_RAIL = "-"


def table(backend: str, nodes: Sequence[NodeResult]) -> Iterator[str]:
    """Lines with colours. Rails go by number if their names do not fit, and on below if those do not."""
    rails = sorted(
        {lane.rail for node in nodes for lane in node.lanes if lane.backend == backend}, key=natural_key
    )
    margin = min(max(len(printable(node.node)) for node in nodes), WIDEST_NAME)
    headings = {rail: printable(rail) for rail in rails}
    cell = max(NARROWEST_CELL, *(len(each) + 2 for each in headings.values()))
    yield f"{printable(backend)} rings, in Gb/s"
    if cell > NARROWEST_CELL and margin + cell * len(rails) > WIDTH:
        headings, cell = {rail: f"#{number}" for number, rail in enumerate(rails, 1)}, NARROWEST_CELL
        for rail, heading in headings.items():
            yield from textwrap.wrap(f"  {heading} is {printable(rail)}", WIDTH, subsequent_indent="    ")
    columns = (WIDTH - margin) // cell
    for start in range(0, len(rails), columns):
        shown = rails[start : start + columns]
        yield " " * margin + "".join(headings[rail].rjust(cell) for rail in shown)
        for node in nodes:
            lanes = {lane.rail: lane for lane in node.lanes if lane.backend == backend}
            cells = "".join(_cell(node, lanes.get(rail), cell, has_others=bool(lanes)) for rail in shown)
            yield from _row(printable(node.node), margin, cells)
        yield ""


def _row(name: str, margin: int, cells: str) -> Iterator[str]:
    """A long name has a line of its own, since names tend to differ only at one end."""
    if len(name) > margin:
        yield from textwrap.wrap(name, WIDTH)
        name = ""
    yield name.ljust(margin) + cells


def _cell(node: NodeResult, lane: LaneResult | None, width: int, *, has_others: bool) -> str:
    if lane is None and (has_others or not node.obstacles):
        return NO_SUCH_RAIL.rjust(width)
    grade = lane.grade if lane else Grade.NOT_PROBED
    text = MARKS.get(grade) or _gigabits(lane.bandwidth_bytes_per_second if lane else None)
    return click.style(text.rjust(width), fg=COLOURS[grade])


def _gigabits(bytes_per_second: float | None) -> str:
    return "ok" if bytes_per_second is None else gigabits(bytes_per_second)
