"""What the commands that talk to a running agent share."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from ringwatch.cli.exit_status import ExitStatus
from ringwatch.config import values
from ringwatch.config.tokens import read_token
from ringwatch.config.values import Address

if TYPE_CHECKING:
    from ringwatch.web.client import AgentClient

Reply = TypeVar("Reply")

TIMEOUT = 30
MOST_REPLY_BYTES = 64 << 20  # a probe of thousands of nodes


def parsed(parse: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, str | None], object]:
    """An option's callback, so that flags take the same forms as settings."""

    def callback(_context: click.Context, _parameter: click.Parameter, raw: str | None) -> object:
        try:
            return None if raw is None else parse(raw)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def agent_options(command: Callable[..., Any]) -> Callable[..., Any]:
    agent = click.option(
        "--agent",
        metavar="HOST:PORT",
        envvar=["RINGWATCH_AGENT", "RINGWATCH_LISTEN"],
        default=f"127.0.0.1:{values.DEFAULT_PORT}",
        show_default=True,
        callback=parsed(values.address),
        help="Where the agent listens.",
    )
    token_file = click.option(
        "--token-file",
        metavar="FILE",
        envvar=["RINGWATCH_PROBE_TOKEN_FILE", "RINGWATCH_TOKEN_FILE"],
        type=click.Path(path_type=Path, readable=False),
        help="A file with the token, in place of RINGWATCH_PROBE_TOKEN or RINGWATCH_TOKEN.",
    )
    return agent(token_file(command))


def call_agent(
    agent: Address,
    token_file: Path | None,
    path: str,
    request: object,
    reply: type[Reply],
    *,
    probe_token: bool = True,
) -> Reply:
    """One call, as `talk_to_agent` makes it."""
    return talk_to_agent(
        token_file, lambda client: client.post(agent, path, request, reply, TIMEOUT), probe_token=probe_token
    )


def talk_to_agent(
    token_file: Path | None, talk: Callable[["AgentClient"], Awaitable[Reply]], *, probe_token: bool = True
) -> Reply:
    """Return what `talk` does, or say in one line why the agent gave no reply and exit."""
    from ringwatch.rings.surroundings import PeerError  # noqa: PLC0415
    from ringwatch.web.client import AgentClient, RefusedError  # noqa: PLC0415

    token = _token(token_file) if probe_token else read_token("RINGWATCH_TOKEN", token_file)

    async def call() -> Reply:
        async with contextlib.aclosing(AgentClient(lambda: token, MOST_REPLY_BYTES)) as client:
            return await talk(client)

    try:
        return asyncio.run(call())
    except RefusedError as error:
        variable = "RINGWATCH_PROBE_TOKEN" if probe_token else "RINGWATCH_TOKEN"
        click.echo(f"ringwatch: {error}; check {variable} or --token-file", err=True)
        sys.exit(ExitStatus.BAD_INPUT)
    except PeerError as error:
        click.echo(f"ringwatch: {error}; check that it runs, and --agent", err=True)
        sys.exit(ExitStatus.CANNOT_TELL)


def _token(file: Path | None) -> bytes | None:
    from_flag = click.get_current_context().get_parameter_source("token_file") is ParameterSource.COMMANDLINE
    probe_token = None if from_flag else read_token("RINGWATCH_PROBE_TOKEN", None)
    return probe_token or read_token("RINGWATCH_TOKEN", file)
