"""Descriptors can run out at any point of a reading, which must then fail and not show less hardware."""

import asyncio
import errno
import itertools
import os

import pytest

from ringwatch.collectors.base import CollectorError
from ringwatch.collectors.pci import PciCollector
from ringwatch.collectors.rdma import RdmaCollector
from ringwatch.collectors.sysfs import pci_address
from tests.labs.sysfs import SysfsTree


@pytest.mark.parametrize("kind", [RdmaCollector, PciCollector])
def test_a_reading_fails_whichever_folder_cannot_be_opened_and_the_next_is_whole(tmp_path, monkeypatch, kind):
    tree = SysfsTree(tmp_path)
    tree.add_rdma_device("mlx5_0", pci_address="0000:18:00.0", link_layer="Ethernet", netdev="eth0")
    whole, listdir = asyncio.run(kind(tree.root, timeout=60).read()), os.listdir

    async def can_fail_at(failing):
        collector, calls, failed = kind(tree.root, timeout=60), itertools.count(), []

        def list_or_fail(folder):
            if next(calls) == failing:
                failed.append(folder)
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), folder)
            return listdir(folder)

        with monkeypatch.context() as patched:
            patched.setattr(os, "listdir", list_or_fail)
            (outcome,) = await asyncio.gather(collector.read(), return_exceptions=True)
        assert isinstance(outcome, CollectorError) == bool(failed), failed
        assert await collector.read() == whole
        return bool(failed)

    assert next(call for call in itertools.count() if not asyncio.run(can_fail_at(call))) >= 2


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
