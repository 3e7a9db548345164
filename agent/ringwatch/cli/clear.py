"""`ringwatch clear`: makes the agent forget a finding."""

import sys

import click

from ringwatch.api.messages import CLEAR_PATH, ClearReply, ClearRequest
from ringwatch.cli.agent import call_agent
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.options import agent_options, parsed
from ringwatch.cli.output import ExitStatus, print_lines, wrapped
from ringwatch.config import values
from ringwatch.model.catalogue import CATALOGUE

EXAMPLES = """\b
Examples:
  ringwatch clear xid_fatal            # after resetting the GPU
  ringwatch clear ib_port_down mlx5_3  # after unplugging it for good
  ringwatch clear link_flaky mlx5_3    # after changing its cable
"""


@click.command(epilog=EXAMPLES)
@click.argument("cause", callback=parsed(values.cause))
@click.argument("device", required=False)
@agent_options
def clear(agent: AgentConnection, cause: str, device: str | None) -> None:
    """Make the agent forget a finding, and the history that led to it. It takes the peers' token."""
    request = ClearRequest(cause, device)
    reply = call_agent(agent, CLEAR_PATH, request, ClearReply, probe_token=False)
    for finding in reply.cleared:
        print_lines(wrapped("", f"cleared {cause}: {finding.evidence}"))
    for finding in reply.remaining:
        print_lines(wrapped("", f"{cause} still holds: {finding.evidence}"))
        print_lines(wrapped("  Clears: ", CATALOGUE[cause].clears))
    if not reply.cleared and not reply.remaining:
        place = f" on {device}" if device else ""
        others = f"; it has one on {', '.join(reply.elsewhere)}" if reply.elsewhere else ""
        print_lines(wrapped("", f"the agent has no finding {cause}{place}{others}"))
    sys.exit(ExitStatus.FINDING if reply.remaining else ExitStatus.NOTHING_WRONG)
