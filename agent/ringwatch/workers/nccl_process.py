"""Readies this process for NCCL, which reads its environment at its first call."""

from __future__ import annotations

import os

import gids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LOG_BYTES = 1 << 16


class Log:
    def __init__(self) -> None:
        # A file in memory needs no writable disk and leaves nothing behind.
        self._file = os.memfd_create("nccl-log")
        os.environ["NCCL_DEBUG_FILE"] = f"/proc/self/fd/{self._file}"

    def read(self) -> str:
        """The start of the log holds the proof of the path and the first error; the rest follows from it."""
        return os.pread(self._file, LOG_BYTES, 0).decode(errors="replace")


def choose_gid(settings: dict[str, Any]) -> None:
    """By itself NCCL would take a pod's GID as readily as the host's, or GID 0, which does not route."""
    if "gid" in settings:
        index, _ = gids.roce_v2_gid(settings["port_folder"], settings["gid"])
        os.environ["NCCL_IB_GID_INDEX"] = str(index)
