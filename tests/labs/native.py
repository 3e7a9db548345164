"""Builds the shared libraries that stand in for drivers, and caches them between runs."""

import fcntl
import hashlib
import subprocess
import tempfile
from pathlib import Path

from tests.labs.support import CACHE, require_programs

STANDINS = Path(__file__).parent / "standins"
COMMON_FLAGS = ("-shared", "-fPIC", "-pthread", "-O2", "-g", "-Wall", "-Wextra", "-Werror")


def cached_folder(name, fill):
    """The cache's folder `name`, which `fill(folder)` writes once however many processes ask."""
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                draft = Path(scratch) / name
                draft.mkdir()
                fill(draft)
                draft.rename(folder)
    return folder


def build_library(soname, sources, flags=()):
    """Compile the .c and .cc files of the folder `sources` into a library, alone in its directory.

    Paths in `flags` are relative to `sources`, so that all checkouts share one build.
    """
    files = sorted(path for path in sources.iterdir() if path.is_file())
    units = [path for path in files if path.suffix in {".c", ".cc"}]
    is_cxx = any(path.suffix == ".cc" for path in units)
    require_programs("gcc", *(["g++"] if is_cxx else []))
    # gcc picks each file's language by its suffix, where g++ would compile C as C++.
    options = [*COMMON_FLAGS, f"-Wl,-soname,{soname}", *flags, *(["-lstdc++"] if is_cxx else [])]
    digest = hashlib.sha256(repr([options, [(path.name, path.read_bytes()) for path in files]]).encode())

    def compile_into(folder):
        subprocess.run(["gcc", "-o", folder / soname, *units, *options], cwd=sources, check=True)

    return cached_folder(f"{soname}-{digest.hexdigest()[:16]}", compile_into) / soname
