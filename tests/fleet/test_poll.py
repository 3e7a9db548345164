"""The poller and the page's server, against simulated agents on loopback."""

import asyncio
import base64
import contextlib
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from msgspec.structs import replace

from ringwatch.api.client import StatusClient, Transport
from ringwatch.api.messages import ACTIVITY_PATH, REPORT_PATH, STATUS_PATH
from ringwatch.fleet import poll
from ringwatch.fleet.poll import Poller, StaleError
from ringwatch.server import cluster_page
from ringwatch.server.cluster_page import ClusterPage
from tests.labs.agent import free_port
from tests.labs.fleet import Simulated
from tests.labs.support import until

TOKEN = b"the-status-token"


class Bench:
    """Four nodes, and a poller whose rounds and clock the test drives."""

    def __init__(self, cluster, first, transport):
        self.cluster, self.now, self.tokens = cluster, 0.0, [TOKEN]
        status = StatusClient(transport, lambda: self.tokens)
        self.poller = Poller(first, status, pause=0.01, clock=lambda: self.now)

    async def round(self):
        await self.poller.poll()
        return {node.name: node for node in (await self.poller.fleet(0)).nodes}

    @contextlib.asynccontextmanager
    async def page(self, **options):
        app = web.Application()
        app.add_routes(ClusterPage(self.poller, **options).routes())
        await self.round()
        async with TestClient(TestServer(app)) as client:
            yield client


@pytest.fixture
async def bench(monkeypatch):
    for name in ("TIMEOUT", "SHORT_TIMEOUT", "SNAPSHOT_KEPT"):
        monkeypatch.setattr(poll, name, 120)
    monkeypatch.setattr(poll, "MAX_AGE", 1000)
    monkeypatch.setattr(cluster_page, "WAIT", 0)
    cluster = Simulated(4, on_a_leaf=4, rails=2, port=free_port())
    async with cluster.serving(TOKEN) as first, contextlib.aclosing(Transport()) as transport:
        yield Bench(cluster, first, transport)


async def test_it_outlives_the_first_agent_and_keeps_its_name(bench):
    bench.cluster.unlisted = {3}
    await bench.round()
    bench.cluster.silent, bench.cluster.unlisted = {0}, set()
    nodes = await bench.round()
    assert {name: bool(node.current) for name, node in nodes.items()} == {
        "gpu0000": False, "gpu0001": True, "gpu0002": True, "gpu0003": True,
    }  # fmt: skip


async def test_it_shows_every_group_and_not_only_the_first_agents(bench):
    bench.cluster.apart = bench.cluster.members[2:]
    assert [bool(node.current) for node in (await bench.round()).values()] == [True] * 4


async def test_when_every_agent_dies_all_are_silent_and_then_return(bench):
    await bench.round()
    bench.cluster.silent = {0, 1, 2, 3}
    assert [node.current for node in (await bench.round()).values()] == [None] * 4
    bench.cluster.silent = set()
    assert all(node.current for node in (await bench.round()).values())


async def test_a_member_that_hangs_is_silent(bench, monkeypatch):
    await bench.round()
    bench.cluster.hung = {2}
    monkeypatch.setattr(poll, "TIMEOUT", 0.2)
    assert "did not answer within" in (await bench.round())["gpu0002"].why_silent


async def test_a_member_that_leaves_the_list_is_shown_for_a_time_and_not_asked(bench, monkeypatch):
    await bench.round()
    bench.cluster.unlisted = {2}
    gone = (await bench.round())["gpu0002"]
    assert (gone.current, bench.cluster.calls[2, REPORT_PATH]) == (None, 1)
    monkeypatch.setattr(poll, "UNLISTED_KEPT", 0)
    assert "gpu0002" not in await bench.round()


async def test_the_first_agent_is_asked_where_it_was_found(bench):
    bench.cluster.members[0] = replace(bench.cluster.members[0], address="127.1.0.2")
    assert (await bench.round())["gpu0000"].current


async def test_with_no_agent_it_says_why(bench):
    bench.cluster.silent = {0}
    with pytest.raises(StaleError, match=r"hung up.*check --agent"):
        await bench.round()


async def test_jobs_and_events_are_fetched_only_when_they_change(bench):
    await bench.round()
    before = bench.cluster.calls.copy()
    bench.cluster.run_job("77", [1])
    assert (await bench.round())["gpu0001"].activity.jobs[0].name == "77"
    assert {n for n, path in bench.cluster.calls - before if path == ACTIVITY_PATH} == {1}


async def test_without_a_token_the_page_says_what_is_left_out_until_it_has_one(bench):
    bench.tokens.clear()
    async with bench.page() as client:
        text = await (await client.get("/")).text()
        for what in ("jobs", "events"):
            assert f"The {what} of 4 nodes are left out: their agents want a token" in text
        bench.tokens.append(TOKEN)
        bench.now += poll.REFUSAL_KEPT + 1
        await bench.round()
        assert "left out" not in await (await client.get("/")).text()


async def test_viewers_add_no_load(bench):
    async with bench.page() as client:
        before = bench.cluster.calls.copy()
        paths = ["/", "/?q=gpu", "/node?name=gpu0001"] * 10
        assert {each.status for each in await asyncio.gather(*map(client.get, paths))} == {200}
        assert bench.cluster.calls - before == {(1, STATUS_PATH): 1}


async def test_it_rests_while_nobody_looks_and_a_viewer_gets_a_new_round(bench):
    running = asyncio.create_task(bench.poller.run())
    await until(lambda: bench.cluster.calls[3, ACTIVITY_PATH], "the first round")
    await asyncio.sleep(0.2)
    assert bench.cluster.calls[3, REPORT_PATH] == 1
    await bench.poller.fleet(60)
    bench.now += poll.VIEWER_STAYS + 1
    bench.cluster.find(3, "link_down")
    assert (await bench.poller.fleet(60)).nodes[3].current.findings
    running.cancel()


async def test_a_round_from_before_a_rest_is_not_shown(bench):
    await bench.round()
    bench.now += poll.VIEWER_STAYS + 1
    with pytest.raises(StaleError):
        await bench.poller.fleet(0)


async def test_a_poller_that_hangs_gives_no_verdict_to_a_viewer_who_stays(bench):
    async with bench.page() as client:
        has = {"If-None-Match": (await client.get("/")).headers["ETag"]}
        while bench.now <= poll.MAX_AGE:
            assert (await client.get("/", headers=has)).status == 304
            bench.now += poll.VIEWER_STAYS
        response = await client.get("/", headers=has)
        assert response.status == 503
        assert "No fresh data: the last answers are" in await response.text()


async def test_a_nodes_page_is_only_that_of_a_listed_member(bench):
    bench.cluster.unlisted = {3}
    bench.cluster.find(2, "link_down")
    async with bench.page() as client:
        text = await (await client.get("/node?name=gpu0001")).text()
        assert "<h1>gpu0001</h1>" in text
        assert re.search(r'<a href="node\?name=gpu0002">gpu0002</a>(?:(?!</li>).)*faulty', text)
        for name in (bench.cluster.members[3].name, "gpu0003", ""):
            assert (await client.get("/node", params={"name": name})).status == 404
        assert not any(n == 3 for n, _ in bench.cluster.calls)


async def test_a_silent_nodes_page_names_it_and_says_why(bench):
    async with bench.page() as client:
        bench.cluster.silent = {1}
        response = await client.get("/node?name=gpu0001")
        assert response.status == 503
        assert re.search("hung up.*Its last answer came.*<h1>gpu0001</h1>", await response.text())


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost:8080", "127.0.0.1", "[::1]:19477", "UI.example.com.")),
        *((host, 403) for host in ("other.example.com", "localhost.example.com", "127.0.0.1.example.com")),
        *((host, 403) for host in ("", "[", "a:b")),
    ],
)
async def test_it_answers_only_under_its_own_names(bench, host, status):
    async with bench.page(hosts=["ui.example.com"]) as client:
        for path in ("/", "/node?name=gpu0001", "/runbook"):
            assert (await client.get(path, headers={"Host": host})).status == status


async def test_it_only_reads_and_asks_for_its_token(bench):
    def password(text):
        return {"Authorization": "Basic " + base64.b64encode(f"anybody:{text}".encode()).decode()}

    async with bench.page(tokens=lambda: [TOKEN]) as client:
        for path in ("/", "/node?name=gpu0001"):
            refused = await client.get(path, headers=password("wrong"))
            assert (refused.status, refused.headers["WWW-Authenticate"][:5]) == (401, "Basic")
            assert (await client.get(path)).status == 401
            assert (await client.get(path, headers=password(TOKEN.decode()))).status == 200
            assert (await client.post(path, headers=password(TOKEN.decode()))).status == 405
        assert (await client.get("/healthz")).status == 200
