"""Parsers for the values of settings. Each takes text, or a list or mapping of texts from the file."""

import contextlib
import difflib
import ipaddress
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ringwatch.config import host_lists
from ringwatch.model.backends import BACKENDS
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.health import Expect
from ringwatch.model.node import EVERY

Raw = str | list[str] | dict[str, str]

DEFAULT_PORT = 19476
SECONDS_PER_UNIT = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
MAX_SECONDS = 366 * 24 * 3600
MIN_SIZE = 64 << 20  # less would not leave room for a check
WILDCARDS = ("0.0.0.0", "::")
HOST_NAME = re.compile(r"(?!-)[a-z0-9_-]{1,63}(\.(?!-)[a-z0-9_-]{1,63})*\.?")

DNS_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
LABEL_KEY = re.compile(rf"({DNS_LABEL}(\.{DNS_LABEL})*/)?[A-Za-z0-9]([\w.-]{{0,61}}[A-Za-z0-9])?", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class PeerSource(NamedTuple):
    """One entry of `peers`: one agent, or with `expand` every address of a DNS name."""

    host: str
    port: int | None  # None: the port that this agent listens on
    expand: bool = False
    partition: str | None = None  # for the nodes that Slurm lists: their partition, or "" for all
    name: str | None = None  # what to call the agent, if not `host`


KUBERNETES = PeerSource("kubernetes", None)  # means the endpoints of `kubernetes_service`

SLURM = re.compile(r"slurm(?::(?!\d+$)([\w.-]+))?")  # with a number, it is a host and its port


class Service(NamedTuple):
    namespace: str | None  # None: the agent's own
    name: str


def nearest(word: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower().replace("-", "_"), list(valid), n=1, cutoff=0)[0]


def text(raw: Raw) -> str:
    if not isinstance(raw, str):
        raise ValueError(f"expected one value, not a {'list' if isinstance(raw, list) else 'mapping'}")
    if not (value := _trimmed(raw)):
        raise ValueError("the value is empty")
    if not value.isprintable():
        raise ValueError(f"{value!r} has an invisible or control character in it")
    return value


def items(raw: Raw) -> tuple[str, ...]:
    """Parse a YAML list, or text with commas. A mapping's entries come out as KEY=VALUE."""
    if isinstance(raw, dict):
        return tuple(text(f"{key}={value}") for key, value in raw.items())
    parts = [raw] if isinstance(raw, str) else raw
    return tuple(text(item) for part in parts for item in re.split(r"[,;\r\n\t]", part) if _trimmed(item))


def choice(*valid: str) -> Callable[[Raw], str]:
    def parse(raw: Raw) -> str:
        if (value := text(raw).lower()) not in valid:
            raise ValueError(f"{text(raw)!r} is not one of {', '.join(valid)}")
        return value

    return parse


def choices(*valid: str) -> Callable[[Raw], tuple[str, ...]]:
    return lambda raw: tuple(dict.fromkeys(map(choice(*valid), items(raw))))


def boolean(raw: Raw) -> bool:
    return choice("true", "false", "yes", "no", "on", "off", "1", "0")(raw) in ("true", "yes", "on", "1")


def path(raw: Raw) -> Path:
    return Path(os.path.expanduser(text(raw)))  # noqa: PTH111 - Path's own raises on an unknown user


def directory(raw: Raw) -> Path:
    if not path(raw).is_dir():
        raise ValueError(f"{path(raw)} is not a directory")
    return path(raw)


def program(raw: Raw) -> str:
    if not (found := shutil.which(text(raw))):
        raise ValueError(f"{text(raw)} is not a program that can be run")
    return found


def time_span(raw: Raw) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d|)", text(raw), re.ASCII)
    if not match:
        raise ValueError(f"{text(raw)!r} is not a time such as 90, 90s or 5m")
    if (seconds := float(match[1]) * SECONDS_PER_UNIT[match[2]]) > MAX_SECONDS:
        raise ValueError(f"{text(raw)!r} is longer than a year")
    return seconds


def period(raw: Raw) -> float:
    if (seconds := time_span(raw)) < 0.1:
        raise ValueError(f"{text(raw)!r} is too short: the least is 100ms")
    return seconds


def whole_number(maximum: int, minimum: int = 0) -> Callable[[Raw], int]:
    def parse(raw: Raw) -> int:
        match = re.fullmatch(r"0x([0-9a-f]{1,8})|(\d{1,9})", text(raw), re.ASCII | re.IGNORECASE)
        if (
            not match
            or not minimum <= (number := int(match[1], 16) if match[1] else int(match[2])) <= maximum
        ):
            raise ValueError(f"{text(raw)!r} is not a whole number from {minimum} to {maximum}")
        return number

    return parse


def size(raw: Raw) -> int:
    match = re.fullmatch(r"(\d{1,9}) ?(Mi|Gi)B?", text(raw), re.ASCII)
    if not match or (count := int(match[1]) << (20 if match[2] == "Mi" else 30)) < MIN_SIZE:
        raise ValueError(
            f"{text(raw)!r} is not a size such as 512MiB or 1GiB, of at least {MIN_SIZE >> 20}MiB"
        )
    return count


def keyed(raw: Raw, parse_key: Callable[[Raw], str] = text) -> dict[str, str]:
    """Parse `VALUE` for all, `KEY=VALUE` for one, or a list of both."""
    values: dict[str, str] = {}
    for item in items(raw):
        key, _, value = (part.strip() for part in item.rpartition("="))
        key = EVERY if key in ("", EVERY) else parse_key(key)
        if key in values:
            raise ValueError(f"there are two values for {'all' if key == EVERY else key}")
        values[key] = text(value)
    return values


def period_by_backend(raw: Raw) -> dict[str, float]:
    return {backend: period(value) for backend, value in keyed(raw, choice(*BACKENDS)).items()}


def backends(raw: Raw) -> tuple[str, ...]:
    names = choices("auto", "none", *BACKENDS)(raw)
    if not names or ("none" in names and len(names) > 1):
        raise ValueError("expected auto, none, or a list of backends")
    return names


def rails(raw: Raw) -> dict[str, str]:
    devices: dict[str, str] = {}
    taken: set[str] = set()
    for item in items(raw):
        rail, equals, device = (part.strip() for part in item.partition("="))
        device = device if equals else rail
        if not re.fullmatch(r"[^\s=]+=[^\s=]+", f"{rail}={device}"):
            raise ValueError(f"{item!r} is not DEVICE or RAIL=DEVICE")
        if rail in devices or device in taken:
            raise ValueError(f"{item!r} repeats a rail or a device")
        if "/" in device:
            ipaddress.ip_network(device, strict=False)
        devices[rail] = device
        taken.add(device)
    return devices


def cause(raw: Raw) -> str:
    if (name := text(raw).lower()) not in CATALOGUE:
        raise ValueError(
            f"no finding has the cause {text(raw)!r}; the nearest is {nearest(name, CATALOGUE)!r}"
        )
    return name


def rules(raw: Raw) -> tuple[tuple[str, str], ...]:
    """Parse pairs of a cause and a pattern of devices."""
    entries = (item.partition("=") for item in items(raw))
    return tuple((cause(name), text(device) if equals else EVERY) for name, equals, device in entries)


def version(raw: Raw) -> str:
    if not re.fullmatch(r"\d[\w.-]*", text(raw), re.ASCII):
        raise ValueError(f"{text(raw)!r} is not a version such as 580 or 580.65.06")
    return text(raw)


def expectations(raw: Raw) -> Expect:
    counts = dict.fromkeys(("gpus", "nvlinks", "pcie_width", "rails"), whole_number(1024))
    versions = dict.fromkeys(("driver", "firmware", "nccl", "vbios"), version)
    counts |= dict.fromkeys(("link_rate", "power_limit"), whole_number(100_000, minimum=1))
    parsers: dict[str, Callable[[Raw], Any]] = {**counts, "mtu": whole_number(65536, minimum=68), **versions}
    given = keyed(raw, choice(*parsers))
    if EVERY in given:
        raise ValueError(f"{given[EVERY]!r} is not NAME=VALUE, such as gpus=8")
    return Expect(**{name: parsers[name](value) for name, value in given.items()})


def variables(raw: Raw) -> dict[str, str]:
    """Parse environment variables. Their values may hold commas, so only `,NAME=` starts a new one."""
    if isinstance(raw, str):
        raw = re.split(r",\s*(?=[A-Z][A-Z0-9_]*=)", raw) if raw.strip() else []
    entries = [f"{name}={value}" for name, value in raw.items()] if isinstance(raw, dict) else raw
    for entry in entries:
        if not re.match(r"[A-Za-z_]\w*=", text(entry), re.ASCII):
            raise ValueError(f"{entry!r} is not NAME=VALUE")
    return dict(text(entry).split("=", 1) for entry in entries)


def address(raw: Raw) -> Address:
    value = text(raw)
    host, port = _split_host_and_port(f"0.0.0.0{value}" if re.fullmatch(r":\d+", value) else value)
    return Address(host, port or DEFAULT_PORT)


def server_name(raw: Raw) -> str:
    with contextlib.suppress(ValueError):
        host, port = _split_host_and_port(text(raw))
        if port is None:
            return host
    raise ValueError(f"{text(raw)!r} is not a DNS name or an IP address")


def peers(raw: Raw) -> tuple[PeerSource, ...]:
    """Parse a Slurm host list, or a YAML list of them."""
    if isinstance(raw, dict):
        raise ValueError("expected a list of hosts, not a mapping")
    written = _trimmed(raw if isinstance(raw, str) else ",".join(raw))
    sources = []
    for item in host_lists.expand(written) if written.replace(",", "").strip() else ():
        if match := SLURM.fullmatch(item):
            sources.append(PeerSource("slurm", None, partition=match[1] or ""))
            continue
        host, port = _split_host_and_port(item.removeprefix("dns:"))
        if host in WILDCARDS:
            raise ValueError(f"{item!r} is for listening, and not the address of one agent")
        sources.append(PeerSource(host, port, expand=item.startswith("dns:")))
    if KUBERNETES in sources and len(set(sources)) > 1:
        raise ValueError("kubernetes lists every agent, so it cannot be listed with other peers")
    return tuple(dict.fromkeys(sources))


def service(raw: Raw) -> Service:
    if not (match := re.fullmatch(f"(?:({DNS_LABEL})/)?({DNS_LABEL})", text(raw))):
        raise ValueError(f"{text(raw)!r} is not a Service's NAME or NAMESPACE/NAME")
    return Service(match[1], match[2])


def label_key(raw: Raw) -> str:
    if not LABEL_KEY.fullmatch(text(raw)):
        raise ValueError(f"{text(raw)!r} is not the key of a label, such as topology.kubernetes.io/zone")
    return text(raw)


def _trimmed(written: str) -> str:
    """Strip blanks, and the byte order mark that `$(cat file)` leaves in a value."""
    return written.removeprefix("\N{BYTE ORDER MARK}").strip()


def _split_host_and_port(value: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(?:\[([^]]+)\]|([^:]+))(?::(\d{1,5}))?", value, re.ASCII)
    host, port = (match[1] or match[2], match[3]) if match else (value, None)
    if port and not 0 < int(port) < 65536:
        raise ValueError(f"the port of {value!r} is not between 1 and 65535")
    try:
        host = str(ipaddress.ip_address(host))
    except ValueError:
        host = host.lower()
        # A mistyped IPv4 address would pass as a name, and the resolver would guess at it.
        if not HOST_NAME.fullmatch(host) or re.fullmatch(r"[\d.]+", host):
            raise ValueError(f"{value!r} is not HOST, HOST:PORT or [IPV6]:PORT") from None
    return host, int(port) if port else None
