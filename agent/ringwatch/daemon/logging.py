"""Writes log lines, as text or JSON, to standard error."""

import json
import logging
import os
import threading
from collections import deque
from datetime import UTC, datetime

STDERR = 2
MAX_WAITING_LINES = 1000
WRITE_WAIT = 0.05  # a caller waits this long for its line to be written, so that a crash seldom loses one
FLUSH_WAIT = 0.2


class LogWriter(logging.Handler):
    """Writes log lines on a thread, so that a stalled pipe or disk cannot stop the agent.

    It counts the lines that it cannot write, and logs the count once writing works again.
    """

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
            if len(self._waiting) >= MAX_WAITING_LINES:
                self._lost += 1
                return
            self._waiting.append(line)
            self._changed.notify_all()
            if len(self._waiting) == 1:
                self._changed.wait_for(lambda: not self._waiting, WRITE_WAIT)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, FLUSH_WAIT)

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                line, lost = self._waiting[0], self._lost
            is_reported = lost > 0 and self._write(self._line(_loss_report(lost)))
            is_written = self._write(line)
            with self._changed:
                self._lost += (0 if is_written else 1) - (lost if is_reported else 0)
                self._waiting.popleft()
                self._changed.notify_all()

    def _write(self, line: bytes) -> bool:
        """Write to the descriptor directly. A thread stuck with sys.stderr's lock would hang the exit."""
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


def configure(form: str, level: str) -> None:
    _fill_standard_descriptors()
    handler = LogWriter(STDERR)
    handler.setFormatter(_JsonFormatter() if form == "json" else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("ringwatch").setLevel(level.upper())
    logging.captureWarnings(capture=True)


def _fill_standard_descriptors() -> None:
    """Open /dev/null on closed descriptors from 0 to 2, so that no socket gets one and receives the log."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        pass
    os.close(descriptor)


def _time(record: logging.LogRecord) -> str:
    return (
        datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    )


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802 - the base class's name
        # Messages quote peers, drivers and the kernel, none of which may start a line or move the cursor.
        message = "".join(each if each.isprintable() else repr(each)[1:-1] for each in record.message)
        return f"{_time(record)} {record.levelname:<7} {message}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)
