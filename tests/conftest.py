import fcntl
import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# The same examples on every run, and no verdict that depends on the machine's speed.
# `pytest --hypothesis-profile thorough` looks for new ones.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=1000)
settings.load_profile("quick")

# A shell's background job ignores SIGINT, and so would each command that a test interrupts.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

os.environ["STANDIN_NAP"] = "1"  # see labs/standins/README.md

# Each of these keeps two cores busy: NCCL's workers spin, and so does a cluster of kubelets that starts.
# Side by side they would starve each other's probes, so they take turns.
HEAVY = {
    "test_cluster.py",
    "test_jobs.py",
    "test_framework_rings.py",
    "test_nccl_blame.py",
    "test_nccl_rings.py",
    "test_nccl_strays.py",
    "test_paging.py",
    "test_probe_nccl.py",
}
# These take minutes, so one that started late would leave a core idle at the end.
LONG = ("workers/test_rdma.py", "test_layouts.py", "test_no_false_blame.py", "test_tcp_blame.py")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files in tests/formats")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Put the longest files first. Under `--dist loadgroup` one process runs a file, so a lab starts once."""
    with_labs = {item.path for item in items if item.get_closest_marker("lab")}
    paths = {item.path for item in items}
    length = {path: (path.name in HEAVY, any(map(path.match, LONG)), path in with_labs) for path in paths}
    items.sort(key=lambda item: length[item.path], reverse=True)
    for item in items:
        group = "heavy" if item.path.name in HEAVY else item.nodeid.partition(".py")[0].replace("/", ".")
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    """Simulations make many objects, and each full collection would also look through all the tests."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, so that waiting does not count towards a timeout
def pytest_runtest_protocol(item):
    """Keep the other processes between two tests while one that is marked `alone` runs."""
    here = Path(__file__)
    with here.with_name("__init__.py").open() as room:
        # Without a door to hold shut, tests that overlap could keep the room taken for ever.
        with here.open() as door:
            fcntl.flock(door, fcntl.LOCK_EX)
            fcntl.flock(room, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        try:
            return (yield)
        finally:
            fcntl.flock(room, fcntl.LOCK_UN)  # a fork that outlives the test shares the descriptor
