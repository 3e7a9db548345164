"""Plays a scenario with every part of `ringwatch.rings`: rounds, messages, workers' caps and checks."""

import asyncio
import contextlib

from benchmarks.simulator import clock
from benchmarks.simulator.agents import Site
from benchmarks.simulator.scenario import JOB, MAX_RECOVERY_ROUNDS
from benchmarks.simulator.scoring import Referee

SETTLING_ROUNDS = 3  # after the last fault has cleared, or after the repair if there was none


def play(scenario, seed):
    return clock.run(_play(scenario, seed))


async def _play(scenario, seed):
    site = Site(scenario.layout, seed)
    interval = scenario.layout.backend.default_interval
    onset, repair = scenario.period(site.rng)
    site.fabric.damage(scenario.defects, onset, repair)
    referee = Referee(scenario, site.members, onset, repair)
    for agent in site.agents:
        agent.on_change = lambda agent: _show(agent, referee)
        if agent.node in scenario.busy:
            agent.prober.change_lanes(obstacle=JOB)
    async with site.running():
        async with _suffering(site, scenario.mischief):
            await clock.sleep_until(repair)
        for _ in range(MAX_RECOVERY_ROUNDS):
            if not referee.claims:
                break
            await asyncio.sleep(interval)
        await asyncio.sleep(SETTLING_ROUNDS * interval)
        statuses = {agent.node: agent.service.statuses() for agent in site.agents}
        return referee.final_score(
            statuses, sum(agent.prober.lanes_run for agent in site.agents), clock.now()
        )


def _show(agent, referee):
    # Every fault has a finding, and findings are much cheaper to list than statuses.
    if agent.node in referee.claims or agent.service.findings():
        referee.observe(
            agent.node, {each.rail: each.faults for each in agent.service.statuses()}, clock.now()
        )


@contextlib.asynccontextmanager
async def _suffering(site, mischief):
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(mischief(site)) if mischief else None
        yield
        if task:
            task.cancel()
    for agent in site.agents:
        agent.clock_offset = 0  # the referee reads the agents' timestamps
        if agent.service is None:
            agent.start()
