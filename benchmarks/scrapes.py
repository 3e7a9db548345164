"""Scrape latency with 8 GPUs and 9 ports, beside node_exporter's, between rings and while they run."""

import random
import statistics
import time
from pathlib import Path

from benchmarks.figure import Figure
from benchmarks.peer import node_exporter
from benchmarks.scraper import Scraper
from tests.labs.full_node import RAILS, full_cluster

SCRAPES = 1000
MOST_PAUSE = 0.004
MOST_RATIO = 0.25


def is_probing(agent):
    """Whether it has another child than the NVML worker."""
    pid = agent.process.pid
    return len(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()) > 1


def latencies(agent, *, probing):
    """The two take turns at random, and a scrape begins only while a probe's worker runs, or none does."""
    chance = random.Random(0)
    with node_exporter(agent) as peer, Scraper(agent.address) as ours, Scraper(peer.address) as theirs:
        seconds = {ours: [], theirs: []}
        for scraper in chance.sample([ours, theirs] * SCRAPES, 2 * SCRAPES):
            time.sleep(chance.uniform(0, MOST_PAUSE))
            deadline = time.monotonic() + 60
            while is_probing(agent) != probing:
                assert time.monotonic() < deadline, f"the rings have stopped:\n{agent.log}"
                time.sleep(chance.uniform(0, MOST_PAUSE))
            seconds[scraper].append(scraper.scrape())
        return seconds.values()


def figures(when, ours, theirs):
    for percent in (50, 99):
        our, their = (statistics.quantiles(each, n=100)[percent - 1] for each in (ours, theirs))
        yield Figure(
            f"scrape latency {when}, p{percent} of {SCRAPES:,}",
            f"{our * 1000:.2f} ms, {our / their:.2f} times node_exporter's {their * 1000:.1f}",
            f"at most {MOST_RATIO} times",
            our / their <= MOST_RATIO,
        )


def run(folder):
    with full_cluster(folder, 2) as cluster:
        with cluster:
            cluster.wait_until_healthy()
            yield from figures("between rings", *latencies(cluster[1], probing=False))
        for agent in cluster:
            agent.settings["interval"] = "0.25s"
        with cluster:
            cluster.wait_until_healthy()
            yield from figures(f"during rings on {RAILS} rails", *latencies(cluster[1], probing=True))
