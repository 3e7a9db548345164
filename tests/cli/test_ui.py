"""The installed `ringwatch ui`, on real agents and in Chromium."""

import signal

import pytest
from playwright.sync_api import expect

from tests.labs.agent import TOKEN, free_port, ringwatch
from tests.labs.browser import Tab, chromium
from tests.labs.cluster import tcp_cluster
from tests.labs.ui import Ui

STATUS_TOKEN = "only-for-reading-the-page"
SPILLS = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).map(box => box.outerHTML)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "why"),
    [
        ({}, "asks for the status token, and there is none"),
        ({"RINGWATCH_TOKEN": "same", "RINGWATCH_STATUS_TOKEN": "same"}, "must differ"),
    ],
)
def test_beyond_loopback_it_needs_a_status_token_of_its_own(variables, why):
    result = ringwatch("ui", "--listen=0.0.0.0", f"--agent=127.0.0.1:{free_port()}", **variables)
    assert result.returncode == 2
    assert why in result.stderr


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with tcp_cluster(tmp_path_factory.mktemp("ui"), nodes=4, interval="1s") as cluster, chromium() as browser:
        for agent in cluster:
            agent.environment["RINGWATCH_STATUS_TOKEN"] = STATUS_TOKEN
        with cluster:
            cluster.wait_until_healthy()
            yield cluster, browser


@pytest.mark.lab
def test_a_phone_without_javascript_gives_the_token_searches_and_opens_a_node(lab, tmp_path):
    cluster, browser = lab
    phone = {"viewport": {"width": 360, "height": 640}, "color_scheme": "dark", "java_script_enabled": False}
    with Ui(tmp_path, cluster[1].address, "0.0.0.0", RINGWATCH_STATUS_TOKEN=STATUS_TOKEN) as ui:
        with Tab(browser, ui.url, http_credentials={"username": "me", "password": "wrong"}) as tab:
            assert tab.response.status == 401
        with Tab(
            browser, ui.url, http_credentials={"username": "me", "password": STATUS_TOKEN}, **phone
        ) as tab:
            page = tab.page
            expect(page.locator("#nodes li")).to_have_count(4)
            assert page.locator("html, .card").evaluate_all(SPILLS) == []
            expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 24)")
            page.get_by_role("searchbox").fill("node3")
            page.get_by_role("searchbox").press("Enter")
            expect(page.locator("#nodes li")).to_have_count(1)
            page.locator("#nodes a").click()
            expect(page.get_by_role("heading", level=1)).to_have_text("node3")
            assert all(url.startswith(ui.url) for url in tab.urls)


@pytest.mark.lab
def test_a_cut_link_a_dead_first_agent_and_a_dead_server(lab, tmp_path):
    cluster, browser = lab
    with Ui(tmp_path, cluster[1].address, RINGWATCH_TOKEN=TOKEN) as ui, Tab(browser, ui.url) as tab:
        page, verdict = tab.page, tab.page.get_by_role("status")
        expect(verdict).to_contain_text("No fault found")
        page.get_by_role("searchbox").fill("half a wo")

        cluster.network.blackhole(2)
        expect(page.locator("#problems").get_by_role("heading", name="link_down on node2")).to_be_visible()
        expect(page.locator("#map a.critical")).to_have_attribute("href", "node?name=node2")
        expect(page.locator("#timeline")).to_contain_text("link_down on rail0")

        cluster[1].stop(signal.SIGKILL)
        expect(page.locator("#problems").get_by_role("heading", name="Silent: node1")).to_be_visible()
        expect(verdict).to_contain_text("1 critical problem, 1 silent node")
        expect(page.get_by_role("searchbox")).to_have_value("half a wo")
        assert tab.loads == 1

        with Tab(browser, f"http://{cluster[3].address}/") as own:
            peers = own.page.locator("#peers li")
            expect(peers.filter(has_text="node1")).to_contain_text("silent")
            expect(peers.filter(has_text="node2")).to_contain_text("faulty (link_down)")

        assert ui.stop() == 0
        expect(page.get_by_role("alert")).to_contain_text(
            "ringwatch ui is not answering. What follows is from"
        )
        expect(page.locator("#verdict")).to_be_hidden()
        expect(page).to_have_title("? Cluster: no fresh data")
