import importlib
import ipaddress

import pytest

from ringwatch.isolation import WORKERS
from tests.labs.sysfs import ROCE_V1, SysfsTree

DEVICE = "mlx5_0"
WANTED = {"address": "10.1.0.5", "netdev": "eth0"}


@pytest.fixture
def gids(monkeypatch):
    monkeypatch.syspath_prepend(WORKERS)
    return importlib.import_module("gids")


@pytest.fixture
def tree(tmp_path):
    """A RoCE port that has only its link-local GIDs, in slots 0 and 1."""
    tree = SysfsTree(tmp_path)
    tree.add_rdma_device(DEVICE, pci_address="0000:18:00.0", link_layer="Ethernet", ipv4=None)
    return tree


@pytest.fixture
def port(tree):
    return str(tree.port(DEVICE))


@pytest.mark.parametrize(
    ("table", "address", "chosen"),
    [
        pytest.param({3: "10.1.0.5"}, "10.1.0.5", 3, id="the usual slot"),
        pytest.param({254: "10.1.0.5"}, "10.1.0.5", 254, id="behind holes"),
        pytest.param({3: "10.1.0.5", 5: "fd00::5"}, "fd00::5", 5, id="IPv6"),
        pytest.param({3: "10.1.0.5", 5: "fe80::5"}, "fe80::5", 5, id="link-local"),
    ],
)
def test_finds_the_gid_that_the_agent_chose(gids, tree, port, table, address, chosen):
    for slot, each in table.items():
        tree.set_gid(DEVICE, slot, each)
    index, gid = gids.roce_v2_gid(port, {**WANTED, "address": address})
    assert (index, gids.ip_address(gid)) == (chosen, ipaddress.ip_address(address))


def test_neither_roce_v1_nor_a_pods_gid_stands_in_for_it(gids, tree, port):
    tree.set_gid(DEVICE, 2, "10.1.0.5", kind=ROCE_V1)
    tree.add_pod_gids(DEVICE, "10.1.0.5")
    tree.add_pod_gids(DEVICE, "10.1.0.6", netdev="eth0")
    with pytest.raises(gids.ring.LocalError, match=r"^no RoCE v2 GID for 10\.1\.0\.5 on eth0"):
        gids.roce_v2_gid(port, WANTED)


def test_a_slot_that_cannot_be_read_is_a_hole(gids, tree, port):
    (tree.port(DEVICE) / "gids/2").unlink()
    (tree.port(DEVICE) / "gids/2").mkdir()
    tree.set_gid(DEVICE, 3, "10.1.0.5")
    assert gids.roce_v2_gid(port, WANTED)[0] == 3


def test_a_missing_table_is_named(gids, tmp_path):
    with pytest.raises(gids.ring.LocalError, match=r"cannot read .*/gids: No such file"):
        gids.roce_v2_gid(str(tmp_path), WANTED)


def test_infiniband_takes_the_first_slot_although_it_looks_link_local(gids, tree):
    tree.add_rdma_device("mlx5_1", pci_address="0000:19:00.0")
    index, gid = gids.infiniband_gid(str(tree.port("mlx5_1")))
    assert index == 0
    assert gid.is_link_local


@pytest.fixture
def partitions(tree):
    for index, pkey in enumerate(["0x7fff", "0x0000", "0x8012", "0x0034"]):
        tree.set_port_file(DEVICE, f"pkeys/{index}", pkey)


@pytest.mark.usefixtures("partitions")
@pytest.mark.parametrize(("pkey", "index"), [(None, 0), (0xFFFF, 0), (0x8012, 2), (0x0012, 2), (0x8034, 3)])
def test_finds_a_pkey_whatever_its_membership_bit(gids, port, pkey, index):
    assert gids.pkey_index(port, pkey) == index


@pytest.mark.usefixtures("partitions")
@pytest.mark.parametrize("pkey", [0x8056, 0x8000])
def test_an_absent_pkey_is_named(gids, port, pkey):
    with pytest.raises(gids.ring.LocalError, match=f"P_Key {pkey:#x} is not in"):
        gids.pkey_index(port, pkey)
