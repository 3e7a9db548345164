"""Turns totals into what they rose by lately. A total from before the agent started is history."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ringwatch.health.rule import Key, Rise, Values

SAMPLES_PER_WINDOW = 30


class _Sample(NamedTuple):
    time: float
    value: float
    # Sums since the first sample, so that any two samples give the rise between them.
    amount: float = 0
    rising_seconds: float = 0

    def next(self, time: float, value: float) -> "_Sample":
        if value <= self.value:
            return self._replace(time=time, value=value)
        return _Sample(time, value, self.amount + value - self.value, self.rising_seconds + time - self.time)


class Counters:
    def __init__(self, window: float) -> None:
        self._window = window
        self._samples: dict[Key, deque[_Sample]] = {}

    def add(self, values: Values, now: float, longest_gap: float) -> None:
        """A counter that has gone unread for longer than its window and `longest_gap` starts afresh."""
        oldest = now - max(self._window, longest_gap)
        self._samples = {key: each for key, each in self._samples.items() if each[-1].time >= oldest}
        for key, value in values:
            if value is None:
                continue
            if samples := self._samples.get(key):
                self._append(samples, samples[-1].next(now, value))
            else:
                self._samples[key] = deque([_Sample(now, value)])

    def rises(self) -> dict[Key, Rise]:
        ends = ((key, each[0], each[-1]) for key, each in self._samples.items() if len(each) > 1)
        return {
            key: Rise(
                last.amount - first.amount, last.time - first.time, last.rising_seconds - first.rising_seconds
            )
            for key, first, last in ends
            if last.time > first.time
        }

    def forget(self, is_meant: Callable[[Key], bool]) -> None:
        self._samples = {key: each for key, each in self._samples.items() if not is_meant(key)}

    def _append(self, samples: deque[_Sample], sample: _Sample) -> None:
        if len(samples) > 1 and samples[-1].time - samples[-2].time < self._window / SAMPLES_PER_WINDOW:
            samples.pop()
        samples.append(sample)
        while len(samples) > 2 and samples[1].time <= sample.time - self._window:
            samples.popleft()
