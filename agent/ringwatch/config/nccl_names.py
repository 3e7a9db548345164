"""The grammar of NCCL_IB_HCA and NCCL_SOCKET_IFNAME: `[^][=]name[:port],...`."""

import re
from typing import NamedTuple, Self

STRAY = re.compile(r"""[\^=\s"';#*]""")  # which NCCL takes for part of a name


class Entry(NamedTuple):
    name: str
    port: int | None

    def __str__(self) -> str:
        return self.name if self.port is None else f"{self.name}:{self.port}"


class NameList(NamedTuple):
    entries: tuple[Entry, ...]
    excludes: bool
    exact: bool

    @classmethod
    def parse(cls, text: str, most: int) -> Self:
        """`^` and `=` count only at the very start, in that order, and cover the whole list."""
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
    """What a list with stray characters was probably meant to be."""
    bare = text.partition("#")[0].strip(" \t\r\"'")
    signs = bare[: len(bare) - len(bare.lstrip("^="))]
    return "".join(sign for sign in "^=" if sign in signs) + ",".join(re.findall(r"[\w.:-]+", bare))


def _port(text: str) -> int | None:
    """As C's atoi reads it. NCCL takes -1 for any port."""
    digits = re.match(r"\s*[-+]?\d{1,99}", text, re.ASCII)
    number = int(digits[0]) if digits else 0
    return number if text and number != -1 else None
