"""Slow, idle and numerous clients meet the limits of docs/security.md, and the others go on."""

import asyncio
import contextlib
import gc
import http.client
import secrets
import select
import socket
import ssl
import weakref
from pathlib import Path

import pytest
from aiohttp import web

from ringwatch.api.client import AgentClient, Transport
from ringwatch.config.secrets import ReloadedFile
from ringwatch.model.protocol import VERSION, Answer, Invite
from ringwatch.model.rings import Member, Profile
from ringwatch.server import connections
from ringwatch.server.app import MAX_HEADERS
from ringwatch.server.connections import MAX_CONNECTIONS, Connections
from tests.labs.agent import TOKEN, Agent
from tests.labs.cluster import loopback_cluster
from tests.labs.support import until, wait_for

GET = b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n"
DAWDLERS = {
    "silent": b"",
    "half a header": GET[:20],
    "half a body": b"POST /peer/rings HTTP/1.1\r\nHost: a\r\nContent-Length: 9000\r\n\r\n{",
    "idle after a reply": GET,
    "never reading": GET * 2000,
}


@pytest.mark.lab
def test_a_crowd_of_dawdlers_stops_neither_scrapes_nor_rings(tmp_path):
    with loopback_cluster(tmp_path, 2) as cluster, contextlib.ExitStack() as crowd:
        agent = cluster[1]
        prometheus = http.client.HTTPConnection(agent.host, agent.port, timeout=30)
        crowd.callback(prometheus.close)

        def scrape_on_one_connection():
            prometheus.request("GET", "/metrics")
            return prometheus.getresponse().read()

        assert scrape_on_one_connection()
        for sent in [*DAWDLERS.values(), *list(DAWDLERS.values())[:-1] * (MAX_CONNECTIONS // 2)]:
            line = socket.create_connection((agent.host, agent.port), 30, source_address=("127.0.0.2", 0))
            crowd.enter_context(line).sendall(sent)
        passed = agent.probes("ok")
        wait_for(lambda: agent.probes("ok") > passed + 2, cluster.logs)
        assert scrape_on_one_connection()
        assert len(list(Path(f"/proc/{agent.process.pid}/fd").iterdir())) < MAX_CONNECTIONS + 40
        assert agent.log.count("so one from 127.0.0.2 is closed") == 1
        assert not cluster.faults()


@pytest.mark.lab
async def test_a_flood_of_signed_invitations_stops_neither_scrapes_nor_rings(tmp_path):
    accepted = []

    async def flood(client, agent):
        while True:
            invite = Invite(
                protocol=VERSION,
                ring=secrets.token_hex(8),
                backend="tcp",
                rails=["management"],
                guest=agent.address,
                profile=Profile(node="flooder", version="0"),
            )
            answer = await client.call(Member("", agent.host, agent.port), invite, Answer, 30)
            accepted.append(bool(answer.accepted))

    with loopback_cluster(tmp_path, 2) as cluster:
        cluster.wait_until_healthy()
        async with contextlib.aclosing(Transport()) as transport, asyncio.TaskGroup() as tasks:
            client = AgentClient(transport, lambda: [TOKEN.encode()])
            flooders = [tasks.create_task(flood(client, cluster[1])) for _ in range(16)]
            await until(lambda: len(accepted) > 500, "the flood")
            passed = cluster[1].probes("ok")
            await until(lambda: cluster[1].probes("ok") > passed + 3, cluster.logs)
            for each in flooders:
                each.cancel()
        assert 0 < sum(accepted) < len(accepted) / 10
        assert not cluster.faults()


@pytest.mark.lab
def test_oversized_headers_are_refused(tmp_path):
    with Agent(tmp_path) as agent:
        for headers in ({f"X-{each}": "1" for each in range(MAX_HEADERS)}, {"X": "1" * 8200}):
            with pytest.raises(OSError, match="400"):
                agent.get("/metrics", headers)


@pytest.fixture
async def address():
    """Of a mock that has the agent's limits. /wait answers once /go has been asked for."""
    limits, go = Connections(None), asyncio.Event()

    async def answer(request):
        if request.path == "/go":
            go.set()
        await (go.wait() if request.path == "/wait" else asyncio.sleep(0))
        return web.Response(body=b"x" * 100_000)

    app = web.Application(middlewares=[limits.watch])
    app.router.add_get("/{any}", answer)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        accepting = asyncio.create_task(limits.accept(listener, runner.server))
        yield listener.getsockname()
        accepting.cancel()
        await asyncio.wait([accepting])
    await runner.cleanup()


def is_ended(line):
    poll = select.poll()
    poll.register(line, select.POLLRDHUP)
    return bool(poll.poll(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dawdler", "limit"),
    [
        ("silent", "FIRST_REQUEST_TIMEOUT"),
        ("half a header", "FIRST_REQUEST_TIMEOUT"),
        ("idle after a reply", "IDLE_TIMEOUT"),
        ("never reading", "IDLE_TIMEOUT"),
    ],
)
async def test_a_dawdler_is_cut_off(address, monkeypatch, dawdler, limit):
    monkeypatch.setattr(connections, limit, 0.2)
    with socket.create_connection(address) as line:
        await asyncio.to_thread(line.sendall, DAWDLERS[dawdler])
        await until(lambda: is_ended(line), "the connection to end")


async def test_a_call_that_is_being_answered_outlasts_a_crowd_from_its_own_address(address, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 4)

    async def ask(path):
        reader, writer = await asyncio.open_connection(*address)
        writers.append(writer)
        writer.write(GET.replace(b"/metrics", path))
        return reader

    writers = []
    waiting = await ask(b"/wait")
    for path in [b"/metrics"] * 10 + [b"/go"]:
        assert b"200" in await (await ask(path)).readline()
    assert b"200" in await waiting.readline()
    for writer in writers:
        writer.close()


async def test_a_failed_handshake_frees_its_buffer_without_the_garbage_collector():
    limits = Connections(ReloadedFile("certificate", None, lambda: ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)))
    made = []

    class Unanswering(asyncio.Protocol):
        pass

    def protocol():
        made.append(weakref.ref(each := Unanswering()))
        return each

    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as afterwards:
        gc.disable()
        afterwards.callback(gc.enable)
        accepting = asyncio.create_task(limits.accept(listener, protocol))
        socket.create_connection(listener.getsockname()).close()
        await until(lambda: made and made[0]() is None, "the connection to be freed")
        accepting.cancel()
        await asyncio.wait([accepting])
