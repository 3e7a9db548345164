"""The page as it is sent. test_page_in_browser.py has what a browser makes of it."""

import re

import pytest
from aiohttp.test_utils import make_mocked_request
from msgspec.structs import replace

from ringwatch.api.client import UnreachableError
from ringwatch.model.catalogue.gpu import GPU_LOST
from ringwatch.model.catalogue.ring import LINK_DOWN
from ringwatch.model.findings import Component
from ringwatch.model.gpu import Gpu, GpuReading, UnreadableGpu
from ringwatch.model.health import DeviceIdentity
from ringwatch.model.network import RdmaPort
from ringwatch.model.rings import Member, Profile
from ringwatch.model.snapshot import CollectorStatus, Readings, State
from ringwatch.model.state import Hold
from ringwatch.server.node_page import PeerWatch, page_handler
from ringwatch.views.page import MAX_LINKS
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


def words(response, section):
    markup = re.search(rf'<section id="{section}".*?</section>', response.text)[0]
    return " ".join(re.sub("<[^>]*>", " ", markup).split())


class Peers:
    """Answers as peers do, from {member: its profile or its error}."""

    def __init__(self, answers):
        self.answers, self.calls, self.now = answers, 0, 0
        self.members = [Member(name, "127.0.0.1", 1) for name in answers]
        watch = PeerWatch(self, lambda: {"met:1": "gpu09"}, lambda: self.now)
        self._handler = page_handler(snapshot, lambda: self.members, watch.states)

    async def call(self, member, *_):
        self.calls += 1
        if isinstance(answer := self.answers[member.name], Exception):
            raise answer
        return answer

    async def shown(self):
        return words(await self._handler(make_mocked_request("GET", "/")), "peers")


async def test_faulty_and_silent_peers_are_marked_and_a_dead_one_keeps_its_name(monkeypatch):
    monkeypatch.setattr("ringwatch.server.node_page.PAGE_WAITS", 60)
    peers = Peers(
        {
            "a:1": Profile(node="gpu02", version="1"),
            "b:1": Profile(node="gpu03", version="1", critical=("xid_fatal",)),
            "c:1": Profile(node="gpu04", version="1", critical=("domain_fault", "ib_port_down")),
            "met:1": UnreachableError(),
        }
    )
    marked = "Peers gpu03 ✕ faulty (xid_fatal) gpu04 ! its leaf fails"
    assert await peers.shown() == await peers.shown() == f"{marked} gpu09 ? silent gpu02"
    assert peers.calls == 4
    peers.answers["a:1"], peers.now = UnreachableError(), 60
    assert await peers.shown() == f"{marked} gpu02 ? silent gpu09 ? silent"


async def test_a_finding_says_when_it_began_and_links_to_the_runbook():
    response = await get(snapshot(findings=(replace(LINK_DOWN.found("cut"), since=NOW - 600),)))
    assert "Since 2027-01-15 07:50:00 UTC (10 min ago)" in words(response, "findings")
    assert 'href="runbook#link_down"' in response.text


async def test_a_card_has_its_model_firmware_and_serial():
    port = RdmaPort(device="mlx5_0", port=1, up=True, model="MT_0838", firmware="28.40.1000", serial="MT23")
    assert "MT_0838 28.40.1000 MT23" in words(await get(snapshot(ports=[port])), "ports")


async def test_it_says_how_to_get_the_bundle():
    assert f"ringwatch bundle --agent {ME}" in words(await get(snapshot()), "bundle")


@pytest.mark.parametrize(
    ("state", "ages", "old", "note"),
    [
        (State.OK, (5, 20), 0, "last with gpu02, 5 s ago"),
        (State.OK, (5, 90_000), 1, "last with gpu02, 5 s ago"),
        (State.UNKNOWN, (900, 920), 2, "none current; last with gpu02, 15 min ago"),
        (State.SUSPECT, (30, 45), 2, "none current; last with gpu02, 30 s ago"),
    ],
)
async def test_old_rounds_do_not_look_current(state, ages, old, note):
    history = tuple(probe({"b:1": "gpu02"}, age=age) for age in ages)
    summary = re.search(
        "<summary>.*?</summary>", (await get(snapshot(lanes=(lane(state, history=history),)))).text
    )[0]
    assert summary.count('class="sign ok old"') == old
    assert f"<small>{note}</small>" in summary


@pytest.mark.parametrize(
    ("unreadable", "is_known", "heading"),
    [
        ((UnreadableGpu(1, "lost", lost=True, uuid="GPU-b"),), True, "2 x H100, 1 of them lost"),
        ((), True, "2 x H100, 1 of them lost"),
        ((UnreadableGpu(1, "lost", lost=True),), False, "2 GPUs (1 x H100), 1 of them lost"),
        ((), False, "2 GPUs (1 x H100), 1 of them lost"),
    ],
)
async def test_a_lost_gpu_still_counts_in_the_heading(unreadable, is_known, heading):
    reading = GpuReading(gpus=(Gpu(index=0, uuid="GPU-a", model="H100"),), unreadable=unreadable)
    part = DeviceIdentity(device="GPU-b", component=Component.GPU, model="H100")
    shown = snapshot(
        readings=Readings(gpu=reading), parts=(part,) * is_known, findings=(GPU_LOST.found("gone", "GPU-b"),)
    )
    assert heading.replace(" x ", " \N{MULTIPLICATION SIGN} ") in words(await get(shown), "gpus")
