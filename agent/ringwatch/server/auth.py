"""Decides who may call the agent: signatures on the routes that act, `status_access` on those that read."""

import asyncio
import base64
import binascii
import hmac
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.api import signing
from ringwatch.cluster.discovery import is_loopback
from ringwatch.config.secrets import Token, Tokens
from ringwatch.config.settings import SettingsError
from ringwatch.model.protocol import PeerError
from ringwatch.model.text import ThrottledWarning

log = logging.getLogger(__name__)

BODY_TIMEOUT = 10
ONLY_LOOPBACK = "this agent has no token, so it only takes calls from loopback"


class SignatureAuth:
    """Lets only signed requests reach the routes that make the agent act. `routes` wraps each.

    An agent that has no token accepts unsigned requests, from loopback only.
    """

    def __init__(self) -> None:
        self._verifier = signing.Verifier()
        self._warn = ThrottledWarning(log)

    def route(
        self, tokens: Sequence[Token], message: Any, act: Callable[[Any], Awaitable[object]]
    ) -> Handler:
        """Make a handler that decodes the body as `message`, passes it to `act`, and signs the reply."""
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
        """Make a handler that answers 404, but only to a caller that has the token."""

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
            if not _is_local(request):
                raise signing.UnauthorizedError(ONLY_LOOPBACK)
        except signing.UnauthorizedError as error:
            # A caller learns the target from the refusal of its first request, so that one is not logged.
            if request.headers.get(signing.TARGET) == self._verifier.target:
                self._warn(f"refused a request from {request.remote}: {error}")
            raise web.HTTPUnauthorized(
                text=str(error), headers={signing.TARGET: self._verifier.target}
            ) from None
        return body, None


def _is_local(request: web.Request) -> bool:
    """Whether a local program sent the request. A browser's POST comes from loopback too, but has Origin."""
    return is_loopback(request.remote or "") and "Origin" not in request.headers


CHALLENGE = {"WWW-Authenticate": 'Basic realm="ringwatch", charset="UTF-8"'}
MUST_DIFFER = "browsers send the status token as it is, so it must differ from the others"


class StatusAccess:
    """Applies the setting `status_access` to the page and the status API."""

    def __init__(self, mode: str, tokens: Tokens) -> None:
        if mode == "token" and not tokens.status.current:
            raise SettingsError(
                "status_access is token, but there is none: set RINGWATCH_STATUS_TOKEN or --status-token-file"
            )
        if mode == "token" and _status_token_signs(tokens):
            raise SettingsError(MUST_DIFFER)
        self._mode = mode
        self._tokens = tokens
        self._has_warned = False

    def guard(self, handler: Handler, *, is_private: bool = False) -> Handler:
        """Wrap a handler. A private route always needs the status token, or loopback if no token is set."""

        async def guarded(request: web.Request) -> web.StreamResponse:
            self._admit(request, is_private=is_private)
            return await handler(request)

        return guarded

    def _admit(self, request: web.Request, *, is_private: bool) -> None:
        if self._mode == "off":
            raise web.HTTPNotFound(text="the page and the status API are off: see status_access\n")
        if is_private and not any(token.current for token in self._tokens):
            if not _is_local(request):
                raise web.HTTPUnauthorized(text=f"{ONLY_LOOPBACK}\n")
        elif is_private or self._mode == "token":
            self._warn_of_a_bad_rotation()
            if not offers_token(request, self._tokens.status.current):
                needed = "a token" if is_private else "the status token"
                raise web.HTTPUnauthorized(text=f"this needs {needed}\n", headers=CHALLENGE)

    def _warn_of_a_bad_rotation(self) -> None:
        """Log if the status token equals a signing token.

        Refusing the request would reveal that to the caller.
        """
        signs = _status_token_signs(self._tokens)
        if signs and not self._has_warned:
            log.error("%s; until it does, this agent cannot start again", MUST_DIFFER)
        self._has_warned = signs


def _status_token_signs(tokens: Tokens) -> bool:
    return not {*tokens.peer.current, *tokens.probe.current}.isdisjoint(tokens.status.current)


def offers_token(request: web.Request, tokens: Sequence[bytes]) -> bool:
    offered = _offered_token(request.headers.get("Authorization", ""))
    return any(hmac.compare_digest(offered, token) for token in tokens)


def _offered_token(authorization: str) -> bytes:
    """Return the bearer token, or a browser's password under any user name."""
    scheme, _, credentials = authorization.encode(errors="surrogateescape").partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    try:
        return base64.b64decode(credentials).partition(b":")[2] if scheme.lower() == b"basic" else b""
    except binascii.Error:
        return b""
