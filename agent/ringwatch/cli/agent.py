"""How commands reach a running agent: calls that exit with one line on failure."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Awaitable, Callable
from typing import NoReturn, Protocol

from ringwatch.api.client import (
    AgentClient,
    ClockError,
    RefusedError,
    StatusClient,
    TlsError,
    Transport,
    UnreachableError,
)
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.options import is_flag
from ringwatch.cli.output import ExitStatus, print_error
from ringwatch.config.local_agent import another_user_listens
from ringwatch.config.secrets import PEER, PROBE, STATUS, Trust, read_token, read_trust
from ringwatch.config.settings import SettingsError
from ringwatch.config.values import Address
from ringwatch.model.protocol import PeerError, Reply
from ringwatch.model.rings import Member

TIMEOUT = 30
MAX_REPLY_BYTES = 64 << 20  # a probe of thousands of nodes


class PrivateReader(Protocol):
    """Reads the routes that take any token: with a signed POST, or with a GET and the status token."""

    async def __call__(
        self, agent: Address | Member, path: str, request: object, reply: type[Reply], timeout: float
    ) -> Reply: ...


def call_agent(
    agent: AgentConnection, path: str, request: object, reply: type[Reply], *, probe_token: bool = True
) -> Reply:
    """Send one signed request and return the reply, or exit as `talk_to_agent` does."""
    return talk_to_agent(
        agent,
        lambda client: client.post(agent.address, path, request, reply, TIMEOUT),
        probe_token=probe_token,
    )


def talk_to_agent(
    agent: AgentConnection, talk: Callable[[AgentClient], Awaitable[Reply]], *, probe_token: bool = True
) -> Reply:
    """Run `talk` with a signing client and return its result. On failure, print one line and exit."""
    token = _users_token(agent) if probe_token else read_token(PEER, agent.token_file)
    token = token or _local_token(agent, probe_token=probe_token)
    advice = f"check {PROBE if probe_token else PEER} or --token-file"
    return _over_transport(agent, lambda transport: talk(AgentClient(transport, lambda: token)), advice)


def read_agent(
    agent: AgentConnection,
    read: Callable[[StatusClient], Awaitable[Reply]],
    token_advice: str = f"check {STATUS} or --status-token-file",
) -> Reply:
    """Run `read` with a status client and return its result. On failure, print one line and exit."""
    token = status_tokens(agent)
    return _over_transport(
        agent, lambda transport: read(StatusClient(transport, lambda: token)), token_advice
    )


def read_private(agent: AgentConnection, path: str, request: object, reply: type[Reply]) -> Reply:
    """Read one route that takes any token, or exit as `read_privately` does."""
    return read_privately(agent, lambda read: read(agent.address, path, request, reply, TIMEOUT))


def read_privately(agent: AgentConnection, talk: Callable[[PrivateReader], Awaitable[Reply]]) -> Reply:
    """Run `talk` with a reader. A token that signs is preferred, since it never crosses the network."""
    if not is_flag("status_token_file") and (
        _users_token(agent) or (not read_token(STATUS, agent.status_token_file) and _local_token(agent))
    ):
        return talk_to_agent(agent, lambda client: talk(client.post))
    return read_agent(agent, lambda client: talk(client.query), f"set {PEER}, {PROBE} or {STATUS}")


def _over_transport(
    agent: AgentConnection, talk: Callable[[Transport], Awaitable[Reply]], token_advice: str
) -> Reply:
    trust = tls_trust(agent)

    async def run() -> Reply:
        async with contextlib.aclosing(Transport(trust, MAX_REPLY_BYTES)) as transport:
            return await talk(transport)

    def fail(why: str, status: ExitStatus = ExitStatus.CANNOT_TELL) -> NoReturn:
        print_error(why + "".join(f" ({each})" for each in dict.fromkeys(agent.problems)))
        sys.exit(status)

    try:
        return asyncio.run(run())
    except RefusedError as error:
        if agent.problems and not isinstance(error, ClockError):
            token_advice = f"run this as root, or {token_advice}" if os.geteuid() else token_advice
            fail(f"the agent wants a token; {token_advice}", ExitStatus.BAD_INPUT)
        if os.geteuid() and agent.settings:
            token_advice = f"run this as root, who can read the agent's tokens, or {token_advice}"
        fail(f"{error}; {token_advice}", ExitStatus.BAD_INPUT)
    except TlsError as error:
        fail(f"{error}; check --tls-ca-file and --tls-server-name")
    except UnreachableError as error:
        fail(f"{error}; check that it runs, and --agent")
    except PeerError as error:
        fail(str(error))


def tls_trust(agent: AgentConnection) -> Trust | None:
    ca_file = agent.tls_ca_file or agent.settings.get("tls_ca_file")
    server_name = agent.tls_server_name or agent.settings.get("tls_server_name")
    if server_name and not ca_file:
        raise SettingsError("--tls-server-name needs --tls-ca-file, without which nothing is encrypted")
    return read_trust(ca_file, server_name) if ca_file else None


def status_tokens(agent: AgentConnection) -> tuple[bytes, ...]:
    """Return the status token that the user gives, or else the local agent's if it is safe to send."""
    if given := read_token(STATUS, agent.status_token_file):
        return given
    if agent.has_token(STATUS) and not tls_trust(agent) and (why := _why_unsafe_to_send(agent)):
        agent.problems.append(why)
        return ()
    return agent.token(STATUS)


def _why_unsafe_to_send(agent: AgentConnection) -> str:
    if agent.is_elsewhere:
        return f"this node's status token goes unencrypted to {agent.address} only with --config"
    if not agent.is_running and another_user_listens(port := agent.address.port):
        return f"another user listens on port {port}, and gets the status token only with --status-token-file"
    return ""


def signing_tokens(agent: AgentConnection) -> tuple[bytes, ...]:
    """Return a token that signs, if there is one. Only a file that a flag names must be readable."""
    try:
        return _users_token(agent) or _local_token(agent)
    except SettingsError:
        if is_flag("token_file"):
            raise
        return ()


def _users_token(agent: AgentConnection) -> tuple[bytes, ...]:
    """Return the signing token that the user gives. RINGWATCH_PROBE_TOKEN yields only to `--token-file`."""
    probe_token = () if is_flag("token_file") else read_token(PROBE, None)
    return probe_token or read_token(PEER, agent.token_file)


def _local_token(agent: AgentConnection, *, probe_token: bool = True) -> tuple[bytes, ...]:
    """Return a signing token from the local agent's settings. It never crosses the network."""
    may_use_probe_token = probe_token or not agent.has_token(PEER)
    return agent.token(PEER) or (agent.token(PROBE) if may_use_probe_token else ())
