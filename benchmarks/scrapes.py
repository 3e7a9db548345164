"""Scrape latency with 8 GPUs and 9 ports, beside node_exporter's, between rings and while they run."""

import contextlib
import gzip
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.figure import Figure
from benchmarks.peer import node_exporter
from benchmarks.scraper import Scraper
from tests.labs.full_node import RAILS, full_cluster

BARE_SERVER, BARE_PORT = Path(__file__).with_name("bare_server.py"), 9101
SCRAPES = 3000
MAX_PAUSE = 0.004
MAX_RATIO = 0.25


def is_probing(agent):
    """Whether it has another child than the NVML worker."""
    pid = agent.process.pid
    return len(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()) > 1


@contextlib.contextmanager
def bare_server(agent, size):
    """It shows how much of a latency is the wait for a core, which no exporter can avoid."""
    command = [*agent.wrapper, sys.executable, BARE_SERVER, agent.host, str(BARE_PORT), str(size)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            yield f"{agent.host}:{BARE_PORT}"
        finally:
            server.kill()


def latencies(agent, *, probing):
    """Servers take turns at random, and a scrape begins only while a probe's worker runs, or none does."""
    chance = random.Random(0)
    with contextlib.ExitStack() as stack:
        peer = stack.enter_context(node_exporter(agent))
        bare = stack.enter_context(bare_server(agent, len(gzip.compress(agent.get("/metrics").encode()))))
        seconds = {stack.enter_context(Scraper(each)): [] for each in (agent.address, peer.address, bare)}
        for scraper in chance.sample([*seconds] * SCRAPES, len(seconds) * SCRAPES):
            time.sleep(chance.uniform(0, MAX_PAUSE))
            deadline = time.monotonic() + 60
            while is_probing(agent) != probing:
                assert time.monotonic() < deadline, f"the rings have stopped:\n{agent.log}"
                time.sleep(chance.uniform(0, MAX_PAUSE))
            seconds[scraper].append(scraper.scrape())
        return seconds.values()


def figures(when, seconds):
    for percent in (50, 99):
        our, their, bare = (statistics.quantiles(each, n=100)[percent - 1] for each in seconds)
        yield Figure(
            f"scrape latency {when}, p{percent} of {SCRAPES:,}",
            f"{our * 1000:.2f} ms, {our / their:.3f} times node_exporter's {their * 1000:.1f}; "
            f"a bare server's is {bare / their:.3f} times",
            f"at most {MAX_RATIO} times",
            our / their <= MAX_RATIO,
        )


def run(folder):
    with full_cluster(folder, 2) as cluster:
        with cluster:
            cluster.wait_until_healthy()
            yield from figures("between rings", latencies(cluster[1], probing=False))
        for agent in cluster:
            agent.settings["interval"] = "0.25s"
        with cluster:
            cluster.wait_until_healthy()
            yield from figures(f"during rings on {RAILS} rails", latencies(cluster[1], probing=True))
