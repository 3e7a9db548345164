"""What one suspect concludes, scope by scope."""

import itertools

import pytest

from benchmarks.simulator.defects import bad_ports, broken_route, cut_leaf, dead_rail, either, mute_port
from ringwatch.model.backends import NCCL, RDMA
from ringwatch.model.rings import LaneProfile, Obstacle, Result, SkipReason
from ringwatch.rings.blame import hysteresis
from ringwatch.rings.blame.check import NoFault
from ringwatch.rings.blame.witnesses import Topology
from tests.rings.support import Suspect

PORT_DOWN = Obstacle(SkipReason.PORT_DOWN, "the port is down")
BROKEN_PAIR = either(broken_route(0, 1), broken_route(1, 0))


def checked(size, defect, times=1, partner=1, **options):
    suspect = Suspect(size, defect, **options)
    suspect.ring_with(partner)
    suspect.check(times)
    return suspect


def test_a_failed_hop_makes_a_suspect_and_no_fault():
    suspect = Suspect(9, bad_ports([0]))
    suspect.ring_with(1, 2)
    assert (suspect.fault_state.wants_check, suspect.faults) == (True, [])


def test_a_hop_that_failed_with_a_faulted_peer_makes_no_suspect():
    suspect = Suspect(9, bad_ports([1]))
    suspect.answers["1"] = LaneProfile(faulted=True)
    suspect.ring_with(1, 2)
    assert not suspect.fault_state.wants_check


def test_a_hop_that_fails_during_a_check_gets_a_check_of_its_own():
    suspect = Suspect(9, bad_ports([1]))
    suspect.check(meanwhile=lambda: suspect.ring_with(1))
    assert suspect.fault_state.wants_check


def test_a_suspicion_that_cannot_be_checked_is_dropped():
    suspect = Suspect(9, bad_ports([0]))
    suspect.ring_with(1)
    suspect.answers = {}
    assert suspect.check(2).verdict is NoFault.UNSURE
    assert suspect.fault_state.wants_check
    suspect.check()
    assert (suspect.fault_state.wants_check, suspect.faults) == (False, [])


class TestNode:
    @pytest.mark.parametrize("size", [3, 4, 64])
    @pytest.mark.parametrize("defect", [bad_ports([0]), mute_port(0)], ids=["both ways", "one way"])
    def test_is_named_at_once_and_clears_after_two_retests(self, size, defect):
        suspect = checked(size, defect)
        suspect.suffer(None)
        suspect.check()
        assert suspect.faults == [("node", "down")]
        suspect.check()
        assert (suspect.faults, suspect.fault_state.wants_check) == ([], False)

    def test_its_partner_has_nothing(self):
        partner = checked(9, bad_ports([1]))
        assert (partner.faults, partner.fault_state.wants_check) == ([], False)

    def test_a_dead_witness_only_costs_another_pair(self):
        first_witness = int(checked(9, bad_ports([0])).trials[0].other)
        assert checked(9, bad_ports([0, first_witness])).faults == [("node", "down")]

    @pytest.mark.parametrize(
        ("backend", "kind", "quarantined"),
        [
            (RDMA, "down", True),
            (RDMA, "slow", False),
            (RDMA, "corrupt", False),
            (NCCL, "setup", True),
            (NCCL, "corrupt", True),
            (NCCL, "slow", False),
        ],
    )
    def test_leaves_the_rings_only_if_down_or_if_it_would_stop_them(self, backend, kind, quarantined):
        suspect = Suspect(9, bad_ports([0], Result(kind)), backend=backend)
        suspect.ring_with(1, 2)
        suspect.check()
        assert (suspect.faults, suspect.fault_state.quarantined) == ([("node", kind)], quarantined)

    def test_an_outage_that_ends_before_the_witnesses_meet_is_nobodys(self):
        suspect = Suspect(9, dead_rail)
        suspect.check(meanwhile=lambda: suspect.suffer(None))
        assert not suspect.fault_state.is_open

    def test_failures_that_change_direction_are_not_down(self):
        def by_turns(hop):
            return Result.DOWN if (hop.sender if hop.flow_label % 2 else hop.receiver) == 0 else None

        assert Suspect(9, by_turns).check().verdict is NoFault.MIXED

    @pytest.mark.parametrize("size", [3, 4, 64])
    def test_rests_on_eight_failures_however_few_its_neighbours(self, size):
        outcomes = Suspect(size, bad_ports([0])).check().outcomes
        assert sum(bool(each.failed_hops) for each in outcomes) == 8

    def test_a_port_that_is_down_needs_only_the_witnesses_to_ring(self):
        suspect = Suspect(9, obstacle=PORT_DOWN)
        suspect.check()
        assert (suspect.faults, len(suspect.trials)) == ([("node", "down")], 1)

    def test_a_retest_with_one_worker_stops_after_the_witnesses(self):
        suspect = checked(9, bad_ports([0]), times=2, backend=NCCL)
        assert (suspect.faults, len(suspect.trials)) == ([("node", "down")], 3)

    def test_such_a_retest_is_too_little_to_change_the_kind(self):
        suspect = checked(9, bad_ports([0], Result.SETUP), backend=NCCL)
        suspect.suffer(either(broken_route(0, int(suspect.trials[0].other)), bad_ports([0], Result.SETUP)))
        suspect.check()
        assert suspect.faults == [("node", "setup")]


class TestDomain:
    @pytest.mark.parametrize(("times", "faults"), [(2, []), (3, [("domain", "down")])])
    def test_takes_three_rounds(self, times, faults):
        suspect = checked(48, cut_leaf(0), times, partner=20, labelled=True)
        assert (suspect.faults, suspect.fault_state.quarantined) == (faults, bool(faults))

    def test_the_rest_of_the_cluster_has_nothing(self):
        assert checked(48, cut_leaf(0), times=3, me=20, labelled=True).faults == []

    def test_does_not_become_node_when_the_neighbours_fall_silent(self):
        suspect = checked(48, cut_leaf(0), times=3, partner=20, labelled=True)
        suspect.answers = {name: lane for name, lane in suspect.answers.items() if int(name) >= 16}
        suspect.check()
        assert suspect.faults == [("domain", "down")]

    def test_ports_that_are_all_down_point_at_their_switch(self):
        suspect = Suspect(48, labelled=True, obstacle=PORT_DOWN)
        suspect.answers |= {str(node): LaneProfile(obstacle=SkipReason.PORT_DOWN) for node in range(1, 16)}
        suspect.check(3)
        assert suspect.faults == [("domain", "down")]

    def test_a_port_that_dies_during_a_check_is_not_taken_for_another_fabric(self):
        suspect = Suspect(64, BROKEN_PAIR)
        suspect.fault_state.saved.reached = [str(node) for node in range(16, 47)]
        suspect.ring_with(1)
        assert suspect.check(meanwhile=lambda: suspect.suffer(bad_ports([0]))).verdict is NoFault.UNSURE
        suspect.check()
        assert suspect.faults == [("node", "down")]


class TestPath:
    def test_takes_three_rounds_names_the_peer_and_clears(self):
        suspect = checked(9, BROKEN_PAIR, times=2)
        assert suspect.faults == []
        suspect.check()
        assert [(fault.scope, fault.peer) for fault in suspect.fault_state.faults] == [("path", "1")]
        assert not suspect.fault_state.quarantined
        suspect.suffer(None)
        suspect.check(2)
        assert suspect.faults == []

    @pytest.mark.parametrize(
        ("defect", "exporter"), [(broken_route(0, 1), 0), (broken_route(1, 0), 1), (BROKEN_PAIR, 0)]
    )
    def test_the_sender_exports_it_or_else_the_lower_name(self, defect, exporter):
        assert [me for me in (0, 1) if checked(9, defect, 3, me=me, partner=1 - me).faults] == [exporter]

    def test_one_flow_label_that_fails_is_no_path(self):
        suspect = checked(9, lambda hop: Result.DOWN if hop.flow_label == 1 else None)
        labels = [trial.flow_label for trial in suspect.trials if trial[:2] == ("0", "1")]
        assert (labels, suspect.fault_state.is_open) == ([1, None], False)

    def test_where_rings_fail_as_one_it_is_looked_for_after_the_second_failure(self):
        suspect = checked(9, BROKEN_PAIR, backend=NCCL)
        assert not suspect.fault_state.is_open
        suspect.ring_with(1)
        suspect.check(3)
        assert suspect.faults == [("path", "down")]

    def test_outlasts_a_gap_in_discovery_but_not_the_peers_removal(self):
        suspect = checked(9, BROKEN_PAIR, times=3)
        suspect.topology, suspect.answers = Topology({"0": ""}), {}
        suspect.check(hysteresis.UNLISTED_CHECKS - 1)
        assert suspect.faults == [("path", "down")]
        suspect.check()
        assert suspect.faults == []


class TestUnresolved:
    @pytest.mark.parametrize(
        ("size", "defect"), [(2, bad_ports([0])), (2, bad_ports([1])), (3, bad_ports([1, 2])), (9, dead_rail)]
    )
    def test_takes_three_rounds(self, size, defect):
        suspect = checked(size, defect, times=2)
        assert suspect.faults == []
        suspect.check()
        assert (suspect.faults, suspect.fault_state.quarantined) == ([("unresolved", "down")], False)

    def test_a_lane_that_never_passed_has_no_fault(self):
        suspect = Suspect(9, dead_rail)
        suspect.fault_state.saved.has_passed = False
        suspect.check(3)
        assert suspect.fault_state.never_passed
        assert suspect.faults == []

    @pytest.mark.parametrize(("expected", "faults"), [(False, []), (True, [("node", "down")])])
    def test_a_lane_that_never_passed_is_named_only_if_it_is_expected_to(self, expected, faults):
        suspect = Suspect(9, bad_ports([0]), expected=expected)
        suspect.fault_state.saved.has_passed = False
        suspect.check()
        assert (suspect.faults, bool(suspect.fault_state.never_passed)) == (faults, not expected)


def test_a_retest_repeats_the_witnesses_and_the_flow_labels_that_failed():
    suspect = Suspect(9, bad_ports([0]))
    conclusion = suspect.check()
    failed = {each.trial.other: each.ring.flow_label for each in conclusion.outcomes if each.failed_hops}
    suspect.check()
    assert [trial[1:] for trial in suspect.trials[:2]] == [
        (name, failed[name]) for name in conclusion.witnesses
    ]


@pytest.mark.parametrize(
    ("defect", "scope"), [(bad_ports([0]), "node"), (BROKEN_PAIR, "path"), (dead_rail, "unresolved")]
)
def test_a_restart_after_every_check_changes_nothing(defect, scope):
    steady, restarted = checked(9, defect), checked(9, defect)
    seen = []
    for trouble, suspect in itertools.product([defect, defect, None, None], [steady, restarted]):
        restarted.restart()
        suspect.suffer(trouble)
        suspect.check()
        seen.append(suspect.faults)
    assert restarted.fault_state.saved == steady.fault_state.saved
    assert seen[-3:] == [[(scope, "down")], [], []]
