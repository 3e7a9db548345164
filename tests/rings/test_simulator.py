"""A small run of each scenario, and that the simulator would notice a wrong answer."""

import asyncio
import logging
import random
from dataclasses import replace

import pytest

from benchmarks.simulator import cases, clock, goals, pure_rules, whole_agents
from benchmarks.simulator.scenario import Layout
from benchmarks.simulator.suite import SUITE, Bench
from ringwatch.model.backends import NCCL

pytestmark = pytest.mark.slow


def play(case, layout, driver=whole_agents, seed=0, **options):
    return driver.play(case(layout, random.Random(seed), **options), seed)


def assert_right(score, within_rounds):
    assert score.wrong == []
    assert sum(each <= within_rounds for each in score.rounds) == score.due
    assert (score.lapses, score.uncleared, score.stalled) == (0, 0, 0)


def leaves_of(size, **layout):
    return Layout(4 * size, 1, leaf_size=size, shuffled=True, **layout)


AGENT_RUNS = [
    *(
        (case, layout, {}, 5)
        for case in (cases.cut_leaf, cases.hung_leaf, cases.dark_leaf)
        for layout in (leaves_of(2, labelled=True), leaves_of(3, heartbeats=True))
    ),
    (cases.hung_leaf, Layout(8, 1, leaf_size=4, labelled=True), {}, 5),
    (cases.dark_leaf, leaves_of(3, labelled=True), {"spread": 40}, 6),
    (cases.hung_leaf_with_jobs, leaves_of(3, labelled=True), {}, 5),
    (cases.stalled_hosts, leaves_of(3, labelled=True, heartbeats=True), {}, 8),
    (cases.dead_ports_of_a_leaf, leaves_of(4, labelled=True, heartbeats=True), {}, 2),
    (cases.dead_ports_of_a_leaf, leaves_of(3, heartbeats=True), {"count": 2}, 2),
    (cases.dead_ports, Layout(2, 1), {}, 3),
    (cases.dead_ports, Layout(5, 2, noise=0.01), {}, 3),
    (cases.differing_lists, Layout(9, 1), {}, 3),
    (cases.unsteady_agents, Layout(5, 1), {"rounds": 8}, 8),
    (cases.mostly_busy, Layout(30, 1), {}, 3),
    (cases.one_way, Layout(4, 1), {}, 3),
    (cases.slow_port, Layout(4, 1), {}, 3),
    (cases.corrupt_port, Layout(4, 1), {}, 3),
    (cases.blocked_setup, Layout(4, 1, NCCL), {}, 3),
    (cases.brief_drops, Layout(4, 2), {"rounds": 4}, 3),
    (cases.rail_down, Layout(4, 1), {}, 5),
    (cases.all_suspects, Layout(5, 2), {}, 3),
    (cases.all_suspects, Layout(4, 2, NCCL), {}, 3),
    (cases.one_pair, Layout(3, 1), {}, 10),
]
RULE_RUNS = [
    (cases.cut_leaf, Layout(128, 1, shuffled=True), {}, 10),
    (cases.bad_uplink, leaves_of(3, labelled=True), {"uplinks": 2}, 0),
    (cases.bad_uplink, leaves_of(3, heartbeats=True), {"uplinks": 2}, 0),
    (cases.bad_uplink, Layout(128, 1, leaf_size=4, shuffled=True), {"uplinks": 1, "share": 0.3}, 0),
    (cases.flaky_port, leaves_of(4, labelled=True), {"rounds": 60}, 60),
    (cases.healthy, Layout(32, 1, noise=0.01), {"rounds": 30}, 0),
    (cases.dead_ports, Layout(128, 1, noise=0.01), {}, 3),
    (cases.flaky_port, Layout(16, 1), {"rounds": 60}, 60),
    (cases.spine_link, Layout(32, 1, labelled=True), {"rounds": 30}, 0),
    (cases.cut_leaf, Layout(64, 1, labelled=True, shuffled=True), {}, 10),
]


def name_of(value):
    return getattr(value, "__name__", "")


@pytest.mark.parametrize(("case", "layout", "options", "rounds"), AGENT_RUNS, ids=name_of)
def test_whole_agents(case, layout, options, rounds):
    assert_right(play(case, layout, **options), rounds)


@pytest.mark.parametrize("seed", [3, *(pytest.param(each, marks=pytest.mark.soak) for each in range(4, 40))])
def test_a_dead_uplink_of_two_on_an_unknown_leaf_blames_no_node(seed):
    assert play(cases.bad_uplink, leaves_of(3, heartbeats=True), pure_rules, seed, uplinks=2).wrong == []


@pytest.mark.parametrize(("case", "layout", "options", "rounds"), RULE_RUNS, ids=name_of)
def test_pure_rules(case, layout, options, rounds):
    assert_right(play(case, layout, pure_rules, **options), rounds)


def test_a_lanes_cost_does_not_grow_with_the_cluster():
    small, large = (play(cases.healthy, Layout(nodes, 1), pure_rules, rounds=1) for nodes in (8, 256))
    assert (large.probe_rate, large.series) == (small.probe_rate, small.series)


def test_a_seed_repeats_its_run():
    layout = Layout(3, 1, noise=0.05)
    assert play(cases.blackhole, layout) == play(cases.blackhole, layout)


@pytest.mark.parametrize("driver", [whole_agents, pure_rules], ids=name_of)
def test_a_verdict_on_another_node_is_scored_as_wrong(driver):
    scenario = cases.blackhole(Layout(3, 1), random.Random(0))
    elsewhere = frozenset(claim._replace(node=(claim.node + 1) % 3) for claim in scenario.due)
    score = driver.play(replace(scenario, due=elsewhere), 0)
    assert (len(score.wrong), score.share_within(3)) == (1, 0)


def test_a_wait_that_nothing_can_end_is_a_deadlock():
    with pytest.raises(clock.DeadlockError):
        clock.run(asyncio.Event().wait())


def test_an_error_that_is_only_logged_fails_the_run():
    async def survive():
        logging.getLogger("ringwatch.rings").error("internal error")

    with pytest.raises(RuntimeError, match="internal error"):
        clock.run(survive())


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", SUITE)
def test_goals_at_full_size(name):
    bench = Bench()
    rows = [*SUITE[name](bench), *goals.overall(bench.total, complete=False)]
    assert [row for row in rows if row.met is False] == []
