"""Secrets come from the environment or a file, never from a flag, which any user could read in `ps`."""

import asyncio
import functools
import logging
import os
from pathlib import Path
from typing import NamedTuple

from ringwatch.blocking import Offloader
from ringwatch.config.settings import SettingsError

log = logging.getLogger(__name__)

MAX_BYTES = 4096
READ_TIMEOUT = 5


class Token:
    """One that comes from a file follows it, as when a mounted Secret changes."""

    def __init__(self, variable: str, file: Path | None) -> None:
        self._variable = variable
        self._file = file
        self.value = read_token(variable, file)

    async def follow(self, interval: float) -> None:
        """While the file is unusable the last token stands, so the agent never falls open."""
        offloader, is_failing = Offloader(), False
        read = functools.partial(read_token, self._variable, self._file)
        while self._file:
            await asyncio.sleep(interval)
            try:
                before, self.value = self.value, await offloader.run("token file", read, READ_TIMEOUT)
            except (SettingsError, TimeoutError) as error:
                if not is_failing:
                    log.warning("keeping the last token: %s", str(error) or f"{self._file} does not answer")
                is_failing = True
            else:
                is_failing = False
                if self.value != before:
                    log.info("the token in %s has changed", self._file)


class Tokens(NamedTuple):
    peer: Token  # good for every signed route
    probe: Token  # good for what people and prologs do, and not for joining rings
    status: Token  # good for reading alone, since a browser sends it as it is


def read_token(variable: str, file: Path | None) -> bytes | None:
    if file is None:
        return os.environb.get(variable.encode(), b"").strip() or None
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"cannot read the token file {file}: {error.strerror}") from None
    token = content.removeprefix(b"\xef\xbb\xbf").strip()  # editors add a byte order mark and a newline
    if not token or len(content) > MAX_BYTES:
        raise SettingsError(f"the token file {file} must hold between 1 and {MAX_BYTES} bytes")
    return token
