import pytest

from ringwatch.model.faults import Fault, FaultProgress, Kind, LaneState, Scope
from ringwatch.model.rings import Lane, LaneProfile
from ringwatch.rings.blame.witnesses import FAR, PeerAnswers, Topology, is_proven, witness_pairs


def unlabelled(size):
    return Topology({f"gpu{number}": "" for number in range(size)})


def gpus(*numbers):
    return [f"gpu{number}" for number in numbers]


def test_neighbours_go_by_number_and_wrap_around():
    assert unlabelled(20).neighbours("gpu9") == gpus(10, 8, 11, 7)
    assert unlabelled(20).neighbours("gpu0") == gpus(1, 19, 2, 18)


def test_a_small_cluster_has_fewer_neighbours():
    assert [unlabelled(size).neighbours("gpu0") for size in (1, 2, 3)] == [[], gpus(1), gpus(1, 2)]


def test_labels_count_before_names():
    topology = Topology({f"gpu{number}": f"leaf{number % 4}" for number in range(32)})
    assert topology.neighbours("gpu0") == gpus(4, 28, 8, 24)


def test_a_member_alone_in_its_domain_borrows_neighbours():
    topology = Topology({"a": "leaf0", "b": "leaf1", "c": "leaf1"})
    assert topology.neighbours("a") == ["b", "c"]


def test_witnesses_are_far_from_the_suspect_and_from_each_other():
    topology = unlabelled(64)
    (one, other), *_ = witness_pairs("gpu0", gpus(1, 2, 20, 21, 42, 63), (), topology)
    assert {topology.closeness(*pair) for pair in (("gpu0", one), ("gpu0", other), (one, other))} == {FAR}


def test_witnesses_come_from_other_domains_while_most_members_are_strangers():
    known = {"gpu0": "a", "gpu1": "a", "gpu2": "b", "gpu3": "b", "gpu4": "c"}
    topology = Topology(dict.fromkeys(gpus(*range(64)), "") | known)
    assert witness_pairs("gpu0", gpus(1, 2, 3, 4), (), topology)[0] == ("gpu2", "gpu4")


def test_doubted_members_are_witnesses_only_when_others_are_lacking():
    assert witness_pairs("gpu0", gpus(1, 2, 3), gpus(1), unlabelled(4))[0] == ("gpu2", "gpu3")
    assert witness_pairs("gpu0", gpus(1, 2), gpus(1), unlabelled(4)) == [("gpu1", "gpu2")]


def test_three_pairs_share_no_member():
    pairs = witness_pairs("gpu0", gpus(*range(1, 8)), (), unlabelled(8))
    assert len({name for pair in pairs for name in pair}) == 6


def test_the_pair_that_it_failed_with_comes_first():
    pairs = witness_pairs("gpu0", gpus(1, 2, 20, 42), (), unlabelled(64), retest=gpus(2, 1))
    assert pairs[0] == ("gpu1", "gpu2")


def test_one_member_makes_no_pair():
    assert witness_pairs("gpu0", gpus(1), (), unlabelled(2)) == []


@pytest.mark.parametrize("never_worked", [False, True])
def test_proof_from_a_check_holds_for_the_next_which_has_other_witnesses(never_worked):
    pending = Fault(scope=Scope.DOMAIN, kind=Kind.DOWN, evidence="", never_worked=never_worked)
    lane = Lane(backend="tcp", rail="rail0", device="eth1")
    saved = LaneState(lane=lane, has_passed=True, reached=["b"], own=FaultProgress(pending=pending))
    peers = PeerAnswers("a", Topology(dict.fromkeys("abcdef", "")), dict.fromkeys("bcdef", LaneProfile()))
    assert is_proven(Scope.DOMAIN, Kind.DOWN, ["c", "d"], saved, peers) is not never_worked
