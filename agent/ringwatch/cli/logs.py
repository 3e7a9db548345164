"""Log lines on standard error, for people or for machines."""

import json
import logging
import os
from datetime import UTC, datetime

from ringwatch.cli.log_writer import LogWriter

STDERR = 2


def configure(form: str, level: str) -> None:
    _fill_standard_descriptors()
    handler = LogWriter(STDERR)
    handler.setFormatter(_JsonFormatter() if form == "json" else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("ringwatch").setLevel(level.upper())
    logging.captureWarnings(capture=True)


def _fill_standard_descriptors() -> None:
    """The number of one that is closed would go to the next socket, and log lines with it."""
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
