"""Reads NCCL's variables as NCCL does: from the environment, and then from the nccl.conf files.

The agent uses them to probe what jobs use, and `doctor` to find mistakes in them.
"""

import contextlib
import functools
import os
import pwd
import re
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import NamedTuple, Self

from ringwatch.config.settings import Settings

Version = tuple[int, ...]

NEWEST = (2, 30, 7)  # assumed when the library does not load
CONF_FILE, FIRST_WITH_CONF_FILE = "NCCL_CONF_FILE", (2, 23)
SYSTEM_FILE = Path("/etc/nccl.conf")
MAX_FILE_BYTES = 1 << 20

HCA, GID_INDEX = "NCCL_IB_HCA", "NCCL_IB_GID_INDEX"
MAX_DEVICES = 32
STRAY = re.compile(r"""[\^=\s"';#*]""")  # NCCL reads these as part of a name
C_NUMBER = re.compile(r"\s*([-+]?)(0[xX][0-9a-fA-F]+|0[0-7]*|[0-9]{1,20})", re.ASCII)


class Entry(NamedTuple):
    name: str
    port: int | None

    def __str__(self) -> str:
        return self.name if self.port is None else f"{self.name}:{self.port}"


class NameList(NamedTuple):
    """The value of NCCL_IB_HCA or NCCL_SOCKET_IFNAME: `[^][=]name[:port],...`."""

    entries: tuple[Entry, ...]
    excludes: bool
    exact: bool

    @classmethod
    def parse(cls, text: str, most: int) -> Self:
        """Parse the list. `^` and `=` count only at the very start, in that order, and cover all of it."""
        after_caret = text.removeprefix("^")
        fields = (entry.split(":") for entry in after_caret.removeprefix("=").split(","))
        entries = [Entry(name, _port(rest[0]) if rest else None) for name, *rest in fields if name]
        return cls(tuple(entries[:most]), text.startswith("^"), after_caret.startswith("="))

    def selects(self, name: str, port: int | None = None) -> bool:
        listed = not self.entries or any(self.matches(entry, name, port) for entry in self.entries)
        return listed != self.excludes

    def matches(self, entry: Entry, name: str, port: int | None = None) -> bool:
        same_port = None in (port, entry.port) or port == entry.port
        return same_port and (name == entry.name if self.exact else name.startswith(entry.name))


def is_garbled(text: str) -> bool:
    return bool(STRAY.search(text.removeprefix("^").removeprefix("=")))


def tidied(text: str) -> str:
    """Return what a list with stray characters was probably meant to be."""
    bare = text.partition("#")[0].strip(" \t\r\"'")
    signs = bare[: len(bare) - len(bare.lstrip("^="))]
    return "".join(sign for sign in "^=" if sign in signs) + ",".join(re.findall(r"[\w.:-]+", bare))


def _port(text: str) -> int | None:
    """Read a port number as C's atoi does. To NCCL, -1 means any port."""
    digits = re.match(r"\s*[-+]?\d{1,99}", text, re.ASCII)
    number = int(digits[0]) if digits else 0
    return number if text and number != -1 else None


class Variable(NamedTuple):
    name: str
    value: str
    origin: str = ""  # the file and the line, or empty for the environment

    def __str__(self) -> str:
        value = self.value.replace("\r", "\\r")
        return f"{self.name}={value}" + (f" ({self.origin})" if self.origin else "")


class NcclVariables:
    """The variables that one version of NCCL would see, each with its origin."""

    def __init__(self, environment: Mapping[str, str], version: Version) -> None:
        """Read files that may be on a network disk, so call it off the event loop."""
        self.version = version
        self.files: list[Path] = []
        self.wide_files: list[Path] = []  # in UTF-16, of which NCCL reads nothing
        self.by_name = {name: Variable(name, value) for name, value in environment.items()}
        for path in (_users_file(environment, version), SYSTEM_FILE):
            for variable in self._read(path) if path else ():
                self.by_name.setdefault(variable.name, variable)

    def __getitem__(self, name: str) -> Variable:
        return self.by_name[name]

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def text(self, name: str) -> str:
        return self[name].value if name in self else ""

    def number(self, name: str, default: int) -> int:
        """Read a number as C's strtoll does: `true` is 0, and `010` is 8. One that overflows is unset."""
        if not self.text(name):
            return default
        if not (match := C_NUMBER.match(self.text(name))):
            return 0
        sign, digits = match.groups()
        number = int(sign + digits, 16 if "x" in digits.lower() else 8 if digits.startswith("0") else 10)
        return number if -(2**63) <= number < 2**63 else default

    @property
    def hca_list(self) -> NameList:
        """The RDMA ports that jobs may use. With NCCL_IB_HCA unset it selects every port."""
        return NameList.parse(self.text(HCA), MAX_DEVICES)

    def _read(self, path: Path) -> Iterator[Variable]:
        """Read a file as NCCL does: split each line at its first `=`, and keep blanks and quotes."""
        try:
            with path.open("rb") as file:
                text = file.read(MAX_FILE_BYTES).decode(errors="replace")
        except OSError:
            return
        (self.wide_files if "N\0C\0C\0L" in text else self.files).append(path)
        for number, line in enumerate(text.split("\n"), start=1):
            as_read = line.removesuffix("\r") if self.version >= (2, 30, 7) else line
            name, equals, value = as_read.partition("=")
            if equals and not name.startswith("#"):
                yield Variable(name, value, f"{path}, line {number}")


class JobTraffic(NamedTuple):
    """How the jobs' RDMA traffic is sent. In another queue or partition, a probe would miss their faults."""

    traffic_class: int = 0
    service_level: int = 0
    gid_index: int | None = None
    pkey: int | None = None  # from the setting, which wins over the index
    pkey_index: int = 0  # NCCL_IB_PKEY is a slot of the port's table, not a key
    prefers_ipv6: bool = False
    address_range: IPv4Network | IPv6Network | None = None


def job_variables(settings: Settings) -> NcclVariables:
    """Return the variables that jobs are assumed to have: `nccl_env`, our environment, then the files.

    The files are read once, so only the first call can block.
    """
    environment = {name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "HOME"))}
    return _variables_of(tuple((environment | settings.nccl_env).items()))


def job_traffic(settings: Settings) -> JobTraffic:
    """Take each value from the settings, or else from NCCL's variables. One out of range is unset."""
    variables = job_variables(settings)

    def chosen(setting: int | None, name: str, maximum: int) -> int | None:
        number = variables.number(name, -1) if setting is None else setting
        return number if 0 <= number <= maximum else None

    return JobTraffic(
        traffic_class=chosen(settings.traffic_class, "NCCL_IB_TC", 255) or 0,
        service_level=chosen(settings.service_level, "NCCL_IB_SL", 15) or 0,
        gid_index=chosen(None, GID_INDEX, 255),
        pkey=settings.pkey,
        pkey_index=chosen(None, "NCCL_IB_PKEY", 0xFFFF) or 0,
        prefers_ipv6=variables.text("NCCL_IB_ADDR_FAMILY") == "AF_INET6",
        address_range=_subnet(variables.text("NCCL_IB_ADDR_RANGE")),
    )


def _subnet(text: str) -> IPv4Network | IPv6Network | None:
    try:
        return ip_network(text, strict=False) if "/" in text else None
    except ValueError:
        return None


@functools.cache
def _variables_of(environment: tuple[tuple[str, str], ...]) -> NcclVariables:
    return NcclVariables(dict(environment), NEWEST)


def _users_file(environment: Mapping[str, str], version: Version) -> Path | None:
    if version >= FIRST_WITH_CONF_FILE and (chosen := environment.get(CONF_FILE)):
        return Path(chosen)
    home = environment.get("HOME")
    if version < (2, 30):
        home = None
        with contextlib.suppress(KeyError):  # a container's user may have no entry
            home = pwd.getpwuid(os.getuid()).pw_dir
    return Path(home, ".nccl.conf") if home else None
