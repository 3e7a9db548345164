import pytest
from msgspec.structs import replace

from benchmarks.simulator.defects import bad_ports
from ringwatch.model.faults import Fault, Kind, LaneState, Scope
from ringwatch.model.rings import Hop, Lane, LaneProfile, Obstacle, Result, Ring, SkipReason
from ringwatch.rings.blame.check import Conclusion
from ringwatch.rings.blame.judge import Trial, TrialOutcome, TrialResult
from ringwatch.rings.blame.state import fault_of, finding_of
from ringwatch.rings.blame.witnesses import PeerAnswers, Topology
from tests.rings.support import Suspect

LANE = Lane(backend="rdma", rail="rail0", device="mlx5_0")


def evidence(peers_mtu=None, **lane):
    suspect = Suspect(3, bad_ports([0]), **lane)
    suspect.answers = dict.fromkeys(suspect.answers, LaneProfile(mtu=peers_mtu))
    suspect.check()
    return suspect.fault_state.faults[0].evidence


def test_it_tells_who_tried_what_in_which_phase_and_the_error():
    assert evidence() == (
        "0 failed with 1, 2 (0 -> 1 in phase connect: timed out); "
        "1 passed with 2 (1 -> 2 took 0.5 ms); 0 failed with 1, 2"
    )


def test_a_port_that_is_down_comes_first():
    down = Obstacle(SkipReason.PORT_DOWN, "mlx5_0 port 1 is DOWN")
    assert evidence(obstacle=down) == "mlx5_0 port 1 is DOWN; 1 passed with 2 (1 -> 2 took 0.5 ms)"


def test_an_mtu_is_told_only_if_it_is_unlike_the_peers():
    assert evidence(mtu=1500, peers_mtu=9000).startswith("the MTU is 1500 here and 9000 on its peers; ")
    assert "MTU" not in evidence(mtu=9000, peers_mtu=9000)


def test_a_failure_after_connecting_points_at_the_switchs_mtu():
    hop = Hop(sender="a", receiver="b", result=Result.DOWN, phase="hop", error="timed out")
    outcome = TrialOutcome(Trial("a", "b"), TrialResult.FAILED, Ring(hops=(hop,)), (hop,))
    peers = PeerAnswers("a", Topology({"a": "", "b": ""}), {"b": LaneProfile(mtu=9000)})
    memory = LaneState(lane=replace(LANE, mtu=9000))
    fault = fault_of(Scope.NODE, Conclusion(Scope.NODE, [outcome]), memory, peers)
    assert fault.evidence.startswith("small packets pass and full-sized ones do not")


def test_a_caveat_is_passed_on():
    assert evidence(caveat="memlock is 64 KiB").startswith("memlock is 64 KiB; ")


@pytest.mark.parametrize(
    ("scope", "kind", "cause"),
    [
        ("node", "down", "link_down"),
        ("node", "slow", "link_slow"),
        ("node", "corrupt", "link_corrupt"),
        ("node", "flaky", "link_flaky"),
        ("node", "setup", "ring_setup_failed"),
        ("domain", "down", "domain_fault"),
        ("path", "down", "path_fault"),
        ("unresolved", "flaky", "unresolved_fault"),
        ("unresolved", "setup", "ring_setup_failed"),
    ],
)
def test_each_fault_has_a_finding(scope, kind, cause):
    finding = finding_of(Fault(scope=Scope(scope), kind=Kind(kind), evidence="why"), LANE)
    assert (finding.cause, finding.device) == (cause, "mlx5_0")
    assert finding.evidence == f"rdma on rail0 (mlx5_0) is {kind}: why"
