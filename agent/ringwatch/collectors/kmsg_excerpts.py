"""Keeps the kernel log's lines around each hardware error, for the node's history.

The lines stay out of readings, which are served without a token: any line may name a user's process.
"""

from collections import deque
from datetime import UTC, datetime
from itertools import islice

from ringwatch.collectors.kmsg_messages import KernelEvent
from ringwatch.model.kernel import EventCount, Gravity

LINES_AROUND = 10  # on each side
SECONDS_AROUND = 60
MAX_EXCERPTS = 64

_Line = tuple[float, str]  # when it was logged, and its text


class KernelExcerpts:
    """The latest lines, and those around the latest burst of each error. `EventCounters` feeds it."""

    def __init__(self) -> None:
        self._latest: deque[_Line] = deque(maxlen=4 * LINES_AROUND)
        self._excerpts: dict[KernelEvent, tuple[float, list[_Line]]] = {}
        self._growing: list[tuple[float, int, list[_Line]]] = []  # each with its last time and length

    def add(self, logged: float, text: str) -> None:
        self._latest.append(line := (logged, text))
        if self._growing:
            self._growing = [each for each in self._growing if logged <= each[0] and len(each[2]) < each[1]]
            for *_, lines in self._growing:
                lines.append(line)

    def mark(self, event: KernelEvent) -> None:
        """Keep the lines around the event that was just logged, before a flood replaces them."""
        logged, _ = self._latest[-1]
        if event in self._excerpts and abs(logged - self._excerpts[event][0]) < SECONDS_AROUND:
            return
        before = islice(self._latest, max(len(self._latest) - LINES_AROUND - 1, 0), None)
        lines = [line for line in before if line[0] >= logged - SECONDS_AROUND]
        self._excerpts.pop(event, None)
        self._excerpts[event] = logged, lines
        self._growing.append((logged + SECONDS_AROUND, len(lines) + LINES_AROUND, lines))
        if len(self._excerpts) > MAX_EXCERPTS:
            del self._excerpts[min(self._excerpts, key=lambda each: list(Gravity).index(each.gravity))]

    def around_error(self, count: EventCount) -> tuple[str, ...]:
        event = KernelEvent(count.source, count.pci_address, count.event, count.gravity)
        _, lines = self._excerpts.get(event, (0, [(count.last_seen, count.text)]))
        return tuple(map(_stamped, lines))

    def around_time(self, time: float) -> tuple[str, ...]:
        near = [line for line in self._latest if abs(line[0] - time) <= SECONDS_AROUND]
        return tuple(map(_stamped, near[-LINES_AROUND:]))


def _stamped(line: _Line) -> str:
    return f"{datetime.fromtimestamp(line[0], UTC):%T} {line[1]}"
