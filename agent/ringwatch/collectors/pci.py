"""The PCI collector: finds the GPUs and RDMA cards on the bus, and keeps a stuck one from delaying the rest.

It also reads what sysfs says of the whole machine: its product, its hypervisor and GPUDirect support.
"""

import asyncio
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ringwatch.blocking import ThreadRunner
from ringwatch.collectors.base import CollectorError
from ringwatch.collectors.pci_device import PciDeviceReader, is_gpu
from ringwatch.collectors.sysfs import FileReader
from ringwatch.model.pci import PciReading

HYPERVISOR_FEATURE = "009F"  # x86's, as the CPUs' module alias lists it
VIRTUAL_PRODUCT = re.compile(
    r"QEMU|KVM|VMware|Xen|OpenStack|Virtual ?Machine|Cloud Hypervisor|Google Compute|Amazon EC2(?!.*\.metal)"
)

PEER_MEMORY = (
    "module/nvidia_peermem",
    "module/nv_peer_mem",
    "module/efa_nv_peermem",
    "kernel/mm/memory_peers/nv_mem",
    "kernel/mm/memory_peers/nv_mem_nc",
)
PROPRIETARY_TAINT = "P"  # NVIDIA's open modules lack it, and only they export DMA-BUFs
FIRST_KERNEL_WITH_DMA_BUF = (5, 12)  # in the RDMA subsystem


def _product_name(sysfs: Path) -> str:
    return FileReader().text(f"{sysfs}/class/dmi/id/product_name")


def _is_virtual_machine(sysfs: Path) -> bool:
    files = FileReader()
    product = f"{files.text(f'{sysfs}/class/dmi/id/sys_vendor')} {_product_name(sysfs)}"
    return (
        HYPERVISOR_FEATURE in files.text(f"{sysfs}/devices/system/cpu/modalias").split(",")
        or bool(files.text(f"{sysfs}/hypervisor/type"))
        or bool(VIRTUAL_PRODUCT.search(product))
    )


def _has_gpudirect(sysfs: Path) -> bool | None:
    """Return whether RDMA cards can reach GPU memory, through a peer memory module or DMA-BUF.

    Return None without NVIDIA's driver, and on an old kernel, which may have a backport of DMA-BUF.
    """
    if any((sysfs / folder).is_dir() for folder in PEER_MEMORY):
        return True
    if (taint := FileReader().value(f"{sysfs}/module/nvidia/taint", str)) is None:
        return None
    if PROPRIETARY_TAINT in taint:
        return False
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return True if release >= FIRST_KERNEL_WITH_DMA_BUF else None


class PciPath(NamedTuple):
    path: tuple[str, ...]  # from the root complex down to the function
    numa_node: str


def pci_path_of(sysfs: Path, address: str) -> PciPath:
    """Return where a device sits on the bus. These reads never reach firmware, so they cannot stall."""
    try:
        return _cached_path(sysfs, address)
    except (CollectorError, FileNotFoundError):
        return PciPath((), "")


@functools.cache
def _cached_path(sysfs: Path, address: str) -> PciPath:
    """Raise for an absent device, which keeps that answer out of the cache."""
    folder = sysfs / "bus/pci/devices" / address
    if not address or not folder.is_symlink():
        raise FileNotFoundError(folder)
    return PciPath(folder.resolve().parts, FileReader().text(f"{folder}/numa_node"))


def is_in_a_pod(sysfs: Path, address: str) -> bool:
    """Detect a card in another network namespace: its `net` or `infiniband` folder is there, but empty."""
    folders = (sysfs / "bus/pci/devices" / address / name for name in ("net", "infiniband"))
    try:
        return bool(address) and any(
            folder.is_dir() and not FileReader().names(str(folder)) for folder in folders
        )
    except CollectorError:
        return True  # unknown, so assume that it is


T = TypeVar("T")
MELLANOX = "0x15b3"
NETWORK_CLASS = "0x02"
TOGETHER_SHARE = 0.25  # of the timeout, for reading all devices on one thread


class _Listing(NamedTuple):
    machine: PciReading
    gpus: list[PciDeviceReader]
    cards: list[PciDeviceReader]


class _Function(NamedTuple):
    """What cannot change while a function is on the bus."""

    vendor: str
    pci_class: str
    reader: PciDeviceReader | None  # for a GPU, or a network card that is no virtual function of this host


class PciCollector:
    """Keeps a reader for each GPU and network card on the bus, and runs the readers on threads."""

    def __init__(self, sysfs: Path, timeout: float, *, exclude: Sequence[str] = ()) -> None:
        self._sysfs = sysfs
        self._folder = sysfs / "bus/pci/devices"
        self._timeout = timeout
        self._exclude = exclude
        self._threads = ThreadRunner()
        self._functions: dict[str, _Function] = {}
        self._rdma_cards: set[str] = set()

    async def read(self) -> PciReading:
        try:
            listing = await self._threads.run("list the PCI bus", self._list_bus, self._timeout)
        except TimeoutError:
            raise CollectorError(f"{self._folder} could not be listed within {self._timeout:g} s") from None
        except OSError as error:
            raise CollectorError(f"cannot read {error.filename}: {error.strerror}") from error
        gpus, cards, redirecting = await asyncio.gather(
            self._read_each("GPUs", listing.gpus, PciDeviceReader.read_gpu),
            self._read_each("cards", listing.cards, lambda card: card.read_card(self._exclude)),
            self._read_each(
                "bridges", listing.cards, lambda card: card.read_redirecting_bridges(listing.gpus)
            ),
        )
        return replace(
            listing.machine,
            gpus=tuple(gpus[gpu] or gpu.unread_gpu() for gpu in listing.gpus),
            cards=tuple(
                replace(cards[card] or card.unread_card(), redirecting_bridges=redirecting[card])
                for card in listing.cards
            ),
        )

    async def close(self) -> None:
        """Nothing stays open between readings."""

    @functools.cached_property
    def _machine(self) -> PciReading:
        sysfs = self._sysfs
        return PciReading(product=_product_name(sysfs), virtual_machine=_is_virtual_machine(sysfs))

    def _list_bus(self) -> _Listing:
        """List the bus. This reads only what the kernel keeps in memory."""
        addresses = sorted(entry.name for entry in self._folder.iterdir()) if self._folder.exists() else []
        functions = {
            address: self._functions.get(address) or self._identify(address) for address in addresses
        }
        self._functions = {address: function for address, function in functions.items() if function}
        gpus, cards, network = [], [], []
        for address, (vendor, pci_class, reader) in self._functions.items():
            if reader and not pci_class.startswith(NETWORK_CLASS):
                gpus.append(reader)
            elif reader:
                network.append(address)
                if vendor == MELLANOX or self._has_had_rdma(address):
                    cards.append(reader)
        gpudirect = _has_gpudirect(self._sysfs) if gpus and cards else None
        machine = replace(self._machine, gpudirect=gpudirect, network_functions=tuple(network))
        return _Listing(machine, gpus, cards)

    def _identify(self, address: str) -> _Function | None:
        folder, files = self._folder / address, FileReader()
        vendor, device, pci_class = (files.text(f"{folder}/{file}") for file in ("vendor", "device", "class"))
        if not all(text.startswith("0x") for text in (vendor, pci_class)):
            return None
        wanted = pci_class.startswith(NETWORK_CLASS) or is_gpu(vendor, pci_class)
        if not wanted or (folder / "physfn").is_symlink():
            return _Function(vendor, pci_class, None)
        return _Function(vendor, pci_class, PciDeviceReader(folder.resolve(), f"{vendor}:{device}"))

    def _has_had_rdma(self, address: str) -> bool:
        if address not in self._rdma_cards and (self._folder / address / "infiniband").is_dir():
            self._rdma_cards.add(address)
        return address in self._rdma_cards

    async def _read_each(
        self, what: str, devices: list[PciDeviceReader], read: Callable[[PciDeviceReader], T]
    ) -> Mapping[PciDeviceReader, T | None]:
        """Read all devices on one thread, which is cheaper. If that is slow, give each its own thread."""

        async def read_alone(device: PciDeviceReader) -> T | None:
            key, timeout = f"read {what} at {device.address}", self._timeout * (1 - TOGETHER_SHARE)
            try:
                return await self._threads.run(key, lambda: read(device), timeout)
            except TimeoutError:
                return None

        if not devices:
            return {}
        try:
            return await self._threads.run(
                f"read {what}", lambda: {each: read(each) for each in devices}, self._timeout * TOGETHER_SHARE
            )
        except TimeoutError:
            return dict(zip(devices, await asyncio.gather(*map(read_alone, devices)), strict=True))
