import asyncio
import contextlib
import os
import shutil
import subprocess
import threading
import time

import pytest

from ringwatch.collectors.base import MAX_BLOCKED, CollectorError
from ringwatch.collectors.rdma import RdmaCollector
from ringwatch.collectors.rdma_device import SHORT_WALKS, UNREAD_COUNTERS
from ringwatch.collectors.sysfs import FAILURES_BEFORE_BACKOFF, READINGS_PER_RETRY
from ringwatch.config.nccl import JobTraffic
from ringwatch.model.network import RdmaPort, RdmaReading
from tests.labs import support, sysfs
from tests.labs.sysfs import H100_INFINIBAND, ROCE_V1, SysfsTree, blocked

COUNTERS, HW_COUNTERS = (set(names) - UNREAD_COUNTERS for names in (sysfs.COUNTERS, sysfs.HW_COUNTERS))
PATIENT = 30
BRIEF = 2  # for tests that wait it out, yet need the healthy devices read on a busy machine


@pytest.fixture
def tree(tmp_path):
    """Two InfiniBand cards."""
    tree = SysfsTree(tmp_path)
    tree.add_rdma_device("mlx5_0", pci_address="0000:15:01.0/0000:18:00.0", netdev="ib0")
    tree.add_rdma_device("mlx5_1", pci_address="0000:29:00.0")
    return tree


@pytest.fixture
def collector(tree):
    return RdmaCollector(tree.root, PATIENT)


@pytest.fixture
def block():
    with contextlib.ExitStack() as cleanup:
        yield lambda path: cleanup.enter_context(blocked(path))


async def read_port(collector, device, number=1):
    (port,) = (
        port for port in (await collector.read()).ports if (port.device, port.port) == (device, number)
    )
    return port


def devices(reading):
    return [port.device for port in reading.ports]


def add_roce(tree, **options):
    tree.add_rdma_device("roce", pci_address="0000:3a:00.0", link_layer="Ethernet", netdev="ens1", **options)


async def test_an_infiniband_port(tree, collector):
    tree.set_counter("mlx5_0", "port_xmit_data", 2**64 - 2)
    tree.set_counter("mlx5_0", "out_of_buffer", 3)
    assert await read_port(collector, "mlx5_0") == RdmaPort(
        device="mlx5_0",
        port=1,
        link_layer="InfiniBand",
        up=True,
        state="ACTIVE",
        physical_state="LinkUp",
        rate_bytes_per_second=50e9,
        netdev="ib0",
        pci_address="0000:18:00.0",
        pci_id="0x15b3:0x1021",
        pkey="0x7fff",
        model="MT_0000000838",
        serial="MT2330X1800",
        driver="mlx5_core",
        firmware="28.41.1000",
        subnet_prefix="fe80:0000:0000:0000",
        counters=dict.fromkeys(COUNTERS, 0) | {"port_xmit_data": 2**64 - 2},
        hw_counters=dict.fromkeys(HW_COUNTERS, 0) | {"out_of_buffer": 3},
    )


async def test_every_port_of_a_node_has_its_own_values(tmp_path):
    reading = await RdmaCollector(SysfsTree(tmp_path).h100_node().root, PATIENT).read()
    assert devices(reading) == [*H100_INFINIBAND, "mlx5_bond_0"]
    assert [port.counters["port_rcv_data"] // 1_000_000 for port in reading.ports] == list(range(1, 10))
    assert set(reading.read_errors.values()) == {0}


async def test_a_node_without_rdma_gives_an_empty_reading(tmp_path):
    assert await RdmaCollector(tmp_path, PATIENT).read() == RdmaReading()


async def test_a_class_that_cannot_be_listed_is_an_error(tmp_path):
    (tmp_path / "class").mkdir()
    (tmp_path / "class/infiniband").touch()
    with pytest.raises(CollectorError, match="class/infiniband: Not a directory"):
        await RdmaCollector(tmp_path, PATIENT).read()


@pytest.mark.parametrize(
    ("text", "state", "up"),
    [
        ("1: DOWN", "DOWN", False),
        ("2: INIT", "INIT", False),
        ("3: ARMED", "ARMED", False),
        ("5: ACTIVE_DEFER", "ACTIVE_DEFER", True),
        ("9: UNKNOWN", "", None),
        ("", "", None),
    ],
)
async def test_states(tree, collector, text, state, up):
    tree.set_port_file("mlx5_0", "state", text)
    port = await read_port(collector, "mlx5_0")
    assert (port.state, port.up) == (state, up)


@pytest.mark.parametrize(
    ("text", "rate"), [("2.5 Gb/sec (1X)", 312.5e6), ("800 Gb/sec (4X XDR)", 100e9), ("nan Gb/sec", None)]
)
async def test_rates(tree, collector, text, rate):
    tree.set_port_file("mlx5_0", "rate", text)
    assert (await read_port(collector, "mlx5_0")).rate_bytes_per_second == rate


@pytest.mark.parametrize("content", [b"N/A (no PMA)\n", b"", b"-1\n", b"\xff\xfe", b"9" * 400, None])
async def test_a_bad_file_costs_its_value_alone_and_is_counted(tree, collector, content):
    path = tree.port("mlx5_0") / "counters/symbol_error"
    path.unlink()
    if content is None:
        path.mkdir()  # It opens, and then fails to read, as a counter that the firmware refuses does.
    else:
        path.write_bytes(content)
    assert set((await read_port(collector, "mlx5_0")).counters) == COUNTERS - {"symbol_error"}
    assert (await collector.read()).read_errors == {"mlx5_0": 2, "mlx5_1": 0}


async def test_a_counter_that_keeps_failing_is_seldom_asked_but_comes_back(tree, collector):
    tree.set_counter("mlx5_0", "symbol_error", "N/A (no PMA)")
    for _ in range(READINGS_PER_RETRY):
        reading = await collector.read()
    assert reading.read_errors["mlx5_0"] == FAILURES_BEFORE_BACKOFF
    tree.set_counter("mlx5_0", "symbol_error", 4)
    assert (await read_port(collector, "mlx5_0")).counters["symbol_error"] == 4


async def test_absent_files_are_no_errors(tree, collector):
    shutil.rmtree(tree.port("mlx5_0") / "counters")
    (tree.device("mlx5_0") / "board_id").unlink()
    reading = await collector.read()
    assert (reading.ports[0].counters, reading.ports[0].model) == ({}, "0x15b3:0x1021")
    assert reading.read_errors["mlx5_0"] == 0


async def test_counters_that_a_pod_cannot_see_are_explained_once(tree, collector, caplog):
    for folder in ("counters", "hw_counters"):
        shutil.rmtree(tree.port("mlx5_1") / folder)
    for _ in range(2):
        assert (await read_port(collector, "mlx5_1")).up
    (message,) = caplog.messages
    assert "for mlx5_1." in message
    assert "mount the host's /sys" in message


async def test_a_card_with_two_ports(tree, collector):
    folder = tree.add_rdma_device("mlx4_0", pci_address="0000:3a:00.0", ports=2)
    for name, port in [("ib7.8001", 1), ("ib7", 1), ("ib6", 2)]:
        tree.add_netdev(name, (folder / "device").resolve(), port=port)
    (folder / "hw_counters").mkdir()
    (folder / "hw_counters/cmds_err").write_text("5\n")
    tree.set_port_state("mlx4_0", False, port=2)
    ports = [await read_port(collector, "mlx4_0", number) for number in (1, 2)]
    assert [(port.netdev, port.up, port.hw_counters.get("cmds_err")) for port in ports] == [
        ("ib7", True, 5),
        ("ib6", False, None),
    ]


async def test_a_software_device_has_no_card(tree, collector):
    tree.add_rdma_device("rxe0", pci_address=None, link_layer="Ethernet", netdev="eth1", ipv4="10.0.0.1")
    port = await read_port(collector, "rxe0")
    assert (port.pci_address, port.driver, port.netdev) == ("", "", "eth1")


async def test_devices_vanish_and_names_move_to_other_cards(tree, collector):
    await collector.read()
    tree.remove_device("mlx5_0")
    tree.remove_device("mlx5_1")
    tree.add_rdma_device("mlx5_0", pci_address="0000:29:00.0")
    assert [(port.device, port.pci_address) for port in (await collector.read()).ports] == [
        ("mlx5_0", "0000:29:00.0")
    ]


def wait_for_threads(before, count):
    support.wait_for(lambda: len(set(threading.enumerate()) - before) == count, f"{count} threads to be left")


@pytest.mark.lab
async def test_a_read_that_blocks_costs_its_value_and_one_thread_until_it_returns(tree, block):
    collector, threads_before = RdmaCollector(tree.root, BRIEF), set(threading.enumerate())
    release = block(tree.port("mlx5_0") / "counters/link_downed")
    for _ in range(FAILURES_BEFORE_BACKOFF + 1):
        reading = await collector.read()
        assert (devices(reading), reading.stalled) == (["mlx5_0", "mlx5_1"], ())
        assert set(reading.ports[0].counters) == COUNTERS - {"link_downed"}
        assert reading.blocked == {"mlx5_0": ("ports/1/counters/link_downed",)}
    wait_for_threads(threads_before, 1)

    release()
    wait_for_threads(threads_before, 0)
    reading = await collector.read()
    assert (set(reading.ports[0].counters), reading.blocked) == (COUNTERS, {})


@pytest.mark.parametrize(("files", "threads"), [("ports/1/counters/*", MAX_BLOCKED), ("device/vpd", 1)])
@pytest.mark.lab
async def test_a_stuck_device_costs_itself_and_few_threads_until_it_answers(tree, block, files, threads):
    collector, threads_before = RdmaCollector(tree.root, BRIEF), set(threading.enumerate())
    releases = [block(path) for path in list(tree.device("mlx5_0").glob(files))]
    for _ in range(3):
        reading = await collector.read()
        assert (devices(reading), reading.stalled) == (["mlx5_1"], ("mlx5_0",))
    wait_for_threads(threads_before, threads)

    stuck = set(threading.enumerate()) - threads_before
    for release in releases:
        release()
    await support.until(lambda: set(threading.enumerate()).isdisjoint(stuck), "the reads to return")
    assert devices(await collector.read()) == ["mlx5_0", "mlx5_1"]


@pytest.mark.slow
async def test_a_pause_of_the_whole_agent_stalls_no_device(tree, block):
    release = block(tree.port("mlx5_0") / "counters/link_downed")
    read = asyncio.create_task(RdmaCollector(tree.root, 2 * BRIEF).read())
    await asyncio.wait([read], timeout=0.1)
    time.sleep(2 * BRIEF)  # noqa: ASYNC251 - the pause
    await asyncio.wait([read], timeout=0.05)  # the event loop wakes before the thread does
    release()
    reading = await read
    assert (devices(reading), reading.stalled, reading.blocked) == (["mlx5_0", "mlx5_1"], (), {})


async def test_a_device_that_is_renamed_in_the_middle_of_a_reading(tree, collector):
    fifo = tree.port("mlx5_0") / "counters/link_downed"
    with blocked(fifo.resolve()):
        reading = asyncio.create_task(collector.read())
        with await asyncio.to_thread(fifo.open, "w") as awaited:  # it opens once the collector has got there
            tree.device("mlx5_0").rename(tree.device("ibp24s0"))
            awaited.write("7")
        cut_short, whole = (await reading).ports
    assert (cut_short.up, cut_short.counters["link_downed"]) == (True, 7)
    assert "symbol_error" not in cut_short.counters
    assert set(whole.counters) == set((await read_port(collector, "ibp24s0")).counters) == COUNTERS


async def test_readings_come_back_with_the_driver(tree, collector):
    before = await collector.read()
    folder = tree.root / "class/infiniband"
    away = folder.rename(tree.root / "class/away")
    assert await collector.read() == RdmaReading()
    away.rename(folder)
    assert await collector.read() == before


async def test_management_ports_are_never_opened(tree, collector, block):
    for function in range(2):
        name = f"mlx5_z{function}"
        tree.add_rdma_device(name, pci_address=f"0000:05:00.{function}", management=function == 1)
        block(tree.port(name) / "link_layer")
    reading = await collector.read()
    assert reading.skipped == {"mlx5_z0": "management", "mlx5_z1": "management"}
    assert devices(reading) == ["mlx5_0", "mlx5_1"]
    # Opening a FIFO for writing fails unless a reader is waiting at it.
    for name in reading.skipped:
        with pytest.raises(OSError, match="No such device or address"):
            os.open(tree.port(name) / "link_layer", os.O_WRONLY | os.O_NONBLOCK)


async def test_vital_product_data_is_read_once(tree, collector, block):
    await collector.read()
    block(tree.device("mlx5_0") / "device/vpd")
    assert devices(await collector.read()) == ["mlx5_0", "mlx5_1"]


async def test_an_excluded_device_is_left_unread(tree, block):
    block(tree.device("mlx5_1") / "device/vpd")
    block(tree.port("mlx5_1") / "state")
    reading = await RdmaCollector(tree.root, PATIENT, exclude=["mlx?_[1-9]"]).read()
    assert (devices(reading), reading.skipped, reading.stalled) == (["mlx5_0"], {"mlx5_1": "excluded"}, ())


async def test_virtual_functions_of_the_host_are_read_on_request(tree, collector):
    tree.add_rdma_device("mlx5_2", pci_address="0000:29:00.2", physical_function="0000:29:00.0")
    assert (await collector.read()).skipped == {"mlx5_2": "virtual_function"}
    reading = await RdmaCollector(tree.root, PATIENT, virtual_functions=True).read()
    assert [port.device for port in reading.ports if port.virtual_function] == ["mlx5_2"]


@pytest.mark.parametrize(
    ("gids", "netdev", "usable"),
    [
        ([], "ens1", False),
        ([(3, "169.254.0.7", {})], "ens1", False),
        ([(2, "10.0.0.1", {"kind": ROCE_V1})], "ens1", False),
        ([(3, "fd00::1", {"netdev": "ens1.6"})], "ens1.6", True),
        ([(3, "fd00::1", {}), (254, "10.0.0.1", {"netdev": "ens1.4"})], "ens1.4", True),
    ],
)
async def test_the_best_gid_names_the_interface(tree, collector, gids, netdev, usable):
    add_roce(tree)
    for slot, address, options in gids:
        tree.set_gid("roce", slot, address, **options)
    for _ in range(2):
        port = await read_port(collector, "roce")
        assert (port.netdev, port.roce_v2_gid, port.subnet_prefix) == (netdev, usable, "")


async def test_the_gids_of_a_pod_are_not_the_hosts(tree, collector):
    add_roce(tree)
    tree.add_pod_gids("roce", "192.168.7.5")
    port = await read_port(collector, "roce")
    assert (port.netdev, port.roce_v2_gid, port.link_local_gid) == ("ens1", False, True)
    assert [(gid.index, gid.family) for gid in port.gids] == [(1, "link-local")]

    tree.set_gid("roce", 7, "10.0.0.1", netdev="ens1")
    port = await read_port(collector, "roce")
    assert (port.netdev, port.roce_v2_gid, port.gids[0].address) == ("ens1", True, "10.0.0.1")


async def test_a_pods_interface_may_have_the_name_of_one_of_the_hosts(tree, collector):
    add_roce(tree)
    tree.set_gid("roce", 7, "127.0.0.1", netdev="lo")
    shutil.copy("/sys/class/net/lo/ifindex", tree.root / "class/net/lo")
    tree.add_pod_gids("roce", "192.168.7.5", netdev="lo")
    assert [gid.index for gid in (await read_port(collector, "roce")).gids] == [7, 1]


@pytest.mark.parametrize(("index", "netdev"), [(None, "ens1"), (5, "ens1.7"), (9, "ens1"), (40, "ens1")])
async def test_the_jobs_gid_comes_first_if_it_is_the_hosts(tree, index, netdev):
    add_roce(tree, ipv4="10.0.0.1")
    tree.set_gid("roce", 4, "10.7.0.1", netdev="ens1.7", kind=ROCE_V1)
    tree.set_gid("roce", 5, "10.7.0.1", netdev="ens1.7")
    tree.add_pod_gids("roce", "192.168.7.5")
    collector = RdmaCollector(tree.root, PATIENT, traffic=JobTraffic(gid_index=index))
    assert (await read_port(collector, "roce")).netdev == netdev


@pytest.mark.parametrize(
    ("traffic", "pkey"),
    [({}, "0x7fff"), ({"pkey_index": 1}, "0x0012"), ({"pkey_index": 2}, ""), ({"pkey": 0x8034}, "0x0034")],
)
async def test_the_partition_is_the_one_that_probes_use(tree, traffic, pkey):
    tree.add_rdma_device("mlx5_2", pci_address="0000:3a:00.0", pkeys=("0x7fff", "0x8012"))
    collector = RdmaCollector(tree.root, PATIENT, traffic=JobTraffic(**traffic))
    assert (await read_port(collector, "mlx5_2")).pkey == pkey


async def test_gids_are_followed_as_they_come_and_go(tree, collector):
    add_roce(tree)
    for changes, usable in [
        ({}, False),
        ({3: "10.0.0.1"}, True),
        ({3: None, 200: "10.0.0.2"}, True),
        ({200: None}, False),
    ]:
        for slot, address in changes.items():
            tree.set_gid("roce", slot, address)
        assert (await read_port(collector, "roce")).roce_v2_gid is usable


async def test_the_far_end_of_an_empty_table_is_read_only_now_and_then(tree, collector):
    add_roce(tree)
    await collector.read()
    tree.set_gid("roce", 200, "10.0.0.1")
    answers = [(await read_port(collector, "roce")).roce_v2_gid for _ in range(SHORT_WALKS + 1)]
    assert answers == [False] * SHORT_WALKS + [True]


async def test_a_table_that_cannot_be_read_says_nothing(tree, collector):
    add_roce(tree, ipv4="10.0.0.1")
    tree.set_port_file("roce", "gids/3", "garbled")
    assert (await read_port(collector, "roce")).roce_v2_gid is None
    shutil.rmtree(tree.port("roce") / "gids")
    port = await read_port(collector, "roce")
    assert (port.roce_v2_gid, port.netdev) == (None, "ens1")


# Per archive: whether each port is up, and one counter of the first.
CAPTURES = {
    "gpud-h100": (
        {f"{name}/1": True for name in (*H100_INFINIBAND, "mlx5_bond_0")},
        ("port_xmit_data", 230442669431839),
    ),
    "node-exporter": ({"i40iw0/1": True, "mlx4_0/1": True, "mlx4_0/2": True}, ("port_xmit_data", None)),
    "rdma-exporter-efa": ({"rdmap0s0/1": True}, ("tx_bytes", 456)),
    "rdma-exporter-guest-vf": ({"mlx5_0/1": True}, ("port_rcv_data", 200)),
    "rdma-exporter-symlink": ({"mlx5_0/1": True, "mlx5_0/2": False}, ("port_xmit_data", 123)),
    "rdma-exporter-vf": ({"mlx5_0/1": True}, ("port_rcv_data", 200)),
}


@pytest.mark.parametrize("name", CAPTURES)
def test_trees_of_other_projects(name, tmp_path):
    archive = support.third_party_data("sysfs") / f"{name}.tar.gz"
    subprocess.run(["tar", "-xzf", archive, "-C", tmp_path], check=True)
    reading = asyncio.run(RdmaCollector(tmp_path, PATIENT).read())
    ports, (counter, value) = CAPTURES[name]
    assert {f"{port.device}/{port.port}": port.up for port in reading.ports} == ports
    assert (reading.ports[0].counters | reading.ports[0].hw_counters).get(counter) == value
    assert {device for device, errors in reading.read_errors.items() if errors} <= {"i40iw0"}
