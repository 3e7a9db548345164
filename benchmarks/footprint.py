"""Memory, series and start-up time of an agent with 8 GPUs and 9 ports."""

import contextlib
import statistics
import time

from benchmarks.figure import Figure
from benchmarks.meters import memory_mib, resident_pids
from benchmarks.peer import node_exporter
from benchmarks.scraper import Scraper
from tests.labs.full_node import MAX_SERIES, RAILS, full_cluster, full_node, series_with_rings
from tests.labs.support import wait_for

MAX_MIB, MAX_SECONDS = 80, 2
STARTS, SCRAPES, ROUNDS = 5, 200, 5


def memory(folder):
    with (
        full_cluster(folder, 2, interval="1s", collect_interval="1s") as cluster,
        cluster,
        node_exporter(cluster[1]) as theirs,
    ):
        for address in (cluster[1].address, theirs.address):
            with Scraper(address) as scraper:
                for _ in range(SCRAPES):
                    scraper.scrape()
        cluster.wait_until_healthy()
        cluster.wait_for_rounds(ROUNDS)
        cluster[2].stop()  # or it would take half of the pages that the two share
        pids = resident_pids(cluster[1])
        wait_for(lambda: cluster[1].workers() == [pids[1]], "only the NVML worker to be left")
        pss, rss, peers = memory_mib("Pss", *pids), memory_mib("Rss", *pids), memory_mib("Pss", theirs.pid)
    return Figure(
        f"memory of all processes between probes of {RAILS} rails",
        f"{pss:.1f} MiB PSS ({rss:.1f} RSS), {pss / peers:.1f} times node_exporter's {peers:.1f}",
        f"at most {MAX_MIB} MiB PSS",
        pss <= MAX_MIB,
    )


def seconds_to_first_scrape(agent):
    def shows_gpus():
        with contextlib.suppress(OSError):
            return "ringwatch_gpu_temperature" in agent.get("/metrics")

    agent.stop()
    before = time.monotonic()
    agent.start(wait=False)
    wait_for(shows_gpus, "a scrape with GPUs in it", pause=0.005)
    return time.monotonic() - before


def run(folder):
    yield memory(folder / "cluster")
    with full_node(folder / "node", peers="127.0.0.1") as agent:
        agent.wait_for(lambda metrics: metrics.value("gpu_sm_active_ratio"), "a second collection")
        series, lanes = series_with_rings(agent), len(agent.status()["lanes"])
        seconds = [seconds_to_first_scrape(agent) for _ in range(STARTS)]
    yield Figure(f"series, with {lanes} lanes", f"{series}", f"at most {MAX_SERIES:,}", series <= MAX_SERIES)
    yield Figure(
        "start to the first /metrics with GPUs in it",
        f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s of {STARTS}",
        f"at most {MAX_SECONDS} s",
        max(seconds) <= MAX_SECONDS,
    )
