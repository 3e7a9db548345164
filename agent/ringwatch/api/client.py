"""Calls an agent over HTTP, for peers and for commands.

`Transport` sends one request, `AgentClient` calls the signed routes, and `StatusClient` reads the others.
Every failure becomes a `PeerError` with a one-line message.
"""

import asyncio
import contextlib
import email.utils
import logging
import os
import ssl
import time
import urllib.parse
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp
import msgspec

from ringwatch.api import signing
from ringwatch.config.secrets import Trust
from ringwatch.config.values import Address
from ringwatch.model.protocol import PeerError, PeerRequest, Reply
from ringwatch.model.rings import Member, Mismatch
from ringwatch.model.text import ThrottledWarning

log = logging.getLogger(__name__)

PEER_PATH = "/peer/rings"
MAX_BODY_BYTES = 256 << 10


class RefusedError(PeerError):
    """The agent answers, but does not accept the caller's token."""

    mismatch = Mismatch.TOKEN


class ClockError(RefusedError):
    """The agent refuses the request because the two clocks are too far apart."""

    mismatch = Mismatch.CLOCK


class UnreachableError(PeerError):
    """No reply has arrived."""


class TlsError(UnreachableError):
    """The port is open, but the TLS handshake fails."""

    mismatch = Mismatch.TLS


class Response(NamedTuple):
    agent: Address
    status: int
    headers: Mapping[str, str]
    content: bytes

    def body(self) -> bytes:
        """Return the content of a successful reply. Raises PeerError for any other."""
        if "html" in self.headers.get("Content-Type", ""):
            raise PeerError(f"{self.agent} answered {self.status} with a web page: is that an agent's port?")
        if self.status != HTTPStatus.OK:
            kind = RefusedError if self.status == HTTPStatus.UNAUTHORIZED else PeerError
            text = self.content[:200].decode(errors="replace").strip()
            raise kind(f"the agent at {self.agent} answered {self.status}: {text!r}")
        return self.content

    def decoded(self, reply: type[Reply]) -> Reply:
        try:
            return msgspec.json.decode(self.body(), type=reply)
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise PeerError(f"the reply of the agent at {self.agent} makes no sense: {error}") from None


class Transport:
    """An HTTP session for calls to agents, with TLS if `trust` is given. The clients send through it."""

    def __init__(self, trust: Trust | None = None, max_reply_bytes: int = MAX_BODY_BYTES) -> None:
        self._trust = trust
        self._max_reply_bytes = max_reply_bytes
        # Partners change every round, so a connection that was kept would seldom be used again.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(
            connector=connector,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(),  # each call has its own, which may be longer than the default
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def send(
        self, agent: Address | Member, path: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        """Send a POST, or a GET if there is no body. Call it within `deadline`."""
        address = _address_of(agent)
        tls: dict[str, Any] = {}
        if trust := self._trust:
            tls = {"ssl": trust.authorities.current, "server_hostname": trust.server_name or _host_of(agent)}
        method, url = "GET" if body is None else "POST", f"{'https' if tls else 'http'}://{address}{path}"
        content = bytearray()
        async with self._session.request(
            method, url, data=body, headers=headers, allow_redirects=False, **tls
        ) as response:
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > self._max_reply_bytes:
                    raise PeerError(f"the reply of {address} is larger than {self._max_reply_bytes} bytes")
        return Response(address, response.status, response.headers, bytes(content))


@contextlib.asynccontextmanager
async def deadline(agent: Address | Member, timeout: float) -> AsyncIterator[None]:
    """Raise UnreachableError when the time is up, or the network fails."""
    who = f"the agent at {_address_of(agent)}"
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        raise UnreachableError(f"{who} did not answer within {timeout:g} s") from None
    except aiohttp.ClientSSLError as error:
        raise TlsError(f"cannot speak TLS with {who}: {_tls_reason(error.__cause__)}") from None
    except aiohttp.ClientConnectorError as error:
        raise UnreachableError(f"cannot reach {who}: {_reason(error.os_error)}") from None
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
        raise UnreachableError(f"{who} hung up: it has stopped, or takes only TLS") from None
    except (aiohttp.ClientError, OSError) as error:
        raise UnreachableError(f"the call to {who} broke off ({type(error).__name__})") from None


def _address_of(agent: Address | Member) -> Address:
    return agent if isinstance(agent, Address) else Address(agent.address, agent.port)


def _host_of(agent: Address | Member) -> str:
    """Return the name to expect in the certificate: a member's listed name, not the address dialled."""
    return agent.host if isinstance(agent, Address) else agent.name.removesuffix(f":{agent.port}").strip("[]")


def _reason(error: OSError) -> str:
    """Return the system's words for the error, which asyncio rewords. A resolver's errno is negative."""
    return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or str(error)


def _tls_reason(error: BaseException | None) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_message.rstrip(".")
    return "it seems to have TLS off"


MAX_TARGETS = 8192  # more than any cluster's members, whose addresses can keep changing


class AgentClient:
    """Calls agents' signed routes, for the ring service and for commands.

    It remembers each agent's signing target, which the agent sends with its first 401.
    """

    def __init__(self, transport: Transport, tokens: Callable[[], Sequence[bytes]]) -> None:
        self._transport = transport
        self._tokens = tokens
        self._targets: dict[Address, str] = {}
        self._warn = ThrottledWarning(log)

    async def call(self, member: Member, request: PeerRequest, reply: type[Reply], timeout: float) -> Reply:
        """Send a request to a peer, and log it if the peer's token or TLS settings differ."""
        try:
            return await self.post(member, PEER_PATH, request, reply, timeout)
        except (RefusedError, TlsError) as error:
            self._warn(str(error))
            raise

    async def post(
        self, agent: Address | Member, path: str, request: object, reply: type[Reply], timeout: float
    ) -> Reply:
        """Sign and send a request. During a token rotation, try the new token and then the old one."""
        body = msgspec.json.encode(request)
        async with deadline(agent, timeout):
            for token in self._tokens() or [b""]:
                target = self._targets.get(_address_of(agent), "unknown")
                response = await self._exchange(agent, path, body, token, target)
                if response.status == HTTPStatus.UNAUTHORIZED:
                    current = self._remember_target(response)
                    if current != target:
                        response = await self._exchange(agent, path, body, token, current)
                if response.status != HTTPStatus.UNAUTHORIZED:
                    break
        if (
            response.status == HTTPStatus.UNAUTHORIZED
            and abs(ahead := _clock_offset(response)) >= signing.MAX_SKEW
        ):
            raise ClockError(
                f"the clock here is {abs(ahead):.0f} s {'behind' if ahead > 0 else 'ahead of'} that of the "
                f"agent at {response.agent}, which allows {signing.MAX_SKEW} s"
            )
        return response.decoded(reply)

    async def _exchange(
        self, agent: Address | Member, path: str, body: bytes, token: bytes, target: str
    ) -> Response:
        headers = {"Content-Type": "application/json"}
        if token:
            headers |= signing.sign_request(token, target, path, body, time.time())
        response = await self._transport.send(agent, path, headers, body)
        if response.status == HTTPStatus.OK and token:
            expected = signing.sign_reply(token, headers[signing.SIGNATURE], response.content)
            if not signing.matches(response.headers.get(signing.SIGNATURE, ""), expected):
                raise RefusedError(
                    f"the agent at {response.agent} did not sign its reply: it has no token, or another"
                )
        return response

    def _remember_target(self, refusal: Response) -> str:
        target = refusal.headers.get(signing.TARGET, "")
        if len(self._targets) >= MAX_TARGETS:
            self._targets.clear()
        self._targets[refusal.agent] = target[:64] if target.isascii() and target.isalnum() else "unknown"
        return self._targets[refusal.agent]


def _clock_offset(response: Response) -> float:
    """Return how many seconds the agent's clock is ahead of ours, or 0 if the reply has no date."""
    date = email.utils.parsedate_tz(response.headers.get("Date", ""))
    return email.utils.mktime_tz(date) - time.time() if date else 0


@dataclass(repr=False)
class StatusClient:
    """Reads agents' unsigned routes, for the commands and the cluster's page."""

    transport: Transport
    tokens: Callable[[], Sequence[bytes]]

    async def read(self, agent: Address | Member, path: str, reply: type[Reply], timeout: float) -> Reply:
        return (await self.get(agent, path, timeout)).decoded(reply)

    async def query(
        self, agent: Address | Member, path: str, request: object, reply: type[Reply], timeout: float
    ) -> Reply:
        """Read a route with the request's fields as the query."""
        fields = {name: msgspec.json.encode(value) for name, value in msgspec.to_builtins(request).items()}
        return await self.read(agent, f"{path}?{urllib.parse.urlencode(fields)}".rstrip("?"), reply, timeout)

    async def get(self, agent: Address | Member, path: str, timeout: float) -> Response:
        """Send a GET. The status token is sent as it is, so it goes only to an agent that answers 401."""
        async with deadline(agent, timeout):
            response = await self.transport.send(agent, path, {})
            for token in self.tokens():
                if response.status == HTTPStatus.UNAUTHORIZED:
                    bearer = f"Bearer {token.decode(errors='replace')}"
                    response = await self.transport.send(agent, path, {"Authorization": bearer})
        return response
