"""Calls an agent's signed routes."""

import email.utils
import logging
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import TypeVar

import msgspec

from ringwatch.config.values import Address
from ringwatch.model.rings import Member
from ringwatch.rings.protocol import Request
from ringwatch.web import signing
from ringwatch.web.throttle import ThrottledWarning
from ringwatch.web.transport import (
    ClockError,
    RefusedError,
    Response,
    TlsError,
    Transport,
    address_of,
    deadline,
)

log = logging.getLogger(__name__)

Reply = TypeVar("Reply")

PEER_PATH = "/peer/rings"
MOST_TARGETS = 8192  # more than any cluster's members, whose addresses can keep changing


class AgentClient:
    def __init__(self, transport: Transport, tokens: Callable[[], Sequence[bytes]]) -> None:
        self._transport = transport
        self._tokens = tokens
        self._targets: dict[Address, str] = {}
        self._warn = ThrottledWarning(log)

    async def call(self, member: Member, request: Request, reply: type[Reply], timeout: float) -> Reply:
        try:
            return await self.post(member, PEER_PATH, request, reply, timeout)
        except (RefusedError, TlsError) as error:
            self._warn(str(error))
            raise

    async def post(
        self, agent: Address | Member, path: str, request: object, reply: type[Reply], timeout: float
    ) -> Reply:
        """Of two tokens, the second is for an agent that a rotation has yet to bring the first."""
        body = msgspec.json.encode(request)
        async with deadline(agent, timeout):
            for token in self._tokens() or [b""]:
                target = self._targets.get(address_of(agent), "unknown")
                response = await self._exchange(agent, path, body, token, target)
                if response.status == HTTPStatus.UNAUTHORIZED and (told := self._learn(response)) != target:
                    response = await self._exchange(agent, path, body, token, told)
                if response.status != HTTPStatus.UNAUTHORIZED:
                    break
        if response.status == HTTPStatus.UNAUTHORIZED and abs(ahead := _lead(response)) >= signing.MAX_SKEW:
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

    def _learn(self, refusal: Response) -> str:
        told = refusal.headers.get(signing.TARGET, "")
        if len(self._targets) >= MOST_TARGETS:
            self._targets.clear()
        self._targets[refusal.agent] = told[:64] if told.isascii() and told.isalnum() else "unknown"
        return self._targets[refusal.agent]


def _lead(response: Response) -> float:
    """By how many seconds the agent's clock is ahead of this one, or 0 if it does not say."""
    date = email.utils.parsedate_tz(response.headers.get("Date", ""))
    return email.utils.mktime_tz(date) - time.time() if date else 0
