"""Reads and writes the one file that survives a restart. Without it the agent runs all the same."""

import contextlib
import functools
import logging
import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ringwatch.blocking import Offloader, is_shortage
from ringwatch.model.memory import FORMAT, Memory

log = logging.getLogger(__name__)

LOAD_TIMEOUT, SAVE_TIMEOUT = 1.8, 0.3  # SIGTERM waits for either
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _Header(msgspec.Struct):
    format: int


class StateFile:
    """Both calls block on the disk."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "state.json"
        self._written = b""
        self._failing = False
        try:
            self.boot_id = BOOT_ID.read_text().strip()
        except OSError:
            self.boot_id = ""

    def load(self) -> Memory:
        """What was saved in this boot. A reboot resets the cards, so older verdicts no longer hold."""
        try:
            content = self._path.read_bytes()
            if (found := msgspec.json.decode(content, type=_Header).format) != FORMAT:
                raise ValueError(f"it has format {found}, and this release reads {FORMAT}")
            memory = msgspec.json.decode(content, type=Memory)
        except (FileNotFoundError, NotADirectoryError):
            return Memory()
        except (OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
            if is_shortage(error):
                raise  # nothing is wrong with the file
            log.warning("starting without %s: %s%s", self._path, error, self._set_aside())
            return Memory()
        return memory if memory.boot_id == self.boot_id else Memory()

    def save(self, content: bytes) -> None:
        """Takes an encoded Memory, since the agent goes on changing it while this runs."""
        if content == self._written and os.path.exists(self._path):  # noqa: PTH110 - Path's own can raise
            return
        # No fsync: the file only has to outlive the process, not the kernel.
        draft = self._path.with_suffix(".draft")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content)
            draft.replace(self._path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()  # a disk that is full needs the room
            if not self._failing:
                log.warning(
                    "cannot write %s, so a restart would forget faults: %s", self._path, error.strerror
                )
            self._failing = True
        else:
            if self._failing:
                log.info("%s can be written again", self._path)
            self._written, self._failing = content, False

    def _set_aside(self) -> str:
        try:
            return f"; it is kept as {self._path.replace(self._path.with_suffix('.unreadable'))}"
        except OSError:
            return ""


class StateKeeper:
    """The same file, off the event loop: a disk that hangs must not stop the agent."""

    def __init__(self, folder: Path) -> None:
        self._file = StateFile(folder)
        self._offloader = Offloader()
        self._has_loaded = False
        self._is_late = False

    async def load(self) -> Memory:
        try:
            memory = await self._offloader.run("state file", self._file.load, LOAD_TIMEOUT)
        except OSError as error:
            log.warning("starting without the state file: %s; restart to read it", _in_words(error))
            return Memory()
        self._has_loaded = True
        return memory

    async def save(self, memory: Memory) -> None:
        if not self._has_loaded:
            return  # the file may hold faults and holds that this run knows nothing of
        content = msgspec.json.encode(replace(memory, boot_id=self._file.boot_id))
        try:
            await self._offloader.run("state file", functools.partial(self._file.save, content), SAVE_TIMEOUT)
        except OSError as error:
            if not self._is_late:
                log.warning("a restart may forget the latest changes: %s", _in_words(error))
            self._is_late = True
        else:
            self._is_late = False


def _in_words(error: OSError) -> str:
    return error.strerror or "the disk under state_dir does not answer in time"
