"""Secrets come from the environment or a file, never from a flag, which any user could read in `ps`."""

import os
from pathlib import Path
from typing import NamedTuple

from ringwatch.config.following import Followed, read_secret
from ringwatch.config.settings import Settings, SettingsError

PEER, PROBE, STATUS = "RINGWATCH_TOKEN", "RINGWATCH_PROBE_TOKEN", "RINGWATCH_STATUS_TOKEN"
MAX_BYTES = 4096


class Token(Followed[tuple[bytes, ...]]):
    """No value, one, or during a rotation two. A file that goes bad never leaves it with none."""

    def __init__(self, variable: str, file: Path | None) -> None:
        super().__init__("token", file, lambda: read_token(variable, file))

    @property
    def value(self) -> bytes | None:
        return next(iter(self.current), None)


class Tokens(NamedTuple):
    peer: Token  # good for every signed route
    probe: Token  # good for what people and prologs do, and not for joining rings
    status: Token  # good for reading alone, since a browser sends it as it is


def read_tokens(settings: Settings) -> Tokens:
    return Tokens(
        peer=Token(PEER, settings.token_file),
        probe=Token(PROBE, settings.probe_token_file),
        status=Token(STATUS, settings.status_token_file),
    )


def read_token(variable: str, file: Path | None) -> tuple[bytes, ...]:
    """Its values, one to a line."""
    content = read_secret("token", file, MAX_BYTES) if file else os.environb.get(variable.encode(), b"")
    values = tuple(line.strip() for line in content.splitlines() if line.strip())
    if len(values) > 1 and any(value.startswith(b"#") for value in values):
        raise SettingsError(f"{file or variable} must not have a comment, which would count as a token")
    # Random bytes can have a line break anywhere, and what stands before it would be easy to guess.
    # The status token has to fit in a header.
    must_be_plain = len(values) > 1 or variable == STATUS
    if len(values) > 2 or (must_be_plain and not all(map(_is_plain, values))):
        raise SettingsError(
            f"{file or variable} must hold one line of plain text, or two during a rotation; "
            "`openssl rand -hex 32` makes a token"
        )
    return values


def _is_plain(value: bytes) -> bool:
    return value.isascii() and value.decode().isprintable()
