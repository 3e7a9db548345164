"""When faults are raised and cleared, also for ports that fail only now and then."""

import pytest

from benchmarks.simulator.defects import bad_ports, cut_leaf, mute_port
from ringwatch.model.faults import Fault, FaultProgress, Kind, Scope
from ringwatch.model.rings import LaneProfile, Obstacle, Ring, SkipReason
from ringwatch.rings.blame import flaky, hysteresis
from tests.rings.support import INTERVAL, Suspect


def fail_checks(verdict, scope, times=1, now=0, kind=Kind.DOWN):
    for _ in range(times):
        hysteresis.record_failure(verdict, Fault(scope=scope, kind=kind, evidence=""), now, INTERVAL)
    return verdict


def passes_to_clear(verdict, now=0):
    for count in range(1, 1000):
        hysteresis.record_pass(verdict, now)
        if verdict.fault is None:
            return count
    return None


def test_node_is_raised_at_once_and_clears_after_two_retests():
    verdict = fail_checks(FaultProgress(), Scope.NODE)
    assert verdict.fault
    assert passes_to_clear(verdict) == 2


@pytest.mark.parametrize("scope", [Scope.DOMAIN, Scope.PATH, Scope.UNRESOLVED])
def test_other_scopes_take_three_rounds(scope):
    assert fail_checks(FaultProgress(), scope, times=2).fault is None
    assert fail_checks(FaultProgress(), scope, times=3).fault.scope is scope


@pytest.mark.parametrize(
    "interrupt",
    [
        hysteresis.record_inconclusive,
        lambda each: hysteresis.record_pass(each, 0),
        lambda each: fail_checks(each, Scope.UNRESOLVED),
    ],
    ids=["mixed", "clean", "another scope"],
)
def test_the_three_rounds_must_be_running(interrupt):
    verdict = fail_checks(FaultProgress(), Scope.DOMAIN, times=2)
    interrupt(verdict)
    assert fail_checks(verdict, Scope.DOMAIN, times=2).fault is None


def test_the_two_retests_must_be_running():
    verdict = fail_checks(FaultProgress(), Scope.NODE)
    hysteresis.record_pass(verdict, 0)
    hysteresis.record_inconclusive(verdict)
    assert passes_to_clear(verdict) == 2


def test_flaky_clears_after_thirty():
    assert passes_to_clear(fail_checks(FaultProgress(), Scope.NODE, kind=Kind.FLAKY)) == 30


def test_each_relapse_doubles_the_retests_up_to_a_limit():
    verdict = FaultProgress()
    assert [passes_to_clear(fail_checks(verdict, Scope.NODE)) for _ in range(6)] == [2, 4, 8, 16, 32, 32]


def test_a_fault_that_stayed_away_for_long_starts_afresh():
    verdict = FaultProgress(relapses=3, cleared_at=0)
    assert passes_to_clear(fail_checks(verdict, Scope.NODE, now=hysteresis.RELAPSE_ROUNDS * INTERVAL)) == 2


def test_losing_the_witnesses_leaves_a_node_fault_as_it_is():
    assert (
        fail_checks(fail_checks(FaultProgress(), Scope.NODE), Scope.UNRESOLVED, times=5).fault.scope
        is Scope.NODE
    )


def test_a_node_fault_gives_way_to_its_leafs_at_once():
    assert fail_checks(fail_checks(FaultProgress(), Scope.NODE), Scope.DOMAIN).fault.scope is Scope.DOMAIN


@pytest.mark.parametrize("leaf_checks", [1, 3])
def test_the_last_port_to_come_back_with_its_leaf_has_three_checks_time(leaf_checks):
    verdict = fail_checks(fail_checks(FaultProgress(), Scope.DOMAIN, times=leaf_checks), Scope.NODE, times=2)
    assert not (verdict.fault and verdict.fault.is_own)
    assert fail_checks(verdict, Scope.NODE).fault.is_own


def test_losses_that_all_cross_the_uplinks_are_not_the_ports():
    suspect = Suspect(48, cut_leaf(0), labelled=True)
    suspect.answers = dict.fromkeys(suspect.answers, LaneProfile(loss_rate=0))
    for peer in range(16, 48):
        suspect.suffer(cut_leaf(0))
        suspect.ring_with(peer)
        suspect.suffer(None)
        suspect.check()
        assert ("node", "flaky") not in suspect.faults
    assert suspect.faults == [("unresolved", "flaky")]


def test_a_fault_keeps_the_time_at_which_it_was_raised():
    assert fail_checks(fail_checks(FaultProgress(), Scope.NODE, now=5), Scope.NODE, now=20).fault.since == 5


def among(size, neighbours_rate=0.0):
    suspect = Suspect(size)
    suspect.answers = dict.fromkeys(suspect.answers, LaneProfile(loss_rate=neighbours_rate))
    return suspect


def lose(suspect, peers):
    """One hop with each, and then a check that passes."""
    suspect.suffer(mute_port(0))
    for peer in peers:
        suspect.ring_with(peer)
    suspect.suffer(None)
    suspect.check()
    return suspect.faults


def pass_rings(suspect, count):
    for _ in range(count):
        suspect.ring_with(1)
    return suspect.faults


def test_sixteen_losses_name_the_node():
    suspect = among(20)
    assert lose(suspect, range(1, 16)) == []
    assert lose(suspect, [16]) == [("node", "flaky")]
    assert (suspect.fault_state.faulted, suspect.fault_state.quarantined) == (True, False)
    assert (
        suspect.fault_state.faults[0].evidence
        == "16 hops failed in the last 16 rings; its neighbours' median is 0"
    )


@pytest.mark.parametrize("rate", [0.5, None], ids=["that lose too", "that are new"])
def test_neighbours_leave_it_unresolved(rate):
    assert lose(among(20, rate), range(1, 18)) == [("unresolved", "flaky")]


def test_losses_with_one_peer_are_that_peers():
    assert lose(among(20), [1] * 40 + [2, 3]) == []


def test_losses_with_both_peers_of_three_nodes_are_its_own():
    assert lose(among(3), [1, 2] * 8) == [("node", "flaky")]


def test_two_nodes_cannot_tell_whose_they_are():
    assert lose(among(2), [1] * 16) == [("unresolved", "flaky")]


def test_losses_with_faulted_peers_do_not_count():
    suspect = among(20)
    suspect.answers = dict.fromkeys(suspect.answers, LaneProfile(faulted=True))
    assert lose(suspect, range(1, 20)) == []


@pytest.mark.parametrize(
    ("lost_with", "neighbours_rate", "left"),
    [
        ([1, 2] * 9, 0.5, []),
        ([1, 2, 3, 4] * 5, 0.5, [("unresolved", "flaky")]),
        ([1, 2] * 9, 0, [("node", "flaky")]),
    ],
    ids=["a cut leaf of two", "other peers too", "its own"],
)
def test_an_unresolved_flaky_goes_once_the_peers_faults_explain_it(lost_with, neighbours_rate, left):
    suspect = among(20, neighbours_rate)
    assert lose(suspect, lost_with)
    for peer in "12":
        ring = Ring(left_out={peer: Obstacle(SkipReason.FAULTED)})
        suspect.fault_state.note_ring(ring, suspect.me, suspect.now)
    assert suspect.faults == left


def test_old_losses_leave_the_window():
    suspect = among(20)
    lose(suspect, range(1, 16))
    pass_rings(suspect, flaky.WINDOW)
    assert lose(suspect, range(1, 16)) == []


def test_thirty_clean_rings_clear_it_even_across_a_restart():
    suspect = among(20)
    lose(suspect, range(1, 18))
    suspect.restart()
    assert pass_rings(suspect, 29) == [("node", "flaky")]
    assert pass_rings(suspect, 1) == []
    assert lose(suspect, [1]) == []


def test_the_last_to_clear_after_a_spine_repair_is_not_blamed():
    first, last = among(20, 0.5), among(20, 0.5)
    for suspect, clean_rings in ((first, 30), (last, 29)):
        lose(suspect, range(1, 18))
        pass_rings(suspect, clean_rings)
    last.answers = dict.fromkeys(
        last.answers, LaneProfile(loss_rate=flaky.loss_rate(first.fault_state.saved, 20))
    )
    assert (first.faults, lose(last, [18])) == ([], [("unresolved", "flaky")])


def test_a_dead_port_whose_check_came_late_is_not_flaky_after_its_repair():
    suspect = Suspect(9, bad_ports([0]))
    for partner in range(10):
        suspect.ring_with(1 + partner % 8)
    suspect.check()
    assert suspect.faults == [("node", "down")]
    suspect.suffer(None)
    suspect.check(2)
    assert suspect.faults == []


def test_peers_that_die_one_after_another_do_not_add_up_to_flaky():
    suspect = Suspect(9)
    for dead in range(1, 5):
        suspect.suffer(bad_ports([dead]))
        for _ in range(3):
            suspect.ring_with(dead)
        suspect.check()
        suspect.fault_state.note_ring(
            Ring(left_out={str(dead): Obstacle(SkipReason.FAULTED)}), suspect.me, suspect.now
        )
    assert suspect.faults == []
