"""Decides who may read the page and the status API."""

import base64
import binascii
import hmac
import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.config.settings import SettingsError
from ringwatch.config.tokens import Tokens

log = logging.getLogger(__name__)

CHALLENGE = {"WWW-Authenticate": 'Basic realm="ringwatch", charset="UTF-8"'}
MUST_DIFFER = "browsers send the status token as it is, so it must differ from the others"


class StatusAccess:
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

    def guard(self, handler: Handler) -> Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            self._admit(request)
            return await handler(request)

        return guarded

    def _admit(self, request: web.Request) -> None:
        if self._mode == "off":
            raise web.HTTPNotFound(text="the page and the status API are off: see status_access\n")
        if self._mode == "token":
            self._warn_of_a_bad_rotation()
            offered = _offered_token(request.headers.get("Authorization", ""))
            if not any(hmac.compare_digest(offered, token) for token in self._tokens.status.current):
                raise web.HTTPUnauthorized(text="this needs the status token\n", headers=CHALLENGE)

    def _warn_of_a_bad_rotation(self) -> None:
        """Only in the log: a refusal would tell the reader what else the token opens."""
        signs = _status_token_signs(self._tokens)
        if signs and not self._has_warned:
            log.error("%s; until it does, this agent cannot start again", MUST_DIFFER)
        self._has_warned = signs


def _status_token_signs(tokens: Tokens) -> bool:
    return not {*tokens.peer.current, *tokens.probe.current}.isdisjoint(tokens.status.current)


def _offered_token(authorization: str) -> bytes:
    """A bearer token, or a browser's password under any user name."""
    scheme, _, credentials = authorization.encode(errors="surrogateescape").partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    try:
        return base64.b64decode(credentials).partition(b":")[2] if scheme.lower() == b"basic" else b""
    except binascii.Error:
        return b""
