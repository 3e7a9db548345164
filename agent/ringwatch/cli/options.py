"""The options with which commands find a running agent. Importing them loads no HTTP client."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ringwatch.cli.connection import AgentConnection, connect
from ringwatch.config import values

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]
Callback = Callable[[click.Context, click.Parameter, str | None], object]

FILE = click.Path(path_type=Path, readable=False)


def parsed(parse: Callable[[str], object]) -> Callback:
    """Make an option's callback from a setting's parser, so that both take the same forms."""

    def callback(_context: click.Context, _parameter: click.Parameter, raw: str | None) -> object:
        try:
            return None if raw is None else parse(raw)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def period_up_to(maximum: int, too_long: str = "") -> Callback:
    """Make the callback of an option that takes a time of at most `maximum` seconds."""

    def parse(raw: str) -> float:
        if (seconds := values.period(raw)) > maximum:
            raise ValueError(too_long or f"the most is {maximum // 3600}h")
        return seconds

    return parsed(parse)


def is_flag(parameter: str) -> bool:
    """Whether an option was given on the command line."""
    return click.get_current_context().get_parameter_source(parameter) is ParameterSource.COMMANDLINE


def _context_option(
    flag: str, *, parse: Callable[[str], object] | None = None, metavar: str = "FILE", **attributes: Any
) -> Decorator:
    """Make an option whose value goes to `Context.meta`, and not to the command. By default it is a file."""

    def keep(context: click.Context, parameter: click.Parameter, raw: Any) -> None:
        context.meta[str(parameter.name)] = parsed(parse)(context, parameter, raw) if parse else raw

    kind = None if parse else FILE
    return click.option(flag, metavar=metavar, type=kind, callback=keep, expose_value=False, **attributes)


config_option = _context_option("--config", envvar="RINGWATCH_CONFIG", help="The agent's settings file.")
_address = _context_option(
    "--agent", metavar="HOST:PORT", envvar=["RINGWATCH_AGENT", "RINGWATCH_LISTEN"], parse=values.address,
    help=f"Where the agent listens.  [default: this node's agent, or 127.0.0.1:{values.DEFAULT_PORT}]",
)  # fmt: skip
_token_file = _context_option(
    "--token-file", envvar=["RINGWATCH_PROBE_TOKEN_FILE", "RINGWATCH_TOKEN_FILE"],
    help="A file with the token, in place of RINGWATCH_PROBE_TOKEN or RINGWATCH_TOKEN.",
)  # fmt: skip
_ca_file = _context_option(
    "--tls-ca-file", envvar="RINGWATCH_TLS_CA_FILE", help="Speak TLS, and trust the authorities in this file."
)
_server_name = _context_option(
    "--tls-server-name", metavar="NAME", envvar="RINGWATCH_TLS_SERVER_NAME", parse=values.server_name,
    help="The name in the agents' certificates, if not their own.",
)  # fmt: skip


def _status_token_file(when: str = "") -> Decorator:
    text = f"A file with the status token{when}, in place of RINGWATCH_STATUS_TOKEN."
    return _context_option("--status-token-file", envvar="RINGWATCH_STATUS_TOKEN_FILE", help=text)


def chosen_config() -> Path | None:
    config: Path | None = click.get_current_context().meta["config"]
    return config


def find_agent() -> AgentConnection:
    """Return the agent that the command's options select."""
    given = click.get_current_context().meta
    credentials: dict[str, Any] = {
        key: given.get(key) for key in ("token_file", "status_token_file", "tls_ca_file", "tls_server_name")
    }
    return dataclasses.replace(connect(given["agent"], given["config"]), **credentials)


def agent_options(command: Command) -> Command:
    """Add the options of a command that makes the agent act, and pass it `agent`."""
    return _connection_options(_passing_agent(command), _token_file)


def reader_options(command: Command) -> Command:
    """Add the options of a command that reads with the status token, and pass it `agent`."""
    return _connection_options(_passing_agent(command), _status_token_file(", if agents ask for one"))


def private_options(command: Command) -> Command:
    """Add the options of a command that reads with any one of the tokens, and pass it `agent`."""
    return optional_agent_options(_passing_agent(command))


def optional_agent_options(command: Command) -> Command:
    """Add the same options as `private_options`. The command calls `find_agent` if it needs an agent."""
    return _connection_options(_status_token_file()(command), _token_file)


def _connection_options(command: Command, token_file: Decorator) -> Command:
    return _address(config_option(token_file(_ca_file(_server_name(command)))))


def _passing_agent(command: Command) -> Command:
    return functools.wraps(command)(lambda **options: command(agent=find_agent(), **options))
