"""The page as it is sent. test_page_in_browser.py has what a browser makes of it."""

import re

import pytest
from aiohttp.test_utils import make_mocked_request

from ringwatch.model.catalogue.ring import LINK_DOWN
from ringwatch.model.rings import Member
from ringwatch.model.snapshot import CollectorStatus, Readings
from ringwatch.model.state import Hold
from ringwatch.views.page import MAX_LINKS, page_handler
from tests.labs.snapshots import ME, NOW, lane, probe, snapshot


async def get(shown, members=(), headers=None):
    handler = page_handler(lambda: shown, lambda: members)
    return await handler(make_mocked_request("GET", "/", headers))


def links(response):
    return re.findall(r'<a href="(http[^"]+)">([^<]+)', response.text)


async def test_strings_are_text_in_content_and_in_attributes():
    hostile = '"><marquee>&'
    shown = snapshot(
        node=hostile,
        findings=(LINK_DOWN.found(hostile, hostile, fix=f"`{hostile}` {hostile}"),),
        holds={hostile: Hold(until=NOW + 60)},
        lanes=(lane(rail=hostile, device=hostile, history=(probe({"peer:1": hostile}),)),),
    )
    text = (await get(shown, [Member(hostile, "10.0.0.2", 80)])).text
    assert "<marquee" not in text
    assert "<h1>&#34;&gt;&lt;marquee&gt;&amp;</h1>" in text
    assert '<li data-key="&#34;&gt;&lt;marquee&gt;&amp;">' in text


async def test_the_policy_allows_only_the_pages_own_script_and_style():
    policy = (await get(snapshot())).headers["Content-Security-Policy"]
    sources = {name: allowed for name, *allowed in map(str.split, policy.split(";"))}
    assert sources["default-src"] == sources["base-uri"] == sources["frame-ancestors"] == ["'none'"]
    assert [source[:8] for source in sources["script-src"] + sources["style-src"]] == ["'sha256-"] * 2
    assert sources["connect-src"] == ["'self'"]


async def test_a_reader_who_has_the_latest_snapshot_gets_no_second_page():
    has = {"If-None-Match": (await get(snapshot())).headers["ETag"]}
    assert (await get(snapshot(), headers=has)).status == 304
    assert (await get(snapshot(time=NOW + 0.001), headers=has)).status == 200


async def test_of_thousands_of_peers_the_recent_partners_come_first():
    members = [Member(f"host{number}:80", f"10.0.{number >> 8}.{number & 255}", 80) for number in range(4096)]
    met = snapshot(lanes=(lane(history=(probe({"host999:80": "gpu999"}),)),))
    response = await get(met, [Member(ME, "10.1.0.1", 1), *members])
    assert len(links(response)) == MAX_LINKS
    assert links(response)[0] == ("http://host999:80/", "gpu999")
    assert '<a href="api/v1/members">4,096 peers</a>' in response.text


@pytest.mark.parametrize(
    ("peer", "link"),
    [
        (Member("[fd00::2]:80", "fd00::2", 80), "http://[fd00::2]:80/"),
        (Member("kubernetes-node", "fd00::2", 80), "http://[fd00::2]:80/"),
        (Member("kubernetes-node", "10.0.0.2", 80), "http://10.0.0.2:80/"),
        (Member("a/b@c:80", "10.0.0.2", 80), "http://a%2Fb%40c:80/"),
    ],
)
async def test_a_peers_link(peer, link):
    assert links(await get(snapshot(), [peer])) == [(link, peer.name)]


async def test_a_node_with_no_gpu_and_no_peer_says_so():
    text = (await get(snapshot(members=1), [Member(ME, "127.0.0.1", 1)])).text
    for sentence in ("This node has no GPU.", "Rings need a peer", "This agent has no peers"):
        assert sentence in text


async def test_a_blind_node_says_why_and_does_not_claim_to_lack_gpus():
    failing = CollectorStatus(name="gpu", success=False, error="NVML hangs")
    blind = snapshot(readings=Readings(), collectors=(failing,), holds={"upgrade": Hold(until=NOW + 60)})
    text = (await get(blind)).text
    for words in ("Cannot tell", "NVML hangs", "On hold for upgrade", "GPUs, if any, are not being read"):
        assert words in text
    assert "has no GPU" not in text


async def test_a_name_that_is_not_utf_8_does_not_take_the_page_down():
    assert "<h1>gpu?</h1>" in (await get(snapshot(node="gpu\udcff"))).text
