"""Findings for people and as `--json`, and the exit status that goes with them."""

import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Protocol

import click
import msgspec
from msgspec.structs import asdict

from ringwatch.cli.exit_status import ExitStatus
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.findings import Finding, Severity

COLOURS = {Severity.CRITICAL: "red", Severity.WARNING: "yellow", Severity.INFO: "cyan"}
WIDEST = 110
INDENT = "  "

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for programs.")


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
