"""The `ringwatch` command: loads a subcommand, and turns errors into exit statuses."""

import contextlib
import errno
import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn, cast

import click

from ringwatch import __version__
from ringwatch.cli.output import ExitStatus
from ringwatch.config.settings import SettingsError

EXAMPLES = """\b
Examples:
  ringwatch demo                       # needs no GPU and no root
  ringwatch status --cluster           # what is wrong, and where
  ringwatch ui                         # the same in a browser
  ringwatch probe --nodes 'gpu[01-16]' # before a long job
  ringwatch jobs                       # when one seems to hang
  ringwatch diagnose log/              # after a failed one

Exit status: 0 nothing wrong, 1 a finding, 2 bad usage or input, 3 could not tell.
"""
OUTPUT_ERRORS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT)
# Each command, with its line in `ringwatch --help`. Its module and its function have the same name.
COMMANDS = {
    "accept": "Test idle nodes under full load, and write a report.",
    "bundle": "Save a node's state as one archive, for a vendor.",
    "clear": "Make the agent forget a finding.",
    "demo": "Watch four agents on this machine find a cut link.",
    "diagnose": "Name the cause of a failed job from its logs.",
    "doctor": "Check this node or container for what would fail a job.",
    "fabric": "Show the leaves, their ports and uplinks, worst first.",
    "history": "Show a node's past, or the parts that keep failing.",
    "hold": "Keep the agent off the GPUs and network cards.",
    "jobs": "Show a node's jobs, and whom a stalled one waits for.",
    "nodes": "Print the fit or the unfit nodes as a Slurm host list.",
    "probe": "Run rings now, and say which nodes are fit for a job.",
    "release": "Lift a hold.",
    "remove-conditions": "Remove ringwatch's conditions from Kubernetes Nodes.",
    "run": "Run the agent.",
    "silence": "Stop the alerts of a node that is under repair.",
    "status": "Show a node's findings, GPUs, ports and latest rings.",
    "ui": "Serve one page about the whole cluster.",
}


class Commands(click.Group):
    """Imports a command's module only when it runs, so that the agent loads no other command's libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        module = importlib.import_module(f"{__name__}.{'hold' if name == 'release' else name}")
        return cast(click.Command, getattr(module, name))

    def invoke(self, ctx: click.Context) -> object:
        """Exit with 3 on an interrupt or a closed pipe. Click's 1 would make a prolog drain the node."""
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(ExitStatus.CANNOT_TELL)
        except BrokenPipeError as error:
            _abandon_output(error)


@click.group(cls=Commands, epilog=EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ringwatch")
def ringwatch() -> None:
    """Export GPU and fabric health to Prometheus, and find broken links with small rings."""


def main() -> None:
    # Python has None for a stream that the caller has closed.
    sys.stdout, sys.stderr = (each or Path(os.devnull).open("w") for each in (sys.stdout, sys.stderr))  # noqa: SIM115
    try:
        ringwatch(prog_name="ringwatch")
    except SettingsError as error:
        _exit_with(f"ringwatch: {error}", ExitStatus.BAD_INPUT)
    except Exception as error:  # noqa: BLE001 - Python's own status, 1, would read as a finding
        if isinstance(error, OSError) and error.errno in OUTPUT_ERRORS:
            _abandon_output(error)
        _exit_with(traceback.format_exc().rstrip(), ExitStatus.CANNOT_TELL)


def _exit_with(message: str, exit_status: ExitStatus) -> NoReturn:
    try:
        click.echo(message, err=True)
    except OSError as error:
        _abandon_output(error)
    sys.exit(exit_status)


def _abandon_output(error: OSError) -> NoReturn:
    """Exit with 3 because the output cannot be written."""
    if error.errno != errno.EPIPE:  # a reader such as `head` has what it wanted
        with contextlib.suppress(OSError):
            click.echo(f"ringwatch: cannot write the output: {error.strerror}", err=True)
    for descriptor in (1, 2):  # Python flushes them again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    sys.exit(ExitStatus.CANNOT_TELL)
