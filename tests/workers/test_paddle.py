"""Paddle's real wheels on loopback, driven as the agent drives them."""

import asyncio
import contextlib
import socket

import pytest

from ringwatch.config.settings import Settings
from ringwatch.model.rings import Plan, SkipReason
from ringwatch.probes.admission import GpuAdmission, Holds
from ringwatch.probes.backends.base import NodeView
from ringwatch.probes.backends.library import Found, PaddleLibrary
from ringwatch.probes.backends.paddle import PaddleBackend
from ringwatch.probes.manager import WorkerProber
from tests.labs import paddle
from tests.labs.nccl import NCCL_VERSION, install_libnccl
from tests.labs.support import until
from tests.probes.libraries import inspected
from tests.topology.nodes import interface, rails_after, readings

pytestmark = [pytest.mark.lab, pytest.mark.soak, pytest.mark.timeout(900)]

RAIL = "management"
ADDRESS = "127.0.0.1"
# The GPU wheel has gloo too, which is the only way to run its own Python and its store without a GPU.
WHEELS = pytest.mark.parametrize("wheel", [paddle.cpu_python, paddle.gpu_python])


@contextlib.asynccontextmanager
async def members(count, python, timeout=60):
    """Yields probes over gloo that have made their offers, and the offers."""
    node = readings(interface("lo", f"{ADDRESS}/8"))
    rails = list(rails_after(node, own_address=ADDRESS).values())
    settings = Settings(backend=("paddle",), python=str(python), probe_timeout={"*": timeout})
    library = PaddleLibrary(settings, lambda: None)
    library.found = Found(paddle="any")
    prober = WorkerProber(PaddleBackend(settings, GpuAdmission(None, None, 0), library), Holds({}, lambda: 0))
    prober.update(NodeView(rails=rails, readings=node, address=ADDRESS))
    probes = [prober.open([RAIL]) for _ in range(count)]
    try:
        offers = await asyncio.gather(*(probe.offer() for probe in probes))
        assert [each.obstacles for each in offers] == [{}] * count
        yield probes, [each.offers[RAIL] for each in offers]
    finally:
        await asyncio.gather(*map(prober.close, probes))


async def run(probe, rank, offers, seed=7):
    reports = await probe.run({RAIL: Plan(rank=rank, offers=offers, seed=seed, flow_label=1)})
    return reports.reports.get(RAIL) or reports.obstacles[RAIL]


def answers(address, port):
    with socket.socket() as client:
        client.settimeout(2)
        return client.connect_ex((address, port)) == 0


@WHEELS
@pytest.mark.parametrize("size", [2, 3, 4])
async def test_each_hop_is_timed_and_the_sum_is_right(wheel, size):
    async with members(size, wheel()) as (probes, offers):
        reports = await asyncio.gather(*(run(probe, rank, offers) for rank, probe in enumerate(probes)))
    for report in reports:
        assert (report.sent.error, report.received.error, report.received.phase) == ("", "", "allreduce")
        assert report.received.seconds > 0
        assert report.received.latency > 0
        assert report.transport == "gloo"


async def test_other_bytes_than_the_pattern_are_corrupt():
    async with members(2, paddle.cpu_python()) as (probes, offers):
        runs = (run(probe, rank, offers, seed=rank) for rank, probe in enumerate(probes))
        for report in await asyncio.gather(*runs):
            assert (report.received.corrupt, report.received.phase) == (True, "hop")


@WHEELS
async def test_the_store_answers_on_one_address_and_only_until_all_have_come(wheel):
    async with members(2, wheel()) as (probes, offers):
        port = offers[0]["port"]
        first = asyncio.create_task(run(probes[0], 0, offers))
        await until(
            lambda: answers(ADDRESS, port) and not answers("127.0.0.2", port), "the store to be confined"
        )
        reports = await asyncio.gather(first, run(probes[1], 1, offers))
        assert [report.received.error for report in reports] == ["", ""]
        assert probes[0].worker.alive
        assert not answers(ADDRESS, port)


@WHEELS
async def test_a_partner_that_never_comes_is_named_at_the_deadline(wheel):
    """Alone, rank 0 waits for a rank, one rank 1 for a store that refuses, and one for a frozen store."""
    with socket.socket() as closed, socket.create_server((ADDRESS, 0)) as mute:
        closed.bind((ADDRESS, 0))
        refusing, frozen = ({"address": ADDRESS, "port": each.getsockname()[1]} for each in (closed, mute))
        async with members(3, wheel(), timeout=20) as (probes, offers):
            reports = await asyncio.gather(
                run(probes[0], 0, [offers[0], {"address": "127.0.0.9", "port": 1}]),
                run(probes[1], 1, [refusing, offers[1]]),
                run(probes[2], 1, [frozen, offers[2]]),
            )
    assert {report.sent.phase for report in reports} == {"setup"}
    assert [report.sent.error.removeprefix("timed out after 20 s, waiting for ") for report in reports] == [
        "127.0.0.9 to reach Paddle's store",
        f"Paddle's store at {ADDRESS}:{refusing['port']} (Connection refused)",
        f"{ADDRESS} to reach Paddle's store",
    ]
    assert not any(probe.worker.alive for probe in probes)


async def test_a_malformed_offer_is_no_link_failure():
    async with members(1, paddle.cpu_python()) as ((probe,), offers):
        obstacle = await run(probe, 0, [*offers, {"address": "a,b", "port": 1}])
    assert obstacle.reason is SkipReason.WORKER_FAILED


async def test_the_gpu_wheel_needs_the_unversioned_libnccl(tmp_path):
    python, libnccl = paddle.gpu_python(), install_libnccl()
    library = await inspected(python, nccl_env={"LD_LIBRARY_PATH": str(libnccl)})
    assert library.description == ""
    assert "libnccl.so: cannot open shared object file" in library.error

    (tmp_path / "libnccl.so").symlink_to(libnccl / "libnccl.so.2")
    library = await inspected(python, nccl_env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert (library.description, library.error) == (f"Paddle 2.6.2 over NCCL {NCCL_VERSION}", "")
