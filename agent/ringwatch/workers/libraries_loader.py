"""Asks the dynamic loader which file a name leads to."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import subprocess
from collections.abc import Callable, Sequence

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Answer = dict[str, Any]

RTLD_DI_LINKMAP = 2


class LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def first_that_loads(names: Sequence[str]) -> ctypes.CDLL:
    """Try each name in turn. If none loads, raise the last one's error."""
    for name in names[:-1]:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name, use_errno=True)
    return ctypes.CDLL(names[-1], use_errno=True)


def path_of(library: ctypes.CDLL) -> str:
    entry = ctypes.POINTER(LinkMap)()
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), RTLD_DI_LINKMAP, ctypes.byref(entry))
    name: bytes = entry.contents.name
    return os.path.abspath(name.decode(errors="replace"))


def apart(load: Callable[[], Answer]) -> Answer:
    """Run `load` in a child process: a loaded library shadows others of its name, and may crash."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            try:
                answer = load()
            except (OSError, AttributeError) as error:
                answer = {"error": str(error)}
            os.write(writer, json.dumps(answer).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return json.loads(text) if text else {"error": "the process that loaded it crashed"}


def dependencies(library: str) -> dict[str, str | None]:
    """Return the file for each name that a library needs, or None, as `ldd` does. None of them runs."""
    with open("/proc/self/maps") as maps:
        loader = re.findall(r"/\S*/ld-[^/\s]*\.so\S*", maps.read())[0]
    tracing = {**os.environ, "LD_TRACE_LOADED_OBJECTS": "1"}
    listing = subprocess.run([loader, library], env=tracing, capture_output=True, check=False).stdout
    # What is preloaded has a path and no name.
    entries = re.findall(
        r"^\t(?:(\S+) => )?(?:not found|(/.*) \(0x\w+\))$", os.fsdecode(listing), re.MULTILINE
    )
    return {
        name or os.path.basename(path): os.path.normpath(path) if path else None for name, path in entries
    }
