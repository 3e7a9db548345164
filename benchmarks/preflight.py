"""`ringwatch probe` from start to exit, with eight real agents on two `tcp` rails and default settings."""

import statistics
import time

from benchmarks.figure import Figure
from tests.labs.agent import TOKEN, ringwatch
from tests.labs.cluster import tcp_cluster

NODES = 8
RUNS = 5
GOAL = 10


def run(folder):
    defaults = {"interval": None, "probe_timeout": None, "collect_interval": None}
    with tcp_cluster(folder, NODES, rails=2, **defaults) as cluster, cluster:
        cluster.wait_until_healthy(timeout=180)
        yield _figure("healthy", [_timed_probe(cluster) for _ in range(RUNS)], expected=0)
        cut = []
        for node in range(2, 2 + RUNS):
            cluster.wait_until_healthy(timeout=180)
            cluster.network.blackhole(node, rail=node % 2)
            cut.append(_timed_probe(cluster))
            cluster.network.repair()
        yield _figure("one rail cut", cut, expected=1)


def _timed_probe(cluster):
    start = time.monotonic()
    status = ringwatch("probe", "--agent", cluster[1].address, RINGWATCH_TOKEN=TOKEN).returncode
    return time.monotonic() - start, status


def _figure(case, runs, expected):
    seconds, statuses = zip(*runs, strict=True)
    median, worst, right = statistics.median(seconds), max(seconds), statuses.count(expected)
    return Figure(
        f"probe, tcp on {NODES} nodes, {case}",
        f"median {median:.1f} s, worst {worst:.1f} s, {right} of {RUNS} with exit status {expected}",
        f"within {GOAL} s",
        worst <= GOAL and right == RUNS,
    )
