"""`ringwatch status`."""

import sys
from pathlib import Path

import click

from ringwatch.cli import report
from ringwatch.cli.agent_options import reader_options
from ringwatch.config.values import Address

EXAMPLES = """\b
Examples:
  ringwatch status
  ringwatch status --agent gpu07 --json
  ringwatch status --cluster
"""


@click.command(epilog=EXAMPLES)
@click.option("--cluster", is_flag=True, help="Ask every member, and show the worst first.")
@report.json_option
@reader_options
def status(agent: Address, token_file: Path | None, cluster: bool, as_json: bool) -> None:
    """Show a node's findings, GPUs, ports and latest rings.

    It starts no probe. Exit status 1 is a finding, and 3 is something that the agent cannot see.
    """
    from ringwatch.cli.status.cluster import show_cluster  # noqa: PLC0415
    from ringwatch.cli.status.node import show_node  # noqa: PLC0415

    sys.exit((show_cluster if cluster else show_node)(agent, token_file, as_json=as_json))
