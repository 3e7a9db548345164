"""What an agent remembers of draining its node. It outlasts a reboot."""

from enum import StrEnum
from typing import Self

from msgspec import Struct

from ringwatch.model.findings import Component, Finding


class DrainCause(Struct, frozen=True):
    """A finding that the node is drained for, without the evidence that changes."""

    cause: str
    place: str
    component: Component

    @classmethod
    def of(cls, finding: Finding) -> Self:
        return cls(finding.cause, finding.place, finding.component)

    def __str__(self) -> str:
        return f"{self.cause} on {self.place}" if self.place else self.cause


class Write(StrEnum):
    """A request that changes something in the scheduler."""

    TAKE_SLOT = "take_slot"
    DRAIN = "drain"
    RESUME = "resume"
    FREE_SLOT = "free_slot"


class DrainState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Times are the wall clock's."""

    scheduler: str = ""
    has_slot: bool = False
    reason: str = ""  # as the agent gave it to the scheduler, or is about to
    is_drained: bool = False  # the scheduler has that reason
    causes: tuple[DrainCause, ...] = ()  # also those that came after the drain
    needs_person: bool = False  # it is the second drain in a week
    last_drain: float | None = None
    overridden: tuple[DrainCause, ...] = ()  # those that held when a person resumed the node or took over
    unanswered: Write | None = None  # a request that the scheduler may yet carry out
    unanswered_at: float = 0
