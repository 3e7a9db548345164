from ringwatch.model.catalogue.drift import RAIL_DIFFERS
from ringwatch.model.findings import Component
from ringwatch.model.health import Cable, DeviceIdentity
from ringwatch.model.network import Interface, NetdevReading
from ringwatch.model.node import Nic
from ringwatch.model.snapshot import Readings
from ringwatch.topology import inventory
from ringwatch.topology.cabling import Locator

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
