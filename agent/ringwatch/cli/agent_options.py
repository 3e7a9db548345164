"""The options by which commands find a running agent."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ringwatch.config import values
from ringwatch.config.settings import SettingsError
from ringwatch.config.tls import Trust, read_trust

Command = Callable[..., Any]

FILE = click.Path(path_type=Path, readable=False)


def parsed(parse: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, str | None], object]:
    """An option's callback, so that flags take the same forms as settings."""

    def callback(_context: click.Context, _parameter: click.Parameter, raw: str | None) -> object:
        try:
            return None if raw is None else parse(raw)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def agent_options(command: Command) -> Command:
    """For a command that makes the agent act."""
    token_file = click.option(
        "--token-file",
        metavar="FILE",
        envvar=["RINGWATCH_PROBE_TOKEN_FILE", "RINGWATCH_TOKEN_FILE"],
        type=FILE,
        help="A file with the token, in place of RINGWATCH_PROBE_TOKEN or RINGWATCH_TOKEN.",
    )
    return _with_address(token_file(_with_tls(command)))


def reader_options(command: Command) -> Command:
    """For a command that only reads the agent."""
    token_file = click.option(
        "--status-token-file",
        "token_file",
        metavar="FILE",
        envvar="RINGWATCH_STATUS_TOKEN_FILE",
        type=FILE,
        help="A file with the status token, if agents ask for one, in place of RINGWATCH_STATUS_TOKEN.",
    )
    return _with_address(token_file(_with_tls(command)))


def _with_address(command: Command) -> Command:
    return click.option(
        "--agent",
        metavar="HOST:PORT",
        envvar=["RINGWATCH_AGENT", "RINGWATCH_LISTEN"],
        default=f"127.0.0.1:{values.DEFAULT_PORT}",
        show_default=True,
        callback=parsed(values.address),
        help="Where the agent listens.",
    )(command)


def _with_tls(command: Command) -> Command:
    """Only `chosen_trust` needs these, so they go past the command."""

    def keep(context: click.Context, parameter: click.Parameter, value: object) -> None:
        context.meta[str(parameter.name)] = value

    def keep_name(context: click.Context, parameter: click.Parameter, raw: str | None) -> None:
        keep(context, parameter, parsed(values.server_name)(context, parameter, raw))

    ca_file = click.option(
        "--tls-ca-file", metavar="FILE", envvar="RINGWATCH_TLS_CA_FILE", type=FILE, callback=keep,
        expose_value=False, help="Speak TLS, and trust the authorities in this file.",
    )  # fmt: skip
    server_name = click.option(
        "--tls-server-name", metavar="NAME", envvar="RINGWATCH_TLS_SERVER_NAME", callback=keep_name,
        expose_value=False, help="The name in the agents' certificates, if not their own.",
    )  # fmt: skip
    return ca_file(server_name(command))


def chosen_trust() -> Trust | None:
    chosen = click.get_current_context().meta
    ca_file, server_name = chosen["tls_ca_file"], chosen["tls_server_name"]
    if server_name and not ca_file:
        raise SettingsError("--tls-server-name needs --tls-ca-file, without which nothing is encrypted")
    return read_trust(ca_file, server_name) if ca_file else None
