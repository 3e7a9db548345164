"""What the demo prints: its story, and below it the table, which on a terminal is redrawn in place."""

import contextlib
import textwrap
from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from ringwatch.cli.demo.table import Row, table
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.snapshot import State
from ringwatch.web.overview.units import ABSENT

WIDTH = 80
STYLES = {Severity.CRITICAL: "bold red", Severity.WARNING: "yellow", Severity.INFO: ""}


class Screen:
    """For a pipe or a file, which gets a table only when the cluster's health changes."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._latest: Sequence[Row] = ()
        self._printed: Sequence[Row] = ()

    def say(self, text: str, style: str = "", *, label: str = "") -> None:
        width = min(self._console.width, WIDTH)
        lines = textwrap.fill(text, width, initial_indent=label, subsequent_indent=" " * len(label))
        self._print(Text(lines, style))

    def report(self, node: str, finding: Finding) -> None:
        self.say(f"{node} reports {finding.cause} ({finding.severity})", STYLES[finding.severity])
        self.say(finding.evidence, label="  evidence: ")
        self.say(finding.fix, label="  fix:      ")

    def show(self, rows: Sequence[Row]) -> None:
        self._latest = rows
        if _health(rows) != _health(self._printed):
            self.flush()

    def flush(self) -> None:
        """Print the latest counts too."""
        if self._latest != self._printed:
            self._printed = self._latest
            self._print(Group("", table(self._latest), ""))

    def _print(self, content: RenderableType) -> None:
        # Rich pads its cells with spaces, and exits with status 1 when the reader has gone.
        for line in self._console.render_lines(content, pad=False):
            print("".join(part.text for part in line).rstrip(), flush=True)  # noqa: T201


class LiveScreen(Screen):
    def __init__(self, live: Live) -> None:
        super().__init__(live.console)
        self._live = live

    def show(self, rows: Sequence[Row]) -> None:
        self._live.update(Group("", table(rows)), refresh=True)

    def _print(self, content: RenderableType) -> None:
        self._console.print(content)


@contextlib.contextmanager
def opened() -> Iterator[Screen]:
    console = Console()
    if console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            yield LiveScreen(live)
    else:
        screen = Screen(Console(width=WIDTH))
        yield screen
        screen.flush()


def _health(rows: Sequence[Row]) -> tuple[bool, set[tuple[str, str]]]:
    """Whether all is well, and who has which fault. Counts and suspicions change with every ring."""
    all_ok = {row.state for row in rows} == {State.OK}
    return all_ok, {(row.node, row.fault) for row in rows if row.fault != ABSENT}
