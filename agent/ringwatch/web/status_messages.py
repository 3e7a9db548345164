"""The routes that tell an agent's state, and their replies. The whole state is a Snapshot."""

from msgspec import Struct

from ringwatch.model.findings import Finding
from ringwatch.model.rings import Member
from ringwatch.model.snapshot import Snapshot
from ringwatch.web.overview.status import Level
from ringwatch.web.overview.verdict import verdict

STATUS_PATH = "/api/v1/status"
SUMMARY_PATH = "/api/v1/summary"
MEMBERS_PATH = "/api/v1/members"


class Members(Struct, frozen=True):
    me: str  # the name of the one that answers
    members: list[Member]
    nodes: dict[str, str]  # node names by member, for those that it has met


class Summary(Struct, frozen=True, kw_only=True):
    """Small enough to be fetched from thousands of agents."""

    findings: tuple[Finding, ...]
    node: str
    version: str
    level: Level
    verdict: str
    fit: bool | None = None


def summarise(snapshot: Snapshot) -> Summary:
    judged = verdict(snapshot)
    return Summary(
        findings=snapshot.findings,
        node=snapshot.node,
        version=snapshot.version,
        level=judged.level,
        verdict=str(judged),
        fit=snapshot.fitness.fit,
    )
