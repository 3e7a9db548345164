"""Lists log files, and reads each as blocks of UTF-8, whatever its compression."""

import bz2
import contextlib
import gzip
import io
import itertools
import lzma
import os
import re
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

import webencodings

from ringwatch.model.text import natural_key

STANDARD_INPUT = "-"
BLOCK, SAMPLE = 1 << 20, 4096
MAX_CONTROL_BYTES = 0.03  # of a sample; random bytes have 0.1

_COMPRESSIONS: dict[bytes, Callable[[BinaryIO], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_ARCHIVES = {
    rb"PK\x03\x04": "a zip archive",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"(?s).{256}\0ustar": "a tar archive",
}
_CONTROL_BYTE = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]|\x00+")  # a hole counts once


class UnreadableError(Exception):
    """A file cannot be searched. The message is printed after the file's name."""


def files_in(path: str) -> list[str]:
    """List a directory's files at any depth, `workerlog.2` before `workerlog.10`. A file lists itself."""
    if path == STANDARD_INPUT or not stat.S_ISDIR(_mode(path)):
        return [path]
    # A directory that is not entered is listed too, so that reading it reports the reason.
    found: list[str] = []
    errors: list[OSError] = []
    for folder, folders, names in os.walk(path, onerror=errors.append):
        folders[:] = [name for name in folders if not name.startswith(".")]
        inside = (Path(folder, name) for name in folders)
        found += [str(each) for each in inside if stat.S_ISLNK(_mode(each, follow=False))]
        # Opening a pipe that nobody writes to would wait for ever.
        found += [str(file) for name in names if stat.S_ISREG(_mode(file := Path(folder, name)))]
    found += [error.filename for error in errors]
    return sorted(found, key=natural_key)


def _mode(path: str | Path, *, follow: bool = True) -> int:
    """Return a path's mode. A path that cannot be examined counts as a file."""
    try:
        return Path(path).stat(follow_symlinks=follow).st_mode
    except OSError:
        return stat.S_IFREG


class LogFile:
    """One file, which `job_logs` reads through `content`."""

    def __init__(self, path: str) -> None:
        self._path = path
        name = os.fsencode(path).decode(errors="replace").replace("\n", r"\n")
        self.name = "standard input" if path == STANDARD_INPUT else name
        self.damage = ""  # why the end is missing, if it is
        self.written = 0.0

    def content(self) -> tuple[bytes, Iterator[bytes]]:
        """Return the first block, and all blocks."""
        raw = self._decompressed()
        # A log that was truncated under its writer starts with a hole.
        first = next((block for block in raw if block.strip(b"\0 \t\r\n")), b"")
        if not first:
            raise UnreadableError(self.damage or "is empty")
        return first, itertools.chain([first], raw)

    def _decompressed(self) -> Iterator[bytes]:
        pending = bytearray()
        try:
            with self._open() as file:
                magic = file.peek(8)
                self.written = os.fstat(file.fileno()).st_mtime or time.time()  # a pipe may have no time
                openers = (each for start, each in _COMPRESSIONS.items() if magic.startswith(start))
                if not (opener := next(openers, None)):
                    yield from iter(lambda: file.read(BLOCK), b"")
                    return
                with opener(file) as stream:
                    # `read` would lose the text before a cut, and the end of a log matters most.
                    while piece := stream.read1(BLOCK):
                        pending += piece
                        if len(pending) >= BLOCK:
                            yield bytes(pending)
                            pending.clear()
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile):
            self.damage = "is cut short or damaged"
        except IsADirectoryError:
            raise UnreadableError("is a link to a directory; name it to have it read") from None
        except OSError as error:
            self.damage = f"cannot be read: {error.strerror or error}"
        yield bytes(pending)

    def _open(self) -> contextlib.AbstractContextManager[io.BufferedReader]:
        if self._path == STANDARD_INPUT:
            if not sys.stdin:
                raise UnreadableError("is closed")
            return contextlib.nullcontext(cast("io.BufferedReader", sys.stdin.buffer))
        return Path(self._path).open("rb")


def as_text(start: bytes, content: Iterator[bytes]) -> Iterator[bytes]:
    """Yield a log as UTF-8."""
    if kind := next((kind for magic, kind in _ARCHIVES.items() if re.match(magic, start)), None):
        raise UnreadableError(f"is {kind}; unpack it first")
    texts, _ = webencodings.iter_decode(content, webencodings.UTF8)
    first = next(texts, "").encode()
    sample = first.strip(b"\0")[:SAMPLE]
    if len(_CONTROL_BYTE.findall(sample)) > max(MAX_CONTROL_BYTES * len(sample), 1):
        raise UnreadableError("is binary, or text that must first be saved as UTF-8")
    if not sample.strip():
        raise UnreadableError("is empty")
    yield first
    yield from map(str.encode, texts)
