"""Reads and writes state.json, which keeps faults, holds and the equipment list through a restart.

If the file cannot be read or written, the agent still runs, and reports `state_not_saved`.
"""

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

LOAD_TIMEOUT, LAST_SAVE_TIMEOUT = 1.8, 0.3  # short, because SIGTERM waits for either
SAVE_TIMEOUT = 5
LOCK_WAIT, LOCK_POLL = 1, 0.05  # for an agent that is just exiting
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class StateInUseError(Exception):
    """Another running agent has the same state directory."""


class _FormatOnly(msgspec.Struct):
    """The one field that every format has. It is read first."""

    format: int


class StateFile:
    """The state file and its lock. Its calls block on the disk, so StateKeeper makes them on a thread."""

    def __init__(self, folder: Path, node: str = "", sysfs: Path | None = None) -> None:
        self._path = folder / "state.json"
        self._written = b""
        self._lock: int | None = None
        self._node = node
        self._boot_id = boot_id()
        self._machine = _machine_identity(sysfs) if sysfs else ""

    def load(self) -> SavedState:
        """Lock the folder and read the state. Raises StateInUseError.

        A file that is unreadable, or comes from another node or machine, is renamed and the state starts
        empty. After a reboot, only what outlasts one is returned.
        """
        with contextlib.suppress(OSError):  # If the folder is unusable, `save` reports it.
            self._take_lock(LOCK_WAIT)
        try:
            content = self._path.read_bytes()
            if (found := msgspec.json.decode(content, type=_FormatOnly).format) != FORMAT:
                raise ValueError(f"it has format {found}, and this release reads {FORMAT}")
            state = msgspec.json.decode(content, type=SavedState)
        except (FileNotFoundError, NotADirectoryError):
            return SavedState()
        except (OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
            if is_shortage(error):
                raise  # The agent is out of file descriptors, and the file is fine.
            log.warning("starting without %s: %s%s", self._path, error, self._set_aside(".unreadable"))
            return SavedState()
        if origin := self._foreign_origin(state):
            log.warning("starting without %s: it is %s%s", self._path, origin, self._set_aside(".other"))
            return SavedState()
        return state if state.boot_id == self._boot_id else state.after_reboot()

    def encode(self, state: SavedState) -> bytes:
        """Encode the state, without blocking. The agent can then change it while `save` writes the bytes."""
        stamped = replace(state, boot_id=self._boot_id, node=self._node, machine=self._machine)
        return msgspec.json.encode(stamped)

    def save(self, content: bytes) -> None:
        """Replace the file atomically, if the content has changed. Raises OSError or StateInUseError."""
        if content == self._written and os.path.exists(self._path):  # noqa: PTH110 - Path.exists can raise
            return
        self._take_lock(0)
        draft = self._path.with_suffix(".draft")
        try:
            draft.touch(0o600)  # it has the process IDs of users' jobs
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
        """Lock state.lock, unless this agent has it. On NFS, only a file's lock works across nodes."""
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

    def _foreign_origin(self, state: SavedState) -> str:
        """Say where the state comes from, as after cloning an image. Return "" if it is this node's."""
        if state.node and state.node != self._node:
            return f"that of the node {state.node}"
        is_elsewhere = state.machine and self._machine and state.machine != self._machine
        return "from another machine" if is_elsewhere else ""

    def _set_aside(self, suffix: str) -> str:
        """Rename the file, and return the words that say so in the log."""
        try:
            return f"; it is kept as {self._path.replace(self._path.with_suffix(suffix))}"
        except OSError:
            return ""


class StateKeeper:
    """Loads and saves the state for the agent, on a thread: a disk that hangs must not stop the agent."""

    def __init__(self, folder: Path, node: str = "", sysfs: Path | None = None) -> None:
        self._folder = folder
        self._file = StateFile(folder, node, sysfs)
        self._threads = ThreadRunner()
        self._has_loaded = False
        self.error = ""  # why the latest state is not on the disk

    async def load(self) -> SavedState:
        """Return the saved state, or an empty one if the disk fails. Raises StateInUseError."""
        try:
            state = await self._threads.run("state file", self._file.load, LOAD_TIMEOUT)
        except OSError as error:
            self.error = f"cannot read {self._folder}: {_reason(error)}; restart to read it"
            log.warning("starting without the state file: %s", self.error)
            return SavedState()
        self._has_loaded = True
        return state

    async def save(self, state: SavedState, timeout: float = SAVE_TIMEOUT) -> None:
        if not self._has_loaded:
            return  # Do not overwrite faults and holds that this run could not read.
        save = functools.partial(self._file.save, self._file.encode(state))
        try:
            await self._threads.run("state file", save, timeout)
        except OSError as error:
            self.error = f"cannot write to {self._folder}: {_reason(error)}"
        except StateInUseError as error:
            self.error = str(error)
        else:
            self.error = ""

    def findings(self) -> list[Finding]:
        return [STATE_NOT_SAVED.found(self.error)] if self.error else []


def boot_id() -> str:
    return _text(BOOT_ID)


def _machine_identity(sysfs: Path) -> str:
    """Return the machine's UUID and product name, or "" if the UUID cannot be read."""
    uuid, product = (_text(sysfs / "class/dmi/id" / name) for name in ("product_uuid", "product_name"))
    return f"{uuid} {product}" if uuid else ""


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _reason(error: OSError) -> str:
    return error.strerror or "the disk does not answer in time"
