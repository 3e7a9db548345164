"""What the engine does for every rule, shown with rules that read a made-up dial."""

import pytest

from ringwatch.health.rule import Rule, Undecided
from ringwatch.model.findings import Cause, Component, Severity
from tests.health.support import Bench


def cause(name="made_up", grace_period=0):
    return Cause(name, Severity.WARNING, Component.NODE, "meaning", "fix", "clears", grace_period)


class Dial:
    """None is a reading that failed."""

    value = 0

    def values(self, _facts):
        return [(("dial", "value"), self.value)]

    def above_zero(self, _facts, _history):
        if self.value is None:
            yield Undecided()
        elif self.value:
            yield cause().found(f"it reads {self.value}", "dial")

    def below_its_peak(self, _facts, history):
        if self.value < history.peaks["dial", "value"]:
            yield cause().found("it fell", "dial")

    def rising(self, _facts, history):
        if (increase := history.increases.get(("dial", "value"))) and increase.amount:
            yield cause().found(f"it rose by {increase.amount:g}", "dial")


@pytest.fixture
def dial():
    return Dial()


def evidence(bench, dial, *values):
    """That of each look, with the dial set to each value in turn."""
    seen = []
    for dial.value in values:
        seen.append("; ".join(finding.evidence for finding in bench.look()))
    return seen


def test_a_finding_stands_while_the_rule_cannot_tell(dial):
    bench = Bench([Rule(cause(), dial.above_zero)])
    assert evidence(bench, dial, None, 1, None, 0, None) == ["", "it reads 1", "it reads 1", "", ""]


def test_the_grace_period_starts_again_after_a_good_reading(dial):
    bench = Bench([Rule(cause(grace_period=30), dial.above_zero)], interval=15)
    assert evidence(bench, dial, 1, 1, 0, 1, 1, 2) == ["", "", "", "", "", "it reads 2"]


def test_the_grace_period_rests_while_the_rule_cannot_tell(dial):
    bench = Bench([Rule(cause(grace_period=30), dial.above_zero)], interval=15)
    assert evidence(bench, dial, 1, None, None, None, 1, 2) == ["", "", "", "", "", "it reads 2"]


def test_a_restart_neither_drops_a_finding_nor_waits_for_it_again(dial):
    bench = Bench([Rule(cause(grace_period=15), dial.above_zero)])
    evidence(bench, dial, 1, 1)
    bench.restart()
    assert evidence(bench, dial, None, 2, 0) == ["it reads 1", "it reads 2", ""]


def test_a_peak_outlasts_a_restart_but_not_a_clear(dial):
    bench = Bench([Rule(cause(), dial.below_its_peak, peaks=dial.values)])
    evidence(bench, dial, 8)
    bench.restart()
    assert evidence(bench, dial, 7) == ["it fell"]
    bench.clear("made_up", "dial")
    bench.restart()
    assert evidence(bench, dial, 7, 6) == ["", "it fell"]


def test_an_old_total_is_history_and_a_rise_leaves_with_the_window(dial):
    bench = Bench([Rule(cause(), dial.rising, counters=dial.values, window=30)], interval=15)
    assert evidence(bench, dial, 900, 900, 903, 903, 903) == ["", "", "it rose by 3", "it rose by 3", ""]


@pytest.mark.parametrize("values", [(900, 0, 0), (2**32 - 1, 4, 4), (65535, 65535, 65535), (900, None, 900)])
def test_a_counter_that_resets_wraps_saturates_or_goes_unread_has_not_risen(dial, values):
    bench = Bench([Rule(cause(), dial.rising, counters=dial.values, window=60)])
    assert evidence(bench, dial, *values) == ["", "", ""]


def test_what_rose_during_a_long_gap_is_not_charged_to_the_window(dial):
    bench = Bench([Rule(cause(), dial.rising, counters=dial.values, window=60)])
    assert set(evidence(bench, dial, 0, *[None] * 10, 900)) == {""}


def test_a_rise_stands_after_a_restart_until_a_whole_window_was_quiet(dial):
    bench = Bench([Rule(cause(), dial.rising, counters=dial.values, window=30)], interval=15)
    evidence(bench, dial, 0, 5)
    bench.restart()
    assert evidence(bench, dial, 5, 5, 5) == ["it rose by 5", "it rose by 5", ""]


def test_findings_for_one_device_become_the_worst_with_all_evidence():
    def check(_facts, _history):
        yield cause().found("warm", "gpu")
        yield cause().found("on fire", "gpu", severity=Severity.CRITICAL)

    (finding,) = Bench([Rule(cause(), check)]).look()
    assert (finding.severity, finding.evidence) == ("critical", "on fire; warm")


def test_a_bug_in_one_rule_is_logged_once_and_silences_no_other(dial, caplog):
    bench = Bench([Rule(cause("buggy"), lambda *_: 1 / 0), Rule(cause(), dial.above_zero)])
    assert evidence(bench, dial, 1, 2) == ["it reads 1", "it reads 2"]
    assert caplog.text.count("internal error in the rule buggy") == 1
