"""The PCI collector, where the bus is odd. tests/health/rules/test_pci.py has its faults."""

import asyncio
import struct

import pytest

from ringwatch.collectors.base import CollectorError
from ringwatch.collectors.pci import PciCollector, PciPath, pci_path_of
from ringwatch.model.pci import CardState, PcieLink, PciReading
from tests.labs.pci import PciLab
from tests.labs.sysfs import SysfsTree, blocked

TIMEOUT = 60
SWITCH, GPU_PORT, CARD_PORT = "0000:11:00.0", "0000:12:00.0", "0000:12:01.0"
CARD, OTHER_CARD = "0000:14:00.0", "0000:41:00.0"


@pytest.fixture
def lab(tmp_path):
    tree = SysfsTree(tmp_path)
    tree.add_gpu(f"0000:10:01.0/{SWITCH}/{GPU_PORT}/0000:13:00.0")
    tree.add_rdma_device("mlx5_0", pci_address=f"0000:10:01.0/{SWITCH}/{CARD_PORT}/{CARD}")
    tree.add_rdma_device("mlx5_1", pci_address=OTHER_CARD)
    return PciLab(tree)


def read(lab):
    return PciCollector(lab.tree.root, TIMEOUT).read()


async def test_a_machine_without_a_bus(tmp_path):
    assert await PciCollector(tmp_path, TIMEOUT).read() == PciReading()


async def test_a_bus_that_cannot_be_listed_is_an_error(tmp_path):
    (tmp_path / "bus/pci").mkdir(parents=True)
    (tmp_path / "bus/pci/devices").touch()
    with pytest.raises(CollectorError, match="bus/pci/devices"):
        await PciCollector(tmp_path, TIMEOUT).read()


@pytest.mark.parametrize(
    ("vendor", "product", "is_virtual"),
    [
        ("NVIDIA", "DGXH100", False),
        ("Amazon EC2", "p5.48xlarge", True),
        ("Amazon EC2", "g5g.metal", False),
        ("Microsoft Corporation", "Virtual Machine", True),
    ],
)
async def test_the_kind_of_machine(lab, vendor, product, is_virtual):
    lab.write("class/dmi/id/sys_vendor", vendor)
    lab.write("class/dmi/id/product_name", product)
    reading = await read(lab)
    assert (reading.product, reading.virtual_machine) == (product, is_virtual)


async def test_a_hop_whose_far_end_is_hidden_has_no_maximum(lab):
    assert (await read(lab)).cards[1].links == (PcieLink(address=OTHER_CARD, width=16, speed=32),)


@pytest.mark.parametrize("content", ["N/A", "", "63", "-1", "16 lanes", b"\xff\xfe"])
async def test_nonsense_in_a_file_costs_that_value(lab, content):
    lab.set(CARD, current_link_width=content)
    assert (await read(lab)).cards[0].links == (
        PcieLink(address=CARD, speed=32, max_width=16, max_speed=32),
        PcieLink(address=SWITCH, width=16, speed=32, max_width=16, max_speed=32),
    )


async def test_a_device_that_is_half_gone_costs_only_itself(lab):
    collector = PciCollector(lab.tree.root, TIMEOUT)
    await collector.read()
    lab.function(CARD).rename(lab.tree.root / "gone")
    assert [card.state for card in (await collector.read()).cards] == [None, CardState.PRESENT]
    assert [card.address for card in (await read(lab)).cards] == [OTHER_CARD]


@pytest.mark.lab
async def test_a_read_that_blocks_costs_only_its_card(lab):
    collector = PciCollector(lab.tree.root, 2)
    with blocked(lab.function(CARD) / "current_link_width"):
        assert [card.state for card in (await collector.read()).cards] == [None, CardState.PRESENT]
    async with asyncio.timeout(TIMEOUT):
        while (card := (await collector.read()).cards[0]).state is None:
            continue
    assert card.links[0].width == 16


async def test_a_card_of_another_make_is_known_by_its_rdma_device(lab):
    lab.tree.add_pci_function("0000:50:00.0", vendor="0x8086", device="0x1521", pci_class="0x020000")
    lab.set(OTHER_CARD, vendor="0x14e4")
    assert [card.address for card in (await read(lab)).cards] == [CARD, OTHER_CARD]


async def test_acs_is_unknown_until_every_port_on_the_way_is_read(lab):
    lab.set_acs(GPU_PORT, None)
    endless_list = bytes(0x100) + struct.pack("<I", 0x0001 | 0x100 << 20)
    lab.set(CARD_PORT, config=endless_list)
    assert (await read(lab)).cards[0].redirecting_bridges is None
    lab.set_acs(CARD_PORT, 0)
    assert (await read(lab)).cards[0].redirecting_bridges == ()


BRIDGE, SLOT = "0000:10:01.0", "0000:14:00.0"


def test_a_card_that_was_off_the_bus_has_its_place_once_it_is_back(tmp_path):
    tree = SysfsTree(tmp_path)
    assert pci_path_of(tree.root, SLOT) == PciPath((), "")
    tree.add_rdma_device("mlx5_0", pci_address=f"{BRIDGE}/{SLOT}")
    assert pci_path_of(tree.root, SLOT).path[-2:] == (BRIDGE, SLOT)
