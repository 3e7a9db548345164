"""Calls a running agent for a command, and ends the command with one line if that fails."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar

import click
from click.core import ParameterSource

from ringwatch.cli.agent_options import chosen_trust
from ringwatch.cli.exit_status import ExitStatus
from ringwatch.cli.report import echo
from ringwatch.config import tokens
from ringwatch.config.tokens import read_token
from ringwatch.config.values import Address

if TYPE_CHECKING:
    from ringwatch.web.client import AgentClient
    from ringwatch.web.status_client import StatusClient
    from ringwatch.web.transport import Transport

Reply = TypeVar("Reply")

TIMEOUT = 30
MOST_REPLY_BYTES = 64 << 20  # a probe of thousands of nodes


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
    from ringwatch.web.client import AgentClient  # noqa: PLC0415

    token = _either_token(token_file) if probe_token else read_token(tokens.PEER, token_file)
    advice = f"check {tokens.PROBE if probe_token else tokens.PEER} or --token-file"
    return _over_transport(lambda transport: talk(AgentClient(transport, lambda: token)), advice)


def read_agent(token_file: Path | None, read: Callable[["StatusClient"], Awaitable[Reply]]) -> Reply:
    """Like `talk_to_agent`."""
    from ringwatch.web.status_client import StatusClient  # noqa: PLC0415

    token = read_token(tokens.STATUS, token_file)
    advice = f"check {tokens.STATUS} or --status-token-file"
    return _over_transport(lambda transport: read(StatusClient(transport, token)), advice)


def _over_transport(talk: Callable[["Transport"], Awaitable[Reply]], token_advice: str) -> Reply:
    from ringwatch.rings.surroundings import PeerError  # noqa: PLC0415
    from ringwatch.web.transport import RefusedError, TlsError, Transport, UnreachableError  # noqa: PLC0415

    trust = chosen_trust()

    async def run() -> Reply:
        async with contextlib.aclosing(Transport(trust, MOST_REPLY_BYTES)) as transport:
            return await talk(transport)

    try:
        return asyncio.run(run())
    except RefusedError as error:
        _give_up(f"{error}; {token_advice}", ExitStatus.BAD_INPUT)
    except TlsError as error:
        _give_up(f"{error}; check --tls-ca-file and --tls-server-name", ExitStatus.CANNOT_TELL)
    except UnreachableError as error:
        _give_up(f"{error}; check that it runs, and --agent", ExitStatus.CANNOT_TELL)
    except PeerError as error:
        _give_up(str(error), ExitStatus.CANNOT_TELL)


def _give_up(why: str, status: ExitStatus) -> NoReturn:
    echo(f"ringwatch: {why}", err=True)
    sys.exit(status)


def _either_token(file: Path | None) -> tuple[bytes, ...]:
    from_flag = click.get_current_context().get_parameter_source("token_file") is ParameterSource.COMMANDLINE
    probe_token = () if from_flag else read_token(tokens.PROBE, None)
    return probe_token or read_token(tokens.PEER, file)
