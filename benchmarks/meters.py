"""What processes cost, as the kernel counts it."""

import os
import re
import time
from pathlib import Path

REAPED_TIMES = slice(13, 15)  # cutime and cstime, among the fields of /proc/PID/stat that follow the name


def cpu_seconds(*pids):
    """Of these processes, with their threads and children that have ended."""
    return sum(time.clock_gettime(~pid << 3 | 2) + reaped_seconds(pid) for pid in pids)


def reaped_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return sum(map(int, fields[REAPED_TIMES])) / os.sysconf("SC_CLK_TCK")


def memory_mib(field, *pids):
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(re.search(rf"^{field}: +(\d+)", rollup, re.MULTILINE)[1]) for rollup in rollups) / 1024


def resident_pids(agent):
    """The processes that an agent keeps between probes."""
    return agent.process.pid, *agent.workers("nvml")
