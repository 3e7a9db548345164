"""How a thing is doing: a level to draw it by, and words that say so without colour."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from ringwatch.model.findings import Finding


class Level(StrEnum):
    """Worst first."""

    CRITICAL = "critical"
    WARNING = "warning"
    UNKNOWN = "unknown"  # neither healthy nor broken
    INFO = "info"  # known, and no cause for alarm
    OK = "ok"


class Status(NamedTuple):
    level: Level
    text: str  # a word or a cause
    detail: str = ""  # why, if the text leaves that open


OK = Status(Level.OK, "ok")


def unknown(why: str) -> Status:
    return Status(Level.UNKNOWN, "unknown", why)


def with_findings(own: Status, findings: Iterable[Finding], *names: str) -> Status:
    """The first finding that names the device, unless what its reading says is graver."""
    finding = next((each for each in findings if each.device and each.device in names), None)
    if finding is None:
        return own
    found = Status(Level(finding.severity), finding.cause, own.detail)
    return min(found, own, key=lambda status: list(Level).index(status.level))
