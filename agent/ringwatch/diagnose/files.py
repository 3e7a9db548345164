"""Turns paths into blocks of text in which ASCII is ASCII, whatever the compression and the encoding."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import os
import re
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

STANDARD_INPUT = "-"
BLOCK, SAMPLE = 1 << 20, 4096
MAX_CONTROL_BYTES = 0.03  # random bytes have a tenth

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
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL_BYTE = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]")


class UnreadableError(Exception):
    """The message is for the user, after the file's name."""


def files_in(path: str) -> list[str]:
    """The path itself, or what a directory holds at any depth, with `workerlog.2` before `workerlog.10`."""
    if path == STANDARD_INPUT or not stat.S_ISDIR(_mode(path)):
        return [path]
    # What is not entered is listed too, so that reading it tells the user why.
    found: list[str] = []
    errors: list[OSError] = []
    for folder, folders, names in os.walk(path, onerror=errors.append):
        folders[:] = [name for name in folders if not name.startswith(".")]
        inside = (Path(folder, name) for name in folders)
        found += [str(each) for each in inside if stat.S_ISLNK(_mode(each, follow=False))]
        # Opening a pipe that nobody writes to would wait for ever.
        found += [str(file) for name in names if stat.S_ISREG(_mode(file := Path(folder, name)))]
    found += [error.filename for error in errors]
    return sorted(found, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))


def _mode(path: str | Path, *, follow: bool = True) -> int:
    """What cannot be examined counts as a file."""
    try:
        return Path(path).stat(follow_symlinks=follow).st_mode
    except OSError:
        return stat.S_IFREG


class LogFile:
    def __init__(self, path: str) -> None:
        self._path = path
        name = os.fsencode(path).decode(errors="replace").replace("\n", r"\n")
        self.name = "standard input" if path == STANDARD_INPUT else name
        self.damage = ""  # why the end is missing, if it is

    def blocks(self) -> Iterator[bytes]:
        raw = self._decompressed()
        # A log that was truncated under its writer starts with a hole.
        first = next((block for block in raw if block.strip(b"\0 \t\r\n")), b"")
        if not first:
            raise UnreadableError(self.damage or "is empty")
        if kind := next((kind for magic, kind in _ARCHIVES.items() if re.match(magic, first)), None):
            raise UnreadableError(f"is {kind}; unpack it first")
        recode = _recoder(first)
        first = recode(first)
        sample = first.strip(b"\0")[:SAMPLE].replace(b"\0", b"")
        if len(_CONTROL_BYTE.findall(sample)) > max(MAX_CONTROL_BYTES * len(sample), 1):
            raise UnreadableError("is binary, not a log")
        if not sample.strip():
            raise UnreadableError("is empty")
        yield first
        yield from map(recode, raw)

    def _decompressed(self) -> Iterator[bytes]:
        pending = bytearray()
        try:
            with self._open() as file:
                magic = file.peek(8)
                opener = next(
                    (each for start, each in _COMPRESSIONS.items() if magic.startswith(start)), None
                )
                if not opener:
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


def _recoder(first: bytes) -> Callable[[bytes], bytes]:
    """UTF-8, GBK and their like are searched as they are. Only wide encodings need decoding."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if first.startswith(mark)), None)
    sample = first[:SAMPLE]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if not encoding and max(even, odd) > max(len(sample) // 8, 8 * min(even, odd)):
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    if not encoding:
        return lambda block: block
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    return lambda block: decoder.decode(block).encode()
