"""What a condition should say."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from ringwatch.cluster.kubernetes.nodes import MOST_MESSAGE, Condition, reason_for
from ringwatch.model.findings import Component, Finding, Severity
from ringwatch.model.fitness import Fitness

GPU_FAULT, FABRIC_FAULT = TYPES = "RingwatchGpuFault", "RingwatchFabricFault"
TRUE, FALSE, UNKNOWN = "True", "False", "Unknown"
FABRIC_COMPONENTS = Component.RDMA, Component.NETDEV, Component.RING


class Verdict(NamedTuple):
    status: str
    reason: str
    message: str

    @classmethod
    def faulty(cls, findings: Sequence[Finding]) -> Self:
        return cls(TRUE, reason_for(findings[0]), summary(findings))

    def replaces(self, standing: Condition | None, *, just_started: bool) -> bool:
        """A fault is lifted once its devices are seen to be sound, which takes a new agent a while."""
        if standing and self == (standing.status, standing.reason, standing.message):
            return False
        if standing and standing.status == TRUE and self.status != TRUE:
            can_tell = self != NO_READINGS and not just_started
            return can_tell and _devices_in(self.message).isdisjoint(_devices_in(standing.message))
        return True


HEALTHY = Verdict(FALSE, "NoCriticalFinding", "ringwatch has no critical finding")
NO_READINGS = Verdict(UNKNOWN, "NoReadings", "ringwatch cannot read the devices, or is on hold")
NOT_WATCHED = Verdict(UNKNOWN, "NotWatched", "the gpu collector is disabled")


def summary(findings: Sequence[Finding]) -> str:
    """Without the evidence, whose changing numbers would each cost a write."""
    named = (f"{each.cause} on {each.device}" if each.device else each.cause for each in findings)
    return "; ".join(dict.fromkeys(named))[:MOST_MESSAGE]


def _devices_in(message: str) -> set[str]:
    """Read back from a summary, since the Node is all that a new agent has of the last one's verdict."""
    return {named.rpartition(" on ")[2] for named in message.split("; ")}


def critical(findings: Sequence[Finding]) -> list[Finding]:
    return [each for each in findings if each.severity is Severity.CRITICAL]


def gpu_verdict(
    findings: Sequence[Finding], fitness: Fitness, *, has_readings: bool, is_watched: bool = True
) -> Verdict:
    """It also takes what concerns the node as a whole: no switch can be behind that either."""
    found = [each for each in critical(findings) if each.component not in FABRIC_COMPONENTS]
    if own := [each for each in found if each in fitness.own]:
        return Verdict.faulty(own)
    if found:  # until the peers have answered, they are neither its own nor shared
        is_shared = any(each in fitness.shared for each in found)
        return Verdict(FALSE, "PeersFailToo" if is_shared else "Waiting", summary(found))
    if not is_watched:
        return NOT_WATCHED
    return HEALTHY if has_readings else NO_READINGS
