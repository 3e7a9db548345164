"""Builds and runs all of the node's collectors."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

from ringwatch.collectors.base import Collector, CollectorError, CollectorLoop, Reading
from ringwatch.collectors.gpu import GpuCollector
from ringwatch.collectors.kmsg import KmsgCollector
from ringwatch.collectors.links import ALL_LINKS, watch_links
from ringwatch.collectors.netdev import NetdevCollector
from ringwatch.collectors.pci import PciCollector
from ringwatch.collectors.rdma import RdmaCollector
from ringwatch.config.nccl import job_traffic
from ringwatch.config.settings import Settings
from ringwatch.model.gpu import GpuReading, GpuUse
from ringwatch.model.snapshot import CollectorStatus, Readings

log = logging.getLogger(__name__)

MIN_TIMEOUT, MAX_TIMEOUT = 2, 10


class CollectorManager:
    """Runs each collector in a loop of its own. The agent and `doctor` take the latest readings from it."""

    def __init__(
        self, settings: Settings, also_interfaces: Sequence[str], changed: Callable[[], None]
    ) -> None:
        sysfs, interval, exclude = settings.sysfs, settings.collect_interval, settings.exclude_devices
        timeout = min(max(interval, MIN_TIMEOUT), MAX_TIMEOUT)
        include = (*settings.include_interfaces, *also_interfaces)
        virtual, traffic = settings.virtual_functions, job_traffic(settings)
        rdma = RdmaCollector(sysfs, timeout, exclude=exclude, virtual_functions=virtual, traffic=traffic)
        netdev = NetdevCollector(sysfs, timeout, include=include, exclude=exclude, virtual_functions=virtual)
        self._collectors: list[CollectorLoop[Any]] = []

        def add(name: str, collector: Collector[Reading]) -> CollectorLoop[Reading]:
            """`name` is the collector's field in `Readings`."""
            loop = CollectorLoop(name, collector, interval, changed)
            if name not in settings.disable_collectors:
                self._collectors.append(loop)
            return loop

        self._gpu_collector = GpuCollector(sysfs, timeout)
        self._gpu = add("gpu", self._gpu_collector)
        self._rdma = add("rdma", rdma)
        self._netdev = add("netdev", netdev)
        self.kernel_log = KmsgCollector(settings.kmsg, lambda: self._gpu.reading)
        add("kmsg", self.kernel_log)
        add("pci", PciCollector(sysfs, timeout, exclude=exclude))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for collector in self._collectors:
                tasks.create_task(collector.run())
            try:
                await watch_links(self._link_changed)
            except OSError as error:
                log.warning("no link events, so a port that drops is seen at the next reading: %s", error)

    async def read_gpu_use(self) -> dict[str, GpuUse]:
        """Read the GPUs' use now, between collections. During a hold it fails, to keep the driver closed."""
        if self._gpu.paused:
            raise CollectorError("a hold keeps the driver closed")
        return await self._gpu_collector.read_use()

    def read_soon(self, names: Sequence[str] = ()) -> None:
        """Have these collectors, or all, read without waiting for the interval."""
        for collector in self._collectors:
            if collector.name in names or not names:
                collector.read_soon()

    async def release_gpus(self) -> None:
        await self._gpu.pause()

    def resume_gpus(self) -> None:
        self._gpu.resume()

    async def first_readings(self) -> None:
        """Return once every collector has answered or failed."""
        for collector in self._collectors:
            await collector.tried.wait()

    def readings(self) -> Readings:
        return Readings(**{each.name: each.reading for each in self._collectors})

    def known_gpus(self) -> GpuReading:
        return self._gpu.last_good or GpuReading()

    def statuses(self) -> tuple[CollectorStatus, ...]:
        return tuple(filter(None, (collector.status() for collector in self._collectors)))

    def unkillable_workers(self) -> dict[int, str]:
        """Return the workers that SIGKILL has not ended yet, by pid."""
        pid = self._gpu_collector.stuck_pid
        return {pid: "NVML"} if pid else {}

    def _link_changed(self, index: int) -> None:
        reading = self._netdev.last_good
        if index == ALL_LINKS or (reading and any(each.index == index for each in reading.interfaces)):
            self._netdev.read_soon()
            self._rdma.read_soon()
