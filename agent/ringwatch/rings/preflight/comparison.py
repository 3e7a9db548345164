"""What no node can see by itself: it only shows when the results are laid side by side."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from ringwatch.model.preflight import Grade, LaneResult, NodeResult
from ringwatch.model.rings import Obstacle, Profile, Result, Ring, Skip


def with_unexplained_failures(
    results: Mapping[str, NodeResult], rings: Mapping[str, Ring]
) -> dict[str, NodeResult]:
    """Each end of a failed hop may pass with witnesses, and still a job on both of them would fail.

    The results are those of the rings' members, by member. A slow hop that is not slow again is noise.
    """

    def grades(rail: str) -> set[Grade]:
        return {lane.grade for result in results.values() for lane in result.lanes if lane.rail == rail}

    def regraded(name: str, lane: LaneResult) -> LaneResult:
        result = rings.get(lane.rail, Ring()).result_of(name)
        has_failed = result.failed and result is not Result.SLOW
        if has_failed and not grades(lane.rail) & {Grade.FAULTY, Grade.FAILED}:
            return replace(lane, grade=Grade.FAILED, bandwidth_bytes_per_second=None)
        return lane

    return {
        name: replace(result, lanes=tuple(regraded(name, lane) for lane in result.lanes))
        for name, result in results.items()
    }


class UsualLanes:
    """A card that was dead at boot makes no rail, and a GPU driver that did not load no `nccl` lane."""

    def __init__(self, profiles: Iterable[Profile]) -> None:
        self._nodes = Counter[str | None]()
        self._owners = Counter[tuple[str | None, str, str]]()
        for profile in profiles:
            self._nodes[profile.group] += 1
            self._owners.update(
                (profile.group, backend, rail) for backend, rails in profile.lanes.items() for rail in rails
            )

    def lacked_by(self, profile: Profile) -> list[LaneResult]:
        """The lanes that most nodes of its group have, and it has not."""
        why = Obstacle(Skip.NO_DEVICE, "most of the named nodes have this lane, and this one has not")
        return [
            LaneResult(backend=backend, rail=rail, device="", grade=Grade.NOT_PROBED, obstacle=why)
            for (group, backend, rail), owners in self._owners.items()
            if group == profile.group and 2 * owners > self._nodes[group] and not profile.lane(backend, rail)
        ]
