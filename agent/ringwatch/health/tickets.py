"""Adds to a finding what a ticket needs: where the device sits, its serial, and where its cable leads."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ringwatch.model.findings import Finding
from ringwatch.model.health import Cable, Part
from ringwatch.model.netdev import Interface
from ringwatch.model.nics import Nic


class Locator:
    def __init__(
        self,
        parts: Sequence[Part],
        nics: Sequence[Nic],
        interfaces: Sequence[Interface],
        cabling: Sequence[Cable],
    ) -> None:
        self._parts = parts
        self._nics = nics
        self._interfaces = interfaces
        self._cabling = cabling

    def located(self, finding: Finding) -> Finding:
        details = ", ".join(self._details(finding.device, finding.port)) if finding.device else ""
        return replace(finding, evidence=f"{finding.evidence} [{details}]") if details else finding

    def cables(self) -> tuple[Cable, ...]:
        """Each cable under every name that a finding or a lane may give its device, and with its port."""
        devices = {*(nic.device for nic in self._nics), *(part.device for part in self._parts)}
        return tuple(
            dict.fromkeys(
                replace(cable, device=device, port=self._port_of(cable, device))
                for device in sorted(devices)
                for cable in self._cables_of(device, None)
            )
        )

    def _port_of(self, cable: Cable, device: str) -> int | None:
        ports = (nic.port for nic in self._nics if nic.device == device and nic.port)
        return next((port for port in ports if cable in self._cables_of(device, port)), None)

    def _details(self, device: str, port: int | None) -> Iterator[str]:
        address = self._address_of(device)
        if address:
            yield f"PCI {address}"
        # An interface has no serial of its own, but the RDMA device on the same function has.
        same = (
            part for part in self._parts if part.device == device or (address and part.pci_address == address)
        )
        if serial := next((part.serial for part in same if part.serial), ""):
            yield f"serial {serial}"
        for cable in self._cables_of(device, port):
            yield f"cabled to {cable.switch}" + (f" port {cable.switch_port}" if cable.switch_port else "")

    def _address_of(self, device: str) -> str:
        return next((part.pci_address for part in self._parts if part.device == device), "")

    def _cables_of(self, device: str, port: int | None) -> list[Cable]:
        """Without a port, those of all the device's ports."""
        if not self._cabling:
            return []
        nics = [nic for nic in self._nics if device in (nic.device, nic.netdev) and port in (None, nic.port)]
        ports = [nic for nic in nics if nic.port]
        if not ports:
            return self._written_as(device, self._address_of(device))
        own = [cable for nic in ports for cable in self._cables_of_port(nic)]
        is_whole_device = port is None and ports[0].device == device
        more = self._written_as(device, self._address_of(device)) if is_whole_device else []
        return [cable for cable in self._cabling if cable in own or cable in more]

    def _cables_of_port(self, nic: Nic) -> list[Cable]:
        own = self._written_as(f"{nic.device}:{nic.port}", nic.netdev)
        of_device = self._written_as(nic.device, self._address_of(nic.device))
        ports = [each.port for each in self._nics if each.device == nic.device and each.port]
        if len(ports) == 1:
            return own + of_device
        # Of several ports, the device's name alone means the first, unless it has several cables.
        return own or (of_device if nic.port == min(ports) and len(of_device) == 1 else [])

    def _written_as(self, *given: str) -> list[Cable]:
        """The cables that the file lists under these names, or under those of a bond's members."""
        names = {*given, *(each.name for each in self._interfaces if each.master and each.master in given)}
        # lspci leaves out the domain, and nvidia-smi and people write capitals.
        spellings = {form for name in names if name for form in (name.lower(), name.removeprefix("0000:"))}
        return [cable for cable in self._cabling if cable.device.lower() in spellings]
