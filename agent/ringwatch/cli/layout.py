"""Lays text out in 80 columns, the same on a terminal, in a pipe and in a file."""

import textwrap
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from ringwatch.cli.report import COLOURS, echo, headline, printable
from ringwatch.model.findings import COMMAND_INDENT, Finding

WIDTH = 80
GAP = "  "


class Line(NamedTuple):
    text: str
    colour: str | None = None


def print_lines(lines: Iterable[Line]) -> None:
    for text, colour in lines:
        echo(text, colour=colour)


def wrapped(label: str, text: str, colour: str | None = None) -> list[Line]:
    """A path is never cut, so that it can be copied. One that is too long starts further left."""
    room = max(WIDTH - max(len(label), len(GAP)), WIDTH // 4)
    parts = textwrap.wrap(printable(text), room, break_long_words=False, break_on_hyphens=False)
    parts = [piece for part in parts for piece in _cut(part, room)]
    if parts and label.strip() and len(label + parts[0]) > WIDTH:
        parts.insert(0, "")
    lines = []
    for number, part in enumerate(parts):
        margin = " " * max(min(len(label), WIDTH - len(part)), len(GAP)) if number else label
        lines.append(Line((margin + part).rstrip(), colour))
    return lines


def _cut(part: str, room: int) -> list[str]:
    """Only a word that fits on no line."""
    return textwrap.wrap(part, room) if len(GAP + part) > WIDTH and "/" not in part else [part]


def finding_lines(finding: Finding) -> list[Line]:
    advice, *rest = finding.fix.split("\n")
    lines = wrapped("", headline(finding), COLOURS[finding.severity])
    lines += [*wrapped("  ", finding.evidence), *wrapped("  Fix: ", advice)]
    for each in rest:
        lines += [Line(f"  {each}")] if each.startswith(COMMAND_INDENT) else wrapped("       ", each)
    return lines


def table(heads: Sequence[str], rows: Sequence[Sequence[str]], colours: Sequence[str | None]) -> list[Line]:
    """Where it would be too wide, the widest columns fold onto further lines. Nothing is left out."""
    cells = [[printable(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    while sum(widths) + len(GAP) * (len(widths) - 1) > WIDTH:
        widths[widths.index(max(widths))] -= 1
    return [
        Line(GAP.join(map(str.ljust, pieces, widths)).rstrip(), colour)
        for row, colour in zip(cells, (None, *colours), strict=True)
        for pieces in zip_longest(*map(textwrap.wrap, row, widths), fillvalue="")
    ]
