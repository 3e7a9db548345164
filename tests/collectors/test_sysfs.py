import pytest

from ringwatch.collectors.sysfs import pci_address
from tests.labs.sysfs import SysfsTree


@pytest.mark.parametrize(
    ("parent", "address"), [("", "0000:18:00.0"), ("virtio2", "0000:18:00.0"), ("usb1/1-1/1-1:1.0", "")]
)
def test_the_pci_function_behind_an_interface(tmp_path, parent, address):
    tree = SysfsTree(tmp_path)
    function = tree.add_pci_function(
        "0000:15:01.0/0000:18:00.0", vendor="0x1af4", device="0x1041", pci_class="0x020000"
    )
    tree.add_netdev("eth0", function / parent)
    assert pci_address(f"{tmp_path}/class/net/eth0") == address
