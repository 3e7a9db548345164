"""`ringwatch doctor`."""

import logging
import os
import sys
from pathlib import Path

import click

from ringwatch.cli import report
from ringwatch.config import sources, values
from ringwatch.config.settings import SettingsError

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
    type=click.Path(path_type=Path, readable=False),
    help="The agent's settings, for expect, disable_rules and the like.",
)
@report.json_option
def doctor(config: Path | None, timeout: str, no_ring: bool, as_json: bool, **flags: str | None) -> None:
    """Check this node, or this container, for what would fail a job.

    Run it as the job would run: as its user, with its environment. It needs no agent and no root.
    """
    settings = sources.load(config, os.environ, flags)
    try:
        seconds = values.period(timeout)
    except ValueError as error:
        raise SettingsError(f"--timeout: {error}") from None
    logging.disable(logging.WARNING)  # what a sensor would log is in the list

    import asyncio  # noqa: PLC0415

    from ringwatch.cli.checklist import print_checks  # noqa: PLC0415
    from ringwatch.doctor.examination import examine  # noqa: PLC0415

    result = asyncio.run(examine(settings, dict(os.environ), timeout=seconds, ring=not no_ring))
    if as_json:
        checks = [{"name": each.name, "status": each.status, "detail": each.detail} for each in result.checks]
        report.print_json(result.findings, checks=checks, nccl=result.plan and result.plan.for_programs())
    else:
        print_checks(result.checks)
    sys.exit(report.exit_status(result.findings, could_tell=result.could_tell))
