"""Writes the start and the end of each finding to the log."""

import logging
from collections.abc import Iterable

from ringwatch.model.findings import Finding

log = logging.getLogger(__name__)


class Journal:
    def __init__(self) -> None:
        self._open: dict[tuple[str, str], Finding] = {}

    def note(self, findings: Iterable[Finding]) -> None:
        before, self._open = self._open, {(each.cause, each.place): each for each in findings}
        for key, each in self._open.items():
            if key not in before:
                log.warning("%s %s: %s. Fix: %s", each.severity, each.cause, each.evidence, each.fix)
        for cause, place in before.keys() - self._open.keys():
            log.info("%s has cleared%s", cause, f" on {place}" if place else "")
