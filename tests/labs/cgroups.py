"""Cgroups of version 1, made below this process's own, so that its limits still hold."""

import contextlib
import os
import secrets
from pathlib import Path

from tests.labs.support import wait_for

CGROUPS = Path("/sys/fs/cgroup")
JOIN_CGROUPS = 'for cgroup in $0; do echo $$ >"$cgroup/cgroup.procs"; done; exec "$@"'


def can_make_cgroups():
    return os.access(CGROUPS / "memory" / "tasks", os.W_OK)


def inside(*cgroups):
    """A wrapper that runs its command in them."""
    return ["sh", "-ec", JOIN_CGROUPS, " ".join(map(str, cgroups))]


def own_cgroups():
    """This process's cgroup in each hierarchy of version 1."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers:
            yield CGROUPS / controllers.removeprefix("name=") / path.lstrip("/")


@contextlib.contextmanager
def child_cgroup(parent):
    """Cgroups outlive their processes, so it is removed with all that was made in it."""
    child = parent / f"ringwatch-lab-{secrets.token_hex(4)}"
    child.mkdir()
    for name in ("cpuset.cpus", "cpuset.mems"):  # a new cpuset is empty, and takes no process
        if (parent / name).exists():
            (child / name).write_text((parent / name).read_text())

    def removed():
        with contextlib.suppress(OSError):  # busy until its last process has ended
            for folder, _, _ in os.walk(child, topdown=False):
                Path(folder).rmdir()
        return not child.exists()

    try:
        yield child
    finally:
        wait_for(removed, f"the processes of {child} to end", timeout=120)
