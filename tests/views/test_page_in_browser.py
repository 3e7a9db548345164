"""The page in Debian's Chromium. All of it runs in the namespace of one cluster's switches."""

import asyncio
import signal
import socket
import threading

import pytest
from aiohttp import web
from playwright.sync_api import expect

from ringwatch.model.catalogue.ring import LINK_DOWN, LINK_SLOW
from ringwatch.model.gpu import Gpu
from ringwatch.model.network import RdmaPort
from ringwatch.server.node_page import page_handler
from tests.labs.agent import Agent
from tests.labs.browser import Tab, chromium
from tests.labs.cluster import tcp_cluster
from tests.labs.kmsg import KernelLog, xid
from tests.labs.snapshots import NOW, lane, probe, snapshot
from tests.labs.sysfs import SysfsTree

pytestmark = pytest.mark.lab

STATUS_TOKEN = "only-for-reading-the-page"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Not started."""
    with tcp_cluster(tmp_path_factory.mktemp("page"), nodes=4, interval="1s") as made:
        yield made


@pytest.fixture(scope="module")
def browser(cluster):
    with chromium() as started:
        yield started


class Scripted:
    """The page's own handler under a proxy's prefix, showing a snapshot or raising an error of the test's."""

    PREFIX = "/proxy/gpu01/"

    def __init__(self, listener):
        self.state = snapshot()
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}{self.PREFIX}"
        self.stop = threading.Event()
        self._listener = listener

    async def serve(self):
        app = web.Application()
        app.router.add_get(self.PREFIX, page_handler(self._snapshot, list))
        runner = web.AppRunner(app)
        await runner.setup()
        await web.SockSite(runner, self._listener).start()
        await asyncio.to_thread(self.stop.wait)
        await runner.cleanup()

    def _snapshot(self):
        if callable(self.state):
            raise self.state()
        return self.state


@pytest.fixture
def scripted(browser):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Scripted(listener)
        thread = threading.Thread(target=lambda: asyncio.run(server.serve()))
        thread.start()
        yield server
        server.stop.set()
        thread.join()


def verdict(tab):
    return tab.page.get_by_role("status")


def alert(tab):
    return tab.page.get_by_role("alert")


def test_a_cut_link_appears_without_a_reload_and_clears_again(cluster, browser):
    url = f"http://{cluster[2].address}/"
    with cluster, Tab(browser, url) as tab:
        page = tab.page
        rail = page.get_by_role("region", name="Rails").get_by_role("row", name="rail0")
        expect(verdict(tab)).to_contain_text("No fault found")
        rail.locator("summary").click()
        expect(rail.get_by_role("listitem").first).to_contain_text("ok with node")

        cluster.network.blackhole(2)
        finding = page.get_by_role("region", name="Findings")
        expect(finding.get_by_role("heading", name="critical link_down on rail0")).to_be_visible()
        expect(finding).to_contain_text("node2 failed with node")
        expect(finding).to_contain_text(LINK_DOWN.fix)
        expect(rail).to_contain_text("faulty (node/down)")
        expect(rail.get_by_role("listitem").filter(has_text="down with node").first).to_be_visible()
        expect(page).to_have_title("✕ node2: 1 critical finding")

        cluster.network.repair()
        expect(verdict(tab)).to_contain_text("No fault found")
        expect(finding).to_have_count(0)
        assert (tab.loads, tab.urls) == (1, {url})

        page.locator(f'#peers a[href*="{cluster[3].address}"]').click()
        expect(page.get_by_role("heading", level=1)).to_have_text("node3")


def test_markup_stays_text_when_loaded_and_when_refreshed(tmp_path, browser):
    node, device = "<i>&amp;<img src=node>", '"><img src=device>'
    message = "</dd></main><script>document.title='run'</script><img src=message>"
    sysfs, log = SysfsTree(tmp_path / "sys"), KernelLog(tmp_path / "kmsg")
    sysfs.add_rdma_device(device, pci_address="0000:5c:00.0")

    def assert_is_text(tab):
        expect(tab.page.get_by_role("heading", level=1)).to_have_text(node)
        expect(tab.page.get_by_role("rowheader", name=device, exact=True)).to_be_visible()
        expect(tab.page.locator("#findings")).to_contain_text(message)
        expect(tab.page).to_have_title(f"✕ {node}: 1 critical finding")
        assert tab.page.locator("img, i, main script").count() == 0
        assert tab.urls == {url}

    with Agent(tmp_path, node, disable_collectors="gpu") as agent:
        url = f"http://{agent.address}/"
        with Tab(browser, url) as refreshed:
            log.print(xid("0000:9b:00.0", 79, message))
            assert_is_text(refreshed)
        with Tab(browser, url) as loaded:
            assert_is_text(loaded)


def test_the_token_opens_the_page_and_its_refreshes(tmp_path, browser):
    environment = {"RINGWATCH_STATUS_TOKEN": STATUS_TOKEN}
    with Agent(tmp_path, status_access="token", environment=environment, disable_collectors="gpu") as agent:
        wrong = {"username": "me", "password": "wrong"}
        with Tab(browser, f"http://{agent.address}/", http_credentials=wrong) as tab:
            assert tab.response.status == 401
            assert agent.name not in tab.page.inner_text("body")
        # Given once, as at the prompt. The refreshes get it from the browser's own memory.
        with Tab(browser, f"http://anybody:{STATUS_TOKEN}@{agent.address}/") as tab:
            KernelLog(tmp_path / "kmsg").print(xid("0000:9b:00.0", 79))
            expect(tab.page.locator("#findings")).to_contain_text("xid_fatal")
            assert tab.loads == 1


@pytest.mark.parametrize(
    "stop_signal",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.soak)],
    ids=["dead", "hung"],
)
def test_an_agent_that_stops_answering_is_shown_and_so_is_its_return(tmp_path, browser, stop_signal):
    with Agent(tmp_path, disable_collectors="gpu") as agent, Tab(browser, f"http://{agent.address}/") as tab:
        expect(verdict(tab)).to_contain_text("No fault found")
        agent.process.send_signal(stop_signal)
        expect(alert(tab)).to_contain_text("The agent is not answering. What follows is from 20")
        expect(tab.page.get_by_text("No fault found")).to_be_hidden()
        expect(tab.page).to_have_title("? node: no fresh data")

        agent.restart()
        expect(verdict(tab)).to_contain_text("No fault found")
        expect(alert(tab)).to_be_empty()
        assert tab.loads == 1


def test_behind_a_proxy_it_tells_a_late_start_old_data_and_a_lost_agent_apart(browser, scripted):
    scripted.state = lambda: web.HTTPServiceUnavailable(text="the agent is starting\n")
    with Tab(browser, scripted.url, clock=True) as tab:

        def assert_told(state, text):
            scripted.state = state
            tab.hurry_until(lambda: alert(tab).text_content() == text, f"the alert to be {text!r}")

        assert tab.response.status == 503
        expect(alert(tab)).to_have_text("No fresh data: the agent is starting.")
        assert_told(snapshot(), "")
        expect(verdict(tab)).to_contain_text("No fault found")
        since = "What follows is from 2027-01-15 08:00:00 UTC."
        old = "the latest snapshot is 50 s old"
        assert_told(lambda: web.HTTPServiceUnavailable(text=old), f"No fresh data: {old}. {since}")
        assert_told(web.HTTPBadGateway, f"The agent is not answering: HTTP 502 came instead. {since}")
        assert_told(snapshot(), "")
        refusal = "The agent no longer takes this token. Reload the page to give another."
        assert_told(web.HTTPUnauthorized, f"{refusal} {since}")
        assert (tab.loads, tab.urls) == (1, {scripted.url})
        links = tab.page.get_by_role("link").evaluate_all("links => links.map(link => link.href)")
        assert links == [f"{scripted.url}metrics", f"{scripted.url}api/v1/status"]


def test_a_refresh_keeps_what_is_open_focused_and_selected(browser, scripted):
    scripted.state = snapshot(findings=(LINK_SLOW.found("serial MT2330X is slow for 9 s", "mlx5_0"),))
    with Tab(browser, scripted.url) as tab:
        card = tab.page.get_by_role("article").filter(has_text="link_slow")
        card.locator("summary").press("Enter")
        card.locator(".evidence").evaluate(
            "({firstChild: text}) => getSelection().setBaseAndExtent(text, 7, text, 14)"
        )
        findings = (
            LINK_DOWN.found("cut", "mlx5_1"),
            LINK_SLOW.found("serial MT2330X is slow for 11 s", "mlx5_0"),
        )
        scripted.state = snapshot(findings=findings, time=NOW + 2)

        expect(card).to_contain_text("for 11 s")
        expect(tab.page.get_by_role("article").first).to_contain_text("link_down")
        assert tab.page.locator("details").evaluate_all("all => all.map(each => each.open)") == [False, True]
        expect(card.locator("summary")).to_be_focused()
        assert tab.page.evaluate("getSelection().toString()") == "MT2330X"


def test_a_hidden_tab_asks_for_nothing_and_its_title_gives_no_verdict(browser, scripted):
    # A headless browser hides no tab by itself.
    set_hidden = """value => {
        Object.defineProperty(document, "hidden", {value, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    with Tab(browser, scripted.url, clock=True) as tab:
        tab.page.evaluate(set_hidden, True)
        tab.page.evaluate(
            "() => { const real = fetch; asked = 0; fetch = (...all) => (asked++, real(...all)); }"
        )
        tab.page.clock.run_for("10:00")
        assert (tab.page.evaluate("asked"), tab.page.title()) == (0, "gpu01")

        scripted.state = snapshot(findings=(LINK_SLOW.found("slow"),), time=NOW + 600)
        tab.page.evaluate(set_hidden, False)
        tab.hurry_until(lambda: tab.page.title() == "! gpu01: 1 warning", "the new verdict")


def test_a_page_of_an_older_release_loads_the_new_one(browser, scripted):
    with Tab(browser, scripted.url) as tab, tab.page.expect_event("load"):
        tab.page.evaluate("document.body.dataset.assets = 'older'")
        scripted.state = snapshot(time=NOW + 2)
    assert tab.loads == 2


def test_long_names_fit_a_phone_and_the_dark_is_dark(browser, scripted):
    long = "x" * 63
    scripted.state = snapshot(
        node=long,
        gpus=[Gpu(index=0, uuid="GPU-a", model=long, power_watts=1)],
        ports=[RdmaPort(device=long, port=1, up=True)],
        lanes=(lane(device=long, history=(probe({"b:1": long}),) * 10),),
        findings=(LINK_DOWN.found(long * 4, long),),
    )
    with Tab(browser, scripted.url, viewport={"width": 360, "height": 640}, color_scheme="dark") as tab:
        tab.page.locator("#rails summary").click()
        spills = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).map(box => box.outerHTML)"
        assert tab.page.locator("html, .card").evaluate_all(spills) == []
        expect(tab.page.locator("body")).to_have_css("background-color", "rgb(15, 19, 24)")
