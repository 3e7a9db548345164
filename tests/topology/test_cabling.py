import pytest

from ringwatch.config.settings import SettingsError
from ringwatch.model.catalogue.drift import RAIL_DIFFERS
from ringwatch.model.findings import Component
from ringwatch.model.health import Cable, DeviceIdentity
from ringwatch.model.network import Interface, NetdevReading
from ringwatch.model.node import Nic
from ringwatch.model.snapshot import Readings
from ringwatch.topology import inventory
from ringwatch.topology.cabling import Locator, read_cabling

HEADER = "node,device,switch,switch_port\n"
TABLE = HEADER + "gpu-1,mlx5_0,leaf-ä,1/7\ngpu-2,mlx5_0,leaf-ä,1/8\n"
MINE = (Cable(device="mlx5_0", switch="leaf-ä", switch_port="1/7"),)


@pytest.fixture
def read(tmp_path):
    def read(content, node="gpu-1"):
        file = tmp_path / "cabling.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cabling(file, node)

    return read


SPELLINGS = {
    "plain": TABLE,
    "Excel's UTF-8": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's plain CSV": "sep=;\n" + TABLE.replace(",", ";"),
    "Excel's Unicode text": TABLE.replace(",", "\t").encode("utf-16"),
    "typed": "# row 4\n\n" + TABLE.replace(",", ", ") + "\n,,,\n",
    "exported": "Port,Switch,Rack,Host Name,Device\n1/7,leaf-ä,r4,GPU-1.example,mlx5_0\n,,r4,gpu-1,ib9",
    "one node's own": "device,switch,switch_port\nmlx5_0,leaf-ä,1/7\n",
    "under a title": "Cabling; hall 2; by device\nExported 2026-03-01,,,\n\n" + TABLE,
    "a line twice": TABLE + "gpu-1,mlx5_0,leaf-ä,1/7\n",
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_a_node_gets_its_own_cables(read, content):
    assert read(content) == MINE


def test_bytes_that_are_not_utf_8_are_replaced_and_stop_nothing(read):
    assert [cable.switch for cable in read(TABLE.encode("cp1252"))] == ["leaf-\ufffd"]


def test_a_short_name_matches_a_full_one_but_two_full_names_must_be_equal(read):
    assert read(TABLE, "gpu-1.east.example") == MINE
    assert read(TABLE.replace("gpu-1", "gpu-1.west.example"), "gpu-1.east.example") == ()


MISTAKES = {
    "line 1: the header has no column device": "",
    "line 1: the header has no column switch;": "node,device,leaf,switch_port\n",
    "line 1: the header has no column node; the nearest is 'nodes'": TABLE.replace("node", "nodes"),
    "line 2: the header has the column device twice": "\ndevice," + HEADER,
    "line 3: the switch is empty": "A title\n" + HEADER + "gpu-3,mlx5_0,,9\n",
    "line 4: it has 3 fields, and the header has 4": TABLE + "gpu-3,mlx5_0,leaf\n",
    "line 4: it has 5 fields, and the header has 4": TABLE + "gpu-3,mlx5_0,leaf,1,7\n",
    "line 4: the device is empty": TABLE + "gpu-3,,leaf,9\n",
    "line 4: the switch is empty": TABLE + "gpu-3,mlx5_0,,9\n",
    "line 4: mlx5_0 is cabled elsewhere on line 3": TABLE + "gpu-2,mlx5_0,leaf-b,1/8\n",
    "line 4: this is not CSV": TABLE + 'gpu-3,"mlx5_0,leaf,9\ngpu-4,mlx5_0,leaf,10\n',
    "line 2: the device 'mlx5_0\\u200b' has an invisible": HEADER + "gpu-1,mlx5_0\u200b,leaf,9\n",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_with_its_line_whichever_node_it_is_about(read, message):
    with pytest.raises(SettingsError) as error:
        read(MISTAKES[message])
    assert f"cabling.csv, {message}" in str(error.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SettingsError, match=r"cannot read the cabling file .*absent\.csv: No such file"):
        read_cabling(tmp_path / "absent.csv", "gpu-1")


ADDRESS = "0000:3a:00.0"
CARD = DeviceIdentity(device="mlx5_3", component=Component.RDMA, pci_address=ADDRESS, serial="MT2331")
ITS_INTERFACE = DeviceIdentity(device="eth3", component=Component.NETDEV, pci_address=ADDRESS)
NIC = Nic(device="mlx5_3", port=1, netdev="eth3", pci_address=ADDRESS)


def evidence(device, *cables, nics=(NIC,), interfaces=()):
    locator = Locator([CARD, ITS_INTERFACE], nics, interfaces, cables)
    return locator.located(RAIL_DIFFERS.found("it is down", device)).evidence


def test_a_cable_is_found_by_any_name_of_its_port():
    for written in ("mlx5_3", "mlx5_3:1", "eth3", ADDRESS, "3A:00.0"):
        cable = Cable(device=written, switch="leaf-7", switch_port="1/12")
        for device in ("mlx5_3", "eth3"):
            assert (
                evidence(device, cable)
                == f"it is down [PCI {ADDRESS}, serial MT2331, cabled to leaf-7 port 1/12]"
            )


def test_a_bond_has_the_cables_of_its_members():
    bond = Nic(device="mlx5_bond_0", port=1, netdev="bond0")
    members = [
        Interface(name=name, index=9, up=True, mtu_bytes=1500, master="bond0") for name in ("eth0", "eth1")
    ]
    cables = [Cable(device=f"eth{number}", switch=f"leaf-{number}") for number in range(3)]
    found = evidence("mlx5_bond_0", *cables, nics=[bond], interfaces=members)
    assert found == "it is down [cabled to leaf-0, cabled to leaf-1]"


def test_nothing_is_added_for_the_whole_node_or_an_unknown_device():
    assert evidence("") == evidence("mlx5_9") == "it is down"


def test_a_part_that_vanishes_is_remembered_and_one_that_is_renamed_is_not():
    assert inventory.updated_parts([ITS_INTERFACE], Readings(netdev=NetdevReading(interfaces=()))) == (
        ITS_INTERFACE,
    )
    renamed = Interface(name="rail3", index=9, up=True, mtu_bytes=1500, pci_address=ADDRESS)
    (part,) = inventory.updated_parts([ITS_INTERFACE], Readings(netdev=NetdevReading(interfaces=(renamed,))))
    assert part.device == "rail3"
