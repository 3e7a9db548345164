"""Whether an agent's memory stays flat over many rounds and scrapes. Other load only makes it take longer."""

import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.figure import Figure
from benchmarks.meters import memory_mib, resident_pids
from benchmarks.scraper import Scraper
from tests.labs.full_node import full_cluster

ROUNDS, SCRAPES, STAGES = 10_000, 100_000, 10
MOST_GROWTH_MIB = 1
LOOKS, POLL, PATIENCE = 50, 2, 120


class Holdings(NamedTuple):
    mib: float
    descriptors: int
    threads: int


def holdings(agent):
    """The least of many looks, since a probe or a reading is nearly always under way."""
    pids, looks = resident_pids(agent), []
    for _ in range(LOOKS):
        counts = (
            sum(len(list(Path(f"/proc/{pid}/{of}").iterdir())) for pid in pids) for of in ("fd", "task")
        )
        # PSS would also rise and fall with the other processes that map the same libraries.
        looks.append((memory_mib("Anonymous", *pids), *counts))
        time.sleep(0.013)
    return Holdings(*map(min, zip(*looks, strict=True)))


def stages(agent):
    scrapes = 0
    with Scraper(agent.address) as scraper:
        for stage in range(1, STAGES + 1):
            passes, last_pass = 0, time.monotonic()
            while passes < ROUNDS * stage / STAGES:
                time.sleep(POLL)
                if (counted := agent.probes("ok")) > passes:
                    passes, last_pass = counted, time.monotonic()
                assert time.monotonic() - last_pass < PATIENCE, (
                    f"the rings have stopped:\n{agent.log[-6000:]}"
                )
                while scrapes < passes * SCRAPES / ROUNDS:
                    scraper.scrape()
                    scrapes += 1
            now = holdings(agent)
            print(f"after {passes:,.0f} rings and {scrapes:,} scrapes: {now}", file=sys.stderr)
            yield now


def run(folder):
    settings = {"interval": "0.1s", "probe_timeout": "5s", "collect_interval": "1s"}
    with full_cluster(folder, 2, rails=1, **settings) as cluster, cluster:
        first, *_, last = seen = list(stages(cluster[1]))
    # At first the health rules' windows fill, most of them within 15 minutes, and so does that of the nonces.
    halfway, *second_half = (each.mib for each in seen[STAGES // 2 - 1 :])
    yield Figure(
        f"anonymous memory of the daemon and the NVML worker over {ROUNDS:,} rings and {SCRAPES:,} scrapes",
        f"{', '.join(f'{each.mib:.1f}' for each in seen)} MiB after each tenth; "
        f"{first.descriptors} to {last.descriptors} descriptors, {first.threads} to {last.threads} threads",
        f"at most {MOST_GROWTH_MIB} MiB more in the second half",
        max(second_half) - halfway <= MOST_GROWTH_MIB,
    )
