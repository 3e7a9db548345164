"""`ringwatch silence`: stops the alerts of a node that is under repair."""

import sys

import click

from ringwatch.api.messages import (
    MAX_SILENCE_SECONDS,
    SILENCE_PATH,
    SilenceReply,
    SilenceRequest,
    checked_reason,
)
from ringwatch.cli.agent import call_agent
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.options import agent_options, parsed, period_up_to
from ringwatch.cli.output import ExitStatus, echo, json_option, print_error, print_json
from ringwatch.views.units import utc

EXAMPLES = """\b
Examples:
  ringwatch silence --agent gpu07 --for 3d --reason 'ticket 4711: waits for a GPU'
  ringwatch silence --agent gpu07 --end
"""


@click.command(epilog=EXAMPLES)
@click.option(
    "--for", "seconds", metavar="TIME", help="How long, such as 4h or 3d.",
    callback=period_up_to(MAX_SILENCE_SECONDS, f"a silence lasts {MAX_SILENCE_SECONDS // 86400}d at most"),
)  # fmt: skip
@click.option(
    "--reason", metavar="TEXT", callback=parsed(checked_reason),
    help="Why. Whoever can read the metrics or the page sees it.",
)  # fmt: skip
@click.option("--end", is_flag=True, help="End the silence now.")
@json_option
@agent_options
def silence(
    agent: AgentConnection, seconds: float | None, reason: str | None, end: bool, as_json: bool
) -> None:
    """Stop a node's alerts for a time, also while it is powered off.

    Its findings stay. It is not offered by `nodes --fit`, and not resumed. It takes the peers' token.
    """
    given = [each is not None for each in (seconds, reason)]
    if any(given) if end else not all(given):
        raise click.UsageError("give either --for and --reason, or --end")
    request = SilenceRequest(seconds=seconds, reason=reason or "")
    reply = call_agent(agent, SILENCE_PATH, request, SilenceReply, probe_token=False)
    if as_json:
        print_json(node=reply.node, silence=reply.silence, unsaved=reply.unsaved)
    elif reply.silence:
        echo(f"{reply.node} is silenced until {utc(reply.silence.until)}: {reply.silence.reason}")
    else:
        echo(f"{reply.node} is not silenced")
    if reply.unsaved:
        print_error(f"a restart of the agent would undo this: {reply.unsaved}")
    sys.exit(ExitStatus.FINDING if reply.unsaved else ExitStatus.NOTHING_WRONG)
