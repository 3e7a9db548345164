import pytest

from ringwatch.collectors.base import CollectorError
from ringwatch.collectors.manager import CollectorManager
from ringwatch.config.settings import Settings


async def test_no_look_at_the_gpus_opens_the_driver_while_they_are_released(tmp_path):
    machine = CollectorManager(Settings(sysfs=tmp_path), [], lambda: None)
    await machine.release_gpus()
    with pytest.raises(CollectorError, match="hold"):
        await machine.read_gpu_use()
