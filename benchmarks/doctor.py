"""How long `ringwatch doctor` takes without its ring, on a node that gives every check something to read."""

import resource
import statistics
import time

from benchmarks.figure import Figure
from tests.doctor.support import Interpreter, node_in
from tests.labs.cluster import GpuHardware
from tests.labs.nccl import install_libnccl

RUNS = 9
CARDS = 8
MAX_SECONDS = 3


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(node, python):
    started, used = time.monotonic(), processor_seconds()
    verdict = node.doctor("--no-ring", "--python", python, MASTER_ADDR=node.host.address)
    assert (verdict.status, verdict.nccl["transport"]) == (0, "IB"), verdict
    return time.monotonic() - started, processor_seconds() - used


def run(folder):
    job = Interpreter(folder / "job")
    job.add_paddle("3.3.1", cuda="12.6", wheels=True)
    job.add_nccl_wheel(install_libnccl() / "libnccl.so.2")
    with node_in(folder, rails=CARDS) as node:
        node.environment |= GpuHardware(folder, node.net, 1, CARDS).environment
        walls, used = zip(*(timed(node, job.python) for _ in range(RUNS)), strict=True)
    yield Figure(
        f"doctor without its ring, with {CARDS} scripted GPUs, {CARDS} RoCE ports and the real libnccl",
        f"median {statistics.median(walls):.2f} s, worst of {RUNS} {max(walls):.2f} s, "
        f"{statistics.median(used):.2f} s of processor time",
        f"under {MAX_SECONDS} s",
        max(walls) < MAX_SECONDS,
    )
