"""Reads and writes the one file that survives a restart. Without it the agent runs all the same."""

import contextlib
import fcntl
import functools
import logging
import os
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ringwatch.blocking import ThreadRunner, is_shortage
from ringwatch.model.catalogue.node import STATE_NOT_SAVED
from ringwatch.model.findings import Finding
from ringwatch.model.state import FORMAT, SavedState

log = logging.getLogger(__name__)

LOAD_TIMEOUT, LAST_SAVE_TIMEOUT = 1.8, 0.3  # SIGTERM waits for either
SAVE_TIMEOUT = 5
LOCK_WAIT, LOCK_POLL = 1, 0.05  # for an agent that is just exiting
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
MACHINE_FILES = ("class/dmi/id/product_uuid", "class/dmi/id/product_name")  # in sysfs


class StateInUseError(Exception):
    """Another running agent has the same state directory."""


class _Header(msgspec.Struct):
    format: int


class StateFile:
    """Every call blocks on the disk."""

    def __init__(self, folder: Path, node: str = "", sysfs: Path | None = None) -> None:
        self._path = folder / "state.json"
        self._written = b""
        self._lock: int | None = None
        self._node = node
        self._boot_id = _text(BOOT_ID)
        identity = [_text(sysfs / name) for name in MACHINE_FILES] if sysfs else [""]
        self._collector_manager = " ".join(identity) if identity[0] else ""

    def load(self) -> SavedState:
        """Raises StateInUseError."""
        with contextlib.suppress(OSError):  # `save` says what is wrong with the folder
            self._take_lock(LOCK_WAIT)
        try:
            content = self._path.read_bytes()
            if (found := msgspec.json.decode(content, type=_Header).format) != FORMAT:
                raise ValueError(f"it has format {found}, and this release reads {FORMAT}")
            memory = msgspec.json.decode(content, type=SavedState)
        except (FileNotFoundError, NotADirectoryError):
            return SavedState()
        except (OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
            if is_shortage(error):
                raise  # nothing is wrong with the file
            log.warning("starting without %s: %s%s", self._path, error, self._set_aside(".unreadable"))
            return SavedState()
        if whose := self._other_owner(memory):
            log.warning("starting without %s: it is %s%s", self._path, whose, self._set_aside(".other"))
            return SavedState()
        return memory if memory.boot_id == self._boot_id else memory.after_reboot()

    def encode(self, memory: SavedState) -> bytes:
        """This one call does not block. The agent goes on changing its memory while `save` runs."""
        stamped = replace(memory, boot_id=self._boot_id, node=self._node, machine=self._collector_manager)
        return msgspec.json.encode(stamped)

    def save(self, content: bytes) -> None:
        """Raises OSError or StateInUseError."""
        if content == self._written and os.path.exists(self._path):  # noqa: PTH110 - Path's own can raise
            return
        self._take_lock(0)
        draft = self._path.with_suffix(".draft")
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # a broken node is often switched off, not shut down
            draft.replace(self._path)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()  # a disk that is full needs the room
            raise
        self._written = content

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _take_lock(self, wait: float) -> None:
        """The lock is on a file, not on the folder, since only that works across the nodes of an NFS."""
        path = self._path.with_suffix(".lock")
        if self._lock is not None and path.exists():
            return
        self.close()
        path.parent.mkdir(parents=True, exist_ok=True)
        lock, deadline = os.open(path, os.O_RDWR | os.O_CREAT, 0o600), time.monotonic() + wait
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() < deadline:
                    time.sleep(LOCK_POLL)
                    continue
                os.close(lock)
                raise StateInUseError(f"another agent is running with the state_dir {path.parent}") from None
            except OSError as error:
                log.warning("cannot lock %s, so give no other agent this folder: %s", path, error.strerror)
            self._lock = lock
            return

    def _other_owner(self, memory: SavedState) -> str:
        """A cloned image or a moved disk brings a file along that says nothing of this machine."""
        if memory.node and memory.node != self._node:
            return f"that of the node {memory.node}"
        is_elsewhere = (
            memory.machine and self._collector_manager and memory.machine != self._collector_manager
        )
        return "from another machine" if is_elsewhere else ""

    def _set_aside(self, suffix: str) -> str:
        try:
            return f"; it is kept as {self._path.replace(self._path.with_suffix(suffix))}"
        except OSError:
            return ""


class StateKeeper:
    """The same file, off the event loop: a disk that hangs must not stop the agent."""

    def __init__(self, folder: Path, node: str = "", sysfs: Path | None = None) -> None:
        self._folder = folder
        self._file = StateFile(folder, node, sysfs)
        self._threads = ThreadRunner()
        self._has_loaded = False
        self.error = ""  # why the latest state is not on the disk

    async def load(self) -> SavedState:
        """Raises StateInUseError."""
        try:
            memory = await self._threads.run("state file", self._file.load, LOAD_TIMEOUT)
        except OSError as error:
            self.error = f"cannot read {self._folder}: {_in_words(error)}; restart to read it"
            log.warning("starting without the state file: %s", self.error)
            return SavedState()
        self._has_loaded = True
        return memory

    async def save(self, memory: SavedState, timeout: float = SAVE_TIMEOUT) -> None:
        if not self._has_loaded:
            return  # the file may hold faults and holds that this run knows nothing of
        save = functools.partial(self._file.save, self._file.encode(memory))
        try:
            await self._threads.run("state file", save, timeout)
        except OSError as error:
            self.error = f"cannot write to {self._folder}: {_in_words(error)}"
        except StateInUseError as error:
            self.error = str(error)
        else:
            self.error = ""

    def findings(self) -> list[Finding]:
        return [STATE_NOT_SAVED.found(self.error)] if self.error else []


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _in_words(error: OSError) -> str:
    return error.strerror or "the disk does not answer in time"
