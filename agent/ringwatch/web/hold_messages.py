"""The messages of `ringwatch hold` and `ringwatch release`."""

from typing import Annotated

from msgspec import Meta, Struct

from ringwatch.model.memory import Hold

HOLD_PATH, RELEASE_PATH = "/api/v1/hold", "/api/v1/release"
LONGEST_HOLD = 31 * 24 * 3600
HOLD_NAME = r"\A[\w.:@-]{1,64}\Z"

HoldName = Annotated[str, Meta(pattern=HOLD_NAME)]


class HoldRequest(Struct, frozen=True, kw_only=True):
    name: HoldName
    seconds: Annotated[float, Meta(gt=0, le=LONGEST_HOLD)]
    keep_readings: bool = False


class ReleaseRequest(Struct, frozen=True):
    name: HoldName


class HoldReply(Struct, frozen=True):
    holds: dict[str, Hold]  # those in force now
    stuck: list[str] = []  # workers that still hold a device, because they cannot be killed
    unsaved: str = ""  # why a restart of the agent would undo this
