"""`ringwatch doctor`: runs the checks of doctor/, and prints them."""

import asyncio
import dataclasses
import logging
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from ringwatch.cli import output
from ringwatch.cli.connection import node_settings
from ringwatch.cli.options import FILE
from ringwatch.config import sources, values
from ringwatch.config.settings import SettingsError
from ringwatch.doctor.check import CheckResult, CheckStatus
from ringwatch.model.findings import ranked

EXAMPLES = """\b
Examples:
  ringwatch doctor
  ringwatch doctor --python /opt/conda/bin/python
  NCCL_IB_HCA=mlx5_0 ringwatch doctor --no-ring --json
"""


@click.command(epilog=EXAMPLES)
@click.option("--python", metavar="FILE", help="The job's interpreter.  [default: python on the PATH]")
@click.option("--sysfs", metavar="DIR", help="Where the host's sysfs is mounted.  [default: /sys]")
@click.option("--kmsg", metavar="FILE", help="The kernel log.  [default: /dev/kmsg]")
@click.option("--no-ring", is_flag=True, help="Leave out the NCCL ring among the visible idle GPUs.")
@click.option(
    "--timeout", metavar="TIME", default="20s", show_default=True, help="How long to wait for a driver."
)
@click.option(
    "--config",
    metavar="FILE",
    envvar="RINGWATCH_CONFIG",
    type=FILE,
    help="The agent's settings, for expect, disable_rules and the like.  [default: this node's agent's]",
)
@click.option(
    "--hostfile", metavar="FILE", type=FILE, help="The launcher's host file. ssh is tried to each host."
)
@output.json_option
def doctor(
    config: Path | None,
    hostfile: Path | None,
    timeout: str,
    no_ring: bool,
    as_json: bool,
    **flags: str | None,
) -> None:
    """Check this node, or this container, for what would fail a job.

    Run it as the job would run: as its user, with its environment. It needs no agent and no root.
    """
    settings = sources.load(config, os.environ, flags)
    if not config:
        found = {
            key: each
            for key, each in node_settings().items()
            if sources.PREFIX + key.upper() not in os.environ
        }
        settings = dataclasses.replace(settings, **found)
    try:
        seconds = values.period(timeout)
    except ValueError as error:
        raise SettingsError(f"--timeout: {error}") from None
    logging.disable(logging.WARNING)  # a collector's failure is shown as a check

    # This import is slow, so `--help` and a bad flag do not wait for it.
    from ringwatch.doctor.examination import examine  # noqa: PLC0415
    from ringwatch.doctor.launcher import read_hostfile  # noqa: PLC0415

    hosts = read_hostfile(hostfile) if hostfile else ()
    result = asyncio.run(examine(settings, dict(os.environ), timeout=seconds, ring=not no_ring, hosts=hosts))
    if as_json:
        checks = [{"name": each.name, "status": each.status, "detail": each.detail} for each in result.checks]
        output.print_json(findings=result.findings, checks=checks, nccl=result.plan and result.plan.as_json())
    else:
        _print_checks(result.checks)
    sys.exit(output.exit_status(result.findings, could_tell=result.could_tell))


NAME_WIDTH = 20
SECTIONS = {
    CheckStatus.PASSED: ("Passed", "green"),
    CheckStatus.NOT_CHECKED: ("Not checked", None),
    CheckStatus.NO_ANSWER: ("No answer", "yellow"),
    CheckStatus.NOTED: ("Worth knowing", "cyan"),
    CheckStatus.FAILED: ("Failed", "red"),
}


def _print_checks(checks: Sequence[CheckResult]) -> None:
    """Print the checks by status. Failures come last, where they stay on the screen."""
    for status, (title, colour) in SECTIONS.items():
        if section := [check for check in checks if check.status is status]:
            output.echo(title, colour=colour)
            for check in section:
                output.print_lines(output.wrapped(f"  {check.name}".ljust(NAME_WIDTH), check.detail))
            output.echo()
    for finding in ranked(finding for check in checks for finding in check.findings):
        output.print_lines(output.finding_lines(finding))
        output.echo()
    counts = Counter(check.status for check in checks)
    passed = counts[CheckStatus.PASSED] + counts[CheckStatus.NOTED]
    unchecked = counts[CheckStatus.NOT_CHECKED] + counts[CheckStatus.NO_ANSWER]
    output.echo(f"{counts[CheckStatus.FAILED]} failed, {passed} passed, {unchecked} could not be checked.")
