"""The NCCL ring among one node's own GPUs. `check_local_ring` runs it once, with no daemon."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence

from msgspec import Struct

from ringwatch.model.backends import NCCL
from ringwatch.model.findings import Finding
from ringwatch.model.gpu import Gpu, GpuReading, GpuUse
from ringwatch.model.owners import OwnersReading
from ringwatch.model.rings import Obstacle, Skip
from ringwatch.probes.admission import GpuAdmission, owner_of
from ringwatch.probes.allocations import ReadOwners
from ringwatch.probes.local_ring_findings import described, finding_of, named, node_finding, tempered
from ringwatch.probes.local_ring_gpus import visible_gpus
from ringwatch.probes.local_ring_search import Gpus, Scope, Verdict, search
from ringwatch.probes.local_ring_trial import Failure, NodeFault, Phase, TrialRunner
from ringwatch.sensors.base import SensorError

RunTrial = Callable[[Sequence[str]], Awaitable[Failure | Obstacle | None]]


class Outcome(Struct, frozen=True, kw_only=True):
    """Failed if there is a finding, not checked if there is an obstacle, and else passed."""

    summary: str  # one line for people, in each of the three cases
    finding: Finding | None = None
    obstacle: Obstacle | None = None
    node_fault: NodeFault | None = None

    @property
    def passed(self) -> bool:
        return not self.finding and not self.obstacle


def not_checked(obstacle: Obstacle) -> Outcome:
    return Outcome(summary=obstacle.detail, obstacle=obstacle)


async def _no_owners() -> OwnersReading:
    return OwnersReading()


async def check_local_ring(
    python: str | None,
    environment: Mapping[str, str],
    reading: GpuReading,
    read_use: Callable[[], Awaitable[Mapping[str, GpuUse]]],
    *,
    timeout: float = NCCL.default_timeout,
    read_owners: ReadOwners = _no_owners,
) -> Outcome:
    """Ring the idle GPUs that a job with this interpreter and this whole environment would see.

    `reading` and `read_use` come from one `GpuSensor`, which stays open meanwhile. The ring gives way to
    any process that appears on its GPUs. `timeout` is each phase's with two GPUs, and grows with more.
    `read_owners` lists the allocations other than the caller's own.
    """
    if reading.unreadable:
        return not_checked(Obstacle(Skip.NO_READINGS, "not every GPU can be read"))
    visible = visible_gpus(reading.gpus, environment)
    if isinstance(visible, Obstacle):
        return not_checked(visible)
    if obstacle := too_few(visible):
        return not_checked(obstacle)
    idle = [gpu for gpu in visible if not owner_of(gpu.use)]
    left_out = "".join(f"; GPU {gpu.index}: {owner_of(gpu.use)}" for gpu in visible if gpu not in idle)
    if too_few(idle):
        return not_checked(Obstacle(Skip.GPU_OWNED, f"a ring needs two idle GPUs{left_out}"))

    async def read_own_use() -> dict[str, GpuUse]:
        uses = await read_use()
        if gone := [gpu.uuid for gpu in idle if gpu.uuid not in uses]:
            raise SensorError(f"NVML no longer lists {gone[0]}")
        return {gpu.uuid: uses[gpu.uuid] for gpu in idle}

    admission = GpuAdmission(read_own_use, read_owners, idle_time=0)
    admission.allocations.observe(OwnersReading())
    runner = TrialRunner(python, {**dict.fromkeys(os.environ), **environment}, timeout, admission)
    outcome = await examine(idle, runner.run)
    return Outcome(summary=outcome.summary + left_out) if outcome.passed else outcome


def too_few(gpus: Sequence[Gpu]) -> Obstacle | None:
    if len(gpus) > 1:
        return None
    return Obstacle(Skip.NO_GPU, f"a ring needs two GPUs, and {'only one' if gpus else 'none'} is visible")


async def examine(gpus: Sequence[Gpu], run_trial: RunTrial) -> Outcome:
    """Run the trials that the search asks for. One that cannot run, or does not count, ends it."""
    by_index = {gpu.index: gpu for gpu in gpus}
    every = tuple(sorted(by_index))
    failures: dict[Gpus, Failure] = {}
    passed: list[Gpus] = []
    trials = search(every)
    wanted = next(trials)
    while True:
        result = await run_trial([by_index[index].uuid for index in wanted])
        if isinstance(result, Obstacle):
            return not_checked(result)
        if result and result.phase is Phase.DONE and wanted != every:
            result = None  # it moved the data without multicast, and the search is after another fault
        before = failures.get(wanted)
        if result and before and result.node_fault and result.node_fault is before.node_fault:
            finding = node_finding(result)
            return Outcome(summary=finding.evidence, finding=finding, node_fault=result.node_fault)
        if result:
            failures[wanted] = result
        else:
            passed.append(wanted)
        try:
            wanted = trials.send(result is None)
        except StopIteration as end:
            return _concluded(end.value, by_index, failures, passed)


def _concluded(
    verdict: Verdict, by_index: Mapping[int, Gpu], failures: Mapping[Gpus, Failure], passed: Sequence[Gpus]
) -> Outcome:
    every = tuple(sorted(by_index))
    if verdict.scope is Scope.PASSED:
        return Outcome(summary=f"NCCL moved and summed data correctly among {named(every)}")
    if verdict.scope is Scope.UNSTEADY:
        doubt = f"the ring of {named(every)} failed, but not every time: {described(failures[every])}"
        return not_checked(Obstacle(Skip.UNPROVEN, doubt))
    failure = failures[verdict.failing]
    if failure.node_fault:
        return not_checked(
            Obstacle(Skip.UNPROVEN, f"the ring failed in different ways: {described(failure)}")
        )
    finding = finding_of(tempered(verdict, failure, passed), failure, by_index)
    return Outcome(summary=finding.evidence, finding=finding)
