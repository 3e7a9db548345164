"""The routes that tell an agent's state, and their replies. The whole state is a Snapshot."""

from msgspec import Struct

from ringwatch.model.findings import Finding
from ringwatch.model.rings import Member
from ringwatch.model.snapshot import Snapshot, State

STATUS_PATH = "/api/v1/status"
SUMMARY_PATH = "/api/v1/summary"
MEMBERS_PATH = "/api/v1/members"


class Members(Struct, frozen=True):
    members: list[Member]


class Summary(Struct, frozen=True, kw_only=True):
    """Small enough to be fetched from thousands of agents."""

    findings: tuple[Finding, ...]
    node: str
    version: str
    lanes: dict[State, int]
    failed_collectors: tuple[str, ...]


def summarise(snapshot: Snapshot) -> Summary:
    return Summary(
        findings=snapshot.findings,
        node=snapshot.node,
        version=snapshot.version,
        lanes={state: sum(lane.state is state for lane in snapshot.lanes) for state in State},
        failed_collectors=tuple(each.name for each in snapshot.collectors if not each.success),
    )
