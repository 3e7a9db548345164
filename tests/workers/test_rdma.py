"""The worker runs on Soft-RoCE and is driven through its protocol. InfiniBand has no such stand-in."""

import importlib
import json
import shlex
import signal

import pytest

from ringwatch import isolation
from tests.labs import roce
from tests.labs.native import STANDINS, build_library
from tests.labs.support import wait_for

TIMEOUT = 8  # gives the retry counts of the default, which is 2 s
SHORT_TIMEOUT = 4  # for cases that wait it out
PAYLOAD_BYTES = 200_000  # no multiple of a packet or a piece
MIB = 1 << 20
FLOW_LABEL = 0xABCDE
RAIL = "rail"
STATUS_12 = "transport retry counter exceeded (status 12)"
DEFAULTS = {"port": 1, "traffic_class": 0, "service_level": 0, "pkey": None, "pkey_index": 0}


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    with roce.boot(tmp_path_factory.mktemp("roce"), devices=6) as guest:
        yield guest


@pytest.fixture
def guest(booted):
    yield booted
    booted.kill_processes()
    booted.repair()


def port_of(guest, device):
    netdev = guest.interfaces[device] if device < len(guest.interfaces) else ""
    return {
        "device": f"rxe{device}",
        "port_folder": f"/sys/class/infiniband/rxe{device}/ports/1",
        "gid": {"address": roce.address(device), "netdev": netdev},
    }


def sensed(guest):
    """Each port as the agent's collector reads it, with the interface that RDMA netlink gives."""
    return json.loads(guest.run(f"python {roce.PORTS}", timeout=120))


class Node:
    """One worker. `devices` maps its rails to devices' numbers; a plain number is its only rail."""

    def __init__(
        self, guest, devices, *, timeout=TIMEOUT, payload=PAYLOAD_BYTES, wrapper="", script="rdma", **settings
    ):
        self.process = guest.spawn(f"exec {wrapper} {shlex.join(isolation.command(script))}")
        lanes = {
            rail: {"settings": {**DEFAULTS, **port_of(guest, device), **settings}, "traffic_counters": {}}
            for rail, device in (devices if isinstance(devices, dict) else {RAIL: devices}).items()
        }
        self.send(lanes=lanes, timeout=timeout, payload_bytes=payload)
        self._opened = None

    def send(self, **message):
        self.process.write_line(json.dumps(message))

    def opened(self):
        self._opened = self._opened or json.loads(self.process.read_line())
        return self._opened

    def reports(self):
        return json.loads(self.process.read_line())["reports"]


def plans_for(nodes):
    """Each node's plans for a ring on every rail, with ranks in the order given."""
    assert [node.opened()["errors"] for node in nodes] == [{}] * len(nodes)
    rails = {rail: [node.opened()["offers"][rail] for node in nodes] for rail in nodes[0].opened()["offers"]}
    return [
        {
            rail: {"rank": rank, "offers": list(offers), "seed": 7, "flow_label": FLOW_LABEL}
            for rail, offers in rails.items()
        }
        for rank in range(len(nodes))
    ]


def run_ring(nodes, plans=None):
    """Return every node's report for its only rail."""
    for node, own in zip(nodes, plans or plans_for(nodes), strict=True):
        node.send(plans=own)
    return [node.reports()[RAIL] for node in nodes]


def ring_of(guest, *devices, **options):
    return run_ring([Node(guest, device, **options) for device in devices])


def assert_passed(reports):
    for report in reports:
        sent, received = report["sent"], report["received"]
        assert (report["local_error"], sent["error"], received["error"]) == ("", "", "")
        assert sent["phase"] == received["phase"] == "hop"
        assert sent["seconds"] > 0
        assert sent["latency"] > 0


def counter(guest, device, name):
    return int(guest.run(f"cat /sys/class/infiniband/rxe{device}/ports/1/hw_counters/{name}"))


def with_card_clock(**variables):
    """A wrapper for a worker whose device stamps its completions."""
    library = build_library("libcardclock.so", STANDINS / "stamps")
    return " ".join(
        ["env", f"LD_PRELOAD={library}", *(f"{name}={value}" for name, value in variables.items())]
    )


@pytest.mark.lab
class TestTrains:
    def test_a_cards_stamps_time_a_train_at_any_rate(self, guest):
        gigabits, train_bits = (800, 600), MIB * 11 / 16 * 8
        wrappers = [with_card_clock(STAMP_TICKS=round(train_bits / each)) for each in gigabits]
        reports = run_ring([Node(guest, n, payload=MIB, wrapper=each) for n, each in enumerate(wrappers)])
        assert_passed(reports)
        assert [report["sent"]["train"] for report in reports] == [
            {"rate": pytest.approx(each * 1e9 / 8, rel=0.001), "link_bound": True} for each in gigabits
        ]

    def test_a_card_that_refuses_stamps_is_probed_without(self, guest):
        reports = ring_of(guest, 0, 1, wrapper=with_card_clock(REFUSE_STAMPS=1))
        assert_passed(reports)
        assert all(report["sent"]["train"]["rate"] > 0 for report in reports)

    @pytest.mark.soak
    def test_a_queue_with_stamps_reports_the_cards_error(self, guest):
        guest.pin_neighbours(0, 1)
        guest.blackhole(1)
        reports = ring_of(guest, 0, 1, timeout=SHORT_TIMEOUT, wrapper=with_card_clock(STAMP_TICKS=1))
        assert reports[0]["sent"]["error"] == STATUS_12

    @pytest.mark.soak
    def test_without_stamps_the_polls_time_a_shaped_link(self, guest):
        guest.shape(0, 10)
        trains = [report["sent"]["train"] for report in ring_of(guest, 0, 1, payload=MIB, timeout=30)]
        assert {"rate": pytest.approx(10e6 / 8, rel=0.15), "link_bound": True} in trains


@pytest.mark.lab
class TestHealthyRings:
    def test_a_ring_of_two_crosses_the_switch(self, guest):
        before = [guest.bytes_switched_to(device) for device in (0, 1)]
        assert_passed(ring_of(guest, 0, 1))
        for device in (0, 1):
            assert guest.bytes_switched_to(device) - before[device] > PAYLOAD_BYTES

    def test_a_ring_of_three_leaves_no_handle_behind(self, guest):
        nodes = [Node(guest, device, pkey=0x7FFF) for device in range(3)]
        assert_passed(run_ring(nodes))
        assert guest.run("rdma resource show mr")
        assert [node.process.stop() for node in nodes] == [0, 0, 0]
        wait_for(lambda: not guest.run("rdma resource show ctx; rdma resource show mr"), "the handles to go")

    def test_one_worker_serves_several_lanes_and_a_dead_one_spoils_no_other(self, guest):
        guest.blackhole(5)
        rails = [{"a": 0, "b": 2, "dead": 4}, {"a": 1, "b": 3, "dead": 5}]
        nodes = [Node(guest, devices, timeout=SHORT_TIMEOUT) for devices in rails]
        for node, plans in zip(nodes, plans_for(nodes), strict=True):
            node.send(plans=plans)
        for reports in [node.reports() for node in nodes]:
            assert_passed([reports["a"], reports["b"]])
            assert reports["dead"]["sent"]["error"]

    def test_a_partner_may_start_late(self, guest):
        early, late = nodes = [Node(guest, 0), Node(guest, 1)]
        plans, before = plans_for(nodes), counter(guest, 0, "completer_retry_err")
        early.send(plans=plans[0])
        # The third resend of READY leaves nearly half a timeout after the start.
        wait_for(lambda: counter(guest, 0, "completer_retry_err") >= before + 3, "three resends")
        late.send(plans=plans[1])
        assert_passed([node.reports()[RAIL] for node in nodes])

    def test_packets_have_the_class_the_flow_and_the_smaller_mtu(self, guest):
        guest.set_switch_mtu(0, 4200)
        guest.set_device_mtu(0, 4200)
        packets = guest.capture(0)
        assert_passed(ring_of(guest, 0, 1, traffic_class=106))
        # A packet in the middle of a write has IP, UDP and transport headers, and a checksum.
        wait_for(lambda: any(packet["length"] == 20 + 8 + 12 + 1024 + 4 for packet in packets()), packets)
        folded_label = 0xC000 | (FLOW_LABEL & 0x3FFF) ^ (FLOW_LABEL >> 14)
        assert {(each["traffic_class"], each["source_port"]) for each in packets()} == {(106, folded_label)}

    @pytest.mark.soak  # test_gids.py has this on a tree
    def test_a_gid_that_moved_is_found(self, guest):
        guest.move_gid(1)
        assert_passed(ring_of(guest, 0, 1))

    @pytest.mark.soak
    def test_ports_with_addresses_only_in_pods_pass_on_their_link_local_gids(self, guest):
        for device in (0, 1):
            guest.remove_address(device)
        guest.add_pod(0, "10.77.0.100", netdev="eth2")  # a name that the host has too
        ports = sensed(guest)
        nodes = []
        for device in (0, 1):
            port = ports[f"rxe{device}"]
            assert (port["roce_v2_gid"], port["link_local_gid"]) == (False, True)
            assert port["netdev"] == port["by_netlink"] == f"eth{device}"
            (gid,) = port["gids"]
            nodes.append(Node(guest, device, gid=gid))
        before = guest.bytes_switched_to(1)
        assert_passed(run_ring(nodes))
        assert guest.bytes_switched_to(1) - before > PAYLOAD_BYTES

    def test_a_bond_passes_on_its_other_cable(self, guest):
        device = guest.add_bonded_device()
        guest.pull_cable(f"{device}a")
        active_slave = f"cat /sys/class/net/bond{device}/bonding/active_slave"
        wait_for(lambda: guest.run(active_slave).strip() == f"eth{device}b", "the bond to fail over")
        assert_passed(ring_of(guest, 0, device))

    def test_two_percent_loss_passes(self, guest):
        guest.lose_packets(1, percent=2)
        before = counter(guest, 0, "completer_retry_err")
        assert_passed(ring_of(guest, 0, 1, payload=MIB))
        assert counter(guest, 0, "completer_retry_err") > before

    def test_a_slow_link_gets_one_try(self, guest):
        guest.shape(1, megabits_per_second=4)  # a try takes more than a quarter of the timeout
        before = guest.bytes_switched_to(1)
        assert_passed(ring_of(guest, 0, 1, payload=MIB))
        assert guest.bytes_switched_to(1) - before < 2 * MIB


@pytest.mark.lab
class TestBrokenLinks:
    def test_a_blackhole_fails_only_the_hops_that_touch_it(self, guest):
        nodes = [Node(guest, device) for device in range(3)]
        plans = plans_for(nodes)
        guest.pin_neighbours(0, 1, 2)
        guest.blackhole(1)
        reports = run_ring(nodes, plans)
        assert guest.is_active(1)
        assert [report["sent"]["error"] for report in reports] == [STATUS_12, STATUS_12, ""]
        assert [report["received"]["error"] for report in reports] == ["", STATUS_12, STATUS_12]
        assert [report["sent"]["phase"] for report in reports] == ["connect", "connect", "hop"]
        assert not any(report["local_error"] for report in reports)

    def test_a_pulled_cable_fails_in_the_search_for_the_neighbour(self, guest):
        guest.pull_cable(1)
        guest.run("ip neighbour flush all")
        for report in ring_of(guest, 0, 1):
            assert report["sent"]["error"].startswith("ibv_modify_qp found no way to the partner")
            assert not report["local_error"]

    def test_a_small_mtu_on_the_path_passes_the_ping_and_fails_the_hop(self, guest):
        guest.set_switch_mtu(1, 600)
        for report in ring_of(guest, 0, 1, timeout=SHORT_TIMEOUT):
            assert (report["sent"]["phase"], report["sent"]["error"]) == ("hop", STATUS_12)
            assert report["sent"]["latency"] > 0

    def test_wrong_bytes_are_corruption(self, guest):
        nodes = [Node(guest, device, timeout=SHORT_TIMEOUT) for device in (0, 1)]
        plans = plans_for(nodes)
        plans[1][RAIL]["seed"] += 1
        assert [report["received"]["corrupt"] for report in run_ring(nodes, plans)] == [True, True]

    def test_a_worker_stops_while_it_waits_for_a_partner(self, guest):
        waiting, _absent = nodes = [Node(guest, device, timeout=600) for device in (0, 1)]
        waiting.send(plans=plans_for(nodes)[0])
        wait_for(lambda: "type RC state RTS" in guest.run("rdma resource show qp"), "a connected queue pair")
        assert waiting.process.stop(signal.SIGTERM) == 0


@pytest.mark.lab
class TestLocalProblems:
    def test_a_lane_without_a_gid_or_a_device_makes_no_offer(self, guest):
        guest.remove_address(1)
        opened = Node(guest, {"fine": 0, "no address": 1, "no device": 99}).opened()
        assert list(opened["offers"]) == ["fine"]
        assert opened["errors"]["no address"].startswith("no RoCE v2 GID")
        assert "does not find rxe99 (it finds rxe0, rxe1" in opened["errors"]["no device"]
        reasons = {rail: skip["reason"] for rail, skip in opened["skips"].items()}
        assert reasons == {"no address": "no_gid", "no device": "no_device"}

    def test_a_rail_on_which_the_host_has_no_gid_is_a_skip(self, guest):
        assert Node(guest, 0, gid=None).opened()["skips"][RAIL]["reason"] == "no_gid"

    def test_an_address_that_goes_after_the_offer_makes_the_ring_a_skip(self, guest):
        nodes = [Node(guest, device, timeout=SHORT_TIMEOUT) for device in (0, 1)]
        plans = plans_for(nodes)
        guest.remove_address(1)
        kept, lost = run_ring(nodes, plans)
        assert (kept["skip"], lost["skip"]["reason"]) == (None, "no_gid")

    @pytest.mark.soak  # test_gids.py has this on a tree
    def test_an_absent_pkey(self, guest):
        assert "P_Key 0x8012 is not in" in Node(guest, 0, pkey=0x8012).opened()["errors"][RAIL]

    def test_a_low_memlock_limit_is_quoted(self, guest):
        node = Node(guest, 0, wrapper="prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock")
        assert "RLIMIT_MEMLOCK is 65536 bytes" in node.opened()["errors"][RAIL]

    def test_a_device_that_may_not_be_opened(self, guest):
        guest.inject("chmod 0 /dev/infiniband/uverbs0", repair="chmod 666 /dev/infiniband/uverbs0")
        node = Node(guest, 0, wrapper="setpriv --bounding-set=-dac_override,-dac_read_search")
        assert "/dev/infiniband" in node.opened()["errors"][RAIL]

    def test_a_bad_offer_is_not_a_link_failure(self, guest):
        damage = {
            "has a bad receiving_qp": {"receiving_qp": 1 << 32},
            "has a bad mtu": {"mtu": "1024"},
            "ValueError": {"gid": "none"},
            "a payload of another size": {"buffer_bytes": 1},
            "the partner's is on InfiniBand": {"roce": False},
            "the partner's is on RoCE over IPv6": {"gid": "fd" + "00" * 14 + "01"},
        }
        node = Node(guest, dict.fromkeys(damage, 0))
        (plans,) = plans_for([node])
        for expected, plan in plans.items():
            plan["offers"].append({**plan["offers"][0], **damage[expected]})
        node.send(plans=plans)
        for expected, report in node.reports().items():
            assert expected in report["local_error"]


@pytest.fixture
def rdma(monkeypatch):
    monkeypatch.syspath_prepend(isolation.WORKERS)
    return importlib.import_module("rdma")


def test_resends_outlast_a_late_start_and_end_before_the_deadline(rdma):
    for timeout in (tenths / 10 for tenths in range(1, 1200)):
        receiver = rdma.Resends(timeout * rdma.RECEIVER_SHARE)
        sender = rdma.Resends(timeout * rdma.SENDER_SHARE)
        pause = rdma.pause_before_ready(timeout, receiver)
        assert pause + receiver.retries * receiver.interval > timeout * 0.55
        for start, resends in ((pause, receiver), (timeout * rdma.LATEST_START, sender)):
            assert resends.retries in (5, 6)
            assert start + (resends.retries + 1) * resends.interval * 9 / 8 < timeout


@pytest.mark.parametrize(
    ("difference", "is_global"),
    [({}, 0), ({"needs_global_header": True}, 1), ({"gid": "fec0" + "00" * 13 + "02"}, 1)],
)
def test_infiniband_adds_the_global_header_only_where_it_is_needed(rdma, difference, is_global):
    own = {"roce": False, "lid": 1, "gid": "fe80" + "00" * 13 + "01", "needs_global_header": False}
    partner = {**own, "lid": 2, "gid": "fe80" + "00" * 13 + "02", **difference}
    address = rdma.address_of(partner, own, {**DEFAULTS, "service_level": 3}, 0, FLOW_LABEL)
    assert (address.dlid, address.sl, address.port_num, address.is_global) == (2, 3, 1, is_global)


@pytest.mark.soak
def test_a_load_fills_the_link_one_way_and_then_the_other_and_reports_what_the_card_counted(guest):
    load = {
        "script": "rdma_load",
        "seconds": 3,
        "traffic_counters": {},
        "cpu_list": "/sys/devices/system/cpu/online",
    }
    before = [counter(guest, device, "rcvd_pkts") for device in (0, 1)]
    for partner, report in zip((1, 0), ring_of(guest, 0, 1, timeout=20, **load), strict=True):
        assert (report["local_error"], report["sent"]["error"], report["received"]["error"]) == ("", "", "")
        arrived = (counter(guest, partner, "rcvd_pkts") - before[partner]) * 4096  # at the most
        assert 6 * PAYLOAD_BYTES <= report["own_bytes"] <= arrived
        assert 0 < report["sent"]["train"]["rate"] * 3 < 2 * report["own_bytes"]
