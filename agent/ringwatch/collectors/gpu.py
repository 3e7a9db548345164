"""The GPU collector: reads NVML, and compares its list with the PCI bus.

The bus needs no driver, so it shows whether the node has no GPUs or a broken driver.
"""

import contextlib
import os
import time
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ringwatch.blocking import ThreadRunner
from ringwatch.collectors.base import CollectorError
from ringwatch.collectors.nvml_client import NvmlClient, Unavailable
from ringwatch.collectors.pci_device import NVIDIA, is_gpu, is_passed_through
from ringwatch.collectors.sysfs import FileReader, link_name
from ringwatch.model.gpu import Gpu, GpuReading, GpuUse, UnreadableGpu

# On a node without GPUs the pause between attempts doubles: a driver is likeliest to appear soon after boot.
FIRST_PAUSE = 1.0
MAX_PAUSE = 120.0
SCAN_INTERVAL = 300.0  # A scan of the PCI bus reads hundreds of files.

# NVML's return codes. The daemon does not import pynvml, which would cost it megabytes.
NO_PERMISSION = 4
DRIVER_NOT_LOADED = 9
LIBRARY_NOT_FOUND = 12
VERSION_MISMATCH = 18

EXPOSE_GPUS = (
    "in a container, use the NVIDIA runtime (in the chart, runtimeClassName: nvidia) "
    "with NVIDIA_VISIBLE_DEVICES=all and NVIDIA_DRIVER_CAPABILITIES=compute,utility"
)
FIXES = {
    NO_PERMISSION: "let the agent open /dev/nvidia*",
    DRIVER_NOT_LOADED: f"load the nvidia kernel module; {EXPOSE_GPUS}",
    LIBRARY_NOT_FOUND: (
        "install the driver, or put libnvidia-ml.so.1 on LD_LIBRARY_PATH (in the chart, gpu.driverPath); "
        f"{EXPOSE_GPUS}"
    ),
    VERSION_MISMATCH: "reload the nvidia kernel module or reboot, to complete the upgrade of the driver",
}
LOST_ACCESS = (
    "if nvidia-smi works on the host, the GPUs are fine and the agent has lost access to them, "
    "as a container can after `systemctl daemon-reload`; restart the agent's container"
)


class _GpuBus(Struct, frozen=True):
    """The NVIDIA GPUs and NVSwitches on the PCI bus."""

    drivers: dict[str, str] = {}  # of each GPU, by address; empty for none
    nvswitches: int = 0

    @property
    def of_host(self) -> tuple[str, ...]:
        return tuple(address for address, driver in self.drivers.items() if not is_passed_through(driver))

    @property
    def passed_through(self) -> tuple[str, ...]:
        """The GPUs that are passed through to virtual machines."""
        return tuple(address for address, driver in self.drivers.items() if is_passed_through(driver))

    @property
    def driven(self) -> tuple[str, ...]:
        """The GPUs that NVIDIA's driver is bound to."""
        return tuple(address for address, driver in self.drivers.items() if driver == "nvidia")


def _scan(sysfs: Path) -> _GpuBus:
    """Scan the PCI bus. This blocks, so it runs on a thread."""
    files, devices = FileReader(), f"{sysfs}/bus/pci/devices"
    drivers, nvswitches = {}, 0
    for address in files.names(devices):
        folder = f"{devices}/{address}"
        vendor, pci_class = files.text(f"{folder}/vendor"), files.text(f"{folder}/class")
        if is_gpu(vendor, pci_class) and not link_name(f"{folder}/physfn"):  # a vGPU host's virtual function
            drivers[address] = link_name(f"{folder}/driver")
        elif vendor == NVIDIA and link_name(f"{folder}/driver") == "nvidia-nvswitch":
            nvswitches += 1
    return _GpuBus(drivers, nvswitches)


class GpuCollector:
    """Reads all GPUs for its CollectorLoop, and only their use for the admission of probes.

    The two reads may run concurrently, and may be cancelled at any point.
    """

    def __init__(self, sysfs: Path, timeout: float) -> None:
        self._sysfs = sysfs
        self._timeout = timeout
        self._nvml = NvmlClient(timeout)
        self._threads = ThreadRunner()
        self._last_seen: dict[int, Gpu] = {}
        self._pause = FIRST_PAUSE
        self._next_attempt = 0.0
        self._bus = _GpuBus()
        self._next_scan = 0.0
        self._listed_at_scan: set[str] = set()

    @property
    def stuck_pid(self) -> int | None:
        """The pid of a worker that survived SIGKILL. While it exists, reads fail and start no other."""
        return self._nvml.stuck_pid

    async def read(self) -> GpuReading:
        reading = await self._read(use_only=False)
        if reading.every:
            reading = await self._compare_with_bus(reading)
        _check_access(reading)
        self._remember(reading.gpus)
        reading = replace(reading, unreadable=tuple(map(self._identify, reading.unreadable)))
        return replace(
            reading,
            unlisted=self._unlisted(reading),
            passed_through=self._bus.passed_through,
            nvswitches=self._bus.nvswitches,
        )

    async def read_use(self) -> dict[str, GpuUse]:
        """Return each GPU's use, by UUID. A GPU that cannot be opened may be busy, so it fails the read."""
        reading = await self._read(use_only=True)
        if reading.unreadable:
            raise CollectorError(
                "; ".join(f"cannot open GPU {gpu.index}: {gpu.error}" for gpu in reading.unreadable)
            )
        return {gpu.uuid: gpu.use for gpu in reading.gpus}

    async def close(self) -> None:
        """Close the driver. Reads in flight fail, and a later one starts a new worker."""
        await self._nvml.close()

    async def _read(self, *, use_only: bool, afresh: bool = False) -> GpuReading:
        if time.monotonic() < self._next_attempt:
            return GpuReading()
        answer = await self._nvml.read(use_only=use_only, afresh=afresh)
        if isinstance(answer, GpuReading) and (answer.gpus or answer.unreadable):
            self._pause = FIRST_PAUSE
            return answer
        await self._check_that_node_has_no_gpu(answer)
        self._next_attempt = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, MAX_PAUSE)
        return GpuReading()

    async def _check_that_node_has_no_gpu(self, answer: GpuReading | Unavailable) -> None:
        if isinstance(answer, Unavailable):
            problem = f"NVML does not work ({answer.error}): {FIXES.get(answer.code, LOST_ACCESS)}"
            if answer.code not in (LIBRARY_NOT_FOUND, DRIVER_NOT_LOADED):
                raise CollectorError(problem)
        else:
            problem = f"NVML lists none: {EXPOSE_GPUS}"
        await self._scan_bus()
        if addresses := self._bus.of_host:
            raise CollectorError(f"the PCI bus has {len(addresses)} NVIDIA GPU(s), but {problem}")

    async def _compare_with_bus(self, reading: GpuReading) -> GpuReading:
        """Scan the bus now and then, or when NVML's list changes. Restart NVML if the bus has more GPUs."""
        is_due = time.monotonic() >= self._next_scan
        if not is_due and _listed(reading) == self._listed_at_scan:
            return reading
        is_first = not self._listed_at_scan
        self._next_scan = time.monotonic() + SCAN_INTERVAL
        with contextlib.suppress(CollectorError):  # NVML's reading is valid even if the scan fails.
            await self._scan_bus()
        lacks_some = len(self._bus.driven) > len(reading.gpus)
        # After a restart, NVML may no longer list a lost GPU.
        if lacks_some and not is_first and not any(gpu.lost for gpu in reading.unreadable):
            reading = await self._read(use_only=False, afresh=True)
        self._listed_at_scan = _listed(reading)
        return reading

    async def _scan_bus(self) -> None:
        try:
            self._bus = await self._threads.run("pci bus", lambda: _scan(self._sysfs), self._timeout)
        except TimeoutError:
            raise CollectorError(f"the PCI bus under {self._sysfs} did not answer in time") from None

    def _unlisted(self, reading: GpuReading) -> tuple[str, ...]:
        """Return the addresses of the GPUs that the driver has and NVML does not list.

        Return none if NVIDIA_VISIBLE_DEVICES hides some, or if a listed GPU's address is unknown.
        """
        addresses = {gpu.pci_address for gpu in reading.every}
        if os.environ.get("NVIDIA_VISIBLE_DEVICES", "all") != "all" or not addresses < set(self._bus.driven):
            return ()
        return tuple(address for address in self._bus.driven if address not in addresses)

    def _remember(self, gpus: tuple[Gpu, ...]) -> None:
        # Indices can shift when NVML starts again, so forget where these GPUs were before.
        present = {gpu.uuid for gpu in gpus}
        absent = {index: gpu for index, gpu in self._last_seen.items() if gpu.uuid not in present}
        self._last_seen = absent | {gpu.index: gpu for gpu in gpus}

    def _identify(self, gpu: UnreadableGpu) -> UnreadableGpu:
        """Give an unreadable GPU its last known identity, so that its findings and Xids keep their labels."""
        known = self._last_seen.get(gpu.index)
        return replace(gpu, uuid=known.uuid, pci_address=known.pci_address) if known else gpu


def _listed(reading: GpuReading) -> set[str]:
    return {gpu.uuid for gpu in reading.gpus} | {f"unreadable {gpu.index}" for gpu in reading.unreadable}


def _check_access(reading: GpuReading) -> None:
    """Fail the reading if no GPU opens and none is lost or needs a reset: the agent lacks access."""
    unreadable = reading.unreadable
    if unreadable and not reading.gpus and not any(gpu.lost or gpu.needs_reset for gpu in unreadable):
        fix = FIXES[NO_PERMISSION] if unreadable[0].denied else LOST_ACCESS
        raise CollectorError(
            f"NVML can open none of its {len(unreadable)} GPU(s) ({unreadable[0].error}): {fix}"
        )
