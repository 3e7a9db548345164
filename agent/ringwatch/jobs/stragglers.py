"""Finds a GPU that is clearly slower than the others of its job, and has a reason of its own.

The GPU with the most work reaches its power cap first, so a low clock alone may be the job's own imbalance.
"""

import statistics
from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

from ringwatch.model.catalogue.gpu import GPU_STRAGGLER
from ringwatch.model.findings import Finding
from ringwatch.model.gpu import Gpu, Throttle
from ringwatch.model.jobs import Digest, GpuCounts, JobId, Norm

BUSY = 0.8  # utilization
MIN_BUSY_SHARE = 0.8  # of the window's readings
SLOW, NO_LONGER_SLOW = 0.85, 0.9  # of the median clock
LOWER_LIMIT = 0.95  # of the median power limit
CLOCK_STEP = 15  # MHz, as the GPUs' own; it keeps the counts few
MIN_GPUS = 2
MAX_IDLE = 0.1  # of a job's GPUs
SET_LOWER = "its clock is set lower"
SLOWDOWNS = {
    Throttle.SW_THERMAL: "it is too hot",
    Throttle.HW_THERMAL: "it is too hot",
    Throttle.HW_POWER_BRAKE: "its power brake is on",
    Throttle.HW_SLOWDOWN: "its hardware slows it down",
}


class _ClockReading(NamedTuple):
    time: float
    clock_mhz: float | None  # None unless it was busy
    reason: str
    is_capped: bool


class GpuPace:
    """One GPU's clock while one job has it. `LocalJob` gives it each reading."""

    def __init__(self, window: float) -> None:
        self._window = window
        self._readings: deque[_ClockReading] = deque()
        self._gpu: Gpu | None = None
        self._norm: Norm | None = None  # the one that the finding was judged against
        self.finding: Finding | None = None

    def note(self, gpu: Gpu, now: float) -> None:
        if gpu is self._gpu:
            return
        self._gpu, is_busy = gpu, (gpu.use.utilization_ratio or 0) >= BUSY
        reasons = [SLOWDOWNS[each] for each in SLOWDOWNS if each in (gpu.throttles or ())]
        reason = next(iter(reasons), SET_LOWER if gpu.clock_is_set else "")
        clock = gpu.sm_clock_hertz / 1e6 if is_busy and gpu.sm_clock_hertz else None
        self._readings.append(_ClockReading(now, clock, reason, Throttle.POWER_CAP in (gpu.throttles or ())))
        while len(self._readings) > 1 and now - self._readings[1].time >= self._window:
            self._readings.popleft()

    def counts(self) -> dict[str, GpuCounts]:
        """Return its part of the job's digest, which is empty until it has been busy for the whole window."""
        if self._gpu is None or (clock := self._clock()) is None:
            return {}
        gpu, rounded = self._gpu, round(clock / CLOCK_STEP) * CLOCK_STEP
        limits = {round(gpu.power_limit_watts): 1} if gpu.power_limit_watts else {}
        return {gpu.model: GpuCounts({rounded: 1}, limits, int(bool(gpu.clock_is_set)))}

    def judge(self, job: JobId, norms: Mapping[str, Norm]) -> None:
        """Set `finding`. While the GPUs cannot be compared, as in a pause, keep it until its reason ends."""
        if (gpu := self._gpu) is None:
            return
        if (clock := self._clock()) is None or (norm := norms.get(gpu.model)) is None:
            if self._norm and not self._reason(gpu, self._norm):
                self.finding = None
            return
        self._norm, reason = norm, self._reason(gpu, norm)
        if not reason or clock >= (NO_LONGER_SLOW if self.finding else SLOW) * norm.clock_mhz:
            self.finding = None
            return
        evidence = (
            f"GPU {gpu.index} runs at {clock:.0f} MHz, and the median of the {norm.gpus} GPUs of job {job} "
            f"is {norm.clock_mhz} MHz: {reason}"
        )
        self.finding = GPU_STRAGGLER.found(evidence, gpu.uuid)

    def _reason(self, gpu: Gpu, norm: Norm) -> str:
        limit = gpu.power_limit_watts
        if limit and norm.limit_watts and limit < LOWER_LIMIT * norm.limit_watts:
            return f"its power limit is {limit:.0f} W, and theirs {norm.limit_watts} W"
        # If all GPUs have a set clock, a power-capped one is slow from its own load, which is no fault.
        reasons = Counter(
            each.reason
            for each in self._readings
            if each.reason and not (each.reason == SET_LOWER and each.is_capped and norm.clocks_are_set)
        )
        return reasons.most_common(1)[0][0] if 2 * reasons.total() >= len(self._readings) else ""

    def _clock(self) -> float | None:
        readings = self._readings
        clocks = [each.clock_mhz for each in readings if each.clock_mhz]
        covers_window = readings[-1].time - readings[0].time >= self._window
        is_enough = covers_window and len(clocks) >= MIN_BUSY_SHARE * len(readings)
        return statistics.median(clocks) if is_enough else None


def norms_of(digest: Digest) -> dict[str, Norm]:
    """Return each model's medians, if nearly all of the job's GPUs have been busy."""
    busy = {model: sum(each.clocks.values()) for model, each in digest.gpus.items()}
    if digest.idle_gpus > MAX_IDLE * sum(busy.values()):
        return {}
    return {
        model: Norm(
            clock_mhz=_median(each.clocks) or 0,
            limit_watts=_median(each.limits),
            gpus=busy[model],
            clocks_are_set=2 * each.set_clocks > busy[model],
        )
        for model, each in digest.gpus.items()
        if busy[model] >= MIN_GPUS
    }


def _median(counts: Mapping[int, int]) -> int | None:
    """Return the higher median of values that are given with their counts."""
    left = sum(counts.values()) // 2
    for value in sorted(counts):
        if (left := left - counts[value]) < 0:
            return value
    return None
