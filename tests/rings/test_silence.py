"""What the rings do when a port's heartbeats stop."""

import asyncio

import pytest

from benchmarks.simulator import clock
from benchmarks.simulator.defects import bad_ports
from benchmarks.simulator.prober import ModelProber
from benchmarks.simulator.scenario import JOB
from ringwatch.model.backends import NCCL, RDMA, TCP
from ringwatch.model.faults import Scope
from ringwatch.rings.blame import outage
from tests.rings.support import INTERVAL, RAIL, on_virtual_clock, site_of, status_of

JUST_AFTER_A_ROUND = INTERVAL + 1


@pytest.mark.parametrize("backend", [TCP, RDMA], ids=lambda each: each.name)
@pytest.mark.parametrize("labelled", [True, False])
@on_virtual_clock
async def test_a_dead_port_is_named_after_one_deadline(backend, labelled):
    async with site_of(8, backend=backend, labelled=labelled, leaf_size=2).running() as site:
        await clock.sleep_until(JUST_AFTER_A_ROUND)
        site.fabric.damage({RAIL: bad_ports([0])})
        site.agents[0].service.note_silence(RAIL, True)
        await asyncio.sleep(1.5 * backend.default_timeout)
        assert [each.cause for each in site.agents[0].service.findings()] == ["link_down"]


@on_virtual_clock
async def test_blocked_heartbeats_cost_one_check_and_leave_the_lanes_ok():
    async with site_of(6).running() as site:
        await clock.sleep_until(JUST_AFTER_A_ROUND)
        for _ in range(3):
            before = sum(agent.prober.lanes_run for agent in site.agents)
            for agent in site.agents:
                agent.service.note_silence(RAIL, True)
            await asyncio.sleep(4)
            assert {status_of(agent).state for agent in site.agents} == {"ok"}
        assert sum(agent.prober.lanes_run for agent in site.agents) == before


@on_virtual_clock
async def test_heartbeats_that_come_and_go_soon_start_no_more_checks():
    async with site_of(6).running() as site:
        await clock.sleep_until(JUST_AFTER_A_ROUND)
        agent, checks = site.agents[0], 0
        for _ in range(10):
            before = agent.prober.lanes_run
            agent.service.note_silence(RAIL, True)
            await asyncio.sleep(1)
            agent.service.note_silence(RAIL, False)
            checks += agent.prober.lanes_run > before
        assert (checks, status_of(agent).state) == (outage.FALSE_ALARMS, "ok")


@on_virtual_clock
async def test_failed_trials_count_for_nothing_if_a_heartbeat_comes_back_meanwhile():
    async with site_of(6).running() as site:
        await clock.sleep_until(JUST_AFTER_A_ROUND)
        agent, seen = site.agents[0], []
        agent.on_change = lambda _: seen.extend(agent.service.findings())
        site.fabric.damage({RAIL: bad_ports([0])}, until=clock.now() + 1)
        agent.service.note_silence(RAIL, True)
        await asyncio.sleep(1)
        agent.service.note_silence(RAIL, False)
        await asyncio.sleep(10)
        assert (seen, status_of(agent).state) == ([], "ok")


def with_nccl(site):
    for agent in site.agents:
        agent.more_probers = [ModelProber(agent.node, NCCL, [RAIL], site.exchanges)]
    return site


@on_virtual_clock
async def test_only_the_cheapest_backend_is_checked():
    async with with_nccl(site_of(4)).running() as site:
        await clock.sleep_until(4 * INTERVAL + 1)
        agent = site.agents[0]
        before = agent.prober.lanes_run, agent.more_probers[0].lanes_run
        agent.service.note_silence(RAIL, True)
        await asyncio.sleep(10)
        assert agent.prober.lanes_run > before[0]
        assert agent.more_probers[0].lanes_run == before[1]


@pytest.mark.slow
@pytest.mark.parametrize(("dead", "scope"), [([0], Scope.NODE), ([0, 1, 2], Scope.DOMAIN)])
@on_virtual_clock
async def test_nccl_goes_by_the_cheaper_lane_when_its_mates_run_jobs(dead, scope):
    site = with_nccl(site_of(9, labelled=True, leaf_size=3))
    for mate in site.agents[1:3]:
        mate.more_probers[0].change_lanes(obstacle=JOB)
    site.fabric.damage({RAIL: bad_ports(dead)}, since=NCCL.default_interval - 2 * INTERVAL)
    async with site.running():
        await clock.sleep_until(3.5 * NCCL.default_interval)
        assert [[fault.scope for fault in lane.faults] for lane in site.agents[0].service.statuses()] == [
            [scope]
        ] * 2
