from ringwatch.collectors.pci import PciPath, pci_path_of
from tests.labs.sysfs import SysfsTree

BRIDGE, CARD = "0000:10:01.0", "0000:14:00.0"


def test_a_card_that_was_off_the_bus_has_its_place_once_it_is_back(tmp_path):
    tree = SysfsTree(tmp_path)
    assert pci_path_of(tree.root, CARD) == PciPath((), "")
    tree.add_rdma_device("mlx5_0", pci_address=f"{BRIDGE}/{CARD}")
    assert pci_path_of(tree.root, CARD).path[-2:] == (BRIDGE, CARD)
