"""What rings need from the world. The daemon supplies the real thing, and the simulator a model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from ringwatch.model.backends import BackendSpec, Timing
from ringwatch.model.findings import Finding
from ringwatch.model.node import Location
from ringwatch.model.protocol import LinkChanges, Request
from ringwatch.model.rings import AdmissionOverride, Lane, Member, Offers, Plan, Reports

Reply = TypeVar("Reply")


class PeerClient(Protocol):
    async def call(self, member: Member, request: Request, reply: type[Reply], timeout: float) -> Reply:
        """Return the peer's reply within the timeout, or raise PeerError."""


class Cluster(Protocol):
    @property
    def me(self) -> Member: ...

    @property
    def place(self) -> Location:
        """This agent's own."""

    @property
    def members(self) -> dict[str, Member]:
        """By name, this agent included. It is replaced, never changed."""


class Probe(Protocol):
    async def offer(self) -> Offers: ...

    async def run(self, plans: Mapping[str, Plan]) -> Reports: ...


class Prober(Protocol):
    """One backend on this node."""

    backend: BackendSpec
    timing: Timing

    def lanes(self, override: AdmissionOverride | None = None) -> dict[str, Lane]:
        """By rail."""

    def open(self, rails: Sequence[str], override: AdmissionOverride | None = None) -> Probe: ...

    async def close(self, probe: Any) -> None:
        """End a probe that `open` returned."""


class SoakWatch(Protocol):
    async def look(self) -> LinkChanges:
        """Wait for fresh readings, and tell what has happened since the first look."""


class Health(Protocol):
    """What a probe on request needs of this node's health."""

    def prepared(self, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        """With what a ticket needs, and without those that the operator has turned off."""

    def watch_links(self) -> SoakWatch: ...

    async def clear_links(self) -> tuple[Sequence[Finding], Sequence[Finding]]:
        """Return the latched link findings that it has cleared, and the link findings that stand."""
