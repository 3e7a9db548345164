"""`ringwatch demo`: four real agents on this machine, and a link that really breaks."""

import signal
import sys
from collections.abc import Callable

import click

from ringwatch.cli.agent_options import parsed
from ringwatch.config import values

EXAMPLES = """\b
Examples:
  ringwatch demo
  ringwatch demo --duration 10m    # time to look around the page
"""


@click.command(epilog=EXAMPLES)
@click.option(
    "--duration",
    metavar="TIME",
    callback=parsed(values.period),
    help="Run this long, such as 90s or 5m, but at least until the first rings have passed.",
)
def demo(duration: float | None) -> None:
    """Watch four agents on this machine find a cut link.

    It needs no root and no GPU, and leaves this machine's interfaces alone.
    It prints the address at which your browser finds an agent's page.
    """
    interrupted = _note_stop_signals()

    from ringwatch.cli.demo import stage  # noqa: PLC0415

    sys.exit(stage.run(duration, interrupted))


def _note_stop_signals() -> Callable[[], bool]:
    """The demo asks between its steps, since an exception could strike in the middle of the clean-up."""
    received: list[int] = []
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, lambda number, _frame: received.append(number))
    return lambda: bool(received)
