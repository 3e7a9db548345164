"""The commands' tables. They are apart from output.py so that the agent never imports rich."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ringwatch.cli.output import GAP, WIDTH, Line, printable


def table(
    columns: Sequence[Column], rows: Iterable[tuple[Sequence[str], str | None]], gap: int = len(GAP)
) -> list[Line]:
    """Lay out rows, each with its colour, in 80 columns. Cells are never read as rich's markup."""
    drawn = Table(*columns, box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style=None)
    for cells, colour in rows:
        drawn.add_row(*(Text(_one_line(cell)) for cell in cells), style=colour)
    lines = []
    for segments in Console(width=WIDTH).render_lines(drawn, pad=False):
        colours = (each.style.color.name for each in segments if each.style and each.style.color)
        lines.append(Line("".join(each.text for each in segments).rstrip(), next(colours, None)))
    return lines


def column(title: str, width: int | None = None, *, right: bool = False) -> Column:
    """Declare a column. If the table is too wide, the widest columns fold, and nothing is cut off."""
    return Column(Text(_one_line(title)), width=width, justify="right" if right else "left", overflow="fold")


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")
