"""Follows the kernel log: /dev/kmsg, or a plain file of its records that grows."""

import asyncio
import contextlib
import os
import stat
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from ringwatch.model.gpu import GpuCheckpoint, GpuReading
from ringwatch.model.kernel import Gravity, KernelReading, Remedy, Source
from ringwatch.model.xid_codes import RECOVERY_ACTION_CHANGED
from ringwatch.sensors.base import SensorError
from ringwatch.sensors.gpu_resets import ResetWatch
from ringwatch.sensors.kmsg_messages import Recovery
from ringwatch.sensors.kmsg_tally import Tally

RECORD_BYTES = 8192  # /dev/kmsg returns one record a read, and refuses a buffer too short for it
TURN_SECONDS = 0.002  # how long a read keeps the event loop before it lets others run
READ_SECONDS = 2.0  # what a flood leaves unread after this long waits for the next read
REST_SECONDS = 0.02  # after each turn between reads, so that an endless flood costs a tenth of a core


class KernelLogSensor:
    def __init__(self, path: Path, gpus: Callable[[], GpuReading | None] = lambda: None) -> None:
        self._path = path
        self._gpus = gpus
        self._descriptor: int | None = None
        self._partial_line = b""
        self._caught_up_at = 0.0
        self._resting: asyncio.TimerHandle | None = None
        self._tally = Tally()
        self._resets = ResetWatch()
        self._started = time.time()
        self._last_fault = -1  # the number of the latest record of a GPU's or NVSwitch's fault

    def restore(self, checkpoints: Mapping[str, GpuCheckpoint]) -> None:
        """Take the checkpoints of an earlier agent in this boot, to detect a GPU reset between the two."""
        self._resets.restore(checkpoints)
        self._last_fault = max((each.position for each in checkpoints.values()), default=-1)

    def checkpoints(self) -> dict[str, GpuCheckpoint]:
        return self._resets.checkpoints(self._last_fault)

    async def read(self) -> KernelReading:
        """Count what was logged since the last read; the first starts with the oldest record."""
        deadline = time.monotonic() + READ_SECONDS
        try:
            self._open()
            while self._read_for_one_turn():
                if time.monotonic() > deadline:
                    break
                await asyncio.sleep(0)
        except OSError as error:
            self._let_go()
            raise SensorError(
                f"cannot read the kernel log {self._path}: {error.strerror}; it takes root or CAP_SYSLOG, "
                "and in a container the host's /dev/kmsg and privileged mode"
            ) from error
        self._note_resets()
        return self._tally.reading()

    async def close(self) -> None:
        """Let go of the log. The counts stay, and a later read goes on from them."""
        self._let_go()

    def _note_resets(self) -> None:
        reading = self._tally.reading()
        events = (*reading.events_of(Source.NVIDIA), *reading.events_of(Source.NVSWITCH))
        faults = [event.sequence for event in events if event.gravity is not Gravity.HARMLESS]
        self._last_fault = max([self._last_fault, *faults])
        # Only for a line from before the start is every reading of NVML sure to be newer.
        asked = {
            xid.pci_address
            for xid in reading.xids
            if (xid.code, xid.gravity) == (RECOVERY_ACTION_CHANGED, Gravity.FATAL)
            and xid.last_seen < self._started
        }
        for address, position in self._resets.look(self._gpus(), self._tally.position, asked).items():
            self._tally.note_repair(Recovery(Source.NVIDIA, address, Remedy.RESET), position)

    def _open(self) -> None:
        if self._descriptor is not None and _was_rotated(self._descriptor, self._path):
            self._let_go()
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            self._partial_line = b""
            self._tally.expect_replay()
            self._watch(self._descriptor)

    def _watch(self, descriptor: int) -> None:
        """Read records as they come: the flood that follows a fault can overwrite it within seconds."""
        with contextlib.suppress(PermissionError):  # A plain file cannot be watched, and loses nothing.
            asyncio.get_running_loop().add_reader(descriptor, self._take_a_turn, descriptor)

    def _take_a_turn(self, descriptor: int) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(descriptor)
        try:
            self._read_for_one_turn()
        except OSError:
            self._let_go()  # The next read opens it again, and reports what lasts.
        else:
            self._resting = loop.call_later(REST_SECONDS, self._watch, descriptor)

    def _let_go(self) -> None:
        if self._resting:
            self._resting.cancel()
        if self._descriptor is not None:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None

    def _read_for_one_turn(self) -> bool:
        """Return whether more is waiting."""
        if self._descriptor is None:
            raise SensorError("the kernel log sensor was closed during the read")
        turn_ends = time.monotonic() + TURN_SECONDS
        while time.monotonic() < turn_ends:
            try:
                chunk = os.read(self._descriptor, RECORD_BYTES)
            except BlockingIOError:
                chunk = b""
            except BrokenPipeError:
                # The kernel overwrote unread records. The next read gives the oldest that is left.
                self._tally.note_overrun()
                continue
            if not chunk:
                self._caught_up_at = time.time()
                return False
            self._count(chunk)
        return True

    def _count(self, chunk: bytes) -> None:
        lines, _, partial_line = (self._partial_line + chunk).rpartition(b"\n")
        # Only the start of a line matters, so an endless one need not be kept.
        self._partial_line = partial_line[:RECORD_BYTES]
        self._tally.add(lines, logged_after=self._caught_up_at)


def _was_rotated(descriptor: int, path: Path) -> bool:
    """Whether a plain file was replaced or truncated."""
    opened = os.fstat(descriptor)
    if not stat.S_ISREG(opened.st_mode):
        return False
    return not os.path.samestat(opened, path.stat()) or opened.st_size < os.lseek(descriptor, 0, os.SEEK_CUR)
