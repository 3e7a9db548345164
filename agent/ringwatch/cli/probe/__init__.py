"""`ringwatch probe`."""

import sys

import click

from ringwatch.cli.exit_status import ExitStatus


@click.command(epilog="\b\nExamples:\n  ringwatch probe\n")
def probe() -> None:
    """Run rings now, and say whether every rail of the nodes works."""
    click.echo("ringwatch: the agent cannot probe on request yet", err=True)
    sys.exit(ExitStatus.CANNOT_TELL)
