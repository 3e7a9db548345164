"""Lays text out in 80 columns, the same on a terminal, in a pipe and in a file."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import zip_longest
from typing import NamedTuple, Protocol

import click
import msgspec
from msgspec.structs import asdict

from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.findings import COMMAND_INDENT, Finding, Severity

COLOURS = {Severity.CRITICAL: "red", Severity.WARNING: "yellow", Severity.INFO: "cyan"}
WIDEST = 110
INDENT = "  "

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for programs.")

WIDTH = 80
GAP = "  "


class ExitStatus(IntEnum):
    """The same for every command, since prologs act on it."""

    NOTHING_WRONG = 0
    FINDING = 1
    BAD_INPUT = 2
    CANNOT_TELL = 3


# MERGED: Findings for people and as `--json`, and the exit status that goes with them.


class NodeFinding(Finding, frozen=True, kw_only=True):
    node: str


class NodeReport(Protocol):
    @property
    def node(self) -> str: ...

    @property
    def findings(self) -> Sequence[Finding]: ...


def findings_of(nodes: Sequence[NodeReport]) -> list[NodeFinding]:
    """The most severe first, and else in the order given."""
    found = (NodeFinding(**asdict(each), node=node.node) for node in nodes for each in node.findings)
    return sorted(found, key=lambda finding: list(Severity).index(finding.severity))


def printable(text: str) -> str:
    """Findings quote logs and drivers, which must not move the cursor. Line feeds stay."""
    return "".join(each for each in text.replace("\t", " ") if each.isprintable() or each == "\n")


def echo(text: str = "", *, colour: str | None = None, err: bool = False) -> None:
    """Print untrusted text, in whatever encoding the terminal has."""
    encoding = (sys.stderr if err else sys.stdout).encoding
    click.secho(printable(text).encode(encoding, "replace").decode(encoding), fg=colour, err=err)


def headline(finding: Finding) -> str:
    return f"{finding.severity.upper()} {finding.cause}" + (f" on {finding.device}" if finding.device else "")


def print_findings(findings: Sequence[Finding], meanings: Mapping[str, str] | None = None) -> None:
    """In the order given. Evidence and fixes are not wrapped, so that they can be searched and pasted."""
    width = min(shutil.get_terminal_size().columns, WIDEST)
    for finding in findings:
        echo(headline(finding), colour=COLOURS[finding.severity])
        meaning = (meanings or {}).get(finding.cause) or CATALOGUE[finding.cause].meaning
        echo(textwrap.fill(meaning, width, initial_indent=INDENT, subsequent_indent=INDENT))
        _labelled("Evidence: ", finding.evidence)
        _labelled("Fix:      ", finding.fix)
        echo()


def print_json(findings: Sequence[Finding], **more: object) -> None:
    """One object with `findings` in the order given, and whatever else the command has to say."""
    document = _cleaned(msgspec.to_builtins({"findings": findings, **more}))
    click.echo(msgspec.json.format(msgspec.json.encode(document)))


def exit_status(findings: Sequence[Finding], *, could_tell: bool = True) -> ExitStatus:
    if any(finding.severity is not Severity.INFO for finding in findings):
        return ExitStatus.FINDING
    return ExitStatus.NOTHING_WRONG if could_tell else ExitStatus.CANNOT_TELL


def _labelled(label: str, text: str) -> None:
    echo(INDENT + label + text.replace("\n", "\n" + INDENT + " " * len(label)))


def _cleaned(value: object) -> object:
    """JSON escapes control characters, but `jq -r` would bring them back."""
    match value:
        case str():
            return printable(value)
        case dict():
            return {key: _cleaned(each) for key, each in value.items()}
        case list() | tuple():
            return [_cleaned(each) for each in value]
    return value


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
