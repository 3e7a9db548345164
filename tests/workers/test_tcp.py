"""The worker on loopback, driven as the agent drives it."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import threading

import pytest

from ringwatch.config.settings import Settings
from ringwatch.model.backends import TCP
from ringwatch.model.rings import Obstacle, Plan, Report, SkipReason
from ringwatch.probes.admission import Holds
from ringwatch.probes.backends.base import NodeView
from ringwatch.probes.backends.tcp import TcpBackend
from ringwatch.probes.manager import WorkerProber
from ringwatch.rings.blame.judge import judge
from tests.labs.strays import curt, leaving, resetting, silent, talkative
from tests.topology.nodes import interface, rails_after, readings

pytestmark = pytest.mark.lab  # They wait on the wall clock.

RAIL = "management"


@pytest.fixture
async def open_probe(tmp_path):
    opened = []

    def open_probe(timeout=10):
        node = readings(interface("lo", "127.0.0.1/8"))
        prober = WorkerProber(
            TcpBackend(Settings(probe_timeout={"*": timeout}, sysfs=tmp_path)), Holds({}, lambda: 0)
        )
        rails = list(rails_after(node, own_address="127.0.0.1").values())
        prober.update(NodeView(rails=rails, readings=node, address="127.0.0.1"))
        opened.append((prober, prober.open([RAIL])))
        return opened[-1][1]

    yield open_probe
    await asyncio.gather(*(prober.close(probe) for prober, probe in opened))


async def offers_of(probes):
    return [each.offers[RAIL] for each in await asyncio.gather(*(probe.offer() for probe in probes))]


async def run(probe, rank, offers, seed=7):
    reports = await probe.run({RAIL: Plan(rank=rank, offers=offers, seed=seed, flow_label=1)})
    return reports.reports.get(RAIL) or reports.obstacles[RAIL]


@pytest.mark.parametrize("size", [2, 4])
async def test_each_hop_is_timed_by_its_receiver(open_probe, size):
    probes = [open_probe() for _ in range(size)]
    offers = await offers_of(probes)
    for report in await asyncio.gather(*(run(probe, rank, offers) for rank, probe in enumerate(probes))):
        assert (report.sent.error, report.received.error) == ("", "")
        assert report.received.seconds > 0
        assert report.received.latency > 0


async def test_other_bytes_than_the_pattern_are_corrupt(open_probe):
    probes = [open_probe(), open_probe()]
    offers = await offers_of(probes)
    for report in await asyncio.gather(
        *(run(probe, rank, offers, seed=rank) for rank, probe in enumerate(probes))
    ):
        assert report.received.corrupt
        assert "is wrong" in report.received.error


STRAYS = [silent, talkative, curt, leaving, resetting]


@contextlib.contextmanager
def strays(offer, *habits):
    with contextlib.ExitStack() as connections:
        for habit in habits:
            address = offer["address"], offer["port"]
            habit(connections.enter_context(socket.create_connection(address, timeout=10)))
        yield


async def ring_of(probes, offers):
    return await asyncio.gather(*(run(probe, rank, offers) for rank, probe in enumerate(probes)))


def passed(report):
    return (report.sent.error, report.received.error) == ("", "")


@pytest.mark.parametrize("habit", STRAYS)
async def test_a_hundred_strays_that_come_before_the_sender_change_nothing(open_probe, habit):
    probes = [open_probe(), open_probe()]
    offers = await offers_of(probes)
    with strays(offers[0], *[habit] * 100):
        assert all(map(passed, await ring_of(probes, offers)))


async def test_strays_that_keep_coming_fail_no_hop(open_probe):
    probes = [open_probe(timeout=2), open_probe(timeout=2)]
    offers = await offers_of(probes)
    begun, over = threading.Event(), threading.Event()

    def scan():
        while not over.is_set():
            with contextlib.suppress(OSError), strays(offers[0], *STRAYS * 10):
                begun.set()

    scanning = asyncio.create_task(asyncio.to_thread(scan))
    try:
        assert await asyncio.to_thread(begun.wait, 30)
        outcomes = await ring_of(probes, offers)
    finally:
        over.set()
        await scanning
    reports = {str(rank): each for rank, each in enumerate(outcomes) if isinstance(each, Report)}
    assert not any(hop.result.failed for hop in judge(["0", "1"], reports, TCP))


@pytest.mark.parametrize("count", [5, 100])
async def test_a_missing_sender_is_a_dead_link_unless_strays_may_have_crowded_it_out(open_probe, count):
    probe = open_probe(timeout=0.5)
    (offer,) = await offers_of([probe])
    with socket.create_server(("127.0.0.1", 0)) as mute, strays(offer, *[silent] * count):
        outcome = await run(probe, 0, [offer, offer | {"port": mute.getsockname()[1]}])
    if count == 5:
        assert (outcome.received.phase, outcome.received.error) == ("connect", "timed out after 0.5 s")
    else:
        assert outcome == Obstacle(SkipReason.STRAYS, "connections from outside the ring held up its port")


@pytest.mark.parametrize(
    ("name", "address", "reason"),
    [("lo", "192.0.2.1", SkipReason.NO_ADDRESS), ("gone0", "127.0.0.1", SkipReason.NO_DEVICE)],
)
async def test_what_has_gone_since_the_last_reading_is_no_failure_of_the_worker(
    tmp_path, name, address, reason
):
    node = readings(interface(name, f"{address}/24"))
    prober = WorkerProber(TcpBackend(Settings(sysfs=tmp_path)), Holds({}, lambda: 0))
    rails = list(rails_after(node, own_address=address).values())
    prober.update(NodeView(rails=rails, readings=node, address=address))
    probe = prober.open([RAIL])
    offered = await probe.offer()
    await prober.close(probe)
    assert offered.obstacles[RAIL].reason is reason


@pytest.mark.parametrize("wrong_byte", [None, 0, 65488, TCP.payload_bytes - 1])
async def test_every_byte_is_checked_against_the_pattern_that_all_releases_send(open_probe, wrong_byte):
    probe = open_probe()
    (offer,) = await offers_of([probe])

    def send():
        with socket.create_connection(("127.0.0.1", offer["port"]), timeout=10) as connection:
            connection.sendall(bytes.fromhex(offer["key"]))
            connection.recv(len(b"ringwatch ready\n"), socket.MSG_WAITALL)
            for attempt in range(3):
                block = random.Random(7 << 8 | 1 << 4 | attempt).randbytes(4093)
                payload = bytearray(block * 257)[: TCP.payload_bytes]
                if attempt == 2 and wrong_byte is not None:
                    payload[wrong_byte] ^= 1
                while connection.recv(1) == b"p":
                    connection.sendall(b"p")
                connection.sendall(payload)
            connection.recv(1)

    def send_until_cut_off():
        with contextlib.suppress(ConnectionError):
            send()

    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        offers = [offer, offer | {"port": refusing.getsockname()[1]}]
        report, _ = await asyncio.gather(run(probe, 0, offers), asyncio.to_thread(send_until_cut_off))
    expected = "" if wrong_byte is None else f"byte {wrong_byte} of {TCP.payload_bytes} is wrong"
    assert report.received.error == expected


async def test_no_payload_goes_to_a_port_that_is_not_a_probes(open_probe):
    probe = open_probe(timeout=1)
    with socket.create_server(("127.0.0.1", 0)) as other_service:
        stray = {"address": "127.0.0.1", "port": other_service.getsockname()[1], "key": "00" * 16}
        report = await run(probe, 0, [*await offers_of([probe]), stray])
        with other_service.accept()[0] as connection:
            assert connection.recv(1 << 20, socket.MSG_WAITALL) == bytes(16)
    assert (report.sent.phase, report.received.phase) == ("connect", "connect")
    assert "timed out" in report.sent.error


async def test_a_malformed_offer_is_not_a_dead_link(open_probe):
    probe = open_probe(timeout=1)
    assert (await run(probe, 0, [*await offers_of([probe]), {}])).reason is SkipReason.WORKER_FAILED


async def test_a_worker_that_was_frozen_past_its_deadline_says_that_it_was_starved(open_probe):
    probe, partner = open_probe(timeout=1), open_probe(timeout=1)
    offers = await offers_of([probe, partner])
    with socket.create_server(("127.0.0.1", 0)) as tripwire:
        running = asyncio.create_task(
            run(probe, 0, [offers[0], offers[1] | {"port": tripwire.getsockname()[1]}])
        )
        connection, _ = await asyncio.to_thread(tripwire.accept)
        os.kill(probe.worker.pid, signal.SIGSTOP)
        await run(partner, 1, offers)  # takes a whole deadline, since the frozen worker does not answer
        os.kill(probe.worker.pid, signal.SIGCONT)
        with connection:
            assert (await running).starved


async def test_a_worker_that_has_reported_ends_by_itself(open_probe):
    probes = [open_probe(), open_probe()]
    offers = await offers_of(probes)
    await asyncio.gather(*(run(probe, rank, offers) for rank, probe in enumerate(probes)))
    probes[0].worker.send({})
    await probes[0].worker.wait(30)
    assert not probes[0].worker.alive


@pytest.mark.parametrize("job_bytes", [0, 10**8])
async def test_a_hop_that_runs_out_of_time_counts_only_if_no_job_was_loading_the_port(
    open_probe, tmp_path, job_bytes
):
    counter = tmp_path / "class/net/lo/statistics/tx_bytes"
    counter.parent.mkdir(parents=True)
    counter.write_text("0")
    probe = open_probe(timeout=0.5)
    with socket.create_server(("127.0.0.1", 0)) as stalling:
        partner = {"address": "127.0.0.1", "port": stalling.getsockname()[1], "key": "00" * 16}
        running = asyncio.create_task(run(probe, 0, [*await offers_of([probe]), partner]))
        with (await asyncio.to_thread(stalling.accept))[0] as connection:
            counter.write_text(str(job_bytes))
            connection.sendall(b"ringwatch ready\n")
            outcome = await running
    if job_bytes:
        assert outcome.reason is SkipReason.LOADED
    else:
        assert (outcome.sent.phase, outcome.sent.error) == ("hop", "timed out")
