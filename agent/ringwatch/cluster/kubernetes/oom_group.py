"""Keeps an OOM kill of a probe from taking the agent with it.

On cgroup v2 the kubelet sets `memory.oom.group` on each container, and the kernel then kills all of its
processes together. No field of a pod turns that off, but a privileged container can write the file.
"""

import asyncio
import contextlib
import logging
from pathlib import Path

from ringwatch.blocking import is_shortage

log = logging.getLogger(__name__)

INTERVAL = 10  # the runtime may set it again when the kubelet updates the container's resources


async def keep_oom_group_off(cgroups: Path) -> None:
    if not (setting := _own_setting(cgroups)):
        return
    while True:
        try:
            if setting.read_text().strip() == "1":
                setting.write_text("0")
        except OSError as error:
            if not is_shortage(error):
                log.warning(
                    "an OOM kill of a probe will also end the agent, which cannot write %s (%s); "
                    "make the container privileged, or set singleProcessOOMKill on the kubelet",
                    setting,
                    error.strerror,
                )
                return
        await asyncio.sleep(INTERVAL)


def _own_setting(cgroups: Path) -> Path | None:
    """Return the file of this container's cgroup. Cgroup v1 has none."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            setting = cgroups / line.removeprefix("0::/") / "memory.oom.group"
            if line.startswith("0::/") and setting.exists():
                return setting
    return None
