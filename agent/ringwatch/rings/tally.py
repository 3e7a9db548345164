"""Counts one lane's probes and skips, and keeps the latest of each."""

import logging
from collections import deque

from ringwatch.model.rings import Hop, Lane, Obstacle, Report, Result, Ring, Skip
from ringwatch.model.snapshot import Probe

log = logging.getLogger(__name__)

HISTORY = 10
OWN_TROUBLES = (Skip.WORKER_FAILED, Skip.SOCKET_FALLBACK)
LASTING_TROUBLES = 2  # one can be a port that dropped, or a pause, just as the worker started
TROUBLE_ROUNDS = 3  # in which the lane cannot be probed, after which they are forgotten


class Tally:
    def __init__(self) -> None:
        self.results = dict.fromkeys(Result, 0)
        self.skips: dict[Skip, int] = {}
        self.history: deque[Probe] = deque(maxlen=HISTORY)
        self.latest: Probe | None = None  # that was not skipped
        self.latest_hops: list[Hop] = []
        self.latest_report: Report | None = None
        self.last_logged_failure: Probe | None = None
        self.last_success: float | None = None
        self.last_skip: Obstacle | None = None  # since `latest`
        self.was_blocked = False  # whether that skip was for the lane's own obstacle
        self._troubles: deque[Obstacle] = deque(maxlen=LASTING_TROUBLES)
        self._skips_since_trouble = 0

    @property
    def trouble(self) -> Obstacle | None:
        """What last went wrong on this node itself, unless its worker has done its job since."""
        return self._troubles[-1] if self._troubles else None

    @property
    def lasting_trouble(self) -> Obstacle | None:
        return self.trouble if len(self._troubles) == LASTING_TROUBLES else None

    def forget_troubles(self) -> None:
        self._troubles.clear()

    def add_probe(self, lane: Lane, probe: Probe, me: str) -> None:
        ring, hops = probe.ring, probe.ring.hops_of(me)
        self.history.appendleft(probe)
        self.latest_report = probe.report or self.latest_report
        if probe.result.failed and probe.report and probe.report.log_tail:
            self.last_logged_failure = probe
        if hops and me not in ring.left_out:
            self._troubles.clear()
        if probe.result is Result.SKIPPED:
            self.add_skip(lane, why_skipped(ring, me))
            return
        self.results[probe.result] += 1
        if self.latest is None or self.latest.result is not probe.result:
            told = "; ".join(ring.describe(hop) for hop in hops if hop.result is probe.result)
            log.info("%s: %s: %s", lane, probe.result, told)
        self.latest, self.latest_hops, self.last_skip = probe, hops, None
        if probe.result is Result.OK:
            self.last_success = probe.time

    def add_skip(self, lane: Lane, obstacle: Obstacle) -> None:
        self.results[Result.SKIPPED] += 1
        self.skips[obstacle.reason] = self.skips.get(obstacle.reason, 0) + 1
        if self.last_skip is None or self.last_skip.reason is not obstacle.reason:
            log.info("%s: skipped (%s): %s", lane, obstacle.reason, obstacle.detail)
        self.last_skip, self.was_blocked = obstacle, lane.obstacle is not None
        if obstacle.reason in OWN_TROUBLES:
            self._troubles.append(obstacle)
            self._skips_since_trouble = 0
        elif lane.obstacle:
            # With a job on the node no probe would come to clear them, perhaps for weeks.
            self._skips_since_trouble += 1
            if self._skips_since_trouble >= TROUBLE_ROUNDS:
                self._troubles.clear()


def why_skipped(ring: Ring, me: str) -> Obstacle:
    if me in ring.left_out:
        return ring.left_out[me]
    others = "; ".join(
        f"{ring.node(name)}: {obstacle.detail or obstacle.reason}" for name, obstacle in ring.left_out.items()
    )
    if ring.hops_of(me):
        return Obstacle(Skip.PARTNER_LEFT, others)
    return Obstacle(Skip.NO_PARTNER, others or "the other members are on another fabric or NCCL version")
