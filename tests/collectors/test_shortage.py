"""Descriptors can run out at any point of a reading, which must then fail and not show less hardware."""

import asyncio
import errno
import itertools
import os

import pytest

from ringwatch.collectors.base import CollectorError
from ringwatch.collectors.pci import PciCollector
from ringwatch.collectors.rdma import RdmaCollector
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
