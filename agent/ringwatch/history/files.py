"""Keeps the history in two SQLite files with the same rows, so that either can repair the other.

SQLite does not notice a changed byte inside a row, so each row has a checksum. The checksum also lets rows be
picked out of a file that SQLite can no longer open.
"""

import contextlib
import itertools
import logging
import os
import re
import sqlite3
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from ringwatch.model.history import Checkpoint, Event

log = logging.getLogger(__name__)

FORMAT = 1  # SQLite's `user_version`
NAMES = "history.db", "history-copy.db"
PAGE_BYTES = 8192  # an event fits in one page, so its bytes lie together
MAX_SALVAGE_BYTES = 16 << 20
ROW = re.compile(rb"([0-9a-f]{8})(\{[^\n\0]*\n)")
SCHEMA = "CREATE TABLE history (id INTEGER PRIMARY KEY, checksum TEXT NOT NULL, json TEXT NOT NULL)"
DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT

Row = Event | Checkpoint
Rows = dict[int, Row]


class HistoryFiles:
    """Both files. Its calls block on the disk, so `History` makes them on a thread, one at a time."""

    def __init__(self, folder: Path, node: str) -> None:
        self._copies = [_Copy(folder / name) for name in NAMES]
        self._node = node

    def read(self) -> Rows:
        """Return every row that either file has. Raises OSError if that cannot be known for now."""
        found: list[Rows] = []
        errors = []
        for copy in self._copies:
            try:
                found.append(copy.read(self._node))
            except OSError as error:
                found.append({})
                errors.append(error)
        # Every saved event is in both files, so one undamaged file is enough.
        if errors and not any(
            each and not copy.is_damaged for copy, each in zip(self._copies, found, strict=True)
        ):
            raise errors[0]
        rows: Rows = {}
        for each in sorted(found, key=lambda each: checkpoint_of(each).revision):
            rows |= each
        for copy, each in zip(self._copies, found, strict=True):
            if each != rows:
                copy.good_stamp = None  # the next write rebuilds it
        return rows

    def write(self, rows: Mapping[int, Row], changed: Collection[int]) -> None:
        """Make both files hold `rows`. `changed` has the IDs changed since the last write. Raises OSError."""
        errors = []
        for copy in self._copies:
            try:
                copy.write(rows, changed)
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]


def checkpoint_of(rows: Mapping[int, Row]) -> Checkpoint:
    row = rows.get(0)
    return row if isinstance(row, Checkpoint) else Checkpoint()


class _Copy:
    """One of the two files."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.good_stamp: tuple[int, ...] | None = None  # its `_stamp` when its rows were last right
        self.is_damaged = False

    def read(self, node: str) -> Rows:
        if self._stamp() is None:
            return {}
        try:
            with _connected(self._path) as database:
                if (found := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                    return self._set_aside(f"format-{found}", f"it has format {found}, and not {FORMAT}")
                if database.execute("PRAGMA quick_check(1)").fetchone()[0] != b"ok":
                    raise _DamageError("its pages do not fit together")
                decoded = [_decoded(*each) for each in database.execute("SELECT checksum, json FROM history")]
            rows = {row.id: row for row in decoded if row}
            if len(rows) < len(decoded):
                raise _DamageError("a row has a wrong checksum")
            self.good_stamp = self._stamp()
        except _DamageError as error:
            rows, self.is_damaged = self._salvage(), True
            log.warning("%s is damaged (%s); %d rows of it can be read", self._path, error, len(rows))
        if (owner := checkpoint_of(rows).node) not in ("", node):
            return self._set_aside("other", f"it is that of the node {owner}")
        return rows

    def write(self, rows: Mapping[int, Row], changed: Collection[int]) -> None:
        # A file that something else has changed or removed is written anew.
        if self.good_stamp is None or self.good_stamp != self._stamp():
            self._rebuild(rows.values())
        elif changed:
            try:
                self._update(rows, changed)
            except _DamageError:
                self.is_damaged = True
                self._rebuild(rows.values())
            except OSError:
                # SQLite has rolled back, and the caller sends the changes again.
                self.good_stamp = self._stamp()
                raise
        self.good_stamp = self._stamp()

    def _update(self, rows: Mapping[int, Row], changed: Collection[int]) -> None:
        with _connected(self._path) as database, database:
            database.execute("PRAGMA secure_delete = ON")  # or `_salvage` would find old rows
            gone = ((number,) for number in changed if number not in rows)
            database.executemany("DELETE FROM history WHERE id = ?", gone)
            _insert(database, (rows[number] for number in changed if number in rows))

    def _rebuild(self, rows: Iterable[Row]) -> None:
        """Write a new file, and only then put it in the old one's place."""
        draft = self._path.with_suffix(".draft")
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))  # it names users' jobs
            with _connected(draft) as database, database:
                database.execute(f"PRAGMA page_size = {PAGE_BYTES}")
                database.execute("PRAGMA journal_mode = OFF")
                database.execute("PRAGMA secure_delete = ON")
                database.execute(f"PRAGMA user_version = {FORMAT}")
                database.execute(SCHEMA)
                _insert(database, rows)
            Path(f"{self._path}-journal").unlink(missing_ok=True)  # SQLite would apply it to the new file
            if self.is_damaged and self._stamp():
                self._path.replace(f"{self._path}.damaged")
            draft.replace(self._path)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()  # a disk that is full needs the room
            raise
        self.is_damaged = False
        _sync_folder(self._path.parent)

    def _salvage(self) -> Rows:
        content = bytearray()
        with self._path.open("rb") as file:
            for offset in range(0, min(os.fstat(file.fileno()).st_size, MAX_SALVAGE_BYTES), PAGE_BYTES):
                with contextlib.suppress(OSError):  # a bad sector
                    content += os.pread(file.fileno(), PAGE_BYTES, offset)
        decoded = (_decoded(*each.groups()) for each in ROW.finditer(bytes(content)))
        return {row.id: row for row in decoded if row}

    def _set_aside(self, suffix: str, why: str) -> Rows:
        """Rename the file to an unused name, and return no rows."""
        names = (Path(f"{self._path}.{suffix}{f'.{n}' if n else ''}") for n in itertools.count())
        kept = self._path.replace(next(name for name in names if not name.exists()))
        self.good_stamp, self.is_damaged = None, False
        log.warning("starting without %s: %s; it is kept as %s", self._path, why, kept)
        return {}

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


class _DamageError(OSError):
    """The file is not a whole history."""


@contextlib.contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    """Open the database, and turn SQLite's errors into OSError."""
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.text_factory = bytes
            database.execute("PRAGMA synchronous = EXTRA")  # a broken node is often switched off
            database.execute("PRAGMA cache_size = 32")
            yield database
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
        # A bad sector reads as an I/O error.
        is_damage = code & 0xFF in DAMAGE or code == sqlite3.SQLITE_IOERR_READ
        raise (_DamageError if is_damage else OSError)(str(error)) from None
    except UnicodeError:  # SQLite's message quotes the damaged schema.
        raise _DamageError("its schema cannot be read") from None


def _insert(database: sqlite3.Connection, rows: Iterable[Row]) -> None:
    encoded = ((row.id, msgspec.json.encode(row) + b"\n") for row in rows)
    values = ((number, _checksum(text).decode(), text.decode()) for number, text in encoded)
    database.executemany("REPLACE INTO history VALUES (?, ?, ?)", values)


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)


def _decoded(checksum: object, text: object) -> Row | None:
    if not isinstance(text, bytes) or checksum != _checksum(text):
        return None
    try:
        if text.startswith(b'{"id":0,'):
            return msgspec.json.decode(text, type=Checkpoint)
        return msgspec.json.decode(text, type=Event)
    except msgspec.MsgspecError:
        return None


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
