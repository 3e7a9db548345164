"""Tokens and TLS certificates, and reloading them when their files change.

A secret comes from the environment or a file. It never comes from a flag, which any user can read in `ps`.
"""

import asyncio
import functools
import logging
import os
import ssl
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from ringwatch.blocking import ThreadRunner
from ringwatch.config.settings import Settings, SettingsError
from ringwatch.config.sources import read_file

log = logging.getLogger(__name__)

T = TypeVar("T")

READ_TIMEOUT = 5
PEER, PROBE, STATUS = "RINGWATCH_TOKEN", "RINGWATCH_PROBE_TOKEN", "RINGWATCH_STATUS_TOKEN"
MAX_TOKEN_FILE_BYTES = 4096
MAX_PEM_BYTES = 1 << 20  # a system's whole bundle of authorities fits


class ReloadedFile(Generic[T]):
    """The value in a file that can be replaced while the agent runs, as a mounted Secret is.

    `read` may raise SettingsError. At the start that is fatal. Later, the last good value is kept.
    """

    def __init__(self, what: str, file: Path | None, read: Callable[[], T]) -> None:
        self._what = what
        self._file = file
        self._read = read
        self.current = read()

    async def follow(self, interval: float) -> None:
        threads, is_failing = ThreadRunner(), False
        while self._file:
            await asyncio.sleep(interval)
            try:
                before, self.current = self.current, await threads.run(self._what, self._read, READ_TIMEOUT)
            except (SettingsError, OSError) as error:
                if not is_failing:
                    reason = str(error) or f"{self._file} does not answer"
                    log.warning("keeping the last %s: %s", self._what, reason)
                is_failing = True
            else:
                is_failing = False
                if self.current != before:
                    log.info("the %s in %s has changed", self._what, self._file)


def read_secret(what: str, file: Path, max_bytes: int) -> bytes:
    content = read_file(what, file, max_bytes)
    stripped = content.removeprefix(b"\xef\xbb\xbf").strip()  # editors add a byte order mark and a newline
    if not stripped or len(content) > max_bytes:
        raise SettingsError(f"the {what} file {file} must hold between 1 and {max_bytes} bytes")
    return stripped


class Token(ReloadedFile[tuple[bytes, ...]]):
    """A token's values: none if it is unset, and two during a rotation. `value` is the one to sign with."""

    def __init__(self, variable: str, file: Path | None) -> None:
        super().__init__("token", file, lambda: read_token(variable, file))

    @property
    def value(self) -> bytes | None:
        return next(iter(self.current), None)


class Tokens(NamedTuple):
    peer: Token  # allows every signed route
    probe: Token  # allows what people and prologs do, but not joining rings
    status: Token  # allows only reading, because a browser sends it unsigned


def read_tokens(settings: Settings) -> Tokens:
    return Tokens(
        peer=Token(PEER, settings.token_file),
        probe=Token(PROBE, settings.probe_token_file),
        status=Token(STATUS, settings.status_token_file),
    )


def read_token(
    variable: str, file: Path | None, environment: Mapping[str, str] = os.environ
) -> tuple[bytes, ...]:
    """Return the token's values, which are one to a line."""
    content = (
        read_secret("token", file, MAX_TOKEN_FILE_BYTES)
        if file
        else os.fsencode(environment.get(variable, ""))
    )
    values = tuple(line.strip() for line in content.splitlines() if line.strip())
    if len(values) > 1 and any(value.startswith(b"#") for value in values):
        raise SettingsError(f"{file or variable} must not have a comment, which would count as a token")
    # A line break in random bytes would split one token into two, of which the first could be short.
    # The status token must be plain text too, since it goes in an HTTP header.
    must_be_plain = len(values) > 1 or variable == STATUS
    if len(values) > 2 or (must_be_plain and not all(map(_is_plain, values))):
        raise SettingsError(
            f"{file or variable} must hold one line of plain text, or two during a rotation; "
            "`openssl rand -hex 32` makes a token"
        )
    return values


def _is_plain(value: bytes) -> bool:
    return value.isascii() and value.decode().isprintable()


class Trust(NamedTuple):
    """What a client requires of an agent's certificate."""

    authorities: ReloadedFile[ssl.SSLContext]
    server_name: str | None  # None: the name by which the agent is called


class Tls(NamedTuple):
    identity: ReloadedFile[ssl.SSLContext]
    trust: Trust


def read_tls(settings: Settings) -> Tls | None:
    certificate, key, authorities = settings.tls_cert_file, settings.tls_key_file, settings.tls_ca_file
    if not (certificate and key and authorities):
        return None

    def read() -> ssl.SSLContext:
        contents = (
            read_secret("certificate", certificate, MAX_PEM_BYTES),
            read_secret("key", key, MAX_PEM_BYTES),
        )
        return _server_context(certificate, key, contents)

    return Tls(
        ReloadedFile("certificate", certificate, read), read_trust(authorities, settings.tls_server_name)
    )


def read_trust(file: Path, server_name: str | None) -> Trust:
    def read() -> ssl.SSLContext:
        return _client_context(file, read_secret("CA", file, MAX_PEM_BYTES))

    return Trust(ReloadedFile("CA", file, read), server_name)


@functools.lru_cache(maxsize=1)
def _server_context(certificate: Path, key: Path, _contents: tuple[bytes, bytes]) -> ssl.SSLContext:
    """Load the files, as `ssl` cannot load bytes. `_contents` only makes the cache miss when they change."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")  # or OpenSSL would ask at the terminal
    except OSError as error:
        if isinstance(error, ssl.SSLError) and str(error.reason).endswith(("_TOO_SMALL", "_TOO_WEAK")):
            raise SettingsError(f"OpenSSL finds {certificate} too weak ({error.reason})") from None
        raise SettingsError(
            f"{certificate} and {key} must be a certificate and its own key, in PEM and with no password"
        ) from None
    return context


@functools.lru_cache(maxsize=1)
def _client_context(file: Path, content: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cadata=content.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError):
        raise SettingsError(f"the CA file {file} must hold certificates in PEM") from None
    return context
