"""The messages of `ringwatch clear`."""

from msgspec import Struct

from ringwatch.model.findings import Finding

CLEAR_PATH = "/api/v1/clear"


class ClearRequest(Struct, frozen=True):
    cause: str
    device: str | None = None  # None is every device

    def matches(self, finding: Finding) -> bool:
        return finding.cause == self.cause and self.device in (None, finding.device, finding.place)


class ClearReply(Struct, frozen=True):
    cleared: list[Finding]
    remaining: list[Finding]  # those that the present readings still give
    elsewhere: list[str] = []  # the other devices that have a finding of this cause
