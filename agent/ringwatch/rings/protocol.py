"""The messages between agents. A ring takes four calls from its coordinator to each member:

    Invite  -> Answer    the member reserves a worker, or declines at once
    Prepare -> Offers    it starts the worker
    Run     -> Reports   the workers connect and run their hops
    Finish  -> None      it records the outcome and stops the worker; sent early, it calls the ring off

A probe on request gives errands, which take longer than a call may (see preflight/):

    Begin   -> Tidings   the member starts the errand, or joins an equal one that is under way
    Poll    -> Tidings   waits a moment for the result, and renews the errand's lease
    Dismiss -> None      the caller has gone

No message carries an environment, a path, a command or a size: a peer only picks a backend and rails.
Unknown fields are ignored, so a release may add some without raising VERSION.
"""

from typing import Annotated

from msgspec import Meta, Struct

from ringwatch.model.fitness import Fitness
from ringwatch.model.preflight import NodeResult, SoakSeconds
from ringwatch.model.rings import Obstacle, Plan, Profile, Ring, Waiver

VERSION = 1
SMALLEST_RING, LARGEST_RING = 2, 4
FLOW_LABELS = 1 << 20

RingId = Annotated[str, Meta(max_length=64)]
Ticket = Annotated[str, Meta(max_length=64)]


class Hello(Struct, frozen=True, tag="hello", omit_defaults=True):
    """Asks for a member's Profile."""

    waiver: Waiver | None = None  # under which its lanes are to be shown


class Invite(Struct, frozen=True, tag="invite", kw_only=True):
    protocol: int
    ring: RingId
    backend: str
    rails: list[str]
    guest: str  # the coordinator's name for the member, by which the outcome will speak of it
    profile: Profile
    trial: bool = False  # part of somebody's check: a faulted member takes part, and nobody becomes a suspect
    waiver: Waiver | None = None  # on request: likewise, but the ring is counted

    @property
    def is_scheduled(self) -> bool:
        return not self.trial and not self.waiver


class Answer(Struct, frozen=True):
    profile: Profile
    accepted: list[str] = []
    declined: dict[str, Obstacle] = {}


class Prepare(Struct, frozen=True, tag="prepare"):
    ring: RingId
    rails: list[str]


class Run(Struct, frozen=True, tag="run"):
    ring: RingId
    plans: dict[str, Plan]


class Finish(Struct, frozen=True, tag="finish"):
    ring: RingId
    outcomes: dict[str, Ring]


class Lead(Struct, frozen=True, tag="lead", kw_only=True):
    """Coordinate a ring of these members on each rail."""

    waiver: Waiver
    backend: str
    members: Annotated[list[str], Meta(max_length=LARGEST_RING)]
    rails: list[str]


class Settle(Struct, frozen=True, tag="settle", kw_only=True):
    """Grade your lanes: find partners for those without a ring, and check those whose ring failed."""

    waiver: Waiver
    backend: str
    guest: str  # the name by which `rings` speak of the member
    rings: dict[str, Ring]


class Soak(Struct, frozen=True, tag="soak", kw_only=True):
    """Ring for so long, and if nothing goes wrong, clear your latched link findings."""

    waiver: Waiver
    backends: list[str]
    seconds: SoakSeconds


class Assess(Struct, frozen=True, tag="assess"):
    """Say whether you are fit for a job."""


Errand = Lead | Settle | Soak | Assess


class Begin(Struct, frozen=True, tag="begin"):
    ticket: Ticket
    errand: Errand


class Poll(Struct, frozen=True, tag="poll"):
    ticket: Ticket
    wait: Annotated[float, Meta(ge=0, le=10)]


class Dismiss(Struct, frozen=True, tag="dismiss"):
    ticket: Ticket


class Tidings(Struct, frozen=True, kw_only=True):
    done: bool = True
    rings: dict[str, Ring] = {}  # of Lead
    result: NodeResult | None = None  # of Settle and Soak
    fitness: Fitness | None = None  # of Assess


RingRequest = Hello | Invite | Prepare | Run | Finish
ErrandRequest = Begin | Poll | Dismiss
Request = RingRequest | ErrandRequest
