"""What every command prints: wrapped text, findings for people and as JSON, and the exit status.

Text from logs, drivers and peers goes through `printable`, so it cannot control the terminal.
"""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import click
import msgspec
from msgspec.structs import asdict

from ringwatch.model.findings import COMMAND_INDENT, Finding, Level, Severity

WIDTH = 80
MAX_TERMINAL_WIDTH = 110
GAP = "  "
COLOURS = {Severity.CRITICAL: "red", Severity.WARNING: "yellow", Severity.INFO: "cyan"}
LEVEL_COLOURS = {Level.CRITICAL: "red", Level.WARNING: "yellow", Level.UNKNOWN: "cyan"}

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for programs.")


class ExitStatus(IntEnum):
    """What a command exits with. It is the same for every command, since prologs act on it."""

    NOTHING_WRONG = 0
    FINDING = 1
    BAD_INPUT = 2
    CANNOT_TELL = 3


def exit_status(findings: Sequence[Finding], *, could_tell: bool = True) -> ExitStatus:
    if any(finding.severity is not Severity.INFO for finding in findings):
        return ExitStatus.FINDING
    return ExitStatus.NOTHING_WRONG if could_tell else ExitStatus.CANNOT_TELL


def printable(text: str) -> str:
    """Drop control characters except line feeds, so that quoted text cannot move the cursor."""
    return "".join(each for each in text.replace("\t", " ") if each.isprintable() or each == "\n")


def echo(text: str = "", *, colour: str | None = None, err: bool = False) -> None:
    """Print untrusted text, in whatever encoding the terminal has."""
    encoding = (sys.stderr if err else sys.stdout).encoding
    click.secho(printable(text).encode(encoding, "replace").decode(encoding), fg=colour, err=err)


def print_error(text: str) -> None:
    echo(f"ringwatch: {text}", err=True)


class Line(NamedTuple):
    text: str
    colour: str | None = None


def print_lines(lines: Iterable[Line]) -> None:
    for text, colour in lines:
        echo(text, colour=colour)


def wrapped(label: str, text: str, colour: str | None = None) -> list[Line]:
    """Wrap text after a label. A long path is indented less instead of being cut, so it can be copied."""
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
    """Cut a word that fits on no line, unless it is a path."""
    return textwrap.wrap(part, room) if len(GAP + part) > WIDTH and "/" not in part else [part]


def headline(finding: Finding) -> str:
    return f"{finding.severity.upper()} {finding.cause}" + (f" on {finding.device}" if finding.device else "")


def finding_lines(finding: Finding) -> list[Line]:
    """Lay out a finding in 80 columns. A command in its fix stays on one line, to be pasted."""
    advice, *rest = finding.fix.split("\n")
    lines = [*_heading(finding), *wrapped("  ", finding.evidence), *wrapped("  Fix: ", advice)]
    for each in rest:
        lines += [Line(f"  {each}")] if each.startswith(COMMAND_INDENT) else wrapped("       ", each)
    return lines


def explained_finding_lines(finding: Finding, meaning: str) -> list[Line]:
    """Lay out a finding with its meaning. Evidence and fix stay unwrapped, to be searched for and pasted."""
    lines = [*_heading(finding), Line(fill_terminal(meaning, GAP))]
    for label, text in (("  Evidence: ", finding.evidence), ("  Fix:      ", finding.fix)):
        lines.append(Line(label + text.replace("\n", "\n" + " " * len(label))))
    return lines


def fix_lines(findings: Iterable[Finding]) -> list[Line]:
    """Give the fix for each cause once, however many nodes have it."""
    fixes = dict.fromkeys((finding.cause, finding.fix) for finding in findings)
    return [
        line for cause, fix in fixes for line in (Line(""), Line(f"To fix {cause}:"), *wrapped("  ", fix))
    ]


def _heading(finding: Finding) -> list[Line]:
    return wrapped("", headline(finding), COLOURS[finding.severity])


def fill_terminal(text: str, indent: str = "") -> str:
    """Wrap a paragraph to the terminal's width."""
    width = min(shutil.get_terminal_size().columns, MAX_TERMINAL_WIDTH)
    return textwrap.fill(
        text,
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


class NodeFinding(Finding, frozen=True, kw_only=True):
    node: str


class _HasFindings(Protocol):
    @property
    def node(self) -> str: ...

    @property
    def findings(self) -> Sequence[Finding]: ...


def findings_of(nodes: Sequence[_HasFindings]) -> list[NodeFinding]:
    """List the nodes' findings, the most severe first, and otherwise in the order given."""
    found = (NodeFinding(**asdict(each), node=node.node) for node in nodes for each in node.findings)
    return sorted(found, key=lambda finding: list(Severity).index(finding.severity))


def print_json(**fields: object) -> None:
    """Print one JSON object with these keys, in the order given."""
    document = _cleaned(msgspec.to_builtins(fields))
    click.echo(msgspec.json.format(msgspec.json.encode(document)))


def _cleaned(value: object) -> object:
    """Make every string printable. JSON escapes control characters, but `jq -r` would restore them."""
    match value:
        case str():
            return printable(value)
        case dict():
            return {key: _cleaned(each) for key, each in value.items()}
        case list() | tuple():
            return [_cleaned(each) for each in value]
    return value
