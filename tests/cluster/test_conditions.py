"""What the node conditions should say, on a clock that the test turns."""

import pytest
from msgspec.structs import replace

from ringwatch.cluster.conditions import (
    HEALTHY,
    NO_READINGS,
    NOT_WATCHED,
    ConditionValue,
    FabricJudge,
    failing_rails,
    findings_by_rail,
    gpu_verdict,
)
from ringwatch.cluster.kubernetes.nodes import Condition
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.faults import Fault, Kind, Scope
from ringwatch.model.findings import Component, Finding, Severity
from ringwatch.model.gpu import GpuReading
from ringwatch.model.health import Fitness
from ringwatch.model.node import NodeConfig, RailConfig
from ringwatch.model.rings import Profile, Result, Ring
from ringwatch.model.snapshot import LaneStatus, ProbeRecord, RailStatus, Readings, Snapshot, State
from tests.topology.nodes import infiniband, readings

DELAY, STEP = 600, 15
PORT_DOWN = Finding("ib_port_down", Severity.CRITICAL, Component.RDMA, "mlx5_0", "it is down", "")
GPU_LOST = Finding("gpu_lost", Severity.CRITICAL, Component.GPU, "GPU-1", "it is gone", "")
LINK_DOWN = CATALOGUE["link_down"].found("it fails", "mlx5_0")
FAULTY = ConditionValue("True", "IbPortDown", "ib_port_down on mlx5_0")
WAITING = ConditionValue("False", "Waiting", "ib_port_down on mlx5_0")


def neighbour(**failing):
    return Profile(node="other", version="", failing=failing | {"": any(failing.values())} if failing else {})


FINE, FAILING, BLIND = neighbour(a=False, b=False), neighbour(a=True, b=False), neighbour()


def snapshot(*findings, **fields):
    rails = tuple(
        RailStatus(name=name, matched_by="", device=f"mlx5_{n}", port=1) for n, name in enumerate("ab")
    )
    whole = Snapshot(
        findings=findings, node="me", member="me", version="", time=0, members=5, holds={}, backends=(),
        rails=rails, lanes=(), collectors=(), readings=readings(), known_gpus=GpuReading(),
    )  # fmt: skip
    return replace(whole, **fields)


def faulty_lane(failed_at, scope=Scope.NODE):
    return LaneStatus(
        backend="nccl", rail="a", device="mlx5_0", state=State.FAULTY, why_unknown=None, results={}, skips={},
        faults=(Fault(scope=scope, kind=Kind.DOWN, evidence=""),), bandwidth_bytes_per_second=None,
        latency_seconds=None, last_success=None, transport="", gpudirect=None,
        history=(ProbeRecord(time=failed_at, result=Result.DOWN, ring=Ring()),),
    )  # fmt: skip


class Node:
    def __init__(self):
        self.now = 0
        self._judge = FabricJudge(DELAY)

    def live(self, seconds, findings, neighbours, **fields):
        """Return the reasons given meanwhile, each once."""
        reasons = []
        for _ in range(seconds // STEP):
            self.now += STEP
            seen = snapshot(*findings, time=self.now, **fields)
            self.verdict = self._judge.verdict(
                seen, dict.fromkeys(findings_by_rail(seen), neighbours), self.now
            )
            reasons.append(self.verdict.reason)
        return list(dict.fromkeys(reasons))


def test_a_cable_of_its_own_counts_after_the_delay_and_each_time_anew():
    node = Node()
    for _outage in range(2):
        assert node.live(DELAY, [PORT_DOWN], [FINE] * 4) == ["Waiting"]
        node.live(STEP, [PORT_DOWN], [FINE] * 4)
        assert node.verdict == FAULTY
        assert node.live(STEP, [], []) == [HEALTHY.reason]


@pytest.mark.parametrize(
    ("neighbours", "reason"),
    [
        ([FINE, FINE, FINE, FAILING], "NeighboursFailToo"),
        ([], "NeighboursUnknown"),
        ([FINE, FINE, None, None], "NeighboursUnknown"),
        ([FINE, BLIND], "NeighboursUnknown"),
        ([neighbour(c=False)], "NeighboursUnknown"),
        ([FINE, FINE, FINE, None], "IbPortDown"),
        ([FINE, neighbour(a=False, b=True), neighbour(c=True)], "IbPortDown"),
    ],
)
def test_what_the_neighbours_say(neighbours, reason):
    assert Node().live(2 * DELAY, [PORT_DOWN], neighbours)[-1] == reason


def test_the_last_node_to_recover_from_a_long_outage_waits_anew():
    node = Node()
    node.live(DELAY - STEP, [PORT_DOWN], [FINE])
    node.live(3 * DELAY, [PORT_DOWN], [FAILING])
    assert node.live(DELAY, [PORT_DOWN], [FINE]) == ["Waiting"]
    assert node.live(STEP, [PORT_DOWN], [FINE]) == ["IbPortDown"]


def test_a_ring_fault_left_over_from_an_outage_counts_only_once_it_has_failed_again():
    node = Node()
    node.live(DELAY, [LINK_DOWN], [FAILING], lanes=(faulty_lane(0),))
    assert node.live(3 * DELAY, [LINK_DOWN], [FINE], lanes=(faulty_lane(STEP),)) == ["NeighboursFailToo"]
    assert node.live(2 * DELAY, [LINK_DOWN], [FINE], lanes=(faulty_lane(node.now),)) == [
        "Waiting",
        "LinkDown",
    ]


def test_a_ring_fault_from_before_a_restart_counts_only_once_it_has_failed_again():
    node, remembered = Node(), replace(faulty_lane(0), history=())
    assert node.live(3 * DELAY, [LINK_DOWN], [FINE], lanes=(remembered,)) == ["Waiting"]
    assert node.live(2 * DELAY, [LINK_DOWN], [FINE], lanes=(faulty_lane(node.now),))[-1] == "LinkDown"


def test_a_leafs_fault_is_never_the_nodes():
    leaf = CATALOGUE["domain_fault"].found("they fail", "mlx5_0")
    assert Node().live(2 * DELAY, [leaf, PORT_DOWN], [FINE]) == ["NeighboursFailToo"]


def test_a_device_on_no_rail_is_withheld_by_any_trouble_next_door():
    bond = replace(PORT_DOWN, device="bond0")
    assert Node().live(2 * DELAY, [bond], [neighbour(a=False, b=True)]) == ["NeighboursFailToo"]


def test_each_condition_takes_its_own_critical_findings():
    mild = [replace(each, severity=Severity.WARNING) for each in (GPU_LOST, PORT_DOWN)]
    assert gpu_verdict([PORT_DOWN, *mild], Fitness(own=(PORT_DOWN,)), has_readings=True) == HEALTHY
    both = GPU_LOST, PORT_DOWN
    assert gpu_verdict(both, Fitness(own=both), has_readings=False) == (
        "True",
        "GpuLost",
        "gpu_lost on GPU-1",
    )
    assert Node().live(2 * DELAY, [GPU_LOST, *mild], [FINE]) == [HEALTHY.reason]


def test_a_cause_that_most_peers_share_sets_no_condition():
    assert gpu_verdict([GPU_LOST], Fitness(), has_readings=True)[:2] == ("False", "Waiting")
    shared = Fitness(shared=(GPU_LOST, PORT_DOWN))
    assert gpu_verdict([GPU_LOST], shared, has_readings=True)[:2] == ("False", "PeersFailToo")
    assert Node().live(2 * DELAY, [PORT_DOWN], [FINE], fitness=shared) == ["NeighboursFailToo"]


def test_no_readings_are_not_good_health():
    assert gpu_verdict([], Fitness(), has_readings=False) == NO_READINGS
    assert Node().live(STEP, [], [], readings=Readings()) == [NO_READINGS.reason]


def test_with_the_gpu_collector_off_the_kernels_findings_still_count():
    xid = replace(GPU_LOST, cause="xid_fatal")
    assert gpu_verdict([xid], Fitness(own=(xid,)), has_readings=False, is_watched=False).status == "True"
    assert gpu_verdict([], Fitness(), has_readings=False, is_watched=False) == NOT_WATCHED


def test_what_a_node_tells_its_neighbours():
    def told(seen, **up):
        config = NodeConfig(rails={name: RailConfig(up=up.get(name, True)) for name in "ab"})
        return {rail for rail, failing in failing_rails(seen, config).items() if failing}

    roce = readings(replace(infiniband("mlx5_1", 0x10), netdev="eth1"))
    assert told(snapshot(GPU_LOST)) == set()
    assert told(snapshot(PORT_DOWN)) == {"a", ""}
    assert told(snapshot(replace(PORT_DOWN, device="eth1"), readings=roce)) == {"b", ""}
    assert told(snapshot(), b=False) == {"b", ""}
    assert told(snapshot(lanes=(faulty_lane(0, Scope.UNRESOLVED),))) == {"a", ""}
    assert told(snapshot(lanes=(faulty_lane(0, Scope.PATH),))) == set()
    assert failing_rails(snapshot(), NodeConfig()) == {}


@pytest.mark.parametrize(
    ("current", "verdict", "at_the_start", "later"),
    [
        (None, HEALTHY, True, True),
        (HEALTHY, HEALTHY, False, False),
        (HEALTHY, FAULTY, True, True),
        (HEALTHY, NO_READINGS, True, True),
        (FAULTY, FAULTY, False, False),
        (FAULTY, HEALTHY, False, True),
        (FAULTY, WAITING, False, False),
        (FAULTY, NO_READINGS, False, False),
        (FAULTY, NOT_WATCHED, False, True),
        (FAULTY, ConditionValue("False", "NeighboursFailToo", "domain_fault on mlx5_0"), False, False),
        (FAULTY, ConditionValue("False", "NeighboursFailToo", "domain_fault on mlx5_1"), False, True),
    ],
)
def test_what_replaces_what(current, verdict, at_the_start, later):
    condition = current and Condition("RingwatchFabricFault", *current)
    assert verdict.replaces(condition, just_started=True) == at_the_start
    assert verdict.replaces(condition, just_started=False) == later
