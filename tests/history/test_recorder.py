"""What snapshots put in the history, on a clock that the test moves."""

import pytest
from msgspec.structs import replace

from ringwatch.api.messages import HistoryReply, HistoryRequest
from ringwatch.collectors.kmsg import EventCounters
from ringwatch.fabric.service import finding_of
from ringwatch.history import store
from ringwatch.history.parts import part_faults
from ringwatch.history.recorder import Recorder
from ringwatch.history.store import History
from ringwatch.model.catalogue import gpu, kernel, ring
from ringwatch.model.fabric import FabricFault, FabricScope, LeafStatus, UplinkState
from ringwatch.model.findings import Component, Severity
from ringwatch.model.health import DeviceIdentity, Fitness
from ringwatch.model.history import EventKind
from ringwatch.model.snapshot import CollectorStatus, Platform, RailStatus
from ringwatch.model.state import Hold
from ringwatch.server.handlers import HistoryHandler
from ringwatch.views.history import repeat_offenders
from tests.labs.kmsg import xid
from tests.labs.snapshots import NOW, snapshot

DAY, SETTLING = 86400, 75
SLOT = "0000:18:00.0"
XID = kernel.XID_FATAL.found("an Xid", "GPU-A")
LINK = ring.LINK_DOWN.found("no ring passes", "mlx5_0")
CARD = DeviceIdentity(device="mlx5_0", component=Component.RDMA, pci_address="0000:0c:00.0", serial="MT1")


def a_gpu(name, slot=SLOT):
    return DeviceIdentity(device=f"GPU-{name}", component=Component.GPU, pci_address=slot, serial=f"S{name}")


class Node:
    def __init__(self, folder):
        self.folder, self.now, self.uptime, self.boots = folder, NOW, 100, 0
        self.parts, self.log, self.history = (a_gpu("A"), CARD), [], None

    async def start(self):
        if self.history:
            assert await self.history.save(store.DISK_TIMEOUT) == ""
        self.history = History(self.folder, "gpu01", f"boot {self.boots}", wall=lambda: self.now)
        await self.history.load()
        self.counters = EventCounters()
        self.counters.add("".join(self.log).encode(), 0)
        self.recorder = Recorder(
            self.history, self.counters.excerpts, SETTLING, lambda: self.now, lambda: self.uptime
        )
        return self

    async def reboot(self):
        self.boots, self.now, self.uptime, self.log = self.boots + 1, self.now + 600, 100, []
        await self.start()

    def print(self, *lines):
        for line in lines:
            self.log.append(f"4,{len(self.log)},0,-;{line}\n")
            self.counters.add(self.log[-1].encode(), 0)

    def sees(self, *findings, after=15, **changes):
        self.now, self.uptime = self.now + after, self.uptime + after
        seen = snapshot(findings=self.recorder.dated(findings), time=self.now, parts=self.parts, **changes)
        reading = self.counters.reading()
        # The collector stamps lines by the real clock.
        reading = replace(reading, xids=tuple(replace(each, last_seen=self.now) for each in reading.xids))
        self.snapshot = self.recorder.observe(replace(seen, readings=replace(seen.readings, kmsg=reading)))
        return self.snapshot.findings

    def kinds(self):
        return [each.kind for each in self.history.events() if each.kind != EventKind.BOOT]


@pytest.fixture
async def node(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "DISK_TIMEOUT", 120)
    return await Node(tmp_path).start()


async def test_a_restart_writes_no_end_and_no_start_even_if_the_finding_is_slow_to_return(node):
    findings = XID, ring.TOKEN_MISMATCH.found("peers refuse")
    before = node.sees(*findings)
    await node.start()
    node.sees(after=1)
    node.sees(XID, after=600)
    assert (node.sees(*findings), node.kinds()) == (before, ["finding", "finding"])


async def test_a_finding_that_went_during_a_restart_ends_once_its_collector_has_read(node):
    node.sees(XID)
    await node.start()
    node.sees()
    missed = node.now
    node.sees(after=2 * SETTLING, collectors=(CollectorStatus(name="gpu", success=False),))
    assert node.kinds() == ["finding"]
    node.sees()
    assert [each.time for each in node.history.events(EventKind.FINDING_ENDED)] == [missed]


async def test_a_reboot_ends_a_gpus_fault_and_not_a_links(node):
    before = node.sees(XID, LINK)
    await node.reboot()
    assert [each.since for each in node.sees(XID, LINK)] == [node.now, before[1].since]
    assert [each.cause for each in node.history.events(EventKind.FINDING_ENDED)] == ["xid_fatal"]


async def test_a_finding_that_gets_worse_keeps_its_since(node):
    (mild,) = node.sees(replace(XID, severity=Severity.WARNING))
    assert [each.since for each in node.sees(XID)] == [mild.since]
    assert [each.is_open for each in node.history.events(EventKind.FINDING)] == [False, True]


async def test_flaps_and_storms_are_merged_and_ask_for_no_write(node):
    def flap():
        node.print(*[xid(SLOT, 13)] * 5)
        node.sees(LINK)
        node.sees()

    for _ in range(4):
        flap()
    await node.history.save(store.DISK_TIMEOUT)
    for _ in range(296):
        flap()
    assert not node.history._is_due.is_set()
    await node.start()
    flap()
    assert [each.count for each in node.history.events(EventKind.XID)] == [301 * 5]
    assert [each.count for each in node.history.events(EventKind.FINDING)] == [1, 1, 299]
    assert node.kinds().count("finding_ended") == 3


async def test_an_xids_lines_outlast_the_flood_after_it_and_are_recorded_once(node):
    node.print("before", xid(SLOT, 79), *(f"flood {number}" for number in range(1000)))
    node.sees()
    await node.start()
    node.sees()
    (event,) = node.history.events(EventKind.XID)
    assert (event.cause, event.serial, event.count) == ("xid_79", "SA", 1)
    assert [line.split()[-1] for line in event.kernel_lines] == ["before", "error", *map(str, range(10))]


@pytest.mark.parametrize(
    ("first", "second", "name", "advice"),
    [
        (79, 79, "A", "have the GPU SA replaced"),
        (119, 119, "A", "A driver can cause this too"),
        (79, 48, "A", ""),
        (54, 54, "A", ""),  # a power cable
        (155, 155, "A", ""),  # software has taken a link down
        (156, 156, "A", ""),  # a routine retirement
        (151, 151, "A", "A driver can cause this too"),
        (79, 79, "B", ""),
    ],
)
async def test_advice_escalates_for_the_same_xid_on_the_same_part(node, first, second, name, advice):
    for _ in range(2):  # Twice in one boot is no reason.
        node.print(xid(SLOT, first))
        assert node.sees(XID)[0].fix == XID.fix
        node.sees()
    await node.reboot()
    node.parts = (a_gpu(name),)
    node.print(xid(SLOT, second))
    (finding,) = node.sees(replace(XID, device=f"GPU-{name}"))
    assert advice in finding.fix
    assert (finding.fix == XID.fix) == (not advice)


@pytest.mark.parametrize(
    ("cause", "names", "days", "escalates"),
    [
        (gpu.NVLINK_DOWN, "A", 1, True),
        (gpu.NVLINK_DOWN, "A", 100, False),
        (gpu.NVLINK_DOWN, "ABC", 1, False),
        (gpu.GPU_SLOWDOWN, "A", 1, False),
    ],
)
async def test_advice_escalates_only_where_the_part_is_the_cause(node, cause, names, days, escalates):
    node.parts = tuple(a_gpu(name, f"slot {name}") for name in names)
    findings = [cause.found("", part.device) for part in node.parts]
    node.sees(*findings)
    await node.reboot()
    assert {each.fix != cause.fix for each in node.sees(*findings, after=days * DAY)} == {escalates}


async def test_changed_parts_and_versions_and_holds(node):
    node.parts = a_gpu("A"), a_gpu("B", "slot 2"), a_gpu("C", "slot 3")
    node.sees(platform=Platform(kernel="6.1"), holds={"driver": Hold(until=NOW + DAY)})
    await node.reboot()
    node.parts = ()
    node.sees()
    node.parts = a_gpu("B"), a_gpu("A", "slot 2"), a_gpu("D", "slot 3")
    node.sees(platform=Platform(kernel="6.8"))
    await node.start()
    node.sees(platform=Platform(kernel="6.8"))
    assert node.kinds()[:2] == ["hold", "hold_ended"]
    assert [each.text for each in node.history.events(EventKind.PART, EventKind.VERSION)] == [
        f"the GPU SB has moved from slot 2 to {SLOT}",
        f"the GPU SA has moved from {SLOT} to slot 2",
        "the GPU SD has replaced SC at slot 3",
        "the kernel has changed from 6.1 to 6.8",
    ]


async def test_a_clock_that_steps_drops_no_event_and_keeps_a_silences_length(node):
    node.sees(XID)
    node.recorder.silencer.place(DAY, "a new GPU")
    for step in (3650 * DAY, -7300 * DAY):
        node.now += step
        node.sees(XID, after=0)
        assert node.snapshot.silence.until == node.now + DAY
    node.sees()
    start, end = node.history.events(EventKind.FINDING, EventKind.FINDING_ENDED)
    assert end.time >= start.time
    await node.reboot()
    node.sees(after=DAY)
    assert node.snapshot.silence is None
    assert node.kinds() == ["finding", "silence", "clock", "clock", "finding_ended", "silence_ended"]


async def test_a_query_finds_the_links_and_switches_that_failed_between_two_times(node):
    fault = FabricFault(scope=FabricScope.UPLINK, kind=UplinkState.DOWN, link="10.0.0.1", evidence="")
    leaf = LeafStatus(rail="rail1", switch="leaf2", faults=(fault,))
    rails = (RailStatus(name="rail0", matched_by="", device="mlx5_0", port=1, domain="leaf1"),)
    node.sees(XID)
    node.sees(LINK, finding_of(fault, leaf), rails=rails, leaves=(leaf,))
    node.sees(LINK, after=1000)
    node.sees(LINK, XID)
    handler = HistoryHandler(node.history, node.recorder.silencer, lambda: node.snapshot, None)
    between = HistoryRequest(since=NOW + 500, until=NOW + 600)
    assert {(each.cause, each.rail, each.switch) for each in (await handler.read(between)).events} == {
        ("link_down", "rail0", "leaf1"),
        ("uplink_fault", "rail1", "leaf2"),
    }
    reply = await handler.read(replace(between, limit=0))
    assert (reply.events, reply.left_out, [each.serial for each in reply.parts]) == ([], 2, ["MT1"])


async def test_offenders_are_counted_by_fault_and_across_nodes_and_not_for_a_leafs_fault(node, tmp_path):
    other = await Node(tmp_path / "other").start()
    for each in (node, other):
        each.sees(XID, LINK)
        each.sees(XID, gpu.GPU_LOST.found("", "GPU-A"), LINK, fitness=Fitness(shared=(LINK,)))
        each.sees(after=DAY)
        other.now += DAY
    replies = [
        HistoryReply(node=name, events=[], parts=part_faults(each.history.events()), installed=installed)
        for name, each, installed in [("gpu09", node, []), ("gpu02", other, ["SA"])]
    ]
    assert repeat_offenders(replies[:1]) == []
    (offender,) = repeat_offenders(replies)
    assert (offender.serial, offender.faults) == ("SA", 2)
    assert (offender.nodes, offender.installed_in) == (["gpu09", "gpu02"], ["gpu02"])
