"""Finds NVIDIA GPUs on the PCI bus, which works without a driver."""

from pathlib import Path

from msgspec import Struct

from ringwatch.sensors.base import raise_if_shortage

NVIDIA = "0x10de"
GPU_CLASSES = ("0x0300", "0x0302")  # VGA and 3D controllers; an NVSwitch is 0x0680
PASSTHROUGH = "vfio"  # vfio-pci, and its variants such as nvgrace_gpu_vfio_pci


class GpuBus(Struct, frozen=True):
    drivers: dict[str, str] = {}  # of each GPU, by address; empty for none

    @property
    def of_host(self) -> tuple[str, ...]:
        return tuple(address for address, driver in self.drivers.items() if PASSTHROUGH not in driver)

    @property
    def passed_through(self) -> tuple[str, ...]:
        """Those that are handed to virtual machines."""
        return tuple(address for address, driver in self.drivers.items() if PASSTHROUGH in driver)

    @property
    def driven(self) -> tuple[str, ...]:
        """Those that NVIDIA's driver has accepted."""
        return tuple(address for address, driver in self.drivers.items() if driver == "nvidia")


def scan_bus(sysfs: Path) -> GpuBus:
    """This blocks: keep it off the event loop."""
    drivers = {}
    for device in sorted(sysfs.glob("bus/pci/devices/*")):
        try:
            if _is_gpu(device):
                driver = device / "driver"
                drivers[device.name] = driver.resolve().name if driver.exists() else ""
        except (OSError, UnicodeError) as error:  # A device can be removed while it is read.
            raise_if_shortage(error)
    return GpuBus(drivers)


def _is_gpu(device: Path) -> bool:
    return (
        (device / "vendor").read_text().strip() == NVIDIA
        and (device / "class").read_text().startswith(GPU_CLASSES)
        and not (device / "physfn").exists()  # a vGPU host's virtual function
    )
