"""Whole agents on the virtual clock, on separate fabrics that share a member list."""

from benchmarks.simulator import clock
from ringwatch.model.node import Location
from ringwatch.model.rings import Result
from tests.rings.support import INTERVAL, RAIL, on_virtual_clock, site_of, status_of


def split(site, *sizes):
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


@on_virtual_clock
async def test_groups_never_ring_compare_or_stand_in_as_neighbours():
    site = site_of(48)
    groups = split(site, 6, 40, 2)
    async with site.running():
        for number in range(1, 60):
            await clock.sleep_until((number + 0.95) * INTERVAL)
            for group in groups:
                for agent in group:
                    assert partners(agent) | agent.service.peer_configs().keys() <= names(group)
        for group in groups:
            for agent in group:
                assert (status_of(agent).state, agent.service.findings()) == ("ok", [])
            neighbours = await group[0].service.ask_neighbours(RAIL)
            assert {each.node for each in neighbours if each} <= names(group)
        assert {agent.service.members for agent in groups[1]} == {40}
        assert {agent.service.members for agent in groups[2]} == {2}


@on_virtual_clock
async def test_a_member_that_changes_its_group_is_taken_in():
    site = site_of(8)
    old, new = split(site, 4, 4)
    async with site.running():
        await clock.sleep_until(10 * INTERVAL)
        old[0].place = new[0].place
        await clock.sleep_until(40 * INTERVAL)
        assert [agent.service.members for agent in site.agents] == [5, 3, 3, 3, 5, 5, 5, 5]
        assert not any(agent.service.findings() for agent in site.agents)


@on_virtual_clock
async def test_members_that_do_not_know_their_group_ring_with_nobody():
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
