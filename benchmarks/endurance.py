"""Whether an agent's memory stays flat over many rounds and scrapes. Other load only makes it take longer."""

import contextlib
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.figure import Figure
from benchmarks.meters import memory_mib, resident_pids
from benchmarks.scraper import Scraper
from tests.labs.full_node import full_cluster

ROUNDS, SCRAPES, STAGES = 10_000, 100_000, 10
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


def stages(cluster):
    """Yields every agent's holdings after each tenth."""
    scrapes, pacer = 0, cluster[1]
    with contextlib.ExitStack() as stack:
        scrapers = [stack.enter_context(Scraper(agent.address)) for agent in cluster]
        for stage in range(1, STAGES + 1):
            passes, last_pass = 0, time.monotonic()
            while passes < ROUNDS * stage / STAGES:
                time.sleep(POLL)
                if (counted := pacer.probes("ok")) > passes:
                    passes, last_pass = counted, time.monotonic()
                assert time.monotonic() - last_pass < PATIENCE, f"the rings have stopped:{cluster.logs()}"
                while scrapes < passes * SCRAPES / ROUNDS:
                    for scraper in scrapers:
                        scraper.scrape()
                    scrapes += 1
            now = [holdings(agent) for agent in cluster]
            print(f"after {passes:,.0f} rings and {scrapes:,} scrapes: {now}", file=sys.stderr)
            yield now


def figure(reading, seen, most_growth_mib):
    """The first half is for the memory of nonces to fill, which takes five minutes."""
    first, *_, last = seen
    halfway, *second_half = (each.mib for each in seen[STAGES // 2 - 1 :])
    return Figure(
        f"anonymous memory over {ROUNDS:,} rings and {SCRAPES:,} scrapes, with the collectors read {reading}",
        f"{', '.join(f'{each.mib:.1f}' for each in seen)} MiB after each tenth; "
        f"{first.descriptors} to {last.descriptors} descriptors, {first.threads} to {last.threads} threads",
        f"at most {most_growth_mib} MiB more in the second half",
        max(second_half) - halfway <= most_growth_mib,
    )


def run(folder):
    """The health rules' longest windows outlast the run. On a node that is read once, they hide no leak."""
    with full_cluster(folder, 2, rails=1, interval="0.1s", probe_timeout="5s") as cluster:
        cluster[1].settings["collect_interval"], cluster[2].settings["collect_interval"] = "1s", "24h"
        with cluster:
            often, once = zip(*stages(cluster), strict=True)
    yield figure("every second", often, most_growth_mib=1)
    yield figure("once", once, most_growth_mib=0.25)
