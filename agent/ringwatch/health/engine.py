"""Runs the rules, and keeps their state: grace periods, peaks, counters' history and current findings."""

import logging
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.collectors.base import STALE_INTERVALS
from ringwatch.health.rule import Facts, Increase, Key, Rule, RuleHistory, Undecided, Values
from ringwatch.model.findings import Finding, ranked
from ringwatch.model.health import RuleState, Symptom

log = logging.getLogger(__name__)


SAMPLES_PER_WINDOW = 30


class _Sample(NamedTuple):
    time: float
    value: float
    # Sums since the first sample, so that any two samples give the rise between them.
    amount: float = 0
    rising_seconds: float = 0

    def next(self, time: float, value: float) -> "_Sample":
        if value <= self.value:
            return _Sample(time, value, self.amount, self.rising_seconds)
        return _Sample(time, value, self.amount + value - self.value, self.rising_seconds + time - self.time)


class Counters:
    """Turns one rule's counters into their increases within a window. The first reading is the baseline."""

    def __init__(self, window: float) -> None:
        self._window = window
        self._samples: dict[Key, deque[_Sample]] = {}

    def add(self, values: Values, now: float, longest_gap: float) -> None:
        """Add one reading. A counter unread for longer than its window and `longest_gap` starts afresh."""
        oldest = now - max(self._window, longest_gap)
        self._samples = {key: each for key, each in self._samples.items() if each[-1].time >= oldest}
        for key, value in values:
            if value is None:
                continue
            if samples := self._samples.get(key):
                self._append(samples, samples[-1].next(now, value))
            else:
                self._samples[key] = deque([_Sample(now, value)])

    def increases(self) -> dict[Key, Increase]:
        ends = ((key, each[0], each[-1]) for key, each in self._samples.items() if len(each) > 1)
        return {
            key: Increase(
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


class Engine:
    """Runs every rule when the health monitor calls `look`.

    Times are in seconds after boot, so they stay valid through a restart of the agent.
    """

    def __init__(self, rules: Sequence[Rule], saved: Mapping[str, RuleState]) -> None:
        self._runners = {
            rule.cause.name: _Runner(rule, saved.get(rule.cause.name, RuleState())) for rule in rules
        }

    def look(self, facts: Facts, now: float) -> None:
        for runner in self._runners.values():
            runner.look(facts, now)

    def findings(self) -> list[Finding]:
        symptoms = (each for runner in self._runners.values() for each in runner.symptoms.values())
        return [symptom.finding for symptom in symptoms if symptom.raised]

    def symptoms(self) -> list[Finding]:
        """Return the findings with those still in their grace period, for a caller that looks only once."""
        return [each.finding for runner in self._runners.values() for each in runner.symptoms.values()]

    def clear(self, cause: str, device: str, port: int | None = None) -> None:
        """Dismiss a finding. Without a port, dismiss those of all the device's ports."""
        if runner := self._runners.get(cause):
            runner.clear(device, port)

    def saved_states(self) -> dict[str, RuleState]:
        states = {cause: runner.state() for cause, runner in self._runners.items()}
        return {cause: state for cause, state in states.items() if state != RuleState()}


PORT_IN_KEY = re.compile(r"\S*/(\d+) ")  # as in "0000:18:00.0/2 rate"


class _Runner:
    """One rule and its state, inside the engine."""

    def __init__(self, rule: Rule, state: RuleState) -> None:
        self._rule = rule
        self.symptoms = dict(state.symptoms)  # by place
        self._peaks = _flat(state.peaks)
        self._dismissed = _flat(state.dismissed)
        self._counters = Counters(rule.window)
        self._counted: object = None
        self._first_look: float | None = None
        self._last_look: float | None = None
        # A restart loses the counters' history, so these findings are kept until a whole window has been
        # watched.
        self._inherited = {place for place, each in self.symptoms.items() if each.raised and rule.window}
        self._has_failed = False

    def look(self, facts: Facts, now: float) -> None:
        try:
            self._note(facts, now)
            history = RuleHistory(
                peaks=self._peaks,
                dismissed=self._dismissed,
                increases=self._counters.increases(),
                previous={place: symptom.finding for place, symptom in self.symptoms.items()},
            )
            verdicts = list(self._rule.check(facts, history))
        except Exception:
            if not self._has_failed:  # a bug in one rule must not silence the others
                log.exception("internal error in the rule %s", self._rule.cause.name)
            self._has_failed = True
            return
        found = _merged(each for each in verdicts if isinstance(each, Finding))
        self._move_to_ports(found)
        undecided = {each.device for each in verdicts if isinstance(each, Undecided)}
        self._inherited -= found.keys()
        elapsed, self._last_look = now - (self._last_look or now), now
        # Time in which the rule was undecided does not count towards the grace period.
        kept = {
            place: symptom if symptom.raised else replace(symptom, since=symptom.since + elapsed)
            for place, symptom in self.symptoms.items()
            if place in self._inherited or undecided & {None, place, symptom.finding.device}
        }
        self.symptoms = kept | {place: self._confirmed(each, now) for place, each in found.items()}

    def clear(self, device: str, port: int | None) -> None:
        def is_meant(key: Key) -> bool:
            of_port = PORT_IN_KEY.match(key[1])
            return key[0] == device and (port is None or not of_port or int(of_port[1]) == port)

        for place, symptom in list(self.symptoms.items()):
            if symptom.finding.device == device and port in (None, symptom.finding.port):
                del self.symptoms[place]
                self._inherited.discard(place)
        self._counters.forget(is_meant)
        self._dismissed |= {key: self._peaks.pop(key) for key in list(self._peaks) if is_meant(key)}

    def state(self) -> RuleState:
        return RuleState(
            symptoms=dict(self.symptoms), peaks=_nested(self._peaks), dismissed=_nested(self._dismissed)
        )

    def _move_to_ports(self, found: Mapping[str, Finding]) -> None:
        """Move a finding from its device to its port: the first release's state file has no ports."""
        for place, finding in found.items():
            if finding.device in self.symptoms and finding.device not in found and place not in self.symptoms:
                self.symptoms[place] = self.symptoms.pop(finding.device)
                self._inherited.discard(finding.device)

    def _note(self, facts: Facts, now: float) -> None:
        rule = self._rule
        if self._first_look is None:
            self._first_look = now
        if now - self._first_look >= rule.window:
            self._inherited.clear()
        for key, value in rule.peaks(facts):
            if value is not None:
                self._peaks[key] = max(value, self._peaks.get(key, value))
        # Count each reading once, or a repeat would look like a period without an increase.
        reading = getattr(facts.readings, rule.collector) if rule.collector else facts.readings
        if reading is not self._counted:
            self._counted = reading
            self._counters.add(rule.counters(facts), now, STALE_INTERVALS * facts.collect_interval)

    def _confirmed(self, finding: Finding, now: float) -> Symptom:
        before = self.symptoms.get(finding.place) or Symptom(finding=finding, since=now, raised=False)
        is_due = now - before.since >= self._rule.cause.grace_period
        return replace(before, finding=finding, raised=before.raised or is_due)


def _merged(findings: Iterable[Finding]) -> dict[str, Finding]:
    """Merge the findings for each device or port into the worst, with the evidence of all."""
    by_place = defaultdict(list)
    for finding in ranked(findings):
        by_place[finding.place].append(finding)
    return {
        place: replace(alike[0], evidence="; ".join(dict.fromkeys(each.evidence for each in alike)))
        for place, alike in by_place.items()
    }


def _flat(nested: Mapping[str, Mapping[str, float]]) -> dict[Key, float]:
    return {(device, name): value for device, values in nested.items() for name, value in values.items()}


def _nested(flat: Mapping[Key, float]) -> dict[str, dict[str, float]]:
    nested: dict[str, dict[str, float]] = {}
    for (device, name), value in flat.items():
        nested.setdefault(device, {})[name] = value
    return nested
