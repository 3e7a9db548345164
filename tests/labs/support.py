"""What every lab needs: a cache, a way to say that it cannot run, and waiting for a condition."""

import asyncio
import os
import shutil
import time
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "ringwatch-labs"


def require(condition, reason):
    """Skip a test whose lab cannot run here. In CI a missing lab is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this lab needs {reason}")


def require_programs(*names):
    for name in names:
        require(shutil.which(name), f"the program {name}; `make test` installs it")


def require_root():
    require(os.geteuid() == 0, "root")


def third_party_data(name):
    """A folder of other projects' captures, which is kept beside the checkout and never in it."""
    folder = REPOSITORY.parent / "shared" / "data" / name
    if not folder.is_dir():
        pytest.skip(f"the third-party captures are not at {folder}")
    return folder


def soak(*values):
    """A test's parameters that only repeat others, as at a larger size, and so run in `make soak`."""
    return pytest.param(*values, marks=pytest.mark.soak)


def shell_script(path, commands):
    path.write_text(f"#!/bin/sh\n{commands}\n")
    path.chmod(0o755)
    return path


def wait_for(condition, what, timeout=30, pause=0.05):
    """Return the first true value of `condition()`. `what` may be a function, called on failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(pause)
    return value


async def until(condition, what):
    """`wait_for`, with the event loop running meanwhile."""
    return await asyncio.to_thread(wait_for, condition, what)
