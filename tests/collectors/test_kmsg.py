"""The kernel log collector, on plain files of records."""

import asyncio
import os
import time
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import pytest

from ringwatch.collectors.base import CollectorError
from ringwatch.collectors.kmsg import MAX_COUNTS, READ_SECONDS, KmsgCollector
from ringwatch.model.kernel import Gravity, KernelReading
from tests.labs import support
from tests.labs.kmsg import USER_PRIORITY, KernelLog, aer, mlx5, sxid, xid

GPU = "0000:9b:00.0"
CARD = "0000:5c:00.1"
FELL_OFF = "NVRM: Xid (PCI:0000:9b:00): 79, GPU has fallen off the bus."
SLACK = 3
FLOOD = 100_000


@pytest.fixture
def log(tmp_path):
    return KernelLog(tmp_path / "kmsg")


@pytest.fixture
async def collector(log):
    collector = KmsgCollector(log.path)
    yield collector
    await collector.close()


async def counts(collector):
    return {(each.pci_address, each.code): each.count for each in (await collector.read()).xids}


@pytest.mark.parametrize(
    ("text", "address", "code"),
    [
        (FELL_OFF, GPU, 79),
        ("NVRM: Xid (PCI:0000:9b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen", GPU, 79),
        ("NVRM: Xid (PCI:0000:05:00 GPU-I:01 GPU-CI:00): 94, Contained", "0000:05:00.0", 94),
        ("NVRM: Xid (0000:9B:00): 13, Graphics Exception", GPU, 13),
        ("NVRM: Xid (PCI:0009:01:00): 45, pid=1, name=x, caused by previous Xid 48", "0009:01:00.0", 45),
        ("NVRM: Xid (PCI:0000:9b:00): 31, pid=1, name=\udcff, MMU Fault", GPU, 31),
        (f"NVRM: Xid (PCI:0000:9b:00): 13, pid=1, name=;{FELL_OFF}", GPU, 13),
    ],
)
async def test_counts_each_shape_of_xid(log, collector, text, address, code):
    log.print(text)
    assert await counts(collector) == {(address, code): 1}


@pytest.mark.parametrize(
    "line",
    [
        f"12,1,0,-;{FELL_OFF}",  # written by a process: facility 1
        f"6,1,0,-;audit: comm=4,2,0,-;{FELL_OFF}",
        f"6,1,0,-;two lines\\x0a4,2,0,-;{FELL_OFF}",
        f" KEY=4,2,0,-;{FELL_OFF}",
        FELL_OFF,
        f"4,1,0,-;{sxid(20034, 'Data {0x50610002, 0x10100030}')}",
        f"4,1,0,-;{sxid(20034, 'Severity 1 Engine instance 30 Sub-engine instance 00')}",
        f"4,1,0,-;{mlx5(CARD, 'ACCESS_REG(0x805) op_mod(0x1) failed, status bad operation(0x2)')}",
        f"4,1,0,-;pcieport {CARD}: AER: Corrected error received: {GPU}",  # its details follow
        f"4,1,0,-;NVRM: Xid (PCI:0000:9b:00): {'9' * 5000}, too long for a code",
    ],
    ids=range(10),
)
async def test_ignores_what_only_looks_like_an_event(log, collector, line):
    log.append(line + "\n")
    assert await collector.read() == KernelReading()


EVENTS = [
    (f"NVRM: GPU {CARD}: GPU has fallen off the bus.", "nvidia fallen_off_bus fatal"),
    (
        f"NVRM: The NVIDIA GPU {CARD}\\x0aNVRM: (PCI ID: 10de:2330) installed in this system has\\x0a"
        "NVRM: fallen off the bus and is not responding to commands.",
        "nvidia fallen_off_bus fatal",
    ),
    (f"NVRM: GPU {CARD}: RmInitAdapter failed! (0x23:0x65:1426)", "nvidia init_failed warning"),
    (
        f"NVRM: Rate limiting GSP RPC error prints for GPU at PCI:{CARD} (printing 1 of every 30).  "
        "The GPU likely needs to be reset.",
        "nvidia gsp_unresponsive fatal",
    ),
    (f"NVRM: GPU {CARD}: GPU does not have the necessary power cables connected.", "nvidia no_power fatal"),
    (
        "NVRM: This PCI I/O region assigned to your NVIDIA device is invalid:\\x0a"
        f"NVRM: BAR0 is 0M @ 0x0 (PCI:{CARD})",
        "nvidia bar_invalid warning",
    ),
    (sxid(20034, "Fatal, Link 30 LTSSM Fault Up", CARD), "nvswitch 20034 fatal"),
    (sxid(12028, "Non-fatal, Link 32 egress non-posted PRIV error", CARD), "nvswitch 12028 warning"),
    (sxid(22013, "Non-fatal, Link 12 Minion Link DLREQ interrupt", CARD), "nvswitch 22013 harmless"),
    (sxid(11012, "Correctable, Link 3 single bit ECC error", CARD), "nvswitch 11012 harmless"),
    (sxid(10004, "NVSWITCH Temperature 102C", CARD), "nvswitch 10004 warning"),
    (mlx5(CARD, "device's health compromised - reached miss count"), "mlx5 firmware_fault fatal"),
    (f"mlx5_core {CARD}: Fatal error 1 detected", "mlx5 firmware_fault fatal"),
    (mlx5(CARD, "CREATE_DCT(0x710) timeout. Will cause a leak of a command"), "mlx5 command_timeout fatal"),
    (mlx5(CARD, "Port module event[error]: module 0, Cable error, Bus stuck"), "mlx5 module_error warning"),
    (mlx5(CARD, "High temperature on sensors with bit set 0x1 0x0"), "mlx5 high_temperature warning"),
    (f"mlx5_core {CARD} ens1f1np1: TX timeout detected", "mlx5 tx_timeout warning"),
    (mlx5(CARD, "Port module event: module 1, Cable unplugged"), "mlx5 cable_unplugged harmless"),
    (mlx5(CARD, "Detected insufficient power on the PCIe slot (27W)."), "mlx5 slot_power harmless"),
    (mlx5(CARD, "health recovery flow aborted, PCI reads still not working"), "mlx5 firmware_fault fatal"),
    (mlx5(CARD, "Firmware over 120000 MS in pre-initializing state, aborting"), "mlx5 firmware_fault fatal"),
    (mlx5(CARD, "PCI slot is unavailable"), "mlx5 firmware_fault fatal"),
    (mlx5(CARD, "QUERY_Q_COUNTER(0x773) canceled on out of queue timeout."), "mlx5 command_delayed warning"),
    (
        mlx5(CARD, "ACCESS_REG(0x805) timeout while waiting for command semaphore."),
        "mlx5 command_delayed warning",
    ),
    (f"nvidia {CARD}: AER: aer_status: 0x00000001, aer_mask: 0x00000000", "aer corrected harmless"),
    (f"pcieport {CARD}: DPC: containment event, status:0x1f01 source:0x0000", "aer contained fatal"),
    (f"pcieport {CARD}: AER: subordinate device reset failed", "aer reset_failed fatal"),
    (f"pcieport {CARD}: AER: device recovery failed", "aer recovery_failed warning"),
    (f"nvidia {CARD}: not ready 65535ms after FLR; giving up", "aer not_ready warning"),
    (aer(CARD, "Corrected"), "aer corrected harmless"),
    (f"mlx5_core {CARD}: AER: PCIe Bus Error: severity=Correctable, type=x", "aer corrected harmless"),
    (aer(CARD, "Uncorrected (Non-Fatal)"), "aer nonfatal warning"),
    (aer(CARD, "Uncorrectable (Fatal)"), "aer fatal fatal"),
    (f"nvidia {CARD}: AER: aer_uncor_severity: 0x00462030", "aer uncorrected warning"),
]


@pytest.mark.parametrize(("text", "expected"), EVENTS, ids=[expected for _, expected in EVENTS])
async def test_counts_each_other_event(log, collector, text, expected):
    log.print(text, text)
    reading = await collector.read()
    [event] = reading.events
    assert f"{event.source} {event.event} {event.gravity}" == expected
    assert (event.pci_address, event.count, event.sequence, event.text) == (CARD, 2, 1, text)
    assert reading.xids == ()


async def test_a_process_can_fake_neither_an_event_nor_a_repair(log, collector):
    texts = [FELL_OFF, *(text for text, _ in EVENTS), mlx5(CARD, "health recovery succeeded")]
    log.print(*texts, "NVRM: loading NVIDIA UNIX x86_64 Kernel Module", priority=USER_PRIORITY)
    log.print(*(f"audit: comm={text}" for text in texts))
    assert await collector.read() == KernelReading()


@pytest.mark.parametrize(
    ("code", "text", "gravity"),
    [
        (149, "NETIR_LINK_EVT  Fatal   XC0 i0 Link 08 (0x004505c6)", Gravity.FATAL),
        (145, "RLW_RXPIPE Nonfatal XC0 i0 Link 02 (0x00000004)", Gravity.HARMLESS),
        (145, "pid=1, name= Fatal XC0 i0, RLW_RXPIPE Nonfatal XC0 i0 Link 02", Gravity.HARMLESS),
        (13, "pid=1, name= Fatal XC0 i0, Graphics Exception", Gravity.HARMLESS),
        (154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)", Gravity.FATAL),
        (154, "GPU recovery action changed from 0x3 (Drain P2P) to 0x0 (None)", Gravity.HARMLESS),
        (154, "GPU recovery action changed from 0x0 (None) to 0x3 (Drain P2P)", Gravity.WARNING),
        (154, "GPU recovery action changed from 0x0 (None) to 0x5 (Recover IMEX Domain)", Gravity.WARNING),
        (154, "GPU recovery action changed from 0x3 (Drain P2P) to 0x4 (Drain and Reset)", Gravity.FATAL),
        (149, "NETIR_LINK_EVT Fatal XC0 i0 Link 00 (0x026001c6 0x00000000)", Gravity.WARNING),
        (149, "NETIR_LINK_DOWN Fatal XC0 i0 Link 00 (0x02800011 0x00000000)", Gravity.WARNING),
        (149, "NETIR_LINK_EVT Fatal XC0 i0 Link 00 (0x025001c6 0x00000000)", Gravity.FATAL),
        (149, "NETIR Fatal XC0 i0 Link -1 (0x026fe406 0x00000000)", Gravity.FATAL),
        (74, "NVLink: fatal error detected on link 3(0x1, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)", Gravity.WARNING),
        (
            74,
            "NVLink: fatal error detected on link 3(0x100002, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)",
            Gravity.WARNING,
        ),
        (74, "NVLink: fatal error detected on link 3(0x101, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)", Gravity.FATAL),
        (74, "NVLink: fatal error detected on link 3(0x1, 0x0, 0x10000, 0x0, 0x0, 0x0, 0x0)", Gravity.FATAL),
        (74, "NVLink: fatal error detected on link 3", Gravity.FATAL),
        (45, "pid=1, name=x, Ch 00000001 caused by previous Xid 79", Gravity.FATAL),
        (45, "pid=1, name=x, Ch 00000001 caused by previous Xid 13", Gravity.HARMLESS),
        *((code, "new and fatal", Gravity.FATAL) for code in (151, 167, 169, 173)),
        (999, "from a later driver", Gravity.WARNING),
    ],
)
async def test_an_xid_is_as_grave_as_the_driver_says(log, collector, code, text, gravity):
    log.print(xid(GPU, code, text))
    assert [each.gravity for each in (await collector.read()).xids] == [gravity]


async def test_a_quoted_line_is_short_and_printable(log, collector):
    log.print(xid(GPU, 79, "name=\x1b[2J\udcff" + "x" * 1000))
    [event] = (await collector.read()).xids
    assert event.text == xid(GPU, 79, "name=?[2J?").ljust(200, "x")


async def test_accepts_header_fields_and_key_lines_that_it_does_not_know(log, collector):
    log.append(f"4,1,0,-,caller=T42;{FELL_OFF}\n SUBSYSTEM=pci\n DEVICE=+pci:{GPU}\n")
    assert await counts(collector) == {(GPU, 79): 1}


async def test_counts_the_xids_in_real_logs(log, collector):
    captures = support.third_party_data("gpu")
    log.append((captures / "kmsg-no-errors.log").read_text())
    assert await counts(collector) == {}
    log.print(
        *(line.partition("] ")[2] for line in (captures / "dmesg-xid-119.log").read_text().splitlines())
    )
    assert await counts(collector) == {(GPU, 119): 5}


async def test_takes_the_uuid_that_the_driver_announces(log, collector):
    uuid = "GPU-5ca1ab1e-0000-4000-8000-000000000003"
    log.print(f"NVRM: GPU at PCI:0000:9b:00: {uuid}", FELL_OFF)
    assert [each.uuid for each in (await collector.read()).xids] == [uuid]


async def test_an_old_record_is_dated_from_boot(log, collector):
    log.print(FELL_OFF, uptime=time.monotonic() / 2)
    expected = time.time() - time.monotonic() / 2
    assert (await collector.read()).xids[0].last_seen == pytest.approx(expected, abs=SLACK)


@pytest.mark.parametrize("drifted_uptime", [0, 10**9])
async def test_a_new_record_is_dated_between_two_reads(log, collector, drifted_uptime):
    before = time.time()
    await collector.read()
    log.print(FELL_OFF, uptime=drifted_uptime)
    assert before <= (await collector.read()).xids[0].last_seen <= time.time()


async def test_half_a_line_waits_for_its_end(log, collector):
    start, digit, rest = log.record(FELL_OFF).partition("): 7")
    log.append(start + digit)
    assert await counts(collector) == {}
    log.append(rest)
    assert await counts(collector) == {(GPU, 79): 1}


async def test_no_record_counts_twice_across_reads_or_a_close(log, collector):
    for expected, close_first in enumerate([False, False, True, True], start=1):
        if close_first:
            await collector.close()
        log.print(FELL_OFF)
        assert await counts(collector) == {(GPU, 79): expected}


@pytest.mark.parametrize(
    "rotate", [Path.unlink, lambda path: path.write_text("")], ids=["replace", "truncate"]
)
async def test_follows_a_rotated_file(log, collector, rotate):
    log.print(FELL_OFF, FELL_OFF)
    await collector.read()
    rotate(log.path)
    log.print(FELL_OFF)
    assert await counts(collector) == {(GPU, 79): 3}


async def test_reads_on_after_the_kernel_overwrote_records(log, collector, monkeypatch):
    first, *lost, last = (log.record(FELL_OFF).encode() for _ in range(9))
    read_device = Mock(side_effect=[first, BrokenPipeError, BrokenPipeError, last, BlockingIOError])
    with monkeypatch.context() as patch:
        patch.setattr(os, "read", read_device)
        reading = await collector.read()
    assert (reading.xids[0].count, reading.missed_records) == (2, len(lost))


async def test_a_device_is_drained_between_reads(log, tmp_path):
    """A pipe holds little, as the kernel's ring does: this write ends only if the collector keeps reading."""
    os.mkfifo(device := tmp_path / "device")
    collector = KmsgCollector(device)
    try:
        await collector.read()
        records = [log.record(FELL_OFF), *(log.record("NVRM: assertion failed") for _ in range(5000))]
        await asyncio.to_thread(device.write_text, "".join(records))
        assert await counts(collector) == {(GPU, 79): 1}
    finally:
        await collector.close()


async def test_an_unreadable_log_names_the_privilege_and_is_tried_again(log, collector):
    log.path.unlink()
    with pytest.raises(CollectorError, match=f"{log.path}.*CAP_SYSLOG"):
        await collector.read()
    log.print(FELL_OFF)
    assert await counts(collector) == {(GPU, 79): 1}


@pytest.mark.lab
async def test_a_flood_is_counted_in_short_turns(log, collector):
    log.print(*[FELL_OFF] * FLOOD)
    turns = []
    total = 0
    while total < FLOOD:
        read = asyncio.create_task(counts(collector))
        while not read.done():
            started = time.thread_time()  # CPU time, which a busy machine does not stretch
            await asyncio.sleep(0)
            turns.append(time.thread_time() - started)
        assert read.result()[GPU, 79] > total
        total = read.result()[GPU, 79]
    assert total == FLOOD
    assert max(turns) < sum(turns) / 4


async def test_close_ends_a_read_in_flight(log, collector):
    log.print(*[FELL_OFF] * FLOOD)
    with pytest.raises(CollectorError, match="closed"):
        await asyncio.gather(collector.read(), collector.close())


async def test_distinct_events_are_capped_without_crowding_out_a_fatal_one(log, collector):
    log.print(*(xid(GPU, 1000 + code) for code in range(MAX_COUNTS + 10)), xid(GPU, 1000), FELL_OFF)
    reading = await collector.read()
    assert (len(reading.xids), reading.missed_records) == (MAX_COUNTS + 1, 10)
    assert (await counts(collector)).items() >= {((GPU, 1000), 2), ((GPU, 79), 1)}


@pytest.mark.lab
async def test_an_endless_line_takes_bounded_time_and_memory():
    collector = KmsgCollector(Path("/dev/zero"))
    tracemalloc.start()
    try:
        assert await asyncio.wait_for(collector.read(), SLACK * READ_SECONDS) == KernelReading()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        await collector.close()
    assert peak_bytes < 1 << 20
