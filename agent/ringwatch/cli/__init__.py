"""The `ringwatch` command. Each subcommand imports what it needs only when it runs."""

import sys
import traceback

import click

from ringwatch import __version__
from ringwatch.cli.clear import clear
from ringwatch.cli.demo import demo
from ringwatch.cli.diagnose import diagnose
from ringwatch.cli.doctor import doctor
from ringwatch.cli.exit_status import ExitStatus
from ringwatch.cli.hold import hold, release
from ringwatch.cli.probe import probe
from ringwatch.cli.remove_conditions import remove_conditions
from ringwatch.cli.run import run
from ringwatch.config.settings import SettingsError


@click.group(
    commands=[run, demo, probe, doctor, diagnose, hold, release, clear, remove_conditions],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="ringwatch")
def ringwatch() -> None:
    """Export GPU and fabric health to Prometheus, and find broken links with small rings."""


def main() -> None:
    try:
        ringwatch(prog_name="ringwatch")
    except SettingsError as error:
        click.echo(f"ringwatch: {error}", err=True)
        sys.exit(ExitStatus.BAD_INPUT)
    except Exception:  # noqa: BLE001 - Python's own status, 1, would read as a finding
        traceback.print_exc()
        sys.exit(ExitStatus.CANNOT_TELL)
