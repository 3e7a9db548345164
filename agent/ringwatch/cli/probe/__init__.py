"""`ringwatch probe`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ringwatch.cli.agent_calls import talk_to_agent
from ringwatch.cli.agent_options import agent_options, parsed
from ringwatch.cli.probe import host_lists
from ringwatch.cli.probe.progress import ProgressLine
from ringwatch.cli.report import json_option, printable
from ringwatch.config import values
from ringwatch.config.settings import SettingsError
from ringwatch.config.values import Address
from ringwatch.model.backends import BACKENDS
from ringwatch.model.preflight import DEFAULT_TIMEOUT, LONGEST_SOAK, LONGEST_TIMEOUT, Order
from ringwatch.web.probe_messages import ProbeReply

if TYPE_CHECKING:
    from ringwatch.web.client import AgentClient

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
    from ringwatch.cli.probe import results  # noqa: PLC0415

    order = Order(**{name: value for name, value in options.items() if value is not None})
    reply = talk_to_agent(token_file, lambda client: _follow(client, agent, order))
    if reply.nodes is None:
        raise SettingsError(printable(reply.refusal))
    if as_json:
        results.print_as_json(reply.nodes)
    else:
        results.print_for_people(reply.nodes, soak=bool(order.soak_seconds))
    sys.exit(results.status_of(reply.nodes))


async def _follow(client: "AgentClient", agent: Address, order: Order) -> ProbeReply:
    from ringwatch.cli.probe.conversation import converse  # noqa: PLC0415

    line = ProgressLine(order.soak_seconds)
    try:
        return await converse(client, agent, order, line.show)
    finally:
        line.erase()
