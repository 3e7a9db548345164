"""How often thousands of agents ask their scheduler."""

import asyncio

import pytest

from ringwatch.config.settings import Settings
from ringwatch.jobs import owners as scheduler_module
from ringwatch.jobs.owners import Scheduler, Sources
from ringwatch.model.backends import NCCL
from ringwatch.model.node import SchedulerAnswer

TIMING = Settings().timing(NCCL)


class Asked:
    """A scheduler with a clock that only its sleeps advance."""

    def __init__(self, monkeypatch, agents):
        self.now, self.requests, self.answer = 0, [], SchedulerAnswer()
        self.scheduler = Scheduler(
            self, TIMING, agents=lambda: agents, changed=lambda: None, now=lambda: self.now
        )
        monkeypatch.setattr(scheduler_module.asyncio, "sleep", self._sleep)

    async def _sleep(self, seconds):
        self.now += seconds

    async def ask(self, timeout):
        self.requests.append((self.now, timeout))
        return self.answer


async def test_a_large_cluster_spreads_its_requests_within_half_of_an_offers_time(monkeypatch):
    requests = []
    for _agent in range(4096):
        asked = Asked(monkeypatch, agents=4096)
        await asked.scheduler.refresh()
        requests += asked.requests
    assert max(start + timeout for start, timeout in requests) <= TIMING.offer / 2
    assert max(sum(int(start) == second for start, _ in requests) for second in range(10)) < 600


@pytest.mark.parametrize(("agents", "requests"), [(4, 8), (4096, 1)])
async def test_only_a_large_cluster_uses_one_answer_for_several_rails(monkeypatch, agents, requests):
    asked = Asked(monkeypatch, agents)
    for _rail in range(8):
        await asked.scheduler.refresh()
        asked.now += 3
    assert len(asked.requests) == requests
    await asked.scheduler.refresh(may_reuse=False)
    assert len(asked.requests) == requests + 1


async def test_a_failure_shows_as_a_collector_until_a_recheck_succeeds(monkeypatch):
    asked = Asked(monkeypatch, agents=4)
    scheduler = asked.scheduler
    assert scheduler.status() is None
    asked.answer = SchedulerAnswer(error="it is down")
    await scheduler.refresh()
    assert (scheduler.status().success, scheduler.status().error) == (False, "it is down")

    def is_needed():
        if asked.now > 1000:
            raise asyncio.CancelledError
        return bool(scheduler.answer.error)

    asked.answer = SchedulerAnswer()
    with pytest.raises(asyncio.CancelledError):
        await scheduler.recheck_while(is_needed)
    assert (scheduler.status().success, len(asked.requests)) == (True, 2)


async def test_a_pod_without_an_account_has_no_answer():
    assert "no token" in (await Sources(None, "no token", "gpu1").ask(1)).error
