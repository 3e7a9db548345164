"""`ringwatch hold` and `ringwatch release`: keep the agent off the devices, and let it back."""

import re
import sys

import click

from ringwatch.api.messages import (
    HOLD_NAME,
    HOLD_PATH,
    MAX_HOLD_SECONDS,
    RELEASE_PATH,
    HoldReply,
    HoldRequest,
    ReleaseRequest,
)
from ringwatch.cli.agent import call_agent
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.options import agent_options, parsed, period_up_to
from ringwatch.cli.output import ExitStatus, print_error
from ringwatch.views.units import utc

EXAMPLES = """\b
Examples:
  ringwatch hold --for 30m && upgrade-the-driver; ringwatch release
  ringwatch hold --name job-$SLURM_JOB_ID --for 48h --keep-readings
"""
RELEASE_EXAMPLES = """\b
Examples:
  ringwatch release
  ringwatch release --name job-$SLURM_JOB_ID
"""


def _name(raw: str) -> str:
    if not re.fullmatch(HOLD_NAME, raw):
        raise ValueError("a name has up to 64 letters, digits and _.:@-")
    return raw


name_option = click.option(
    "--name",
    default="default",
    show_default=True,
    callback=parsed(_name),
    help="Each name is a hold of its own, and is released separately.",
)


@click.command(epilog=EXAMPLES)
@click.option(
    "--for", "seconds", metavar="TIME", default="1h", show_default=True,
    callback=period_up_to(MAX_HOLD_SECONDS, f"a hold lasts {MAX_HOLD_SECONDS // 3600}h at most"),
    help="When the hold expires if nobody releases it.",
)  # fmt: skip
@click.option("--keep-readings", is_flag=True, help="Stop the probes only, and go on reading the GPUs.")
@name_option
@agent_options
def hold(agent: AgentConnection, name: str, seconds: float, keep_readings: bool) -> None:
    """Keep the agent off the GPUs and network cards. Returns once it has closed every handle."""
    request = HoldRequest(name=name, seconds=seconds, keep_readings=keep_readings)
    reply = call_agent(agent, HOLD_PATH, request, HoldReply)
    _print_holds(reply)
    for worker in reply.stuck:
        print_error(f"{worker} cannot be killed, and still has its device open")
    if reply.unsaved:
        print_error(f"a restart of the agent would end the hold: {reply.unsaved}")
    sys.exit(ExitStatus.FINDING if reply.stuck or reply.unsaved else ExitStatus.NOTHING_WRONG)


@click.command(epilog=RELEASE_EXAMPLES)
@name_option
@agent_options
def release(agent: AgentConnection, name: str) -> None:
    """Lift a hold. It is no error if the hold has expired."""
    reply = call_agent(agent, RELEASE_PATH, ReleaseRequest(name), HoldReply)
    _print_holds(reply)
    if reply.unsaved:
        print_error(f"a restart of the agent would bring a saved hold back: {reply.unsaved}")


def _print_holds(reply: HoldReply) -> None:
    for name, each in reply.holds.items():
        what = "probes" if each.keep_readings else "probes and GPU readings"
        click.echo(f"{name} holds {what} until {utc(each.until)}")
    if not reply.holds:
        click.echo("nothing is held")
