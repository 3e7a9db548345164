"""A port that carries less than it reports, among whole simulated agents."""

import asyncio
import math
import random

import pytest

from benchmarks.simulator import clock, slow_ports
from benchmarks.simulator.defects import SPINES
from benchmarks.simulator.rates import BOTH_WAYS, GIGABIT, Rates, TimedFabric
from benchmarks.simulator.scenario import Layout
from ringwatch.model.protocol import ProbeRequest
from ringwatch.model.rings import Direction, End, Report, TrainRate
from ringwatch.rings.blame.judge import train_between
from ringwatch.rings.speed.rule import Pace, grade, usual_rate
from tests.rings.support import INTERVAL, clear, on_virtual_clock, site_of, status_of

TEN_MINUTES = 40  # rounds


def assert_right(score):
    assert (score.wrong, len(score.rounds), score.lapses, score.uncleared) == ([], score.due, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "gigabits", "directions"),
    [
        (Layout(3, 1), 1, BOTH_WAYS),
        (Layout(5, 2), 100, {Direction.SEND}),
        (Layout(18, 1, labelled=True), 800, {Direction.RECEIVE}),
    ],
)
def test_a_port_at_three_quarters_is_named_and_cleared(layout, gigabits, directions):
    rates = Rates(gigabits=gigabits, slow_ports={2: (0.75, directions)})
    assert_right(slow_ports.play(layout, rates, rounds=TEN_MINUTES))


@pytest.mark.slow
@pytest.mark.parametrize("labelled", [False, True])
def test_slow_ports_side_by_side_do_not_hide_each_other(labelled):
    rates = Rates(slow_ports=dict.fromkeys((2, 3, 4), (0.75, BOTH_WAYS)))
    assert_right(slow_ports.play(Layout(12, 1, labelled=labelled), rates, rounds=TEN_MINUTES))


@pytest.mark.slow
@pytest.mark.parametrize("card", [25, 100])
def test_a_slow_port_is_named_among_cards_of_two_rates(card):
    cards = {0: 25, 1: 25, 2: card}
    rates = Rates(gigabits=100, cards=cards, slow_ports={2: (0.5, BOTH_WAYS)})
    assert_right(slow_ports.play(Layout(9, 1), rates, rounds=60))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "rates"),
    [
        (Layout(5, 1), Rates(everyone=0.3)),
        (Layout(5, 1), Rates(gigabits=100, cards={1: 25})),
        (Layout(5, 1), Rates(gigabits=25, cards={1: 100})),
        (Layout(6, 1), Rates(busy_hosts=frozenset({1}), stalled_hosts=frozenset({2}))),
        (Layout(8, 1), Rates(jobs=0.3)),
        (Layout(5, 2), Rates(slow_hosts=frozenset({1}))),
    ],
    ids=["all alike", "a slower card", "a faster card", "hosts", "jobs", "every rail of one host"],
)
def test_what_is_no_fault_of_a_port_names_nobody(layout, rates):
    assert slow_ports.play(layout, rates).wrong == []


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "labelled"), [(19, True), (19, False), (17, True)])
def test_the_nodes_behind_slow_uplinks_are_not_named(nodes, labelled):
    layout = Layout(nodes, 1, labelled=labelled, shuffled=True)
    assert slow_ports.play(layout, Rates(slow_leaves={1: SPINES})).wrong == []


@pytest.mark.soak
def test_a_large_cluster_with_every_trouble_names_only_its_slow_ports():
    rng = random.Random(0)
    slow = slow_ports.some_slow(320, 6, rng)
    rates = Rates(slow_ports=slow, **slow_ports.troubles(320, rng, spared=slow))
    assert_right(slow_ports.play(Layout(320, 1, labelled=True, shuffled=True), rates, rounds=80))


def with_a_slow_port(directions=BOTH_WAYS):
    site = site_of(5)
    fabric = TimedFabric(site.fabric, Rates(slow_ports={2: (0.5, directions)}), 0, 0, math.inf)
    return site, fabric, site.agents[2]


def causes(agent):
    return [each.cause for each in agent.service.findings()]


@on_virtual_clock
async def test_the_fault_outlasts_a_restart_and_returns_after_a_clear():
    site, _, agent = with_a_slow_port({Direction.RECEIVE})
    async with site.running():
        await asyncio.sleep(TEN_MINUTES * INTERVAL)
        (finding,) = agent.service.findings()
        assert "is slow: it receives 18" in finding.evidence
        assert "the port reports 400 Gbit/s" in finding.evidence
        await agent.stop()
        agent.start()
        await asyncio.sleep(20 * INTERVAL)
        assert agent.service.findings() == [finding]
        assert [(each.scope, each.kind) for each in status_of(agent).faults] == [("node", "slow")]

        clear(agent, "link_slow")
        await asyncio.sleep(2 * INTERVAL)
        assert causes(agent) == []
        await asyncio.sleep(TEN_MINUTES * INTERVAL)
        assert causes(agent) == ["link_slow"]


@pytest.mark.parametrize("repaired", [False, True])
@on_virtual_clock
async def test_a_soak_lifts_the_fault_only_after_a_repair(repaired):
    site, fabric, agent = with_a_slow_port()
    async with site.running():
        await asyncio.sleep(TEN_MINUTES * INTERVAL)
        fabric.until = clock.now() if repaired else math.inf
        (result,) = await agent.service.preflight(ProbeRequest(soak_seconds=INTERVAL)).run()
        assert (
            causes(agent) == [each.cause for each in result.findings] == ([] if repaired else ["link_slow"])
        )


def report(gigabits, link_gigabits, *, undisturbed=True):
    sent = End(phase="hop", train=TrainRate(rate=gigabits * GIGABIT, link_bound=True))
    link_rate = link_gigabits and link_gigabits * GIGABIT
    return Report(sent=sent, received=End(phase="hop"), undisturbed=undisturbed, link_rate=link_rate)


def test_a_train_is_no_faster_than_the_slower_port_and_as_disturbed_as_either():
    train = train_between(report(30, 100), report(1, 25, undisturbed=False))
    assert (train.rate, train.link_rate, train.undisturbed) == (25 * GIGABIT, 25 * GIGABIT, False)
    assert grade(train, 25 * GIGABIT, 25 * GIGABIT) is Pace.FAST
    assert grade(train, 90 * GIGABIT, 25 * GIGABIT) is Pace.UNSURE


def test_a_port_that_reports_no_rate_is_compared_only_with_such_ports():
    known, unknown = (train_between(report(90, rate), report(90, rate)) for rate in (100, None))
    assert usual_rate([known] * 10, None) is None
    assert usual_rate([unknown] * 10, None) == 90 * GIGABIT
