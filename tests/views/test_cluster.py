"""What the cluster's page says of a simulated cluster."""

import html
import re

import pytest
from msgspec.structs import replace

from ringwatch.model.findings import Level
from ringwatch.model.jobs import JobState
from ringwatch.model.network import RdmaPort, RdmaReading
from ringwatch.model.snapshot import Readings, State
from ringwatch.views.cluster import ClusterView
from ringwatch.views.templating import RUNBOOK
from tests.labs.fleet import Simulated
from tests.labs.snapshots import lane


def page(cluster, query=""):
    return ClusterView(cluster.fleet()).render(query).decode()


def words(markup):
    markup = re.sub(r'<span class="(sign|unseen)[^>]*>[^<]*', "", markup)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split()).replace(" :", ":")


def section(text, name):
    return found[0] if (found := re.search(rf'<section id="{name}".*?</section>', text)) else ""


def headings(text):
    return [words(each) for each in re.findall("<h3>(.*?)</h3>", section(text, "problems"))]


def verdict(cluster):
    return ClusterView(cluster.fleet()).verdict()[:2]


@pytest.fixture(scope="module")
def troubled():
    return Simulated(32).troubled()


def test_the_worst_come_first_each_with_its_part_its_fix_and_its_runbook(troubled):
    text = page(troubled)
    assert verdict(troubled) == (Level.CRITICAL, "3 critical problems, 1 silent node, 2 warnings")
    assert headings(text) == [
        "domain_fault on leaf-2-5", "link_down on gpu0002", "xid_fatal on gpu0005", "Silent: gpu0025",
        "job_stalled on job 88213", "uplink_fault on leaf-1-0 10.9.1.1",
    ]  # fmt: skip
    said = words(section(text, "problems"))
    assert "gpu0002 mlx5_3 serial MT00002X3 to leaf-0-3 port swp3 job 88213 for 5 min" in said
    assert "gpu0005 GPU 6 serial 16500000056 drained" in said
    assert "Check the cable, both transceivers" in said
    anchors = re.findall(r'href="runbook#(\w+)"', text)
    assert len(anchors) == 5
    assert all(f'id="{each}"' in RUNBOOK.read_text() for each in anchors)


def test_the_map_the_jobs_the_timeline_and_the_nodes_out_of_service(troubled):
    text = page(troubled)
    for title in (
        "gpu0002 mlx5_3 swp3: link_down",
        "gpu0025 mlx5_0 swp2: silent",
        "uplink to 10.9.1.1: down",
    ):
        assert f'title="{title}"' in section(text, "map")
    assert re.search("stalled 88213 4 nodes.*link_down on gpu0002 running", words(section(text, "jobs")))
    timeline = words(section(text, "timeline"))
    assert re.search("job_stalled.*link_down.*domain_fault gpu0016 , gpu0017 and 6 more.*xid_fatal", timeline)
    assert re.search(
        "gpu0005 ringwatch has drained.*gpu0011 silenced.*ticket 4711", words(section(text, "out"))
    )


def test_a_healthy_cluster_is_green_and_says_what_is_untested():
    cluster = Simulated(16)
    assert ClusterView(cluster.fleet()).verdict() == (Level.OK, "No fault found", ())
    cluster.change(0, leaves=())
    assert "the uplinks of 8 leaves are not tested" in page(cluster)


def test_what_a_silent_node_last_said_does_not_count():
    cluster = Simulated(8)
    cluster.run_job("5", [0])
    cluster.silent = set(range(8))
    text = page(cluster)
    assert verdict(cluster) == (Level.UNKNOWN, "8 silent nodes")
    assert not re.search(r'class="[^"]*\bok\b', text.partition("<main>")[2])


def test_a_blind_node_is_not_healthy_even_if_it_reports_a_switchs_fault():
    cluster = Simulated(8)
    cluster.change(0, lanes=(lane(State.UNKNOWN),))
    assert verdict(cluster) == (Level.UNKNOWN, "Cannot tell for 1 node")
    cluster.break_uplink(0)
    assert "Cannot tell: gpu0000" in headings(page(cluster))


def test_a_silence_hides_the_nodes_own_trouble_until_it_ends():
    cluster = Simulated(8)
    cluster.find(1, "link_down", device="mlx5_0")
    cluster.silence(1, "repair")
    assert verdict(cluster) == (Level.INFO, "No new fault, 1 node out of service")
    cluster.silent = {1}
    assert verdict(cluster)[0] is Level.INFO
    cluster.now += 86400
    assert verdict(cluster) == (Level.UNKNOWN, "1 silent node")


def test_a_leafs_dead_ports_are_one_problem_and_blame_no_node():
    cluster = Simulated(8)
    for n in range(8):
        cluster.find(n, "ib_port_down", device="mlx5_0", shared=True)
    assert "Look for a common cause before you drain" in page(cluster)
    cluster.find(7, "domain_fault", device="mlx5_0", shared=True)
    assert headings(page(cluster)) == ["domain_fault on leaf-0-0"]
    assert "Drain the node" not in page(cluster)


@pytest.mark.parametrize(
    ("query", "nodes"),
    [
        ("GPU0007", [7]),
        ("gpu003", [30, 31]),
        ("leaf-3-2", range(24, 32)),
        ("mt00009x4", [9]),
        ("16500000127", [12]),
        ("link_down", [2]),
        ("88190", range(12, 16)),
        ("88213 link_down", [2]),
        ("silent", [25]),
        ("drained", [5]),
        ("nothing", []),
    ],
)
def test_search(troubled, query, nodes):
    text = page(troubled, query)
    assert words(section(text, "nodes")).split()[1:] == [f"gpu{n:04}" for n in nodes]
    assert "3 critical problems" in text


def test_a_search_narrows_every_section(troubled):
    text = page(troubled, "leaf-2-5")
    assert headings(text) == ["domain_fault on leaf-2-5"]
    assert text.count('<div class="leaf ') == 1
    assert "88213" not in text


def test_two_nodes_of_one_name_each_have_a_page():
    cluster = Simulated(8)
    cluster.change(1, node="gpu0000")
    view = ClusterView(cluster.fleet())
    assert len(view.nodes) == 8
    assert view.find(cluster.members[1].name).member == cluster.members[1]


def test_outside_text_stays_text():
    hostile = '"><marquee>&'
    cluster = Simulated(8)
    rails = tuple(replace(each, name=hostile, domain=hostile) for each in cluster.snapshots[0].rails[:1])
    cluster.change(0, node=hostile, rails=rails)
    cluster.find(0, "link_down", hostile, hostile)
    cluster.change(
        0, findings=(replace(cluster.snapshots[0].findings[0], cause=hostile, fix=f"`{hostile}`"),)
    )
    cluster.silence(1, hostile)
    cluster.run_job(hostile, [0, 2], JobState.STALLED, hostile)
    for query in ("", hostile):
        assert "<marquee" not in page(cluster, query)
        assert "&lt;marquee" in page(cluster, query)


@pytest.mark.slow
def test_4096_nodes_with_shared_causes_make_a_few_entries_and_a_small_page():
    cluster = Simulated(4096, on_a_leaf=32)
    for n in range(2048):
        cluster.find(n, "domain_fault", device="mlx5_0", shared=True)
        cluster.find(n, "link_slow", device="mlx5_1")
    cluster.silent = set(range(3000, 4000))
    view = ClusterView(cluster.fleet())
    text = view.render("").decode()
    assert headings(text) == ["domain_fault on 64 leaves", "Silent: 1,000 nodes", "link_slow on 2,048 nodes"]
    assert len(text) < 250_000
    assert 'href="node?name=gpu4095"' in view.render("leaf-127-3").decode()


def test_a_finding_on_an_interface_has_the_serial_of_the_card_behind_it():
    cluster = Simulated(8)
    port = RdmaPort(device="mlx5_0", port=1, netdev="eth0", serial="MT23")
    cluster.change(0, readings=Readings(rdma=RdmaReading(ports=(port,))))
    cluster.find(0, "link_down", device="eth0")
    assert "gpu0000 eth0 serial MT23 to leaf-0-0 port swp1" in words(page(cluster))
