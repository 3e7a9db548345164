"""`ringwatch run`: loads the settings, and starts the agent."""

import gc
import os
import signal
import sys
from pathlib import Path

import click

from ringwatch.cli.output import ExitStatus
from ringwatch.config import sources
from ringwatch.config.secrets import read_tls, read_tokens
from ringwatch.config.settings import OPTIONS
from ringwatch.daemon.logging import configure

EXAMPLES = """\b
Examples:
  ringwatch run
  RINGWATCH_TOKEN=... ringwatch run --listen 10.0.0.1 --peers 10.0.0.1,10.0.0.2,10.0.0.3
  ringwatch run --config /etc/ringwatch.yaml
"""


@click.command(
    epilog=EXAMPLES,
    params=[
        click.Option(
            [sources.flag(key)],
            metavar=option.form,
            help=f"{option.help}  [default: {option.default}]" if option.default else option.help,
        )
        for key, option in OPTIONS.items()
    ],
)
@click.option(
    "--config",
    metavar="FILE",
    envvar="RINGWATCH_CONFIG",
    type=click.Path(path_type=Path, readable=False),
    help="A YAML file of settings, whose keys are the flags' names with underscores.",
)
@click.option("--check", is_flag=True, help="Only check the settings, the tokens and the certificate.")
def run(config: Path | None, check: bool, **flags: str | None) -> None:
    """Run the agent: export this node's health, and run rings with its peers.

    Settings come from the file, then RINGWATCH_* variables, then flags. A TIME is 90, 90s or 5m.
    """
    # Until the daemon sets its own handler. Without one, a container's first process ignores SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(ExitStatus.NOTHING_WRONG))
    settings = sources.load(config, os.environ, flags)
    tokens, tls = read_tokens(settings), read_tls(settings)
    if check:
        return
    configure(settings.log_format, settings.log_level)

    # This import is slow, so it comes after the signal handler and the check of the settings.
    gc.disable()
    from ringwatch.daemon.process import run  # noqa: PLC0415

    gc.freeze()  # modules never become garbage, and looking through them would stall the event loop
    gc.enable()
    run(settings, tokens, tls)
