"""Decides who may read the page and the status API."""

import base64
import binascii
import hmac

from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.config.settings import SettingsError
from ringwatch.config.tokens import Tokens

CHALLENGE = {"WWW-Authenticate": 'Basic realm="ringwatch", charset="UTF-8"'}


class StatusAccess:
    def __init__(self, mode: str, tokens: Tokens) -> None:
        if mode == "token" and not tokens.status.current:
            raise SettingsError(
                "status_access is token, but there is none: set RINGWATCH_STATUS_TOKEN or --status-token-file"
            )
        if mode == "token" and set(tokens.status.current) & {*tokens.peer.current, *tokens.probe.current}:
            raise SettingsError("browsers send the status token as it is, so it must differ from the others")
        self._mode = mode
        self._token = tokens.status

    def guard(self, handler: Handler) -> Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            self._admit(request)
            return await handler(request)

        return guarded

    def _admit(self, request: web.Request) -> None:
        if self._mode == "off":
            raise web.HTTPNotFound(text="the page and the status API are off: see status_access\n")
        if self._mode == "token":
            offered = _offered_token(request.headers.get("Authorization", ""))
            if not any(hmac.compare_digest(offered, token) for token in self._token.current):
                raise web.HTTPUnauthorized(text="this needs the status token\n", headers=CHALLENGE)


def _offered_token(authorization: str) -> bytes:
    """A bearer token, or a browser's password under any user name."""
    scheme, _, credentials = authorization.encode(errors="surrogateescape").partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    try:
        return base64.b64decode(credentials).partition(b":")[2] if scheme.lower() == b"basic" else b""
    except binascii.Error:
        return b""
