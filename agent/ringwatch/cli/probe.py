"""`ringwatch probe`."""

import asyncio
import contextlib
import math
import os
import signal
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from ringwatch.api.client import AgentClient, UnreachableError
from ringwatch.api.messages import CANCEL_PATH, POLL_PATH, PROBES_PATH, ProbeId, ProbeReply
from ringwatch.cli import host_lists
from ringwatch.cli.agent import TIMEOUT, agent_options, parsed, talk_to_agent
from ringwatch.cli.output import (
    WIDTH,
    ExitStatus,
    Line,
    NodeFinding,
    exit_status,
    finding_lines,
    findings_of,
    json_option,
    print_json,
    print_lines,
    printable,
    wrapped,
)
from ringwatch.config import values
from ringwatch.config.settings import SettingsError
from ringwatch.config.values import Address
from ringwatch.model.backends import BACKENDS
from ringwatch.model.findings import Severity
from ringwatch.model.protocol import (
    DEFAULT_TIMEOUT,
    LONGEST_SOAK,
    LONGEST_TIMEOUT,
    Grade,
    LaneResult,
    NodeResult,
    PeerError,
    ProbeRequest,
    Progress,
)
from ringwatch.model.rings import Member
from ringwatch.model.text import natural_key
from ringwatch.views.units import gigabits

if TYPE_CHECKING:
    from ringwatch.api.client import AgentClient

EXAMPLES = """\b
Examples:
  ringwatch probe                                # every node
  ringwatch probe --nodes 'gpu[01-16]'           # before a long job
  ringwatch probe --nodes gpu07 --backend rdma   # with any partners
  ringwatch probe --nodes gpu07 --soak 10m       # after a repair

\b
Exit status: 0 all passed, 1 a named node has a fault of its own,
2 bad input, 3 something was not probed, or failed for no known node.
"""

CANCEL_TIMEOUT = 2
ADDRESSES_TRIED = 4
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

PLAIN_PAUSE = 2  # between lines that differ
PLAIN_REMINDER = 60
ERASE_LINE = "\r\x1b[K"

NOT_SINGLED_OUT = "This does not show that the node is at fault:"
AFTERWORDS = {
    Grade.FAULTY: "Its finding is turned off.",
    Grade.FAILED: "The checks that followed did not show that this node is the cause.",
    Grade.PASSED: "It then passed with other nodes.",
}

WIDEST_NAME = 24
NARROWEST_CELL = 7  # with its gap; eight fit beside the widest name
MARKS = {Grade.FAULTY: "FAULT", Grade.FAILED: "failed", Grade.NOT_PROBED: "?"}
COLOURS = {Grade.FAULTY: "red", Grade.FAILED: "yellow", Grade.NOT_PROBED: "yellow", Grade.PASSED: "green"}
NO_SUCH_RAIL = "-"


def _backends(raw: str) -> tuple[str, ...]:
    if not (names := values.choices("auto", *BACKENDS)(raw)):
        raise ValueError("the list is empty")
    return () if "auto" in names else names


def _time_up_to(most: int) -> Callable[[str], float]:
    def parse(raw: str) -> float:
        if (seconds := values.period(raw)) > most:
            raise ValueError(f"the most is {most // 3600}h")
        return seconds

    return parse


@click.command(epilog=EXAMPLES)
@click.option(
    "--nodes", metavar="LIST", callback=parsed(host_lists.expand),
    help="Names, or a Slurm host list. Without it: every node, or in a soak the agent's own.",
)  # fmt: skip
@click.option(
    "--backend", "backends", metavar="LIST", callback=parsed(_backends),
    help=f"Of {', '.join(BACKENDS)}. Without it: those that each node runs.",
)  # fmt: skip
@click.option(
    "--soak", "soak_seconds", metavar="TIME", callback=parsed(_time_up_to(LONGEST_SOAK)),
    help="Ring for so long. With no failed hop and no new link error, clear the latched link findings.",
)  # fmt: skip
@click.option(
    "--job", metavar="ID", envvar="SLURM_JOB_ID", show_envvar=True, callback=parsed(values.text),
    help="The caller's own Slurm job, or pod as NAMESPACE/NAME. Its allocation is no obstacle.",
)  # fmt: skip
@click.option(
    "--timeout", "timeout_seconds", metavar="TIME", default=f"{DEFAULT_TIMEOUT // 60}m", show_default=True,
    callback=parsed(_time_up_to(LONGEST_TIMEOUT)), help="Then report what is known. A soak's time is added.",
)  # fmt: skip
@json_option
@agent_options
def probe(agent: Address, token_file: Path | None, *, as_json: bool, **options: Any) -> None:
    """Run rings now on every rail, and say which nodes are fit for a job."""

    order = ProbeRequest(**{name: value for name, value in options.items() if value is not None})
    reply = talk_to_agent(token_file, lambda client: _follow(client, agent, order))
    if reply.nodes is None:
        raise SettingsError(printable(reply.refusal))
    if as_json:
        print_as_json(reply.nodes)
    else:
        print_for_people(reply.nodes, soak=bool(order.soak_seconds))
    sys.exit(status_of(reply.nodes))


async def _follow(client: "AgentClient", agent: Address, order: ProbeRequest) -> ProbeReply:

    line = ProgressLine(order.soak_seconds)
    try:
        return await converse(client, agent, order, line.show)
    finally:
        line.erase()


# MERGED: Starts a probe on the agent, asks after it until it is done, and calls it off on the way out.


async def converse(
    client: AgentClient, agent: Address, order: ProbeRequest, show: Callable[[Progress], None]
) -> ProbeReply:
    loop = asyncio.get_running_loop()
    talk = asyncio.create_task(_talk(client, agent, order, show))
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, talk.cancel)
    await asyncio.wait([talk])
    if talk.cancelled():
        raise PeerError("interrupted; the probe is called off")
    return talk.result()


async def _talk(
    client: AgentClient, agent: Address, order: ProbeRequest, show: Callable[[Progress], None]
) -> ProbeReply:
    chosen, reply = await _begin(client, agent, order)
    probe = ProbeId(reply.id)
    try:
        while reply.nodes is None and not reply.refusal:
            reply = await client.post(chosen, POLL_PATH, probe, ProbeReply, TIMEOUT)
            show(reply.progress)
    except asyncio.CancelledError:
        with contextlib.suppress(PeerError):  # its lease ends it a little later
            await client.post(chosen, CANCEL_PATH, probe, type(None), CANCEL_TIMEOUT)
        raise
    return reply


async def _begin(client: AgentClient, agent: Address, order: ProbeRequest) -> tuple[Member, ProbeReply]:
    """A name may stand for every agent, as a headless Service's does, and only one will know the probe."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(agent.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UnreachableError(f"cannot look up the agent at {agent}: {error.args[-1]}") from None
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))[:ADDRESSES_TRIED]
    *others, last = (Member(str(agent), address, agent.port) for address in addresses)
    for member in others:
        with contextlib.suppress(UnreachableError):
            return member, await client.post(member, PROBES_PATH, order, ProbeReply, TIMEOUT)
    return last, await client.post(last, PROBES_PATH, order, ProbeReply, TIMEOUT)


# MERGED: Progress on standard error: one line that is rewritten on a terminal, and a few plain ones in a log.


class ProgressLine:
    def __init__(self, soak_seconds: float) -> None:
        self._soak_seconds = soak_seconds
        self._on_terminal = sys.stderr.isatty()
        self._start = time.monotonic()
        self._shown, self._shown_at = Progress(), -math.inf

    def show(self, progress: Progress) -> None:
        if not progress.nodes:
            return
        elapsed = time.monotonic() - self._start
        verb = f"Soaking for {_clock(self._soak_seconds)}" if self._soak_seconds else "Probing"
        text = f"{verb}: {progress.done} of {progress.nodes} done after {_clock(elapsed)}"
        if self._on_terminal:
            _write(ERASE_LINE + text)
        elif elapsed - self._shown_at >= (PLAIN_REMINDER if progress == self._shown else PLAIN_PAUSE):
            self._shown, self._shown_at = progress, elapsed
            _write(text + "\n")

    def erase(self) -> None:
        if self._on_terminal:
            _write(ERASE_LINE)


def _clock(seconds: float) -> str:
    return f"{seconds // 60:.0f}:{int(seconds % 60):02}"


def _write(text: str) -> None:
    try:
        click.echo(text, err=True, nl=False)
    except OSError:  # a log that has gone must not end the probe, nor fail Python's last flush
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


# MERGED: What a probe came to: for people, for programs, and as an exit status.


def status_of(nodes: Sequence[NodeResult]) -> ExitStatus:
    return exit_status(findings_of(nodes), could_tell=bool(nodes) and all(node.has_passed for node in nodes))


def print_as_json(nodes: Sequence[NodeResult]) -> None:
    print_json(findings_of(nodes), nodes=nodes)


def print_for_people(nodes: Sequence[NodeResult], *, soak: bool) -> None:
    """What went wrong comes after the tables, where a terminal leaves it in sight."""
    backends = sorted({lane.backend for node in nodes for lane in node.lanes})
    lines = [line for backend in backends for line in table(backend, nodes)]
    lines += _section("Cleared", _cleared(nodes))
    lines += _section("Not probed", _not_probed(nodes))
    lines += _section("Failed hops", _unexplained(nodes))
    for finding in findings_of(nodes):
        lines += _finding(finding)
    print_lines(lines + wrapped("", _summary(nodes, soak=soak)))


def _finding(finding: NodeFinding) -> list[Line]:
    place = f"{finding.node} {finding.device}".rstrip()
    caveat = NOT_SINGLED_OUT if finding.severity is Severity.INFO else ""
    shown = replace(finding, device=place, evidence=f"{caveat} {finding.evidence}".lstrip())
    return [*finding_lines(shown), Line("")]


def _cleared(nodes: Sequence[NodeResult]) -> list[str]:
    return [f"{node.node}: {each.cause} on {each.device}" for node in nodes for each in node.cleared]


def _not_probed(nodes: Sequence[NodeResult]) -> list[str]:
    """A job on a node keeps all of its rails from being probed, which takes only one entry."""
    entries = []
    for node in nodes:
        entries += [f"{node.node}: {each.detail or each.reason}" for each in node.obstacles]
        rails = defaultdict(list)
        for lane in node.lanes:
            if lane.obstacle:
                rails[lane.backend, lane.obstacle].append(lane.rail)
        for (backend, obstacle), names in rails.items():
            why = ": ".join(filter(None, [obstacle.reason, obstacle.detail]))
            entries.append(f"{node.node}, {backend} on {', '.join(names)}: {why}")
    return entries


def _unexplained(nodes: Sequence[NodeResult]) -> list[str]:
    """A lane that passed is listed too, unless a named node's trouble on that rail accounts for its hop."""
    troubled = {
        (lane.backend, lane.rail)
        for node in nodes
        for lane in node.lanes
        if lane.grade in (Grade.FAULTY, Grade.FAILED)
    }

    def is_explained(node: NodeResult, lane: LaneResult) -> bool:
        if lane.grade is Grade.PASSED:
            return (lane.backend, lane.rail) in troubled
        return any(finding.device == lane.device for finding in node.findings)

    return [
        f"{node.node}, {lane.backend} on {lane.rail}: {lane.failed_hop}. {AFTERWORDS.get(lane.grade, '')}"
        for node in nodes
        for lane in node.lanes
        if lane.failed_hop and not is_explained(node, lane)
    ]


def _summary(nodes: Sequence[NodeResult], *, soak: bool) -> str:
    statuses = [status_of([node]) for node in nodes]
    passed, faulty = statuses.count(ExitStatus.NOTHING_WRONG), statuses.count(ExitStatus.FINDING)
    noun = "node" if len(nodes) == 1 else "nodes"
    parts = [f"{passed} of {len(nodes)} {noun} passed" + (" the soak" if soak else "")]
    parts += [f"{faulty} faulty"] if faulty else []
    parts += [f"{unsure} unknown"] if (unsure := len(nodes) - passed - faulty) else []
    return ", ".join(parts) + "."


def _section(title: str, entries: Sequence[str]) -> list[Line]:
    lines = [line for entry in entries for line in wrapped("  - ", entry)]
    return [Line(title), *lines, Line("")] if lines else []


# MERGED: The node-by-rail table of one backend.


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
