"""Finds members by the names that operators know them by."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping


class Names:
    """A member answers to its node name, to its entry in `peers`, and to either without port or domain."""

    def __init__(self, members: Iterable[str], nodes: Mapping[str, str]) -> None:
        """`nodes` holds the node names that are known, by member."""
        self._exact: dict[str, list[str]] = defaultdict(list)
        self._loose: dict[str, list[str]] = defaultdict(list)
        self._usual = []
        for member in members:
            node, host = nodes.get(member, member).lower(), host_of(member).lower()
            self._usual.append(nodes.get(member, host_of(member)))
            for name in {node, member.lower()}:
                self._exact[name].append(member)
            for name in {host, _short(host), _short(node)}:
                self._loose[name].append(member)

    def find(self, name: str) -> list[str]:
        """A host may have several agents."""
        return self._exact.get(name.lower()) or self._loose.get(name.lower(), [])

    def nearest(self, name: str) -> str | None:
        return next(iter(difflib.get_close_matches(name, self._usual, n=1)), None)


def host_of(member: str) -> str:
    host, _, port = member.rpartition(":")
    return host.strip("[]") if host and port.isdecimal() else member


def _short(host: str) -> str:
    first = host.partition(".")[0]
    return host if first.isdecimal() or ":" in host else first
