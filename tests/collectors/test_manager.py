import asyncio

import pytest

from ringwatch.collectors.base import CollectorError
from ringwatch.collectors.manager import CollectorManager
from ringwatch.config.settings import Settings
from ringwatch.model.snapshot import Readings


async def test_no_look_at_the_gpus_opens_the_driver_while_they_are_released(tmp_path):
    manager = CollectorManager(Settings(sysfs=tmp_path), [], lambda: None)
    await manager.release_gpus()
    with pytest.raises(CollectorError, match="hold"):
        await manager.read_gpu_use()


async def test_every_reading_has_a_collector_that_runs(tmp_path):
    manager = CollectorManager(Settings(sysfs=tmp_path, kmsg=tmp_path / "kmsg"), [], lambda: None)
    running = asyncio.create_task(manager.run())
    await manager.first_readings()
    names = {each.name for each in manager.statuses()}
    running.cancel()
    await asyncio.wait([running])
    assert names == set(Readings.__struct_fields__)
