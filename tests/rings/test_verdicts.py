import pytest

from ringwatch.model.faults import Fault, Kind, Scope, Verdict
from ringwatch.rings.blame import verdicts
from tests.rings.support import INTERVAL


def accuse(verdict, scope, times=1, now=0, kind=Kind.DOWN):
    for _ in range(times):
        verdicts.record_failure(verdict, Fault(scope=scope, kind=kind, evidence=""), now, INTERVAL)
    return verdict


def passes_to_clear(verdict, now=0):
    for count in range(1, 1000):
        verdicts.record_pass(verdict, now)
        if verdict.fault is None:
            return count
    return None


def test_node_is_raised_at_once_and_clears_after_two_retests():
    verdict = accuse(Verdict(), Scope.NODE)
    assert verdict.fault
    assert passes_to_clear(verdict) == 2


@pytest.mark.parametrize("scope", [Scope.DOMAIN, Scope.PATH, Scope.UNRESOLVED])
def test_other_scopes_take_three_rounds(scope):
    assert accuse(Verdict(), scope, times=2).fault is None
    assert accuse(Verdict(), scope, times=3).fault.scope is scope


@pytest.mark.parametrize(
    "interrupt",
    [
        verdicts.record_inconclusive,
        lambda each: verdicts.record_pass(each, 0),
        lambda each: accuse(each, Scope.UNRESOLVED),
    ],
    ids=["mixed", "clean", "another scope"],
)
def test_the_three_rounds_must_be_running(interrupt):
    verdict = accuse(Verdict(), Scope.DOMAIN, times=2)
    interrupt(verdict)
    assert accuse(verdict, Scope.DOMAIN, times=2).fault is None


def test_the_two_retests_must_be_running():
    verdict = accuse(Verdict(), Scope.NODE)
    verdicts.record_pass(verdict, 0)
    verdicts.record_inconclusive(verdict)
    assert passes_to_clear(verdict) == 2


def test_flaky_clears_after_thirty():
    assert passes_to_clear(accuse(Verdict(), Scope.NODE, kind=Kind.FLAKY)) == 30


def test_each_relapse_doubles_the_retests_up_to_a_limit():
    verdict = Verdict()
    assert [passes_to_clear(accuse(verdict, Scope.NODE)) for _ in range(6)] == [2, 4, 8, 16, 32, 32]


def test_a_fault_that_stayed_away_for_long_starts_afresh():
    verdict = Verdict(relapses=3, cleared_at=0)
    assert passes_to_clear(accuse(verdict, Scope.NODE, now=verdicts.RELAPSE_ROUNDS * INTERVAL)) == 2


def test_losing_the_witnesses_leaves_a_node_fault_as_it_is():
    assert accuse(accuse(Verdict(), Scope.NODE), Scope.UNRESOLVED, times=5).fault.scope is Scope.NODE


def test_a_fault_keeps_the_time_at_which_it_was_raised():
    assert accuse(accuse(Verdict(), Scope.NODE, now=5), Scope.NODE, now=20).fault.since == 5
