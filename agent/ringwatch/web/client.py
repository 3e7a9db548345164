"""Calls an agent's signed routes."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import aiohttp
import msgspec

from ringwatch.config.values import Address
from ringwatch.model.rings import Member
from ringwatch.rings.protocol import Request
from ringwatch.rings.surroundings import PeerError
from ringwatch.web import signing
from ringwatch.web.throttle import ThrottledWarning

log = logging.getLogger(__name__)

Reply = TypeVar("Reply")

PEER_PATH = "/peer/rings"
MAX_BODY_BYTES = 256 << 10


class RefusedError(PeerError):
    """The agent is there, and does not accept this caller's signature."""


class AgentClient:
    def __init__(self, token: Callable[[], bytes | None], most_reply_bytes: int = MAX_BODY_BYTES) -> None:
        self._token = token
        self._most_reply_bytes = most_reply_bytes
        self._targets: dict[Address, str] = {}
        self._warn = ThrottledWarning(log)
        # Partners change every round, so a connection that was kept would seldom be used again.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(
            connector=connector,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),  # each call has its own, which may be longer than the default
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def call(self, member: Member, request: Request, reply: type[Reply], timeout: float) -> Reply:
        try:
            return await self.post(Address(member.address, member.port), PEER_PATH, request, reply, timeout)
        except RefusedError as error:
            self._warn(str(error))
            raise

    async def post(
        self, agent: Address, path: str, request: object, reply: type[Reply], timeout: float
    ) -> Reply:
        body = msgspec.json.encode(request)
        try:
            async with asyncio.timeout(timeout):
                known_target = self._targets.get(agent)
                status, content = await self._exchange(agent, path, body)
                if status == HTTPStatus.UNAUTHORIZED and self._targets.get(agent) != known_target:
                    status, content = await self._exchange(agent, path, body)
        except TimeoutError:
            raise PeerError(f"the agent at {agent} did not answer within {timeout:g} s") from None
        except aiohttp.ClientConnectorError as error:
            raise PeerError(f"cannot reach the agent at {agent}: {_reason(error.os_error)}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise PeerError(f"the call to the agent at {agent} broke off ({type(error).__name__})") from None
        if status != HTTPStatus.OK:
            kind = RefusedError if status == HTTPStatus.UNAUTHORIZED else PeerError
            raise kind(f"the agent at {agent} answered {status}: {content[:200].decode(errors='replace')!r}")
        try:
            return msgspec.json.decode(content, type=reply)
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise PeerError(f"the reply of the agent at {agent} makes no sense: {error}") from None

    async def _exchange(self, agent: Address, path: str, body: bytes) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if token := self._token():
            headers |= signing.sign_request(
                token, self._targets.get(agent, "unknown"), path, body, time.time()
            )
        url = f"http://{agent}{path}"
        async with self._session.post(url, data=body, headers=headers, allow_redirects=False) as response:
            content = await _bounded_body(response, self._most_reply_bytes)
        if response.status == HTTPStatus.UNAUTHORIZED:
            target = response.headers.get(signing.TARGET, "")
            self._targets[agent] = target[:64] if target.isascii() and target.isalnum() else "unknown"
        elif response.status == HTTPStatus.OK and token:
            expected = signing.sign_reply(token, headers[signing.SIGNATURE], content)
            if not signing.matches(response.headers.get(signing.SIGNATURE, ""), expected):
                raise RefusedError(
                    f"the agent at {agent} did not sign its reply: it has no token, or another"
                )
        return response.status, content


def _reason(error: OSError) -> str:
    """asyncio rewords the system's errors. The resolver's, which are negative, keep their own words."""
    return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or str(error)


async def _bounded_body(response: aiohttp.ClientResponse, most: int) -> bytes:
    content = bytearray()
    async for chunk in response.content.iter_any():
        content += chunk
        if len(content) > most:
            raise PeerError(f"the reply of {response.url.host} is larger than {most} bytes")
    return bytes(content)
