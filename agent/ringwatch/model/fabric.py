"""What is known of the switches: a leaf's uplinks, their faults, and the flows that test them."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from ringwatch.model.jobs import MAX_FINDINGS, JobFinding
from ringwatch.model.switches import KnownLeaf


class UplinkState(StrEnum):
    """Worst first."""

    DOWN = "down"
    LOSSY = "lossy"
    UNTESTED = "untested"
    OK = "ok"


class FabricScope(StrEnum):
    UPLINK = "uplink"
    SPINE = "spine"


class Uplink(Struct, frozen=True, omit_defaults=True):
    link: str  # the far end's address, or on InfiniBand its GUID and port
    state: UplinkState
    detail: str = ""


class FabricFault(Struct, frozen=True, omit_defaults=True, kw_only=True):
    scope: FabricScope
    kind: UplinkState  # `down` or `lossy`
    link: str  # as in `Uplink`; empty if only the leaf is known
    evidence: str
    since: float = 0
    aliases: tuple[str, ...] = ()  # a spine's other addresses, by which other leaves may name it


class Limit(StrEnum):
    """Why a leaf's uplinks are not tested one by one. docs/fabric.md explains each."""

    NO_OTHER_LEAF = "no_other_leaf"
    UNREACHED = "unreached"
    TRACING = "tracing"
    NOT_ROUTED = "not_routed"
    NO_ICMP = "no_icmp"
    SPRAYING = "spraying"
    ONE_SPINE = "one_spine"
    UNREADABLE = "unreadable"


class LeafStatus(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """One leaf on one rail, as the node that tests its uplinks sees it."""

    rail: str
    switch: str
    uplinks: tuple[Uplink, ...] = ()
    faults: tuple[FabricFault, ...] = ()
    reason: Limit | None = None
    limit: str = ""  # the reason in words
    known: KnownLeaf | None = None  # an InfiniBand leaf's cabling, saved with its faults


SOURCE_PORTS = range(61000, 65536)  # among RoCE's, and above those that Linux gives to other programs
MAX_PAYLOAD = 4096  # RoCE's
MAX_TRAINS = 512  # in one message
MAX_HOPS = 8
MAX_ROUND_BYTES = 64 << 20  # a port's limit for all sweeps of a round; in 15 s, 0.009% of 400 Gbit/s

Address = Annotated[str, Meta(max_length=45)]


class PortProfile(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What peers are shown of a port that is up and has no fault of its own."""

    address: Address = ""
    mtu: Annotated[int, Meta(ge=68)] = 1500
    leaf: str = ""
    tests_leaf: bool = False  # it is able to test the leaf's uplinks
    faults: Annotated[tuple[JobFinding, ...], Meta(max_length=MAX_FINDINGS)] = ()  # that it has found there


class Train(Struct, frozen=True, array_like=True):
    """The packets that a node is to send or expect on one flow. The address and port are the other end's."""

    address: Address
    port: Annotated[int, Meta(ge=1, le=65535)]
    source: Annotated[int, Meta(ge=SOURCE_PORTS[0], le=SOURCE_PORTS[-1])]
    packets: Annotated[int, Meta(ge=0, le=1000)]


class Path(Struct, frozen=True, array_like=True):
    """The routers that a flow crosses after the sender's own leaf. One that did not answer is empty."""

    hops: Annotated[
        tuple[Annotated[str, Meta(pattern=r"\A[0-9a-f.:]{0,45}\Z")], ...], Meta(max_length=MAX_HOPS)
    ] = ()
    arrived: bool = False

    @property
    def first_hop(self) -> str:
        return self.hops[0] if self.hops else ""

    @property
    def is_whole(self) -> bool:
        return self.arrived and all(self.hops)

    def contradicts(self, hops: tuple[str, ...]) -> bool:
        return any(now and before and now != before for now, before in zip(self.hops, hops, strict=False))
