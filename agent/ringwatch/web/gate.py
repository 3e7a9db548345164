"""Lets only signed requests through to the routes that make the agent act."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.cluster.discovery import is_loopback
from ringwatch.config.tokens import Token
from ringwatch.rings.surroundings import PeerError
from ringwatch.web import signing
from ringwatch.web.throttle import ThrottledWarning

log = logging.getLogger(__name__)

BODY_TIMEOUT = 10


class Gate:
    def __init__(self) -> None:
        self._verifier = signing.Verifier()
        self._warn = ThrottledWarning(log)

    def route(
        self, tokens: Sequence[Token], message: Any, act: Callable[[Any], Awaitable[object]]
    ) -> Handler:
        """A handler that passes the body, decoded as `message`, to `act`, and signs what that returns."""
        decoder = msgspec.json.Decoder(message)

        async def handle(request: web.Request) -> web.Response:
            body, token = await self._admit(request, tokens)
            try:
                decoded = decoder.decode(body)
            except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
                raise web.HTTPBadRequest(text=str(error)) from None
            try:
                reply = msgspec.json.encode(await act(decoded))
            except PeerError as error:
                raise web.HTTPConflict(text=str(error)) from None
            response = web.Response(body=reply, content_type="application/json")
            if token:
                signature = signing.sign_reply(token, request.headers[signing.SIGNATURE], reply)
                response.headers[signing.SIGNATURE] = signature
            return response

        return handle

    def unknown_route(self, tokens: Sequence[Token]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            await self._admit(request, tokens)
            raise web.HTTPNotFound(text="this release has no such route")

        return handle

    async def _admit(self, request: web.Request, tokens: Sequence[Token]) -> tuple[bytes, bytes | None]:
        """Return the body, and the token that signed it."""
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                body = await request.read()
        except (TimeoutError, ConnectionError, web.RequestPayloadError):
            raise web.HTTPBadRequest(text="the body did not arrive whole") from None
        try:
            if tokens:
                current = [value for token in tokens for value in token.current]
                return body, self._verifier.verify(current, request.headers, request.path, body)
            # A page in a browser on this machine can post to loopback too, but always names its origin.
            if not is_loopback(request.remote or "") or "Origin" in request.headers:
                raise signing.UnauthorizedError(
                    "this agent has no token, so it only takes calls from loopback"
                )
        except signing.UnauthorizedError as error:
            # Every caller's first request is refused, to tell it the target. Only a later refusal is news.
            if request.headers.get(signing.TARGET) == self._verifier.target:
                self._warn(f"refused a request from {request.remote}: {error}")
            raise web.HTTPUnauthorized(
                text=str(error), headers={signing.TARGET: self._verifier.target}
            ) from None
        return body, None
