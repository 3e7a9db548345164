"""Reads the cabling file, compares it with what the ports see, and locates the devices of findings.

The file is a CSV table, as a spreadsheet or an inventory system saves it.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import webencodings
from msgspec.structs import replace

from ringwatch.config.settings import SettingsError
from ringwatch.config.sources import read_file
from ringwatch.config.values import nearest
from ringwatch.model.findings import Finding
from ringwatch.model.health import Cable, DeviceIdentity
from ringwatch.model.network import Interface
from ringwatch.model.node import Nic
from ringwatch.model.switches import SwitchPort

REQUIRED = ("device", "switch", "switch_port")
COLUMNS = ("node", *REQUIRED)
ALIASES = dict.fromkeys(("host", "hostname", "host_name", "node_name"), "node") | {
    "switchport": "switch_port"
}
DELIMITERS = ",;\t"
HEADER = re.compile(rf'(^|[{DELIMITERS}])[ "]*device[ "]*([{DELIMITERS}]|$)', re.IGNORECASE)
MAX_BYTES = 16 << 20


class _LineError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_cabling(file: Path | None, node: str) -> tuple[Cable, ...]:
    """Return this node's cables. Other nodes' lines are checked too, so that any node finds a mistake."""
    if file is None:
        return ()
    content = read_file("cabling", file, MAX_BYTES)
    if len(content) > MAX_BYTES:
        raise SettingsError(f"the cabling file {file} is larger than {MAX_BYTES >> 20} MiB")
    text, _ = webencodings.decode(content, webencodings.UTF8)
    try:
        return tuple(cable for owner, cable in _cables(text) if _is_node(owner, node))
    except _LineError as error:
        raise SettingsError(f"{file}, {error}") from None


def _is_node(written: str, node: str) -> bool:
    """Whether a row is for this node. A short name matches a full one, but two full names must be equal."""
    own = node.lower()
    return written in ("", own, own.partition(".")[0]) or written.partition(".")[0] == own


def _cables(text: str) -> Iterator[tuple[str, Cable]]:
    rows = _rows(text)
    columns = _columns(*next(rows, (1, [])))
    seen: dict[tuple[str, str], tuple[int, Cable]] = {}
    for line, cells in rows:
        row = _checked(line, cells, columns)
        if not row["switch"] and not row["switch_port"]:
            continue  # an inventory lists uncabled ports too
        node = row.get("node", "").lower()
        cable = Cable(device=row["device"], switch=row["switch"], switch_port=row["switch_port"])
        first_line, first = seen.setdefault((node, cable.device), (line, cable))
        if first != cable:
            raise _LineError(line, f"{cable.device} is cabled elsewhere on line {first_line}")
        if first_line == line:
            yield node, cable


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank, from the header on, each with the number of its first line."""
    lines = ["\n" if re.match(r"\s*#|sep=.$", line) else line for line in io.StringIO(text, newline=None)]
    title_lines = next((number for number, line in enumerate(lines) if HEADER.search(line)), 0)
    lines[:title_lines] = ["\n"] * title_lines
    header = next((line for line in lines if line.strip()), "")
    reader = csv.reader(
        lines, delimiter=max(DELIMITERS, key=header.count), skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise _LineError(line, f"this is not CSV: {error}") from None


def _columns(line: int, header: list[str]) -> list[str]:
    names = (re.sub(r"[\s-]+", "_", cell.lower()) for cell in header)
    columns = [ALIASES.get(name, name) for name in names]
    if "switch_port" not in columns:
        columns = ["switch_port" if name == "port" else name for name in columns]
    for name in COLUMNS:
        if columns.count(name) > 1:
            raise _LineError(line, f"the header has the column {name} twice")
        if name in REQUIRED and name not in columns:
            raise _LineError(line, f"the header has no column {name}; it should be {','.join(COLUMNS)}")
    # Without this check, a misspelt column would give every node the cables of all.
    if "node" not in columns and (others := set(columns) - {*COLUMNS, ""}):
        raise _LineError(line, f"the header has no column node; the nearest is {nearest('node', others)!r}")
    return columns


def _checked(line: int, cells: list[str], columns: list[str]) -> dict[str, str]:
    row = dict(zip(columns, cells, strict=False))
    if any(cells[len(columns) :]) or any(name not in row for name in columns if name in COLUMNS):
        raise _LineError(line, f"it has {len(cells)} fields, and the header has {len(columns)}")
    row = {name: value for name, value in row.items() if name in COLUMNS}
    for name, value in row.items():
        if not value.isprintable():
            raise _LineError(line, f"the {name} {value!r} has an invisible or control character in it")
        if not value and (name in ("node", "device") or (name == "switch" and row["switch_port"])):
            raise _LineError(line, f"the {name} is empty")
    return row


def is_same_switch(written: str, seen: SwitchPort) -> bool:
    """Whether a person's name for a switch, such as `Leaf 7`, means the one that says `leaf-07.dc`."""
    if re.sub(r"^0x|[:.-]", "", written.lower()) == re.sub(r"^0x|[:.-]", "", seen.switch_id.lower()):
        return True
    # Some switches add their serial number, in brackets.
    one, other = (
        [_words(label) for label in name.partition("(")[0].split(".")] for name in (written, seen.switch)
    )
    return all(a == b for a, b in zip(one, other, strict=False))


def is_same_port(written: str, seen: SwitchPort) -> bool:
    """Whether a person's name for a port, such as `1/12`, may mean the one that says `Ethernet1/12`."""
    names = [seen.switch_port, *([] if " " in seen.port_alias else [seen.port_alias])]
    return not written or any(
        _words(written) == _words(name) or _end_alike(_numbers(written), _numbers(name)) for name in names
    )


def _words(name: str) -> list[str]:
    return [word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", name.lower())]


def _numbers(name: str) -> list[str]:
    return [word for word in _words(name) if word.isdecimal()]


def _end_alike(one: list[str], other: list[str]) -> bool:
    """Whether two ports' numbers match. People leave out the slot before them, and the first lane after."""
    short, long = sorted((one, other), key=len)
    forms = [long, long[:-1]] if long[-1:] in (["0"], ["1"]) else [long]
    return bool(short) and any(form[-len(short) :] == short for form in forms)


def is_as_listed(cable: Cable, seen: SwitchPort) -> bool:
    return is_same_switch(cable.switch, seen) and is_same_port(cable.switch_port, seen)


def far_end(cable: Cable) -> str:
    return cable.switch + (f" port {cable.switch_port}" if cable.switch_port else "")


def places_of(nic: Nic, interfaces: Sequence[Interface]) -> set[str]:
    """Return the places, as in `SwitchPort`, at which the NIC's cables may end."""
    if nic.link_layer == "InfiniBand":
        return {f"{nic.device}:{nic.port}"}
    # A RoCE port that has no address may show no interface.
    on_card = (each.name for each in interfaces if each.pci_address == nic.pci_address != "")
    return _with_lower([nic.netdev] if nic.netdev else on_card, interfaces)


def _with_lower(names: Iterable[str], interfaces: Sequence[Interface]) -> set[str]:
    """Add the interfaces beneath these: a VLAN's parent, and the members of a bond or bridge."""
    found, lower = set[str](), set(names) - {""}
    while lower:
        found |= lower
        parents = {each.parent for each in interfaces if each.name in lower and each.parent}
        lower = (parents | {each.name for each in interfaces if each.master in lower}) - found
    return found


class Comparison(NamedTuple):
    """A cable in the file, and what its port sees. A bond sees several switch ports."""

    nic: Nic
    listed: Cable
    seen: list[SwitchPort]

    @property
    def agrees(self) -> bool:
        return any(is_as_listed(self.listed, each) for each in self.seen)


def names_match(comparisons: Sequence[Comparison]) -> bool | None:
    """Whether the file has the switches' own names for at least half of the cables, or None with no cables.

    Two cables that have changed places still have the right names.
    """
    known = [
        any(is_as_listed(other.listed, seen) for other in (each, *comparisons) for seen in each.seen)
        for each in comparisons
    ]
    return 2 * sum(known) >= len(known) if known else None


@dataclass
class Locator:
    """Looks up a device's address, serial and cables. The health monitor builds it from the inventory."""

    parts: Sequence[DeviceIdentity]
    nics: Sequence[Nic]
    interfaces: Sequence[Interface]
    cabling: Sequence[Cable]
    switch_ports: Sequence[SwitchPort] = ()

    def located(self, finding: Finding) -> Finding:
        details = ", ".join(self._details(finding.device, finding.port)) if finding.device else ""
        return replace(finding, evidence=f"{finding.evidence} [{details}]") if details else finding

    def cables(self) -> tuple[Cable, ...]:
        """Return each cable, with its port, under every name that a finding or a lane may give its device."""
        devices = {*(nic.device for nic in self.nics), *(part.device for part in self.parts)}
        return tuple(
            dict.fromkeys(
                replace(cable, device=device, port=self._port_of(cable, device))
                for device in sorted(devices)
                for cable in self._cables_of(device, None)
            )
        )

    def seen_cables(self) -> tuple[Cable, ...]:
        """Return each NIC's cables as the switches report them, and not as the file lists them."""
        return tuple(
            Cable(device=nic.device, port=nic.port, switch=each.switch_name, switch_port=each.switch_port)
            for nic in self.nics
            for each in self._seen_by([nic])
        )

    def comparisons(self) -> list[Comparison]:
        """Pair each cable in the file with what its port sees, if it sees a switch."""
        candidates: dict[Cable, list[Nic]] = {}
        for nic in self.nics if self.cabling and self.switch_ports else ():
            for cable in self._cables_of(nic.device, nic.port):
                candidates.setdefault(cable, []).append(nic)
        # Take a bond's member before the bond, and an RDMA port before its interface.
        chosen = {
            cable: min(nics, key=lambda nic: (len(self._seen_by([nic])), nic.port is None))
            for cable, nics in candidates.items()
        }
        return [
            Comparison(nic, cable, seen) for cable, nic in chosen.items() if (seen := self._seen_by([nic]))
        ]

    def _seen_by(self, nics: Iterable[Nic]) -> list[SwitchPort]:
        if not self.switch_ports:
            return []
        places = {place for nic in nics for place in places_of(nic, self.interfaces)}
        return [each for each in self.switch_ports if each.place in places]

    def _nics_of(self, device: str, port: int | None) -> list[Nic]:
        return [nic for nic in self.nics if device in (nic.device, nic.netdev) and port in (None, nic.port)]

    def _port_of(self, cable: Cable, device: str) -> int | None:
        ports = (nic.port for nic in self.nics if nic.device == device and nic.port)
        return next((port for port in ports if cable in self._cables_of(device, port)), None)

    def _details(self, device: str, port: int | None) -> Iterator[str]:
        address = self._address_of(device)
        if address:
            yield f"PCI {address}"
        # An interface has no serial of its own, but the RDMA device on the same function has.
        same = (
            part for part in self.parts if part.device == device or (address and part.pci_address == address)
        )
        if serial := next((part.serial for part in same if part.serial), ""):
            yield f"serial {serial}"
        seen = self._seen_by(self._nics_of(device, port))
        yield from (f"cabled to {each.switch_name} port {each.switch_port}" for each in seen)
        for cable in self._cables_of(device, port):
            if not any(is_as_listed(cable, each) for each in seen):
                yield f"{'listed as' if seen else 'cabled to'} {far_end(cable)}"

    def _address_of(self, device: str) -> str:
        return next((part.pci_address for part in self.parts if part.device == device), "")

    def _cables_of(self, device: str, port: int | None) -> list[Cable]:
        """Return the port's cables, or those of all the device's ports if `port` is None."""
        if not self.cabling:
            return []
        ports = [nic for nic in self._nics_of(device, port) if nic.port]
        if not ports:
            return self._written_as(device, self._address_of(device))
        own = [cable for nic in ports for cable in self._cables_of_port(nic)]
        is_whole_device = port is None and ports[0].device == device
        more = self._written_as(device, self._address_of(device)) if is_whole_device else []
        return [cable for cable in self.cabling if cable in own or cable in more]

    def _cables_of_port(self, nic: Nic) -> list[Cable]:
        own = self._written_as(f"{nic.device}:{nic.port}", nic.netdev)
        of_device = self._written_as(nic.device, self._address_of(nic.device))
        ports = [each.port for each in self.nics if each.device == nic.device and each.port]
        if len(ports) == 1:
            return own + of_device
        # Of several ports, the device's name alone means the first, unless it has several cables.
        return own or (of_device if nic.port == min(ports) and len(of_device) == 1 else [])

    def _written_as(self, *given: str) -> list[Cable]:
        """Return the cables that the file lists under these names, or under those of a bond's members."""
        names = {*given, *(each.name for each in self.interfaces if each.master and each.master in given)}
        # lspci leaves out the domain, and nvidia-smi and people write capitals.
        spellings = {form for name in names if name for form in (name.lower(), name.removeprefix("0000:"))}
        return [cable for cable in self.cabling if cable.device.lower() in spellings]
