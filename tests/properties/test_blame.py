"""Whatever is broken, and wherever: no healthy node is blamed, and a broken one is."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulator.defects import LEAF_SIZE, leaf_of
from ringwatch.model.backends import NCCL, RDMA
from ringwatch.model.faults import Scope
from ringwatch.model.rings import Result
from ringwatch.rings.blame.hysteresis import CONFIRMATIONS, RETESTS
from tests.rings.support import Suspect

backends = st.sampled_from([RDMA, NCCL])
failures = st.sampled_from([Result.DOWN, Result.CORRUPT, Result.SLOW])


@st.composite
def clusters(draw, least=3):
    """Its size, and the suspect followed by the others in some order."""
    size = draw(st.integers(least, 9) | st.integers(least, 3 * LEAF_SIZE))
    return size, draw(st.permutations(range(size)))


def ports(sending, receiving, result):
    return lambda hop: result if hop.sender in sending or hop.receiver in receiving else None


def after_rounds(suspect, partners, rounds=CONFIRMATIONS):
    for _ in range(rounds):
        suspect.ring_with(*partners)
        if suspect.fault_state.wants_check:
            suspect.check()
    return suspect


@given(clusters(), backends, failures, st.booleans(), st.data())
def test_however_many_other_ports_are_broken_a_healthy_one_is_not_named(
    cluster, backend, result, labelled, data
):
    size, (me, *others) = cluster
    sending, receiving = (data.draw(st.sets(st.sampled_from(others))) | {others[0]} for _ in range(2))
    suspect = Suspect(size, ports(sending, receiving, result), me=me, backend=backend, labelled=labelled)
    for _ in range(CONFIRMATIONS + 1):
        assert {scope for scope, _ in after_rounds(suspect, others[:3], 1).faults} <= {Scope.UNRESOLVED}


@given(clusters(), backends, st.sampled_from([Result.DOWN, Result.CORRUPT]), st.integers(1, 3))
def test_a_broken_port_is_named_at_once_and_cleared_after_its_repair(cluster, backend, result, directions):
    size, (me, *others) = cluster
    defect = ports({me} if directions & 1 else (), {me} if directions & 2 else (), result)
    suspect = after_rounds(Suspect(size, defect, me=me, backend=backend), others[:3], 1)
    assert suspect.faults == [(Scope.NODE, result.value)]
    suspect.suffer(None)
    suspect.restart()
    for _ in range(RETESTS):
        assert suspect.faults
        suspect.check()
    assert not suspect.faults


@given(clusters(least=4), st.booleans())
def test_a_broken_route_is_a_path_of_its_sender_and_no_node(cluster, am_sender):
    size, (me, partner, *_) = cluster
    route = (me, partner) if am_sender else (partner, me)
    suspect = Suspect(size, lambda hop: Result.DOWN if hop[:2] == route else None, me=me)
    assert after_rounds(suspect, [partner]).faults == ([(Scope.PATH, "down")] if am_sender else [])


@pytest.mark.slow
@settings(max_examples=15)
@given(st.integers(3, 6), st.data())
def test_a_cut_leaf_is_a_domain_for_its_nodes_and_nothing_for_the_others(leaves, data):
    size, cut = leaves * LEAF_SIZE, data.draw(st.integers(0, leaves - 1))
    inside = data.draw(st.sampled_from([node for node in range(size) if leaf_of(node) == cut]))
    outside = data.draw(st.sampled_from([node for node in range(size) if leaf_of(node) != cut]))

    def defect(hop):
        return Result.DOWN if (leaf_of(hop.sender) == cut) != (leaf_of(hop.receiver) == cut) else None

    def faults_of(me, partner):
        return after_rounds(Suspect(size, defect, me=me, labelled=True), [partner]).faults

    assert (faults_of(inside, outside), faults_of(outside, inside)) == ([(Scope.DOMAIN, "down")], [])
