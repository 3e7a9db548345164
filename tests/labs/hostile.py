"""Ways to make a machine hostile to one agent, and to nothing else that runs on it."""

import contextlib
import fcntl
import os
import resource
import signal
import subprocess
import threading
from pathlib import Path

from tests.labs.agent import TOKEN, Agent
from tests.labs.cluster import Cluster
from tests.labs.support import require, require_programs, require_root, wait_for


def ringing_pair(folder, host="127.0.0.1"):
    """Two agents that ring with each other, not started yet."""
    settings = {"host": host, "interval": "0.5s", "probe_timeout": "2s"}
    agents = {
        number: Agent(
            folder / f"node{number}", f"node{number}", environment={"RINGWATCH_TOKEN": TOKEN}, **settings
        )
        for number in (1, 2)
    }
    for agent in agents.values():
        agent.settings["peers"] = ",".join(each.address for each in agents.values())
    return Cluster(agents)


def after_shell(script):
    """A wrapper that runs a script, and then becomes the agent."""
    return ["sh", "-ec", f'{script}\nexec "$@"', "-"]


def with_own_mounts(script):
    require_root()
    require_programs("unshare", "nsenter", "mount")
    return ["unshare", "--mount", *after_shell(script)]


def run_among_mounts_of(agent, *command):
    subprocess.run(["nsenter", "--target", str(agent.process.pid), "--mount", *command], check=True)


def as_seen_by(agent, path):
    return Path(f"/proc/{agent.process.pid}/root{path}")


@contextlib.contextmanager
def full_pipe(path):
    """Makes a named pipe with no room left, and yields the end that nobody reads."""
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as pipe:
        while pipe.write(b"\n" * 4096):
            pass
        yield pipe


@contextlib.contextmanager
def no_descriptors(pid):
    """The process keeps what it has open, and can open nothing more."""
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, hard))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))


@contextlib.contextmanager
def no_threads():
    """This process can start none, since no address space has room for such a stack."""
    usual = threading.stack_size(1 << 60)
    try:
        yield
    finally:
        threading.stack_size(usual)


@contextlib.contextmanager
def opening_hangs(path):
    """By a lease, which the kernel honours for 45 s. Yields a function that says whether anyone waits."""

    def takes_lease():
        with contextlib.suppress(BlockingIOError):  # somebody has the file open
            return fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK) == 0

    with Path(path).open("rb") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the usual SIGIO would end this process
        wait_for(takes_lease, "a lease")
        yield lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK


class WallClock:
    """The wall clock of the processes that have `environment`. Their other clocks go on evenly."""

    def __init__(self, file, offset=0):
        library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
        require(library, "the package libfaketime; `make test` installs it")
        self._file = file
        self.environment = {
            "LD_PRELOAD": library,
            "FAKETIME_TIMESTAMP_FILE": file,
            "FAKETIME_NO_CACHE": 1,
            "FAKETIME_DONT_FAKE_MONOTONIC": 1,
            "FAKETIME_FORCE_MONOTONIC_FIX": 0,  # with it, a thread that waits for the GIL spins
        }
        self.set_offset(offset)

    def set_offset(self, seconds):
        draft = self._file.with_suffix(".draft")
        draft.write_text(f"{seconds:+d}\n")
        draft.replace(self._file)
