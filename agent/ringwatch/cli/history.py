"""`ringwatch history`: prints a node's past, or the cluster's repeat offenders and latest events."""

import heapq
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import click
import msgspec

from ringwatch.api.messages import (
    HISTORY_PATH,
    MAX_EVENTS,
    MEMBERS_PATH,
    EmptyRequest,
    HistoryReply,
    HistoryRequest,
    Members,
)
from ringwatch.cli.agent import TIMEOUT, PrivateReader, read_private, read_privately
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.members import Silent, ask_each, silent_lines
from ringwatch.cli.options import parsed, private_options
from ringwatch.cli.output import (
    COLOURS,
    ExitStatus,
    Line,
    json_option,
    print_error,
    print_json,
    print_lines,
    wrapped,
)
from ringwatch.config import values
from ringwatch.config.values import Address
from ringwatch.model.history import Event, EventKind
from ringwatch.model.text import counted, first_few
from ringwatch.views.history import Offender, described, repeat_offenders
from ringwatch.views.units import utc

EXAMPLES = """\b
Examples:
  ringwatch history --agent gpu07
  ringwatch history --since 2026-03-01 --json
  ringwatch history --cluster --since 30d
"""
EVENTS_IN_JSON, EVENTS_SHOWN = 200, 20  # of the cluster
MIN_EVENTS_PER_NODE = 5
NODES_SHOWN = 4


def _moment(raw: str) -> float:
    """Parse a time ago, or a date with an optional time. A date without an offset is in UTC."""
    try:
        moment = datetime.fromisoformat(raw.removesuffix(" UTC"))
    except ValueError:
        try:
            return time.time() - values.time_span(raw)
        except ValueError:
            raise ValueError(
                f"{raw!r} is not a time ago, such as 12h or 7d, or a date such as 2026-03-01"
            ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


@click.command(epilog=EXAMPLES)
@click.option(
    "--since", metavar="TIME", callback=parsed(_moment),
    help="A time ago, such as 7d, or a date and time in UTC.  [default: all that is kept]",
)  # fmt: skip
@click.option("--cluster", is_flag=True, help="Ask every member, and list the parts that failed repeatedly.")
@json_option
@private_options
def history(agent: AgentConnection, since: float | None, cluster: bool, as_json: bool) -> None:
    """Show a node's findings, Xids, boots, changed parts, silences, drains and soaks, oldest first.

    It takes any one of the tokens. Past faults give exit status 0, and a member that does not answer 3.
    """
    if cluster:
        replies, silent = read_privately(agent, lambda read: _ask_all(read, agent.address, since))
        _show_cluster(replies, silent, as_json=as_json)
    else:
        request, silent = HistoryRequest(since=since, limit=MAX_EVENTS), []
        replies = [read_private(agent, HISTORY_PATH, request, HistoryReply)]
        if as_json:
            print_json(**msgspec.structs.asdict(replies[0]))
        else:
            print_lines(node_history_lines(replies[0]))
    for reply in replies:
        if reply.unsaved:
            print_error(f"a restart would lose {reply.node}'s latest events: {reply.unsaved}")
    sys.exit(ExitStatus.CANNOT_TELL if silent else ExitStatus.NOTHING_WRONG)


def node_history_lines(reply: HistoryReply, *, kernel_lines: bool = False) -> list[Line]:
    """Lay out one node's events. `ringwatch bundle` saves them with their kernel lines."""
    left_out = f", after {reply.left_out:,} that are left out" if reply.left_out else ""
    lines = wrapped("", f"{reply.node}: {counted(len(reply.events), 'event')}{left_out}. Times are in UTC.")
    for event in reply.events:
        lines += _event(event)
        if kernel_lines:
            lines += [Line(f"    | {each}") for each in event.kernel_lines]
    return lines


def _event(event: Event, node: str = "") -> list[Line]:
    colour = COLOURS[event.severity] if event.severity and event.kind != EventKind.FINDING_ENDED else None
    text = f"{node}: {described(event)}" if node else described(event)
    return wrapped(f"{utc(event.time).removesuffix(' UTC')}  ", text, colour)


async def _ask_all(
    read: PrivateReader, agent: Address, since: float | None
) -> tuple[list[HistoryReply], list[Silent]]:
    listed = await read(agent, MEMBERS_PATH, EmptyRequest(), Members, TIMEOUT)
    # Each node counts its parts' faults over all of its events, however few of them it sends.
    limit = min(max(10 * EVENTS_IN_JSON // max(len(listed.members), 1), MIN_EVENTS_PER_NODE), EVENTS_IN_JSON)
    request = HistoryRequest(since=since, limit=limit, kernel_lines=False)
    return await ask_each(
        listed, agent, lambda member, timeout: read(member, HISTORY_PATH, request, HistoryReply, timeout)
    )


def _show_cluster(replies: Sequence[HistoryReply], silent: Sequence[Silent], *, as_json: bool) -> None:
    offenders = repeat_offenders(replies)
    events = ((reply.node, event) for reply in replies for event in reply.events)
    most = EVENTS_IN_JSON if as_json else EVENTS_SHOWN
    latest = heapq.nlargest(most, events, key=lambda each: (each[1].time, each[1].id))[::-1]
    if as_json:
        with_nodes = [{"node": node, **msgspec.to_builtins(event)} for node, event in latest]
        print_json(offenders=offenders, events=with_nodes, silent=silent)
        return
    title = f"{counted(len(replies) + len(silent), 'node')}, {counted(len(offenders), 'repeat offender')}"
    lines = [Line(title), *(line for each in offenders for line in _offender(each))]
    lines += [Line(""), Line("The latest events, in UTC:")] if latest else []
    print_lines(
        [*lines, *(line for node, event in latest for line in _event(event, node)), *silent_lines(silent)]
    )


def _offender(part: Offender) -> Iterable[Line]:
    yield Line("")
    yield from wrapped("", f"{part.serial}: {part.faults} faults, the last at {utc(part.last)}", "red")
    yield from wrapped("  Causes:    ", ", ".join(part.causes))
    yield from wrapped("  Failed in: ", f"{', then '.join(part.nodes)}, last as {part.device}")
    yield from wrapped("  Now in:    ", first_few(part.installed_in, NODES_SHOWN) or "no node that answered")
