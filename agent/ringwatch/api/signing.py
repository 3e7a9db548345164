"""Signs requests and replies with a shared token. docs/api.md gives the format."""

import hashlib
import hmac
import secrets
import time
from collections.abc import Callable, Mapping, Sequence

TARGET, TIME, NONCE, SIGNATURE = (f"X-Ringwatch-{name}" for name in ("Target", "Time", "Nonce", "Signature"))
MAX_SKEW = 300  # seconds between two clocks
MAX_NONCES = 100_000
MAX_NONCE_LENGTH = 64


class UnauthorizedError(Exception):
    """A request is refused. The caller sees the message, so it must say nothing of the token."""


def sign_request(token: bytes, target: str, path: str, body: bytes, now: float) -> dict[str, str]:
    headers = {TARGET: target, TIME: str(int(now)), NONCE: secrets.token_hex(16)}
    return {**headers, SIGNATURE: _request_signature(token, headers, path, body)}


def sign_reply(token: bytes, request_signature: str, body: bytes) -> str:
    """Sign a reply. Replies need it because a peer's offer decides where a worker sends its traffic."""
    return _mac(token, ["reply", request_signature], body)


def matches(signature: str, expected: str) -> bool:
    return signature.isascii() and hmac.compare_digest(signature, expected)


class Verifier:
    """Checks signatures for `SignatureAuth`, and accepts each request only once.

    A request is signed for `target`, a random name for one run of one agent, which callers learn from a 401.
    So it cannot be replayed to another agent, or to this one after a restart has lost the nonces.
    """

    def __init__(self, wall: Callable[[], float] = time.time) -> None:
        self._wall = wall
        # Grouped by the request's time: a single large set would be copied again and again as nonces expire.
        self._nonces: dict[int, set[str]] = {}
        self.target = secrets.token_hex(16)

    def verify(self, tokens: Sequence[bytes], headers: Mapping[str, str], path: str, body: bytes) -> bytes:
        """Return the token that signed the request."""
        if not all(name in headers for name in (TARGET, TIME, NONCE, SIGNATURE)):
            raise UnauthorizedError("the request is not signed")
        if headers[TARGET] != self.target:
            raise UnauthorizedError("the request is signed for another agent")
        for token in tokens:
            if matches(headers[SIGNATURE], _request_signature(token, headers, path, body)):
                self._admit_once(headers[TIME], headers[NONCE])
                return token
        raise UnauthorizedError("the signature is wrong: the tokens differ")

    def _admit_once(self, sent: str, nonce: str) -> None:
        now = self._wall()
        well_formed = sent.isdecimal() and max(len(sent), len(nonce)) <= MAX_NONCE_LENGTH
        if not well_formed or abs(now - int(sent)) > MAX_SKEW:
            raise UnauthorizedError(f"the request's time is more than {MAX_SKEW} s from this agent's clock")
        for expired in [second for second in self._nonces if second + MAX_SKEW < now]:
            del self._nonces[expired]
        seen = self._nonces.setdefault(int(sent), set())
        if nonce in seen:
            raise UnauthorizedError("the request has been seen before")
        seen.add(nonce)
        if sum(map(len, self._nonces.values())) >= MAX_NONCES:
            # A new target voids everything signed so far, so all of it can be forgotten.
            self._nonces.clear()
            self.target = secrets.token_hex(16)


def _request_signature(token: bytes, headers: Mapping[str, str], path: str, body: bytes) -> str:
    return _mac(token, ["request", headers[TARGET], path, headers[TIME], headers[NONCE]], body)


def _mac(token: bytes, fields: list[str], body: bytes) -> str:
    head = "".join(f"{field}\n" for field in fields).encode(errors="replace")
    return hmac.new(token, head + body, hashlib.sha256).hexdigest()
