"""Finds NVIDIA GPUs and NVSwitches on the PCI bus, which works without a driver."""

from pathlib import Path

from msgspec import Struct

from ringwatch.sensors.pci_device import NVIDIA, is_gpu, is_passed_through
from ringwatch.sensors.sysfs import FileReader, link_name


class GpuBus(Struct, frozen=True):
    drivers: dict[str, str] = {}  # of each GPU, by address; empty for none
    nvswitches: int = 0

    @property
    def of_host(self) -> tuple[str, ...]:
        return tuple(address for address, driver in self.drivers.items() if not is_passed_through(driver))

    @property
    def passed_through(self) -> tuple[str, ...]:
        """Those that are handed to virtual machines."""
        return tuple(address for address, driver in self.drivers.items() if is_passed_through(driver))

    @property
    def driven(self) -> tuple[str, ...]:
        """Those that NVIDIA's driver has accepted."""
        return tuple(address for address, driver in self.drivers.items() if driver == "nvidia")


def scan_bus(sysfs: Path) -> GpuBus:
    """This blocks: keep it off the event loop."""
    files, devices = FileReader(), f"{sysfs}/bus/pci/devices"
    drivers, nvswitches = {}, 0
    for address in files.names(devices):
        folder = f"{devices}/{address}"
        vendor, pci_class = files.text(f"{folder}/vendor"), files.text(f"{folder}/class")
        if is_gpu(vendor, pci_class) and not link_name(f"{folder}/physfn"):  # a vGPU host's virtual function
            drivers[address] = link_name(f"{folder}/driver")
        elif vendor == NVIDIA and link_name(f"{folder}/driver") == "nvidia-nvswitch":
            nvswitches += 1
    return GpuBus(drivers, nvswitches)
