"""The netdev collector against the real kernel."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading

import pytest
from pyroute2.netlink.rtnl import RTM_GETADDR, RTM_GETLINK

from ringwatch.collectors import links, netdev
from ringwatch.collectors.netdev import NetdevCollector
from tests.labs.network import Host
from tests.labs.own_namespace import event_flood, own_namespace

pytestmark = pytest.mark.lab

NODE_LINK = (
    "link add eth0 index 50 mtu 9000 type veth peer name switch0",
    "address add 10.0.0.1/24 dev eth0",
    "link set eth0 up",
    "link set switch0 up",
)


@pytest.fixture
def ip():
    with own_namespace() as ip:
        ip(*NODE_LINK)
        yield ip


@pytest.fixture
async def make_collector(ip, tmp_path):
    collectors = []

    def make_collector(**patterns):
        collectors.append(NetdevCollector(tmp_path, 30, **patterns))
        return collectors[-1]

    yield make_collector
    for collector in collectors:
        await collector.close()


@pytest.fixture
def collector(make_collector):
    return make_collector()


async def read(collector):
    return {interface.name: interface for interface in (await collector.read()).interfaces}


async def read_once_up(collector, name):
    """The kernel's idea of running follows the carrier by up to a second."""
    async with asyncio.timeout(30):
        while True:
            if (interface := (await read(collector))[name]).up:
                return interface
            await asyncio.sleep(0.05)


def pods(count):
    return [f"link add veth{pod} up type veth peer name pod{pod}" for pod in range(count)]


async def test_a_containers_only_link(ip, collector):
    ip("address add fd00::1/64 dev eth0 nodad", "address add 169.254.1.1/16 dev eth0")
    ip("address add 10.1.0.1 peer 10.1.0.2 dev eth0")
    eth0 = await read_once_up(collector, "eth0")
    assert (eth0.index, eth0.kind, eth0.mtu_bytes, eth0.pci_address) == (50, "veth", 9000, "")
    assert eth0.addresses == ("10.0.0.1/24", "10.1.0.1/32", "fd00::1/64")


async def test_traffic_is_counted_in_its_direction(ip, make_collector):
    collector = make_collector(include=["switch0"])
    ip("neighbour add 10.0.0.2 lladdr 02:00:00:00:00:02 dev eth0")
    await read_once_up(collector, "eth0")
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for _ in range(30):
            sender.sendto(bytes(1000), ("10.0.0.2", 9))
    interfaces = await read(collector)
    assert interfaces["eth0"].transmit_bytes > 30_000 > interfaces["eth0"].receive_bytes
    assert interfaces["switch0"].receive_bytes > 30_000 > interfaces["switch0"].transmit_bytes


async def test_a_lost_carrier_is_down_and_a_flap_counts_two(ip, collector):
    before = await read_once_up(collector, "eth0")
    ip("link set switch0 down")
    assert not (await read(collector))["eth0"].up
    ip("link set switch0 up")
    after = await read_once_up(collector, "eth0")
    assert (after.carrier_changes - before.carrier_changes, after.carrier_drops - before.carrier_drops) == (
        2,
        1,
    )


async def test_a_link_that_has_been_in_a_pod_arrives_anew(ip, make_collector):
    collector = make_collector(include=["eth0"])
    assert (await read(collector))["eth0"].arrived == 0
    pod = Host(1)
    with pod.holder:
        ip(f"link set eth0 netns {pod.holder.pid}")
        pod.ip(f"link set eth0 netns /proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net")
    back = (await read(collector))["eth0"]
    assert back.arrived > 0
    assert back.training


async def test_a_virtual_function_is_left_out_unless_it_is_used_or_asked_for(
    ip, make_collector, tmp_path, monkeypatch
):
    for module, kinds in ((netdev, "NODE_KINDS"), (netdev, "CARD_KINDS")):
        monkeypatch.setattr(module, kinds, {"veth"})  # the only card that a test can make
    ip("link add vf0 type veth peer name vf1")
    for name in ("vf0", "vf1"):
        (device := tmp_path / "class/net" / name / "device").mkdir(parents=True)
        (device / "physfn").symlink_to(tmp_path)

    async def functions(collector):
        return {name for name, each in (await read(collector)).items() if each.virtual_function}

    collector = make_collector()
    assert await functions(collector) == set()
    assert await functions(make_collector(include=["vf1"])) == {"vf1"}
    assert await functions(make_collector(virtual_functions=True)) == {"vf0", "vf1"}
    ip("address add 10.3.0.1/24 dev vf0")
    assert await functions(collector) == {"vf0"}


async def test_a_stacked_link_names_its_parent_and_a_veth_does_not_name_its_peer(ip, collector):
    ip("link add upper link eth0 type macvlan", "address add 10.2.0.1/24 dev upper")
    assert {name: each.parent for name, each in (await read(collector)).items()} == {
        "eth0": "",
        "upper": "eth0",
    }


async def test_container_plumbing_is_left_out(ip, collector):
    ip("link set lo up", "link add docker0 type bridge", "address add 172.17.0.1/16 dev docker0", *pods(3))
    ip("link set veth0 master docker0", "address add 10.9.0.1/24 dev veth1 scope host")
    assert set(await read(collector)) == {"eth0"}


async def test_include_wins_and_loopback_is_up(ip, make_collector):
    ip("link set lo up")
    interfaces = await read(make_collector(include=["l?"], exclude=["*"]))
    assert [(i.name, i.kind, i.up, i.addresses[0]) for i in interfaces.values()] == [
        ("lo", "loopback", True, "127.0.0.1/8")
    ]


async def test_a_link_is_kept_from_its_first_address_until_it_vanishes(ip, collector):
    ip("link add net1 type veth peer name switch1")
    assert "net1" not in await read(collector)
    ip("address add 10.1.0.1/24 dev net1")
    assert (await read(collector))["net1"].addresses == ("10.1.0.1/24",)
    ip("address flush dev net1")
    await collector.close()
    assert (await read(collector))["net1"].addresses == ()
    ip("link delete net1")
    assert "net1" not in await read(collector)


async def test_renames_and_reused_indexes_are_noticed(ip, collector):
    await read(collector)
    ip("link set eth0 down", "link set eth0 name uplink")
    assert set(await read(collector)) == {"uplink"}
    ip("link delete uplink", "link add veth9 index 50 type veth peer name pod9")
    assert await read(collector) == {}


async def test_a_link_that_leaves_a_bridge_has_not_vanished(ip, collector):
    ip("link add br0 type bridge", "link set eth0 master br0")
    assert (await read(collector))["eth0"].master == "br0"
    ip("link set eth0 nomaster")
    assert (await read(collector))["eth0"].master == ""


async def test_a_name_that_is_not_utf8(ip, collector):
    ip("link set eth0 down", "link set eth0 name eth\udcff")
    assert set(await read(collector)) == {"eth\\xff"}


async def test_lost_events_are_made_up_for(ip, collector):
    await read(collector)
    ip(
        *event_flood("switch0"),
        "link delete eth0",
        "link add net1 type veth",
        "address add 10.1.0.1/24 dev net1",
    )
    assert set(await read(collector)) == {"net1"}


async def test_pods_cost_no_requests_once_classified(ip, collector, monkeypatch):
    ip(*pods(50))
    await read(collector)
    requests, request = [], links.request
    monkeypatch.setattr(
        links, "request", lambda *args, **options: requests.append(args) or request(*args, **options)
    )
    ip("link delete veth0", "link add veth50 index 900 type veth peer name pod50")
    ip("address add 10.9.0.1/32 dev veth50")
    assert set(await read(collector)) == {"eth0"}
    assert [(kind, each["index"]) for each, kind in requests] == [(RTM_GETADDR, 900), (RTM_GETLINK, 50)]


async def test_pods_that_come_and_go_start_no_new_choice(ip, make_collector, monkeypatch):
    collector = make_collector(include=["wanted"])
    ip(*pods(3))
    await read(collector)
    with monkeypatch.context() as patch:
        patch.delattr(netdev.LinkSelection, "choose")
        ip("link delete veth0", "link add veth3 type veth peer name pod3")
        assert set(await read(collector)) == {"eth0"}
    ip("link set pod3 name wanted")
    assert set(await read(collector)) == {"eth0", "wanted"}
    ip("link set wanted name pod3")
    assert set(await read(collector)) == {"eth0"}


def test_after_an_interrupted_listing_only_the_skipped_links_are_decoded(ip, monkeypatch):
    with contextlib.closing(links.LinkTable()) as table:
        with monkeypatch.context() as patch:
            patch.setattr(links, "_was_interrupted", lambda _: True)
            table.refresh()
        skipped = table.links.pop(1)  # loopback, which has no events
        known = dict(table.links)
        monkeypatch.setattr(table, "_apply_events", list)
        assert table.refresh() is None
        assert table.links[1] == skipped
        assert all(table.links[index] is link for index, link in known.items())
        assert table.refresh() == []


def test_it_needs_no_root(ip):
    program = """
import asyncio, os, pathlib, sys
from ringwatch.collectors.netdev import NetdevCollector
async def main():
    collector = NetdevCollector(pathlib.Path("/nonexistent"), 30)
    await collector.read()  # loads the remaining modules, which another user may not be allowed to read
    await collector.close()
    os.setuid(65534)
    print(*[interface.name for interface in (await collector.read()).interfaces])
    await collector.close()
asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "eth0\n"


async def test_counters_agree_with_iproute2(ip, collector):
    ip("neighbour add 10.0.0.2 lladdr 02:00:00:00:00:02 dev eth0", "link set switch0 mtu 1280")
    await read_once_up(collector, "eth0")
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for size in (100, 5000, 5000):  # the other end drops what is too long for it
            sender.sendto(bytes(size), ("10.0.0.2", 9))
    ip("link set eth0 down")  # so that the counters rest
    eth0 = (await read(collector))["eth0"]
    listing = await asyncio.to_thread(subprocess.check_output, ["ip", "-json", "-s", "link", "show", "eth0"])
    theirs = json.loads(listing)[0]["stats64"]
    assert eth0.transmit_drops >= 2
    for ours, way in (("receive", "rx"), ("transmit", "tx")):
        values = [getattr(eth0, f"{ours}_{name}") for name in ("bytes", "errors", "drops")]
        assert values == [theirs[way][name] for name in ("bytes", "errors", "dropped")]
