"""How an agent learns who shares its leaves."""

import asyncio

import pytest

from benchmarks.simulator import mates
from benchmarks.simulator.scenario import Layout
from ringwatch.model.node import NodeConfig, Switch
from ringwatch.model.protocol import Hello, Introduce, ReportFailure
from ringwatch.rings import members
from tests.rings.support import INTERVAL, RAIL, on_virtual_clock, site_of


def leaves(nodes, leaf_size=4, **layout):
    return site_of(nodes, **{"labelled": True, "shuffled": True, "leaf_size": leaf_size} | layout)


def all_know_their_mates(site):
    return all(mates.knows_its_mates(site, agent) for agent in site.agents if agent.service)


def plug(agent, chassis, name="leaf"):
    agent.service.update_node(NodeConfig(), {}, {RAIL: Switch(name, (chassis,))})


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [16, 256])
def test_every_agent_knows_its_leaf_before_the_first_round_at_a_cost_that_does_not_grow(nodes):
    complete, calls = mates.before_the_first_round(
        Layout(nodes, 1, labelled=True, shuffled=True, leaf_size=4)
    )
    assert complete == nodes
    assert calls <= 3 + members.KEEPERS


@on_virtual_clock
async def test_a_settled_agent_makes_no_calls_to_learn_leaves():
    async with leaves(24).running() as site:
        await asyncio.sleep(2 * INTERVAL)  # it asks a sample of its peers once, after the first round
        for agent in site.agents:
            agent.network.calls.clear()
        await asyncio.sleep(5 * INTERVAL)
        assert sum(agent.network.calls[Introduce] + agent.network.calls[Hello] for agent in site.agents) == 0


@on_virtual_clock
async def test_late_and_restarted_agents_are_known_though_half_the_members_never_run():
    site = leaves(32)
    late, absent = site.agents[0], site.agents[16:]
    async with site.running(without=[late, *absent]):
        await asyncio.sleep(3 * INTERVAL)
        late.start()
        await site.agents[5].stop()
        site.agents[5].start()
        await asyncio.sleep(3 * INTERVAL)
        assert all_know_their_mates(site)


@on_virtual_clock
async def test_switches_of_one_name_are_told_apart_and_a_moved_cable_is_followed():
    async with leaves(16, labelled=False).running() as site:
        for agent in site.agents:
            await asyncio.sleep(1)
            plug(agent, str(agent.node // 4))
        await asyncio.sleep(5)
        assert all_know_their_mates(site)
        moved, left, *_, joined = site.agents
        plug(moved, "3")
        await asyncio.sleep(5)
        assert moved.me.name not in left.service.leaf_mates(RAIL)
        assert moved.me.name in joined.service.leaf_mates(RAIL)
        assert len(moved.service.leaf_mates(RAIL)) == 4


@on_virtual_clock
async def test_the_leaves_of_members_met_long_ago_are_forgotten(monkeypatch):
    monkeypatch.setattr(members, "MAX_RECENT", 8)
    async with leaves(64).running(rounds=False) as site:
        me = site.agents[0]
        await me.service.ask_sample(64)
        assert mates.knows_its_mates(site, me)
        assert sum(bool(me.service.leaf_of(name, RAIL)) for name in site.members) == 4 + 8


@on_virtual_clock
async def test_a_caller_that_is_no_member_learns_nothing_and_is_not_passed_on():
    async with leaves(8).running() as site:
        await asyncio.sleep(1)
        me, mate, *_ = site.agents
        assert (await me.service.answer(Introduce("stranger", mate.service.profile()))).mates == {}
        await me.service.answer(ReportFailure("stranger", "down rail0", 0))
        assert await me.service.answer(ReportFailure(mate.me.name, "down rail0", 0)) == []
        assert all_know_their_mates(site)
