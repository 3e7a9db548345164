"""Measures the CPU of whole rounds on a healthy cluster."""

import contextlib
import re
import statistics
import time
from typing import NamedTuple

from benchmarks.meters import cpu_seconds, reaped_seconds, resident_pids
from benchmarks.scraper import Scraper

QUIET_MOMENT = 0.9  # of a round, when its rings and those that make up for them are over
MAX_TRIES = 4  # for each round that counts
WHOLE_PROBES = re.compile(rb'^ringwatch_ring_probes_total\{.*result="(?:ok|slow)".*\} (\S+)$', re.MULTILINE)
LANE = b'result="ok"'


class Exporter(NamedTuple):
    address: str
    pids: tuple[int, ...]


class Cost(NamedTuple):
    """CPU seconds."""

    total: float
    workers: float  # the part that went to probes' workers


class _Look(NamedTuple):
    cost: Cost
    probes: float  # that have moved all of their bytes
    lanes: int


def exporter(agent):
    return Exporter(agent.address, resident_pids(agent))


def cost_per_round(exporters, interval, rounds):
    """Each one's mean, with a scrape in each round.

    A round counts only if every lane was probed exactly once, since one that was skipped would be cheap.
    """
    counted = []
    with contextlib.ExitStack() as stack:
        scrapers = [stack.enter_context(Scraper(each.address)) for each in exporters]

        def look_when_quiet():
            time.sleep((QUIET_MOMENT * interval - time.time()) % interval)
            return list(map(_look, exporters, scrapers))

        before = look_when_quiet()
        for _ in range(MAX_TRIES * rounds):
            after = look_when_quiet()
            pairs, before = list(zip(before, after, strict=True)), after
            if all(end.probes - start.probes == end.lanes for start, end in pairs):
                counted.append([_difference(start.cost, end.cost) for start, end in pairs])
            if len(counted) == rounds:
                return [_mean(costs) for costs in zip(*counted, strict=True)]
    raise AssertionError(
        f"only {len(counted)} of {MAX_TRIES * rounds} rounds were whole; is the machine busy?"
    )


def _look(exporter, scraper):
    scraper.scrape()
    cost = Cost(cpu_seconds(*exporter.pids), reaped_seconds(exporter.pids[0]))
    return _Look(cost, sum(map(float, WHOLE_PROBES.findall(scraper.text))), scraper.text.count(LANE))


def _difference(start, end):
    return Cost(end.total - start.total, end.workers - start.workers)


def _mean(costs):
    return Cost(*map(statistics.mean, zip(*costs, strict=True)))
