"""Joins what a node's rings have shown with the node's own verdict, so that a broken node never passes."""

from msgspec.structs import replace

from ringwatch.model.findings import Finding, Severity
from ringwatch.model.fitness import Fitness
from ringwatch.model.preflight import Grade, LaneResult, NodeResult
from ringwatch.model.rings import Obstacle, Skip


def with_fitness(result: NodeResult, fitness: Fitness) -> NodeResult:
    """A finding above `info` gives exit status 1, on which prologs drain. So shared ones become `info`."""
    shared = {(each.cause, each.place) for each in fitness.shared}
    shared_devices = {each.device for each in fitness.shared} - {each.device for each in fitness.own}
    listed = {(each.cause, each.place) for each in result.findings}
    added = (each for each in (*fitness.own, *fitness.shared) if (each.cause, each.place) not in listed)

    def softened(finding: Finding) -> Finding:
        is_shared = (finding.cause, finding.place) in shared
        return replace(finding, severity=Severity.INFO) if is_shared else finding

    def regraded(lane: LaneResult) -> LaneResult:
        is_shared = lane.grade is Grade.FAULTY and lane.device in shared_devices
        return replace(lane, grade=Grade.FAILED) if is_shared else lane

    # A node that has not passed anyway says why already.
    doubts = fitness.doubts if result.has_passed else ()
    return replace(
        result,
        fit=fitness.fit,
        lanes=tuple(map(regraded, result.lanes)),
        findings=tuple(map(softened, (*result.findings, *added))),
        obstacles=(*result.obstacles, *(Obstacle(Skip.NO_READINGS, doubt) for doubt in doubts)),
    )
