"""Devices and ports that have no cable of their own, on trees laid out as mlx5 does it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringwatch.collectors.rdma import RdmaCollector
from ringwatch.collectors.rdma_layout import Vpd, parse_vpd
from ringwatch.config.nccl import JobTraffic
from ringwatch.doctor.nccl.ports import read_ports
from tests.labs.sysfs import SysfsTree

CARD = "0000:15:01.0/0000:18:00.0"
PLANES = ["eth_p0", "eth_p1", "eth_p2", "eth_p3"]


@pytest.fixture
def tree(tmp_path):
    return SysfsTree(tmp_path)


@pytest.fixture
def collector(tree):
    return RdmaCollector(tree.root, 30)


async def netdevs(collector):
    return {(port.device, port.port): port.netdev for port in (await collector.read()).ports}


@pytest.mark.parametrize("verbs", [True, False])
@pytest.mark.parametrize("smi", ["smi0", "a_name_of_the_sites"])
async def test_an_smi_device_is_skipped_whatever_its_name(tree, collector, smi, verbs):
    tree.add_connectx8("mlx5_0", smi, pci_address=CARD, netdev="ib0", verbs=verbs)
    assert await netdevs(collector) == {("mlx5_0", 1): "ib0"}
    assert (await collector.read()).skipped == {smi: "sub_device"}
    assert list(map(str, read_ports(tree.root))) == ["mlx5_0:1"]


async def test_two_devices_with_verbs_on_one_function_are_both_read(tree, collector):
    for name, ports in (("siw0", 1), ("mlx4_0", 2)):
        tree.add_rdma_device(name, pci_address=CARD, ports=ports)
        tree.add_verbs(name)
    assert list(await netdevs(collector)) == [("mlx4_0", 1), ("mlx4_0", 2), ("siw0", 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "uplinks"),
    [
        ({"uplinks": PLANES}, dict(zip([3, 6, 9, 12], PLANES, strict=True))),
        ({"uplinks": PLANES[:1], "vfs": 8}, {10: "eth_p0"}),
        ({"uplinks": PLANES[:2], "vfs": 2, "bond": True}, {4: "eth_p0"}),
    ],
)
async def test_in_switchdev_mode_only_the_uplinks_are_ports(tree, collector, layout, uplinks):
    assert tree.add_switchdev_device("roce", pci_address=CARD, **layout) == list(uplinks)
    tree.add_virtual_function("roce_vf", "roce", netdev="eth_vf")
    ports = (await collector.read()).ports
    assert {port.port: port.netdev for port in ports} == uplinks
    assert {(port.up, port.switchdev, port.roce_v2_gid) for port in ports} == {(True, True, False)}


async def test_a_function_with_a_device_of_its_own_is_no_plane_of_its_neighbours(tree, collector):
    tree.add_switchdev_device("roce0", pci_address=CARD, uplinks=["eth0"])
    other = tree.add_rdma_device("roce1", pci_address=f"{CARD[:-1]}1", link_layer="Ethernet", netdev="eth1")
    tree.add_netdev("eth1", (other / "device").resolve(), phys_port_name="p1")
    assert await netdevs(collector) == {("roce0", 3): "eth0", ("roce1", 1): "eth1"}


async def test_an_uplink_that_is_renamed_is_followed_at_once(tree, collector):
    tree.add_switchdev_device("roce", pci_address=CARD, uplinks=["eth0"])
    await collector.read()
    folder = (tree.root / "class/net/eth0").resolve()
    folder.rename(folder.with_name("rail0"))
    tree.add_netdev("rail0", folder.parents[1])
    assert await netdevs(collector) == {("roce", 3): "rail0"}


async def test_a_representor_is_never_a_ports_interface(tree, collector):
    folder = tree.add_rdma_device("irdma0", pci_address=CARD, link_layer="Ethernet", netdev="ens1f0np0")
    tree.add_netdev("r0", (folder / "device").resolve(), phys_port_name="pf0vf0")
    tree.set_gid("irdma0", 1, None)
    assert await netdevs(collector) == {("irdma0", 1): "ens1f0np0"}


async def test_a_class_that_the_driver_forces_wins_over_the_jobs(tree):
    folder = tree.add_rdma_device("roce", pci_address=CARD, link_layer="Ethernet")
    collector = RdmaCollector(tree.root, 30, traffic=JobTraffic(traffic_class=41))
    (folder / "tc/1").mkdir(parents=True)
    for text, expected in (("", 41), ("Global tclass=106\n", 106)):
        (folder / "tc/1/traffic_class").write_text(text)
        assert (await collector.read()).ports[0].traffic_class == expected


def vpd(fields, name=b"card"):
    return b"\x82%b\0%b\x90%b\0%b\x78" % (bytes([len(name)]), name, bytes([len(fields)]), fields)


@pytest.mark.parametrize(
    ("data", "serial"),
    [
        (vpd(b"PN\x02abSN\x06MT12  RV\x01\0"), "MT12"),
        (vpd(b"PN\x05SN\x02xx", name=b"SN\x02yy"), ""),
        (vpd(b"SN\x06MT12  ")[:-4], ""),
        (vpd(b"SN\x03a\nb"), ""),
        (vpd(b"SN\x02\xff\xff"), ""),
        (b"\xff" * 4096, ""),
        (b"", ""),
    ],
    ids=["padded", "lookalikes", "torn", "control", "erased", "card off the bus", "empty"],
)
def test_the_serial(data, serial):
    assert parse_vpd(data)._replace(name="") == Vpd(serial)


@given(st.binary())
def test_any_bytes_give_a_serial_that_is_safe_to_print(fields):
    assert parse_vpd(vpd(b"SN" + fields[:250])).serial.isprintable()


@pytest.mark.parametrize(
    ("name", "infiniband", "ethernet"),
    [
        ("ConnectX-7 HHHL Adapter card, 400GbE / NDR IB (default mode), PCIe 5.0 x16", 400, 400),
        ("ConnectX-7 Adapter Card, 200GbE / NDR200, Dual-port QSFP112", 200, 200),
        ("ConnectX-7 Ethernet adapter card, 200 GbE , Dual-port QSFP112", 0, 200),
        ("ConnectX-6 VPI adapter card, 100Gb/s (HDR100, EDR IB and 100GbE)", 100, 100),
        ("ConnectX-7 4-chip VPI PCIe Gen5 Mezz Controller", 0, 0),
    ],
)
def test_a_cards_name_gives_its_rated_speed(name, infiniband, ethernet):
    vpd = parse_vpd(b"\x82" + len(name).to_bytes(2, "little") + name.encode())
    rated = [(vpd.rated_bytes_per_second(each) or 0) * 8 / 1e9 for each in ("InfiniBand", "Ethernet")]
    assert rated == [infiniband, ethernet]
