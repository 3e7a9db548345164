"""Keeps up with secrets that are replaced on disk, as a mounted Secret's are."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from ringwatch.blocking import Offloader
from ringwatch.config.settings import SettingsError

log = logging.getLogger(__name__)

T = TypeVar("T")

READ_TIMEOUT = 5


class Followed(Generic[T]):
    """`read` raises SettingsError. At the start that is fatal; later the last good value stands."""

    def __init__(self, what: str, file: Path | None, read: Callable[[], T]) -> None:
        self._what = what
        self._file = file
        self._read = read
        self.current = read()

    async def follow(self, interval: float) -> None:
        offloader, is_failing = Offloader(), False
        while self._file:
            await asyncio.sleep(interval)
            try:
                before, self.current = self.current, await offloader.run(self._what, self._read, READ_TIMEOUT)
            except (SettingsError, OSError) as error:
                if not is_failing:
                    reason = str(error) or f"{self._file} does not answer"
                    log.warning("keeping the last %s: %s", self._what, reason)
                is_failing = True
            else:
                is_failing = False
                if self.current != before:
                    log.info("the %s in %s has changed", self._what, self._file)


def read_secret(what: str, file: Path, most_bytes: int) -> bytes:
    try:
        with file.open("rb") as stream:
            content = stream.read(most_bytes + 1)
    except OSError as error:
        raise SettingsError(f"cannot read the {what} file {file}: {error.strerror}") from None
    stripped = content.removeprefix(b"\xef\xbb\xbf").strip()  # editors add a byte order mark and a newline
    if not stripped or len(content) > most_bytes:
        raise SettingsError(f"the {what} file {file} must hold between 1 and {most_bytes} bytes")
    return stripped
