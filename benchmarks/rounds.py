"""Measures the CPU of whole rounds on a healthy cluster."""

import contextlib
import time
from typing import NamedTuple

from benchmarks.meters import cpu_seconds, reaped_seconds, resident_pids
from benchmarks.scraper import Scraper

QUIET_MOMENT = 0.9  # of a round, when its rings and those that make up for them are over


class Cost(NamedTuple):
    """CPU seconds in one round."""

    total: float
    workers: float  # the part that went to probes' workers


def cost_per_round(exporters, interval, rounds):
    """Each exporter is an address, which is scraped once a round, and the processes behind it."""

    def used():
        return [(cpu_seconds(*pids), reaped_seconds(pids[0])) for _, pids in exporters]

    with contextlib.ExitStack() as stack:
        scrapers = [stack.enter_context(Scraper(address)) for address, _ in exporters]
        await_quiet_moment(interval)
        before = used()
        for _ in range(rounds):
            for scraper in scrapers:
                scraper.scrape()
            await_quiet_moment(interval)
        return [
            Cost(*((end - start) / rounds for start, end in zip(*readings, strict=True)))
            for readings in zip(before, used(), strict=True)
        ]


def exporter(agent):
    return agent.address, resident_pids(agent)


def await_quiet_moment(interval):
    time.sleep((QUIET_MOMENT * interval - time.time()) % interval)


def least_passes(agent):
    """The probes that have moved all of their bytes, on the lane that has fewest."""
    results = [lane["results"] for lane in agent.status()["lanes"]]
    return min((each["ok"] + each["slow"] for each in results), default=0)


@contextlib.contextmanager
def passing(agents, rounds):
    """A round that was skipped would be a cheap one, and void the figure."""
    before = {agent: least_passes(agent) for agent in agents}
    yield
    for agent, passes in before.items():
        assert least_passes(agent) - passes >= rounds, f"{agent.name} missed a round:\n{agent.log}"
