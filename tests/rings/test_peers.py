"""What an agent learns from calling its peers: who refuses it, and whom to compare itself with."""

import asyncio

import pytest

from benchmarks.simulator import clock
from ringwatch.model.node import NodeConfig, RailConfig
from ringwatch.model.protocol import PeerError
from ringwatch.model.rings import Mismatch
from tests.rings.support import INTERVAL, on_virtual_clock, site_of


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
    ("size", "odd", "mismatch", "cause", "told"),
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
async def test_an_agent_that_many_peers_refuse_says_why_until_they_stop(size, odd, mismatch, cause, told):
    site, odd = site_of(size), set(odd)
    split(site, odd, mismatch)
    async with site.running():
        await asyncio.sleep(4 * INTERVAL)
        assert warned(site) == {(node, cause) for node in told}
        odd.clear()
        await asyncio.sleep(4 * INTERVAL)
        assert warned(site) == set()


def set_mtu(agents, mtu):
    for agent in agents:
        agent.service.update_node(NodeConfig(rails={"rail0": RailConfig(mtu=mtu)}), {})


def others_mtus(agent):
    return {peer.rails["rail0"].mtu for peer in agent.service.peer_configs().values()}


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
