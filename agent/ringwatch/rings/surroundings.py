"""What rings need from the world. The daemon supplies the real thing, and the simulator a model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from ringwatch.model.backends import Backend, Timing
from ringwatch.model.findings import Finding
from ringwatch.model.place import Place
from ringwatch.model.preflight import LinkChanges
from ringwatch.model.rings import Lane, Member, Mismatch, Offers, Plan, Reports, Waiver
from ringwatch.rings.protocol import Request

Reply = TypeVar("Reply")


class PeerError(Exception):
    """A peer did not answer, or not in a way that can be used. It says nothing about any rail."""

    mismatch: Mismatch | None = None


class Network(Protocol):
    async def call(self, member: Member, request: Request, reply: type[Reply], timeout: float) -> Reply:
        """Return the peer's reply within the timeout, or raise PeerError."""


class Cluster(Protocol):
    @property
    def me(self) -> Member: ...

    @property
    def place(self) -> Place:
        """This agent's own."""

    @property
    def members(self) -> dict[str, Member]:
        """By name, this agent included. It is replaced, never changed."""


class Probe(Protocol):
    async def offer(self) -> Offers: ...

    async def run(self, plans: Mapping[str, Plan]) -> Reports: ...


class Prober(Protocol):
    """One backend on this node."""

    backend: Backend
    timing: Timing

    def lanes(self, waiver: Waiver | None = None) -> dict[str, Lane]:
        """By rail."""

    def open(self, rails: Sequence[str], waiver: Waiver | None = None) -> Probe: ...

    async def close(self, probe: Any) -> None:
        """End a probe that `open` returned."""


class LinkWatch(Protocol):
    async def look(self) -> LinkChanges:
        """Wait for fresh readings, and tell what has happened since the first look."""


class Health(Protocol):
    """What a probe on request needs of this node's health."""

    def prepared(self, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        """With what a ticket needs, and without those that the operator has turned off."""

    def watch_links(self) -> LinkWatch: ...

    async def clear_links(self) -> tuple[Sequence[Finding], Sequence[Finding]]:
        """Return the latched link findings that it has cleared, and the link findings that stand."""
