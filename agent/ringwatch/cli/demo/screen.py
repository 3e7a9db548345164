"""What the demo prints: its narration, and below it a table of the agents, which `Watch` keeps current."""

import contextlib
import math
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from ringwatch.cli.demo.agents import DemoAgent
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.snapshot import State
from ringwatch.views.rows import lane_rows
from ringwatch.views.units import ABSENT

STATE_STYLES: dict[str, str] = {State.OK: "green", State.SUSPECT: "yellow", State.FAULTY: "bold red"}
WIDTH = 80
STYLES = {Severity.CRITICAL: "bold red", Severity.WARNING: "yellow", Severity.INFO: ""}


class Row(NamedTuple):
    node: str
    state: str
    partners: str = ABSENT
    bandwidth: str = ABSENT
    latency: str = ABSENT
    passed: str = ABSENT
    failed: str = ABSENT
    fault: str = ABSENT


def row(agent: DemoAgent) -> Row:
    if not agent.status or not agent.lane:
        return Row(agent.node.name, State.UNKNOWN if agent.status else "silent")
    lane = lane_rows(agent.status)[0]
    return Row(
        node=agent.status.node,
        state=lane.status.text,
        partners=" ".join(lane.partners) or ABSENT,
        bandwidth=lane.bandwidth,
        latency=lane.latency,
        passed=str(lane.passed),
        failed=str(lane.failed),
        fault=", ".join(lane.faults) or ABSENT,
    )


def table(rows: Sequence[Row]) -> Table:
    # The widths keep the columns from jumping as the values change.
    drawn = Table(
        Column("node", width=5),
        Column("state", width=7),
        Column("partners", width=11),
        Column("bandwidth", width=10, justify="right"),
        Column("latency", width=8, justify="right"),
        Column("passed", width=6, justify="right"),
        Column("failed", width=6, justify="right"),
        Column("fault", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for node, state, *measured, fault in rows:
        style = STATE_STYLES.get(state, "dim")
        drawn.add_row(Text(node), Text(state, style), *map(Text, measured), Text(fault, style))
    return drawn


class Screen:
    """The output for a pipe or a file, which gets a new table only when the cluster's health changes."""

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
        """Print the table if it differs from the last one printed, even if only in its counts."""
        if self._latest != self._printed:
            self._printed = self._latest
            self._print(Group("", table(self._latest), ""))

    def _print(self, content: RenderableType) -> None:
        # Rich pads its cells with spaces, and exits with status 1 when the reader has gone.
        for line in self._console.render_lines(content, pad=False):
            print("".join(part.text for part in line).rstrip(), flush=True)  # noqa: T201


class LiveScreen(Screen):
    """The output for a terminal, on which the table is redrawn in place."""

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
    """Return whether all pass, and who has which fault. The rest of a row changes with every ring."""
    all_ok = {row.state for row in rows} == {State.OK}
    return all_ok, {(row.node, row.fault) for row in rows if row.fault != ABSENT}


POLL_INTERVAL = 0.2


class Finished(Exception):  # noqa: N818 - it is no error
    """The time is up, or the user has stopped the demo."""


class AgentError(Exception):
    def __init__(self, agent: DemoAgent, problem: str) -> None:
        super().__init__(f"the agent on {agent.node.name} {problem}. Its log:\n{agent.log.rstrip()}")


class Watch:
    """Polls the agents and updates the screen while the demo waits for something."""

    def __init__(self, agents: Sequence[DemoAgent], screen: Screen, interrupted: Callable[[], bool]) -> None:
        self.agents = agents
        self.started = time.monotonic()
        self.deadline = math.inf
        self._screen = screen
        self._interrupted = interrupted
        self._reported: dict[str, set[str]] = {}  # by node, the causes that hold

    def until(self, condition: Callable[[], bool], timeout: float) -> float | None:
        """Poll until the condition holds. Return the seconds that it took, or None after the timeout."""
        began = time.monotonic()
        while time.monotonic() - began < timeout:
            time.sleep(POLL_INTERVAL)
            if self._interrupted() or time.monotonic() > self.deadline:
                raise Finished
            self._refresh()
            if condition():
                return time.monotonic() - began
        return None

    def wait(self, seconds: float) -> None:
        self.until(lambda: False, seconds)

    def all_pass(self) -> bool:
        return all(agent.passes for agent in self.agents)

    def _refresh(self) -> None:
        for agent in self.agents:
            if (code := agent.process.poll()) is not None:
                ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                raise AgentError(agent, ending)
            agent.refresh()
        self._screen.show([row(agent) for agent in self.agents])
        for agent in self.agents:
            self._report_findings(agent)

    def _report_findings(self, agent: DemoAgent) -> None:
        """Print new and cleared findings, of any agent, so that a wrongly blamed node would show too."""
        if agent.status is None:
            return
        node, findings = agent.status.node, agent.status.findings
        before = self._reported.get(node, set())
        self._reported[node] = {finding.cause for finding in findings}
        for finding in findings:
            if finding.cause not in before:
                self._screen.report(node, finding)
        for cause in sorted(before - self._reported[node]):
            self._screen.say(f"{node} no longer reports {cause}", "green")
