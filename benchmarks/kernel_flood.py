"""What a burst of kernel log lines does to /metrics and to the agent's memory."""

import itertools
import statistics
import time

from benchmarks.figure import Figure
from benchmarks.meters import memory_mib
from tests.labs.agent import Agent
from tests.labs.kmsg import KernelLog, aer, mlx5, sxid, xid
from tests.labs.sysfs import SysfsTree

LINES, BURSTS = 100_000, 5
PAUSE, DEADLINE = 0.01, 120
QUIET_SCRAPES = 300
MAX_SLOWDOWN, MAX_GROWTH = 5, 1.05
GPU, CARD = "0000:13:00.0", "0000:14:00.0"

# Most lines are events, which cost the most. Each burst has codes of its own, which fill the tables.
SHAPES = (
    lambda _: xid(GPU, 45),
    lambda number: xid(GPU, 1000 + number % 90_000),
    lambda _: sxid(20001, "Non-fatal, Link 3 TX Replay Error"),
    lambda _: mlx5(CARD, "Port module event: module 0, Cable unplugged"),
    lambda _: aer(CARD, "Corrected"),
    lambda number: f"NVRM: nvAssertFailedNoLog: Assertion failed: status == NV_OK @ kernel_gsp.c:{number}",
)


def timed_scrape(agent):
    time.sleep(PAUSE)
    started = time.monotonic()
    text = agent.get("/metrics")
    return time.monotonic() - started, text


def burst(agent, log, number):
    """Each scrape's seconds until the burst's last line is counted, and how long that took."""
    numbers = range(number * LINES, (number + 1) * LINES - 1)
    last_code = 48 if number % 2 else 79
    lines = [shape(each) for shape, each in zip(itertools.cycle(SHAPES), numbers)]
    counted = f'xid="{last_code}"}} {number // 2 + 1}.0\n'
    log.print(*lines, xid(GPU, last_code))
    started, scrapes, text = time.monotonic(), [], ""
    while counted not in text:
        assert time.monotonic() - started < DEADLINE, "the burst's last line was never counted"
        seconds, text = timed_scrape(agent)
        scrapes.append(seconds)
    return scrapes, time.monotonic() - started


def run(folder):
    SysfsTree(folder / "sys").h100_node()
    log = KernelLog(folder / "kmsg")
    with Agent(folder, disable_collectors="gpu") as agent:
        quiet = [timed_scrape(agent)[0] for _ in range(QUIET_SCRAPES)]
        before = memory_mib("Rss", agent.process.pid)
        scrapes, durations = zip(*(burst(agent, log, number) for number in range(BURSTS)), strict=True)
        after = memory_mib("Rss", agent.process.pid)
    flooded = [seconds for each in scrapes for seconds in each]
    ratio = max(flooded) / max(quiet)
    yield Figure(
        f"/metrics during {BURSTS} bursts of {LINES:,} kernel log lines",
        f"median {statistics.median(flooded) * 1000:.1f} ms, worst {max(flooded) * 1000:.0f} ms, "
        f"{ratio:.1f} times the worst without them; "
        f"a burst is counted in {statistics.median(durations):.1f} s",
        f"worst at most {MAX_SLOWDOWN} times that without them",
        ratio <= MAX_SLOWDOWN,
    )
    yield Figure(
        "memory of the daemon after those bursts",
        f"{after:.1f} MiB RSS, {after / before:.3f} times the {before:.1f} before",
        f"at most {MAX_GROWTH} times",
        after / before <= MAX_GROWTH,
    )
