"""Certificates for the listener, and trust in other agents' certificates."""

import functools
import ssl
from pathlib import Path
from typing import NamedTuple

from ringwatch.config.following import Followed, read_secret
from ringwatch.config.settings import Settings, SettingsError

MAX_BYTES = 1 << 20  # a system's whole bundle of authorities fits


class Trust(NamedTuple):
    """What a caller asks of an agent's certificate."""

    authorities: Followed[ssl.SSLContext]
    server_name: str | None  # None: the name by which the agent is called


class Tls(NamedTuple):
    identity: Followed[ssl.SSLContext]
    trust: Trust


def read_tls(settings: Settings) -> Tls | None:
    certificate, key, authorities = settings.tls_cert_file, settings.tls_key_file, settings.tls_ca_file
    if not (certificate and key and authorities):
        return None

    def read() -> ssl.SSLContext:
        contents = read_secret("certificate", certificate, MAX_BYTES), read_secret("key", key, MAX_BYTES)
        return _server_context(certificate, key, contents)

    return Tls(Followed("certificate", certificate, read), read_trust(authorities, settings.tls_server_name))


def read_trust(file: Path, server_name: str | None) -> Trust:
    def read() -> ssl.SSLContext:
        return _client_context(file, read_secret("CA", file, MAX_BYTES))

    return Trust(Followed("CA", file, read), server_name)


@functools.lru_cache(maxsize=1)
def _server_context(certificate: Path, key: Path, _contents: tuple[bytes, bytes]) -> ssl.SSLContext:
    """Python loads these from files only. Their contents just tell the cache when to do so again."""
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
