"""Reads one GPU or card on the PCI bus, and the bridges above it. A read blocks during a device's reset."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile, zip_longest
from pathlib import Path

from msgspec.structs import replace

from ringwatch.collectors.sysfs import PCI_ADDRESS, FileReader, link_name
from ringwatch.model.pci import CardState, PciCard, PciDevice, PcieLink

NO_ANSWER = 0xFFFF_FFFF
FIRST_EXTENDED_CAPABILITY = 0x100
MAX_CAPABILITIES = 64  # a corrupt list can be a loop
ACS = 0x000D
ACS_REDIRECT = 0b0000_1100  # of requests, and of completions
ACS_DIRECT_TRANSLATED = 0b0100_0000  # lets cards with address translation pass the redirection


class ConfigSpace:
    """Reads single registers of a function's configuration space. Reading all of it takes milliseconds.

    Each method returns None if it cannot read: without CAP_SYS_ADMIN the file ends after 64 bytes.
    """

    def __init__(self, folder: str) -> None:
        self._path = f"{folder}/config"
        self._acs_offset: int | None = None  # 0 if the function has no ACS

    def answers(self) -> bool | None:
        identity = self._register(0)
        return None if identity is None else identity != NO_ANSWER

    def redirects_peer_traffic(self) -> bool | None:
        if self._acs_offset is None:
            self._acs_offset = self._find(ACS)
        if self._acs_offset is None:
            return None
        if self._acs_offset == 0:
            return False
        if (register := self._register(self._acs_offset + 4)) is None or register == NO_ANSWER:
            return None
        control = register >> 16
        return bool(control & ACS_REDIRECT) and not control & ACS_DIRECT_TRANSLATED

    def _find(self, capability: int) -> int | None:
        offset = FIRST_EXTENDED_CAPABILITY
        for _ in range(MAX_CAPABILITIES):
            if (header := self._register(offset)) is None or header == NO_ANSWER:
                return None
            if header & 0xFFFF == capability:
                return offset
            if (offset := header >> 20 & 0xFFC) < FIRST_EXTENDED_CAPABILITY:
                return 0
        return None

    def _register(self, offset: int) -> int | None:
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                content = os.pread(descriptor, 4, offset)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        return int.from_bytes(content, "little") if len(content) == 4 else None


NVIDIA = "0x10de"
GPU_CLASSES = ("0x0300", "0x0302")  # VGA and 3D controllers; an NVSwitch is 0x0680
PASS_THROUGH_DRIVER = re.compile(r".*vfio.pci|pci-stub|pciback|igb_uio|uio_pci_generic")
VIRTUAL_FUNCTIONS = {f"0x15b3:0x{device:x}" for device in (0x1004, *range(0x1012, 0x101F, 2))}
CHILDREN = ("infiniband", "net")  # The first that a card has shows whether a pod has it.
WIDTHS = (1, 2, 4, 8, 12, 16, 32)  # a device that does not answer shows 63 or 255
SPEED = re.compile(r"(\d{1,3}(?:\.\d)?) GT/s")  # 32.0 GT/s PCIe


def is_gpu(vendor: str, pci_class: str) -> bool:
    return vendor == NVIDIA and pci_class.startswith(GPU_CLASSES)


def is_passed_through(driver: str) -> bool:
    return bool(PASS_THROUGH_DRIVER.fullmatch(driver))


class _LinkReader:
    """Reads the width and speed of one PCIe link, and caches the most that both ends can do."""

    def __init__(self, port: Path | None, device: Path) -> None:
        """`port` is the bridge above the device, which a virtual machine may hide."""
        self._port, self._device = port, device
        self._files = FileReader()
        self._maxima: dict[str, float] = {}

    def read(self) -> PcieLink:
        max_width = self._maximum("max_link_width", _parse_width)
        return PcieLink(
            address=self._device.name,
            width=self._files.value(f"{self._device}/current_link_width", _parse_width),
            speed=self._files.value(f"{self._device}/current_link_speed", _parse_speed),
            max_width=int(max_width) if max_width else None,
            max_speed=self._maximum("max_link_speed", _parse_speed),
        )

    @cached_property
    def port_width(self) -> int | None:
        return self._files.value(f"{self._port}/max_link_width", _parse_width) if self._port else None

    def _maximum(self, file: str, parse: Callable[[str], float]) -> float | None:
        if self._port and file not in self._maxima:
            above, below = (self._files.value(f"{end}/{file}", parse) for end in (self._port, self._device))
            if above and below:
                self._maxima[file] = min(above, below)
        return self._maxima.get(file)


class PciDeviceReader:
    """Reads one GPU or card. The PCI collector keeps it for as long as the device is on the bus."""

    def __init__(self, folder: Path, model: str) -> None:
        """`folder` is the device's resolved path, under /sys/devices."""
        self.address = folder.name
        self._folder, self._model = folder, model
        self._files = FileReader()
        above = list(takewhile(lambda parent: PCI_ADDRESS.fullmatch(parent.name), folder.parents))
        self.bridges = tuple(bridge.name for bridge in reversed(above))
        # A cable or trace joins every second pair. The pairs between them lie inside a switch.
        hops = zip_longest(above[::2], [folder, *above[1::2]])
        self._links = [_LinkReader(port, device) for port, device in hops if port or device == folder]
        self._config = ConfigSpace(str(folder))
        self.bridge_configs = {bridge.name: ConfigSpace(str(bridge)) for bridge in above}
        self._names = frozenset([self.address])  # kept, since a card that dies loses its names

    def unread_gpu(self) -> PciDevice:
        return PciDevice(address=self.address, model=self._model, bridges=self.bridges)

    def unread_card(self) -> PciCard:
        return PciCard(
            address=self.address,
            model=self._model,
            bridges=self.bridges,
            virtual_function=self._model in VIRTUAL_FUNCTIONS,
        )

    def read_gpu(self) -> PciDevice:
        """Read the links above the GPU's own. NVML reads that one, and reading it here would wake the GPU."""
        return replace(
            self.unread_gpu(),
            links=tuple(link.read() for link in self._links[1:]),
            port_width=self._links[0].port_width,
            passed_through=is_passed_through(link_name(f"{self._folder}/driver")),
        )

    def read_card(self, exclude: Sequence[str]) -> PciCard:
        card = self.unread_card()
        state = self._state(exclude, is_virtual=card.virtual_function)
        has_links = state is not CardState.EXCLUDED and not card.virtual_function
        return replace(
            card,
            state=state,
            links=tuple(link.read() for link in self._links) if has_links else (),
            passed_through=state is CardState.PASSED_THROUGH,
        )

    def read_redirecting_bridges(self, gpus: Iterable["PciDeviceReader"]) -> tuple[str, ...] | None:
        """Return the bridges whose ACS redirects this card's traffic to GPUs under the same root port."""
        on_the_way = {
            bridge: config
            for gpu in gpus
            if gpu.bridges[:1] == self.bridges[:1]
            for bridge, config in (gpu.bridge_configs | self.bridge_configs).items()
            if (bridge in gpu.bridges) != (bridge in self.bridges)
        }
        answers = {bridge: config.redirects_peer_traffic() for bridge, config in on_the_way.items()}
        redirecting = tuple(sorted(bridge for bridge, redirects in answers.items() if redirects))
        return None if not redirecting and None in answers.values() else redirecting

    def _state(self, exclude: Sequence[str], *, is_virtual: bool) -> CardState | None:
        entries = self._files.names(str(self._folder))
        # A device in another network namespace is hidden here, but the folder that holds it is not.
        children = [self._files.names(f"{self._folder}/{kind}") for kind in CHILDREN if kind in entries]
        self._names = self._names.union(*children)
        driver = link_name(f"{self._folder}/driver")
        if any(fnmatchcase(name, pattern) for name in self._names for pattern in exclude):
            return CardState.EXCLUDED
        if not entries:
            return None  # It has just left the bus.
        if is_passed_through(driver):
            return CardState.PASSED_THROUGH
        if not is_virtual and self._config.answers() is False:  # a VF has no identity register of its own
            return CardState.SILENT
        if children:
            return CardState.PRESENT if children[0] else CardState.IN_POD
        if not driver:
            return CardState.NO_DRIVER
        has_started = driver != "mlx5_core" or any(entry.startswith("mlx5_core.") for entry in entries)
        return CardState.PRESENT if has_started else CardState.NOT_STARTED


def _parse_width(text: str) -> int:
    if int(text) not in WIDTHS:
        raise ValueError(f"{text} is not a link's width")
    return int(text)


def _parse_speed(text: str) -> float:
    if not (match := SPEED.match(text)):
        raise ValueError(f"{text} is not a link's speed")
    return float(match[1])
