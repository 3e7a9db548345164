"""Three faults at once among 32 real agents, on two `tcp` rails and with the default settings."""

import time

from benchmarks.figure import Figure
from ringwatch.model.backends import TCP
from tests.labs.cluster import Fault, tcp_cluster

AGENTS = 32
FAULTS = {Fault("node5", "rail0"), Fault("node17", "rail1"), Fault("node26", "rail0")}
PATIENCE, POLL = 120, 2
ROUNDS_AFTER = 3  # a verdict of another scope than `node` takes as many


def run(folder):
    defaults = {"interval": None, "probe_timeout": None, "collect_interval": None}
    with tcp_cluster(folder, AGENTS, rails=2, **defaults) as cluster, cluster:
        cluster.wait_until_healthy(timeout=180)
        cluster.network.blackhole(5, rail=0)
        cluster.network.pull_cable(17, rail=1)
        cluster.network.drop_sent_by(26, rail=0)
        start, seconds, ever = time.monotonic(), None, set()
        while time.monotonic() - start < (
            seconds + ROUNDS_AFTER * TCP.default_interval if seconds else PATIENCE
        ):
            time.sleep(POLL)
            ever |= (current := cluster.faults())
            if not seconds and current >= FAULTS:
                seconds = time.monotonic() - start
        # The logs also hold what came and went between two looks.
        bystanders = {node for node, _ in cluster.findings_ever()} - {fault.node for fault in FAULTS}
    yield Figure(
        f"a blackhole, a pulled cable and a one-way drop among {AGENTS} agents",
        f"{len(current & FAULTS)} named{f' within {seconds:.0f} s' if seconds else ''}; "
        f"other faults: {sorted(ever - FAULTS) or 'none'}; "
        f"other nodes with a finding: {sorted(bystanders) or 'none'}",
        f"exactly those {len(FAULTS)}",
        current == ever == FAULTS and not bystanders,
    )
