"""All of a node's sensors, each with its collector."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

from ringwatch.config.nccl_variables import job_traffic
from ringwatch.config.settings import Settings
from ringwatch.model.gpu import GpuReading, GpuUse
from ringwatch.model.snapshot import CollectorStatus, Readings
from ringwatch.sensors.base import SensorError
from ringwatch.sensors.collector import Collector
from ringwatch.sensors.gpu import GpuSensor
from ringwatch.sensors.kmsg import KernelLogSensor
from ringwatch.sensors.link_events import watch_links
from ringwatch.sensors.netdev import NetdevSensor
from ringwatch.sensors.pci import PciSensor
from ringwatch.sensors.rdma import RdmaSensor

log = logging.getLogger(__name__)

LEAST_TIMEOUT, MOST_TIMEOUT = 2, 10


class Machine:
    def __init__(
        self, settings: Settings, also_interfaces: Sequence[str], changed: Callable[[], None]
    ) -> None:
        sysfs, interval, exclude = settings.sysfs, settings.collect_interval, settings.exclude_devices
        timeout = min(max(interval, LEAST_TIMEOUT), MOST_TIMEOUT)
        include = (*settings.include_interfaces, *also_interfaces)
        rdma = RdmaSensor(
            sysfs,
            timeout,
            exclude=exclude,
            virtual_functions=settings.virtual_functions,
            traffic=job_traffic(settings),
        )
        netdev = NetdevSensor(
            sysfs, timeout, include=include, exclude=exclude, virtual_functions=settings.virtual_functions
        )
        self._gpu_sensor = GpuSensor(sysfs, timeout)
        self._gpu = Collector("gpu", self._gpu_sensor, interval, changed)
        self._rdma = Collector("rdma", rdma, interval, changed)
        self._netdev = Collector("netdev", netdev, interval, changed)
        self.kernel_log = KernelLogSensor(settings.kmsg, lambda: self._gpu.reading)
        self._kmsg = Collector("kmsg", self.kernel_log, interval, changed)
        self._pci = Collector("pci", PciSensor(sysfs, timeout, exclude=exclude), interval, changed)
        every: list[Collector[Any]] = [self._gpu, self._rdma, self._netdev, self._kmsg, self._pci]
        self._collectors = [each for each in every if each.name not in settings.disable_collectors]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for collector in self._collectors:
                tasks.create_task(collector.run())
            try:
                await watch_links(self._link_changed)
            except OSError as error:
                log.warning("no link events, so a port that drops is seen at the next reading: %s", error)

    async def read_gpu_use(self) -> dict[str, GpuUse]:
        """A fresh look, between collections. It must not open the driver again behind a hold's back."""
        if self._gpu.paused:
            raise SensorError("a hold keeps the driver closed")
        return await self._gpu_sensor.read_use()

    async def release_gpus(self) -> None:
        await self._gpu.pause()

    def resume_gpus(self) -> None:
        self._gpu.resume()

    async def first_readings(self) -> None:
        """Return once every sensor has answered or failed."""
        for collector in self._collectors:
            await collector.tried.wait()

    def readings(self) -> Readings:
        return Readings(
            gpu=self._gpu.reading,
            rdma=self._rdma.reading,
            netdev=self._netdev.reading,
            kmsg=self._kmsg.reading,
            pci=self._pci.reading,
        )

    def known_gpus(self) -> GpuReading:
        return self._gpu.last_good or GpuReading()

    def statuses(self) -> tuple[CollectorStatus, ...]:
        return tuple(filter(None, (collector.status() for collector in self._collectors)))

    def survivors(self) -> dict[int, str]:
        """The workers that SIGKILL has not ended yet."""
        pid = self._gpu_sensor.stuck_pid
        return {pid: "NVML"} if pid else {}

    def _link_changed(self, name: str) -> None:
        reading = self._netdev.last_good
        if not name or (reading and any(interface.name == name for interface in reading.interfaces)):
            self._netdev.read_soon()
            self._rdma.read_soon()
