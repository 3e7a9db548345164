"""`ringwatch bundle`."""

import os
import sys
from datetime import UTC, datetime
from pathlib import Path

import click

from ringwatch.cli.agent_calls import read_agent
from ringwatch.cli.agent_options import reader_options
from ringwatch.cli.report import echo
from ringwatch.config.settings import SettingsError
from ringwatch.config.values import Address

EXAMPLES = """\b
Examples:
  ringwatch bundle
  ringwatch bundle --agent gpu07 --output ticket-4711.tar.gz
  kubectl exec POD -- ringwatch bundle --output - > gpu07.tar.gz
"""


@click.command(epilog=EXAMPLES)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(path_type=Path, allow_dash=True, readable=False),
    help="A new file, a folder, or - for standard output.  [default: ringwatch-NODE-TIME.tar.gz]",
)
@reader_options
def bundle(agent: Address, token_file: Path | None, output: Path | None) -> None:
    """Save a node's findings, readings, versions and recent probes as one archive, for a vendor.

    It has no token, but it does have the names of nodes, pods and jobs, addresses and serial numbers.
    """
    from ringwatch.cli.bundle import contents  # noqa: PLC0415

    if output == Path("-") and sys.stdout.isatty():
        raise SettingsError("an archive is not for a terminal: send it to a file or a pipe")
    found = read_agent(token_file, lambda client: contents.gather(client, agent))
    node = contents.file_name(found.snapshot.node)
    name = f"ringwatch-{node}-{datetime.fromtimestamp(found.snapshot.time, UTC):%Y%m%dT%H%M%SZ}"
    archive = contents.archive(name, found, contents.known_tokens(token_file))
    if output == Path("-"):
        click.echo(archive, nl=False)
    else:
        file = output or Path()
        if os.path.isdir(file):  # noqa: PTH112 - Path's own raises where it may not look
            file /= f"{name}.tar.gz"
        _write_new(file, archive)
        echo(str(file))


def _write_new(file: Path, content: bytes) -> None:
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with os.fdopen(descriptor, "wb") as stream:
                stream.write(content)
        except OSError:
            file.unlink()
            raise
    except OSError as error:
        raise SettingsError(f"cannot write {file}: {error.strerror}; name another with --output") from None
