"""What an agent learns from its peers: who refuses it, whom to compare with, and who is in its group."""

import asyncio

import pytest

from benchmarks.simulator import clock
from ringwatch.model.node import Location, NodeConfig, RailConfig
from ringwatch.model.protocol import PeerError
from ringwatch.model.rings import Mismatch, Result
from tests.labs.support import soak
from tests.rings.support import INTERVAL, RAIL, on_virtual_clock, site_of, status_of


def split(site, odd, mismatch):
    """Calls between the `odd` nodes and the others are refused, for as long as those are in the set."""
    for agent in site.agents:

        async def call(member, *rest, agent=agent, passed=agent.network.call):
            if (agent.node in odd) != (site.by_name[member.name].node in odd):
                error = PeerError("refused")
                error.mismatch = mismatch
                raise error
            return await passed(member, *rest)

        agent.network.call = call


def warned(site):
    return {(agent.node, each.cause) for agent in site.agents for each in agent.service.findings()}


@pytest.mark.parametrize(
    ("size", "odd", "mismatch", "cause", "reporters"),
    [
        (8, range(4), Mismatch.TOKEN, "token_mismatch", range(8)),
        (2, [0], Mismatch.TLS, "tls_mismatch", range(2)),
        (3, [0], Mismatch.CLOCK, "clock_skew", [0]),
        (48, [0], Mismatch.CLOCK, "clock_skew", [0]),
        (8, range(4), None, "", []),
    ],
    ids=["half", "one of two", "one of three", "one of many", "silent"],
)
@on_virtual_clock
async def test_an_agent_that_many_peers_refuse_says_why_until_they_stop(
    size, odd, mismatch, cause, reporters
):
    site, odd = site_of(size), set(odd)
    split(site, odd, mismatch)
    async with site.running():
        await asyncio.sleep(4 * INTERVAL)
        assert warned(site) == {(node, cause) for node in reporters}
        odd.clear()
        await asyncio.sleep(4 * INTERVAL)
        assert warned(site) == set()


def set_mtu(agents, mtu):
    for agent in agents:
        agent.service.update_node(NodeConfig(rails={"rail0": RailConfig(mtu=mtu)}), {})


def others_mtus(agent):
    return {peer.rails["rail0"].mtu for peer in agent.service.peer_configs().values()}


@pytest.mark.slow
@on_virtual_clock
async def test_a_change_that_is_made_everywhere_is_not_compared_with_the_peers_past():
    async with site_of(16).running() as site:
        set_mtu(site.agents, 1500)
        await clock.sleep_until(20.9 * INTERVAL)
        assert all(others_mtus(agent) == {1500} for agent in site.agents)
        set_mtu(site.agents, 9000)
        for _ in range(20):
            assert all(others_mtus(agent) <= {9000} for agent in site.agents)
            await asyncio.sleep(INTERVAL)
        set_mtu(site.agents[:1], 1500)
        await asyncio.sleep(20 * INTERVAL)
        assert others_mtus(site.agents[0]) == {9000}


def into_groups(site, *sizes):
    agents = iter(site.agents)
    groups = [[next(agents) for _ in range(size)] for size in sizes]
    for number, group in enumerate(groups):
        for agent in group:
            agent.place = Location(group=f"fabric{number}" if number else "")
    return groups


def partners(agent):
    hops = (hop for probe in status_of(agent).history for hop in probe.ring.hops)
    return {name for hop in hops for name in (hop.sender, hop.receiver)}


def names(agents):
    return {agent.me.name for agent in agents}


@pytest.mark.parametrize(("largest", "rounds"), [(10, 20), soak(40, 60)])
@on_virtual_clock
async def test_groups_never_share_a_ring_a_comparison_or_neighbours(largest, rounds):
    site = site_of(6 + largest + 2)
    groups = into_groups(site, 6, largest, 2)
    async with site.running():
        for number in range(1, rounds):
            await clock.sleep_until((number + 0.95) * INTERVAL)
            for group in groups:
                for agent in group:
                    assert partners(agent) | agent.service.peer_configs().keys() <= names(group)
        for group in groups:
            for agent in group:
                assert (status_of(agent).state, agent.service.findings()) == ("ok", [])
            neighbours = await group[0].service.ask_neighbours(RAIL)
            assert {each.node for each in neighbours if each} <= names(group)
        assert {agent.service.members for agent in groups[1]} == {largest}
        assert {agent.service.members for agent in groups[2]} == {2}


@on_virtual_clock
async def test_a_member_that_changes_its_group_is_taken_in():
    site = site_of(8)
    old, new = into_groups(site, 4, 4)
    async with site.running():
        await clock.sleep_until(10 * INTERVAL)
        old[0].place = new[0].place
        await clock.sleep_until(40 * INTERVAL)
        assert [agent.service.members for agent in site.agents] == [5, 3, 3, 3, 5, 5, 5, 5]
        assert not any(agent.service.findings() for agent in site.agents)


@on_virtual_clock
async def test_members_that_do_not_know_their_group_join_no_ring():
    site = site_of(4)
    for agent in site.agents[:2]:
        agent.place = Location(group=None)
    async with site.running():
        await clock.sleep_until(5 * INTERVAL)
        assert [status_of(agent).results[Result.OK] > 0 for agent in site.agents] == [
            False,
            False,
            True,
            True,
        ]


@on_virtual_clock
async def test_neighbours_come_from_the_same_leaf_or_not_at_all():
    site = site_of(64, labelled=True, shuffled=True)
    me, *mates = (agent for agent in site.agents if agent.place == site.agents[0].place)
    async with site.running(rounds=False, without=mates):
        assert await me.service.ask_neighbours(RAIL) == []
        for mate in mates:
            mate.start(rounds=False)
        neighbours = {profile.node for profile in await me.service.ask_neighbours(RAIL)}
        assert len(neighbours) == 4
        assert neighbours <= names(mates)
