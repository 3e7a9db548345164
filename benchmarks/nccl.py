"""An NCCL probe between two real agents, beside a bare ring on the same library, stand-ins and settings."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.figure import Figure
from ringwatch.model.node import Nic
from ringwatch.probes.backends.nccl import probe_environment
from ringwatch.topology.rails import Rail
from tests.labs.agent import clean_environment
from tests.labs.cluster import nccl_cluster

BARE_RANK = Path(__file__).with_name("bare_nccl_rank.py")
INTERVAL, RINGS = 4, 21
MAX_RATIO = 1.25


def bare_ring(cluster, id_file):
    """Seconds until the last rank has its result."""
    rail = Rail(name="rail0", matched_by="setting", nic=Nic(device="mlx5_0", port=1))
    start, ranks = time.time(), []
    for rank, agent in enumerate(cluster):
        gpu = agent.hardware.nvml.gpus[0]
        pinned = probe_environment(rail, gpu_uuid=gpu.uuid, host_id=agent.name, management="eth0", site={})
        variables = {name: value for name, value in pinned.items() if value is not None}
        variables |= agent.hardware.environment | {"NCCL_DEBUG_FILE": agent.folder / "bare.log"}
        command = [*agent.wrapper, sys.executable, BARE_RANK, str(rank), str(len(cluster.agents)), id_file]
        ranks.append(subprocess.Popen(command, env=clean_environment(**variables), stdout=subprocess.PIPE))
    try:
        ends = [float(each.communicate(timeout=60)[0]) for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [0] * len(ranks)
    return max(ends) - start


def probe(cluster):
    """Seconds from the start of the next round until the last member has recorded its pass."""
    start = (time.time() // INTERVAL + 1) * INTERVAL
    time.sleep(start + INTERVAL / 2 - time.time())  # asking sooner would take the CPU from the probe

    def passed(metrics):
        when = metrics.value("ring_last_success_timestamp_seconds") or 0
        return when > start and when

    return max(agent.wait_for(passed, "a pass") for agent in cluster) - start


def run(folder):
    probes, bare = [], []
    with (
        nccl_cluster(folder, 2, interval=INTERVAL, probe_timeout=None, collect_interval=None) as cluster,
        cluster,
    ):
        cluster.wait_until_healthy()
        for number in range(RINGS):
            probes.append(probe(cluster))
            bare.append(bare_ring(cluster, folder / f"id{number}"))
    ours, theirs = statistics.median(probes), statistics.median(bare)
    yield Figure(
        f"an NCCL probe, from the round's start to the recorded result, median of {RINGS}",
        f"{ours:.2f} s, {ours / theirs:.2f} times the {theirs:.2f} s until a bare ring knows its result",
        f"at most {MAX_RATIO} times",
        ours / theirs <= MAX_RATIO,
    )
