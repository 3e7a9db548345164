"""Carries one request to an agent, and puts into one line whatever goes wrong on the way."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

import aiohttp
import msgspec

from ringwatch.config.tls import Trust
from ringwatch.config.values import Address
from ringwatch.model.rings import Member, Mismatch
from ringwatch.rings.surroundings import PeerError

Reply = TypeVar("Reply")

MAX_BODY_BYTES = 256 << 10


class RefusedError(PeerError):
    """The agent is there, and does not accept this caller's token."""

    mismatch = Mismatch.TOKEN


class ClockError(RefusedError):
    """The agent refuses a request whose time is far from its own."""

    mismatch = Mismatch.CLOCK


class UnreachableError(PeerError):
    """Nothing that the agent said has arrived."""


class TlsError(UnreachableError):
    """Something is there, but the two ends differ on TLS."""

    mismatch = Mismatch.TLS


class Response(NamedTuple):
    agent: Address
    status: int
    headers: Mapping[str, str]
    content: bytes

    def body(self) -> bytes:
        if "html" in self.headers.get("Content-Type", ""):
            raise PeerError(f"{self.agent} answered {self.status} with a web page: is that an agent's port?")
        if self.status != HTTPStatus.OK:
            kind = RefusedError if self.status == HTTPStatus.UNAUTHORIZED else PeerError
            said = self.content[:200].decode(errors="replace").strip()
            raise kind(f"the agent at {self.agent} answered {self.status}: {said!r}")
        return self.content

    def decoded(self, reply: type[Reply]) -> Reply:
        try:
            return msgspec.json.decode(self.body(), type=reply)
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise PeerError(f"the reply of the agent at {self.agent} makes no sense: {error}") from None


class Transport:
    def __init__(self, trust: Trust | None = None, most_reply_bytes: int = MAX_BODY_BYTES) -> None:
        self._trust = trust
        self._most_reply_bytes = most_reply_bytes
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
        """A POST, or without a body a GET. Call it within `deadline`."""
        address = address_of(agent)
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
                if len(content) > self._most_reply_bytes:
                    raise PeerError(f"the reply of {address} is larger than {self._most_reply_bytes} bytes")
        return Response(address, response.status, response.headers, bytes(content))


@contextlib.asynccontextmanager
async def deadline(agent: Address | Member, timeout: float) -> AsyncIterator[None]:
    """Raises UnreachableError when the time is up, or the network fails."""
    who = f"the agent at {address_of(agent)}"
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


def address_of(agent: Address | Member) -> Address:
    return agent if isinstance(agent, Address) else Address(agent.address, agent.port)


def _host_of(agent: Address | Member) -> str:
    """A member is dialled by address, but its certificate has the name under which it is listed."""
    return agent.host if isinstance(agent, Address) else agent.name.removesuffix(f":{agent.port}").strip("[]")


def _reason(error: OSError) -> str:
    """asyncio rewords the system's errors. The resolver's, which are negative, keep their own words."""
    return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or str(error)


def _tls_reason(error: BaseException | None) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_message.rstrip(".")
    return "it seems to have TLS off"
