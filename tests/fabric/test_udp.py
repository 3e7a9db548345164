"""A port's sockets and its answers to a sweep, on loopback."""

import asyncio
import contextlib
import socket

import msgspec
import pytest

from ringwatch.fabric import responder, udp
from ringwatch.fabric.responder import Responder, SharedLimits
from ringwatch.model.fabric import MAX_HOPS, MAX_PAYLOAD, Path, Train
from ringwatch.model.jobs import OwnTraffic
from ringwatch.model.protocol import Collect, Exchange, PeerError, PeerRequest, Trace
from tests.labs.agent import free_port

PING = udp.PING + bytes(udp.TOKEN_BYTES)


class End:
    def __init__(self, address):
        self.address, self.port = address, free_port()
        self.traffic = OwnTraffic()
        self.responder = Responder(
            udp.Listener(udp.Binding("lo", address), self.port), SharedLimits(self.traffic), interval=600
        )

    def train(self, source, packets=0):
        return Train(self.address, self.port, source + self.port % 1000, packets)

    async def exchange(self, ticket="a", expect=(), send=(), size=1000):
        request = Exchange(rail="r", ticket=ticket, expect=list(expect), send=list(send), size=size)
        return await self.responder.answer(request)

    async def collect(self, ticket="a"):
        return await self.responder.answer(Collect("r", ticket))


@pytest.fixture(params=["127.0.0.1", "::1"])
async def end(request):
    try:
        opened = End(request.param)
    except OSError:
        if request.param != "::1":
            raise
        pytest.skip("loopback has no IPv6 address")
    with contextlib.closing(opened.responder):
        yield opened


@pytest.fixture
def stranger(end):
    with udp.Binding("lo", end.address).open() as opened:
        opened.connect((end.address, end.port))
        yield opened


async def received(stranger):
    return await asyncio.wait_for(asyncio.get_running_loop().sock_recv(stranger, 9000), 10)


async def test_only_a_ping_is_answered_and_with_no_more_bytes(stranger):
    for packet in (b"", udp.PING, PING[:-1], PING + b"x", udp.PONG + bytes(udp.TOKEN_BYTES), bytes(4096)):
        stranger.send(packet)
    stranger.send(last := udp.PING + b"x" * udp.TOKEN_BYTES)
    reply = await received(stranger)
    assert reply == udp.PONG + b"x" * udp.TOKEN_BYTES
    assert len(reply) == len(last)


@pytest.mark.slow
async def test_a_flood_is_read_only_so_fast_and_the_port_answers_after_it(end, stranger, monkeypatch):
    monkeypatch.setattr(udp, "MAX_READS", 5)
    for _ in range(6):
        stranger.send(PING)
    for _ in range(5):
        await received(stranger)
    assert not asyncio.get_running_loop().remove_reader(end.responder.listener._socket)
    assert await received(stranger)


async def test_each_flow_is_counted_though_nothing_is_read(end, stranger):
    whole, half, dead = end.train(61000, 900), end.train(62000, 10), end.train(63000, 10)
    await end.exchange(expect=[whole, half, dead])
    stranger.send(bytes(1000))
    assert await end.exchange(send=[whole, end.train(62000, 5)], size=MAX_PAYLOAD) == [900, 5]
    assert await end.collect() == [900, 5, 0]


async def test_a_flow_that_is_counted_already_is_unknown_and_not_lost(end):
    train = end.train(61000, 3)
    await end.exchange("a", expect=[train])
    await end.exchange("b", expect=[train], send=[train])
    assert (await end.collect("b"), await end.collect("a")) == ([None], [3])


async def test_counters_that_nobody_collects_are_closed(end, monkeypatch):
    monkeypatch.setattr(responder, "LEASE", 0)
    await end.exchange("a", expect=[end.train(61000, 1)])
    await asyncio.sleep(0.001)
    with pytest.raises(PeerError, match="no such flows"):
        await end.collect("a")
    await end.exchange("b", expect=[end.train(61000, 1)], send=[end.train(61000, 1)])
    assert await end.collect("b") == [1]


async def test_a_source_port_in_use_sends_nothing(end):
    train = end.train(61000, 3)
    with udp.Binding("lo", end.address).open(train.source):
        assert await end.exchange(send=[train]) == [0]


async def test_no_other_program_can_share_the_port(end):
    await end.exchange(expect=[end.train(61000, 1)])
    with pytest.raises(OSError, match="in use"):
        udp.Binding("lo", end.address).open(end.port, shared=True)


async def test_a_port_sends_no_more_than_its_budget(end):
    with pytest.raises(PeerError, match="as much"):
        await end.exchange(send=[end.train(61000 + n, 1000) for n in range(17)], size=MAX_PAYLOAD)


async def test_a_trace_to_a_neighbour_has_no_hops(end):
    closed = Train(end.address, free_port(), 64000, 0)
    assert await end.responder.answer(Trace("r", [end.train(61000), closed], MAX_HOPS)) == [
        Path((), True),
        Path(),
    ]


async def test_packets_are_in_the_jobs_class_and_can_be_marked():
    with udp.Binding("lo", "127.0.0.1", traffic_class=105).open() as opened:
        assert opened.getsockopt(socket.IPPROTO_IP, socket.IP_TOS) == 106


@pytest.mark.parametrize("address", ["localhost", "", "0.0.0.0", "224.0.0.1", "fe80::1%lo"])
async def test_an_address_that_is_no_hosts_is_refused(end, address):
    with pytest.raises(PeerError, match="not a host's"):
        await end.exchange(send=[Train(address, end.port, 61000, 0)])


@pytest.mark.parametrize(
    "train", [["127.0.0.1", 1, 53, 1], ["127.0.0.1", 1, 61000, 1001], ["127.0.0.1", 0, 61000, 1]]
)
def test_a_train_out_of_bounds_is_refused(train):
    request = {"type": "exchange", "rail": "r", "ticket": "a", "expect": [], "send": [train], "size": 1}
    with pytest.raises(msgspec.ValidationError, match="send"):
        msgspec.convert(request, PeerRequest)


async def test_both_directions_of_a_sweep_are_declared_as_the_agents_own_traffic(end):
    await end.exchange(expect=[end.train(61000, 10)], send=[end.train(62000, 5)])
    assert end.traffic.under_way >= 10 * 1000
    await end.collect()
    assert end.traffic.under_way == 0
    assert end.traffic.ended >= 15 * 1000
