"""Writes log lines on a thread, so that a reader or a disk that stalls cannot stop the agent."""

import logging
import os
import threading
from collections import deque

MOST_WAITING_LINES = 1000
PATIENCE = 0.05  # seconds for which a caller waits for its line, so that a crash seldom loses one
EXIT_PATIENCE = 0.2


class LogWriter(logging.Handler):
    """Lines that cannot be written are counted, and the count is logged once the log works again."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._waiting: deque[bytes] = deque()  # the first is being written
        self._changed = threading.Condition()
        self._lost = 0
        self._is_mid_line = False
        threading.Thread(target=self._keep_writing, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._line(record)
        except Exception:  # noqa: BLE001 - a bad call to the log must not end its caller
            self.handleError(record)
            return
        with self._changed:
            if len(self._waiting) >= MOST_WAITING_LINES:
                self._lost += 1
                return
            self._waiting.append(line)
            self._changed.notify_all()
            if len(self._waiting) == 1:
                self._changed.wait_for(lambda: not self._waiting, PATIENCE)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, EXIT_PATIENCE)

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                line, lost = self._waiting[0], self._lost
            is_told = lost > 0 and self._write(self._line(_loss_report(lost)))
            is_written = self._write(line)
            with self._changed:
                self._lost += (0 if is_written else 1) - (lost if is_told else 0)
                self._waiting.popleft()
                self._changed.notify_all()

    def _write(self, line: bytes) -> bool:
        """Not through sys.stderr, whose lock would hang the exit if this thread were stuck with it."""
        rest = b"\n" + line if self._is_mid_line else line
        try:
            while rest:
                count = os.write(self._descriptor, rest)
                self._is_mid_line = not rest[:count].endswith(b"\n")
                rest = rest[count:]
        except OSError:
            return False
        return True


def _loss_report(lost: int) -> logging.LogRecord:
    text = "%d log lines were lost while the log could not be written"
    return logging.LogRecord(__name__, logging.WARNING, __file__, 0, text, (lost,), None)
