"""Readies this process for NCCL, which reads its environment at its first call."""

from __future__ import annotations

import os

import gids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LOG_BYTES = 1 << 16


class Log:
    """NCCL's debug log, which the worker sends to the agent with its report."""

    def __init__(self) -> None:
        # A file in memory needs no writable disk and leaves nothing behind.
        self._file = os.memfd_create("nccl-log")
        os.environ["NCCL_DEBUG_FILE"] = f"/proc/self/fd/{self._file}"

    def read(self) -> str:
        """Return the start of the log, which shows the path that NCCL chose and the first error."""
        return os.pread(self._file, LOG_BYTES, 0).decode(errors="replace")


def choose_gid(settings: dict[str, Any]) -> None:
    """Pin NCCL to the host's GID. By itself it may take a pod's, or GID 0, which does not route."""
    if "gid" in settings:
        index, _ = gids.roce_v2_gid(settings["port_folder"], settings["gid"])
        os.environ["NCCL_IB_GID_INDEX"] = str(index)
