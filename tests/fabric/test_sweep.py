"""The sweep on the simulator's switches, in the kinds of fabric that people build."""

import asyncio
from dataclasses import replace

import pytest

from benchmarks.simulator import clock
from benchmarks.simulator.sweeps import Cluster, bad_hosts, play, spine, uplinks
from benchmarks.simulator.switches import Shape
from ringwatch.model.fabric import Limit, UplinkState

pytestmark = pytest.mark.slow

SMALL = Shape(leaves=4, spines=3, per_leaf=2)


def after(shape, inject, rounds, settling=3):
    """Return the cluster after so many rounds with a fault."""

    async def story():
        cluster = Cluster(shape, noisy=False)
        await cluster.run(settling)
        inject(cluster)
        await cluster.run(rounds)
        return cluster

    return clock.run(story())


def first_cable(cluster):
    return cluster.switches.uplinks["leaf1"][0]


def claims(cluster):
    return {(leaf, fault.scope, fault.kind, fault.link) for leaf, fault in cluster.faults()}


def reasons(cluster):
    return {status.reason for status in cluster.statuses.values()}


def states(cluster):
    return {each.state for status in cluster.statuses.values() for each in status.uplinks}


@pytest.mark.parametrize("way", [True, False], ids=["up", "down"])
@pytest.mark.parametrize(
    "shape",
    [
        SMALL,
        replace(SMALL, addresses="/30"),
        replace(SMALL, addresses="unnumbered"),
        replace(SMALL, spines=2, parallel=2),
        replace(SMALL, leaves=3, spines=2, pods=2),
        replace(SMALL, leaves=2),
    ],
    ids=["/31", "/30", "unnumbered", "parallel cables", "three tiers", "two leaves"],
)
def test_an_uplink_that_is_dead_one_way_is_named(shape, way):
    cluster = after(shape, lambda cluster: cluster.lose(first_cable(cluster), 1, [way]), rounds=4)
    assert claims(cluster) == {
        ("leaf1", "uplink", "down", cluster.switches.far_address(first_cable(cluster)))
    }


@pytest.mark.parametrize("fault", [uplinks(0.05), uplinks(None), spine(1), spine(0.05), spine(None)])
def test_a_fault_is_named_and_clears_after_the_repair(fault):
    tally = play(SMALL, [fault], rounds=10)
    assert (len(tally.seconds), tally.wrong, tally.uncleared) == (1, [], 0)


def test_all_leaves_give_a_dead_spine_one_name():
    cluster = after(SMALL, spine(1), rounds=4)
    assert len({claim[1:] for claim in claims(cluster)}) == 1
    assert len(claims(cluster)) == SMALL.leaves


@pytest.mark.parametrize("loss", [1, None], ids=["dead", "unplugged"])
def test_two_bad_uplinks_to_one_spine_do_not_name_it_while_a_partner_is_away(loss):
    def inject(cluster):
        cluster.switches.losses["leaf3"] = 1
        for leaf in ("leaf0", "leaf1"):
            cable = cluster.switches.uplinks[leaf][0]
            cluster.lose(cable, loss) if loss else cluster.unplug(cable)

    assert after(SMALL, inject, rounds=3).tally.wrong == []


def test_bad_ports_and_a_cut_leaf_name_no_uplink():
    assert play(replace(SMALL, leaves=6), [bad_hosts], rounds=10).verdicts == 0


@pytest.mark.parametrize(("loss", "rounds"), [(0.2, 4), (0.015, 8)])
def test_a_spell_of_congestion_names_nothing(loss, rounds):
    async def story():
        cluster = Cluster(SMALL, noisy=False)
        await cluster.settle()
        cluster.switches.losses = {(first_cable(cluster), True): loss}
        await cluster.run(rounds)
        cluster.switches.losses = {}
        await cluster.run(2)
        return cluster

    cluster = clock.run(story())
    assert (cluster.tally.verdicts, states(cluster)) == (0, {UplinkState.OK})


def test_one_worse_round_does_not_cut_the_wait_for_a_light_loss_short():
    async def story():
        cluster = Cluster(SMALL, noisy=False)
        await cluster.settle()
        for loss, rounds in ((0.02, 7), (0.1, 1)):
            cluster.switches.losses = {(first_cable(cluster), True): loss}
            await cluster.run(rounds)
        return cluster.tally.verdicts

    assert clock.run(story()) == 0


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (replace(SMALL, icmp_rate=0), Limit.NO_ICMP),
        (replace(SMALL, sprays=True), Limit.SPRAYING),
        (replace(SMALL, addresses="route-back"), Limit.ONE_SPINE),
    ],
    ids=["no ICMP", "spraying", "route back"],
)
def test_without_true_traces_it_says_so_and_names_only_the_leaf(shape, reason):
    cluster = after(shape, lambda cluster: cluster.lose(first_cable(cluster), 1), rounds=6)
    assert [(leaf, scope, link) for leaf, scope, _, link in claims(cluster)] == [("leaf1", "uplink", "")]
    assert reason in reasons(cluster)
    assert UplinkState.OK not in states(cluster)


def test_without_traces_a_dead_spine_blames_no_leaf():
    assert after(replace(SMALL, icmp_rate=0), spine(1), rounds=8).tally.verdicts == 0


def test_an_uplink_that_was_dead_before_the_first_trace_names_its_leaf():
    cluster = after(SMALL, lambda cluster: cluster.lose(first_cable(cluster), 1), rounds=8, settling=0)
    assert claims(cluster) == {("leaf1", "uplink", "down", "")}


def test_one_answer_a_second_is_enough_for_the_map():
    cluster = after(replace(SMALL, icmp_rate=1), lambda _: None, rounds=5)
    assert (reasons(cluster), states(cluster)) == ({None}, {UplinkState.OK})


def test_an_unplugged_uplink_is_named_in_a_minute_with_one_answer_a_second():
    shape = replace(SMALL, per_leaf=2, icmp_rate=1)
    cluster = after(shape, lambda cluster: cluster.unplug(first_cable(cluster)), rounds=4)
    assert [(leaf, scope, kind) for leaf, scope, kind, _ in claims(cluster)] == [("leaf1", "uplink", "down")]


def test_with_two_leaves_a_lossy_uplink_is_neither_named_nor_ok():
    cluster = after(
        replace(SMALL, leaves=2), lambda cluster: cluster.lose(first_cable(cluster), 0.2), rounds=8
    )
    assert cluster.tally.verdicts == 0
    assert [each.state for each in cluster.statuses["leaf1"].uplinks].count(UplinkState.UNTESTED) == 1


def test_a_cut_leafs_uplinks_are_untested():
    cluster = after(SMALL, lambda cluster: cluster.switches.losses.update(leaf1=1), rounds=6)
    assert cluster.statuses["leaf1"].reason is Limit.UNREACHED
    assert {each.state for each in cluster.statuses["leaf1"].uplinks} == {UplinkState.UNTESTED}
    assert cluster.statuses["leaf0"].reason is None


def test_a_fault_outlasts_a_restart_and_clears_after_the_repair():
    async def story():
        before = Cluster(SMALL, noisy=False)
        await before.settle()
        before.lose(first_cable(before), 1)
        await before.run(3)
        cluster = Cluster(SMALL, noisy=False)
        cluster.lose(first_cable(cluster), 1)
        await asyncio.sleep(0)
        cluster.sweeps["leaf1"].restore(before.statuses["leaf1"])
        await cluster.run(12)
        assert claims(cluster) == claims(before) != set()
        await cluster.repair()
        assert claims(cluster) == set()

    clock.run(story())


def test_a_single_leaf_has_nothing_to_test():
    assert reasons(after(replace(SMALL, leaves=1), lambda _: None, rounds=0)) == {Limit.NO_OTHER_LEAF}
