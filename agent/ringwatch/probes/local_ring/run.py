"""Runs the local ring once, and turns the search's result into a finding.

`doctor` calls `check_local_ring`, which needs no daemon. The agent's schedule calls `examine`.
"""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ringwatch.collectors.base import CollectorError
from ringwatch.model.backends import NCCL
from ringwatch.model.catalogue.gpu import FABRIC_MANAGER_DOWN
from ringwatch.model.catalogue.job import CUDA_DRIVER_MISMATCH, INIT_CRASH
from ringwatch.model.catalogue.ring import LOCAL_RING_FAILED
from ringwatch.model.findings import Cause, Component, Finding, Severity
from ringwatch.model.gpu import Gpu, GpuReading, GpuUse
from ringwatch.model.node import OwnersReading
from ringwatch.model.rings import Obstacle, SkipReason
from ringwatch.probes.admission import GpuAdmission, ReadOwners, owner_of
from ringwatch.probes.local_ring.search import FailureScope, Gpus, SearchResult, search
from ringwatch.probes.local_ring.trial import Failure, LocalTrialRunner, NodeFault, Phase

WHERE = {
    Phase.DRIVER: "cuInit",
    Phase.CONTEXTS: "the making of CUDA contexts",
    Phase.INIT: "ncclCommInitAll",
    Phase.EXCHANGE: "ncclSend and ncclRecv",
    Phase.ALLREDUCE: "ncclAllReduce",
    Phase.STRESS: "large all-reduces",
    Phase.DONE: "a ring that passed",
}
FIX_CRASH = (
    "Use a current NCCL built for this CUDA and driver, try NCCL_NET_PLUGIN=none, and check that the "
    "container sees /sys. Until then, keep jobs to a set of GPUs that passes."
)
FIX_GPU = (
    "Drain the node, run `ringwatch hold` if an agent runs, and reset the GPU with `nvidia-smi -r -i {}`. "
    "If it fails again, have it replaced."
)
FIX_LINK = (
    "Check what joins these GPUs: `nvidia-smi topo -m`, `nvidia-smi nvlink -s`, and on PCIe, ACS and the "
    "IOMMU. If jobs pass with NCCL_P2P_DISABLE=1, the direct path is at fault."
)
FIX_MULTICAST = (
    "This follows a restart of the fabric manager. Drain the node, check that the fabric manager runs, and "
    "reset all GPUs or reboot. If this node is not meant to have multicast, set NCCL_NVLS_ENABLE=0 for jobs "
    "and in `nccl_env`."
)

RunTrial = Callable[[Sequence[str]], Awaitable[Failure | Obstacle | None]]


def visible_gpus(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu] | Obstacle:
    """Return the GPUs that a process with this environment would see.

    CUDA_VISIBLE_DEVICES lists numbers or UUID prefixes, and CUDA stops at the first entry that names no GPU.
    """
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return list(gpus)
    on_the_bus = sorted(gpus, key=lambda gpu: (gpu.pci_address, gpu.index))
    # By default CUDA puts the fastest first, by a measure of its own, and equals in the order of the bus.
    is_ordered = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.model for gpu in gpus}) < 2
    visible: list[Gpu] = []
    for entry in map(str.strip, listed.split(",")):
        if entry.startswith("MIG-"):
            return Obstacle(SkipReason.UNSUPPORTED, "CUDA_VISIBLE_DEVICES names a MIG device")
        if not entry.isdecimal():
            matches = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        elif is_ordered:
            matches = on_the_bus[int(entry) : int(entry) + 1]
        else:
            return Obstacle(
                SkipReason.UNSUPPORTED,
                "the GPUs differ, so the numbers in CUDA_VISIBLE_DEVICES are unclear: "
                "use UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID",
            )
        if len(matches) != 1:
            break
        if matches[0] in visible:
            return Obstacle(SkipReason.NO_GPU, f"CUDA_VISIBLE_DEVICES names GPU {matches[0].index} twice")
        visible += matches
    return visible


def named(indices: Sequence[int]) -> str:
    *first, last = map(str, indices)
    return f"GPUs {', '.join(first)} and {last}" if first else f"GPU {last}"


def described(failure: Failure) -> str:
    where = WHERE[failure.phase]
    return failure.detail if failure.detail.startswith(where) else f"in {where}, {failure.detail}"


def weakened(verdict: SearchResult, failure: Failure, passed: Iterable[Gpus]) -> SearchResult:
    """Weaken the search's verdict where the kind of failure, or a set that passed, contradicts its blame."""
    if verdict.culprits and failure.is_own_limit:
        return SearchResult(FailureScope.ALL, verdict.failing)
    # If the culprit has passed in another set of this size, blame the whole failing set. That happens with
    # bridged pairs of GPUs that cannot reach each other.
    as_large = (gpus for gpus in passed if len(gpus) >= len(verdict.failing))
    if len(verdict.culprits) == 1 and any(verdict.culprits[0] in gpus for gpus in as_large):
        return verdict._replace(culprits=verdict.failing)
    return verdict


def finding_of(verdict: SearchResult, failure: Failure, gpus: Mapping[int, Gpu]) -> Finding:
    """Report a search's verdict. `failure` is that of its failing set, and `gpus` are by index."""
    cause = INIT_CRASH if failure.crashed and failure.phase is Phase.INIT else LOCAL_RING_FAILED
    culprits = [gpus[index] for index in verdict.culprits]
    evidence = (
        f"NCCL fails inside this node: {described(failure)}. "
        f"Smallest failing set: {named(verdict.failing)}. {_conclusion(verdict)}"
    )
    if culprits:
        places = (f"GPU {gpu.index} is {gpu.uuid} at {gpu.pci_address or 'no address'}" for gpu in culprits)
        evidence += f" ({'; '.join(places)})"
    return cause.found(
        evidence,
        culprits[0].uuid if len(culprits) == 1 else "",
        # With no GPU singled out, the fault may be in this NCCL, and jobs may bring another.
        severity=Severity.CRITICAL if culprits or failure.corrupt else Severity.WARNING,
        component=Component.GPU,
        fix=_fix(cause, culprits),
    )


def node_finding(failure: Failure) -> Finding:
    """Report a fault of the whole node. It is a warning until the node's history makes it critical."""
    is_multicast = failure.node_fault is NodeFault.MULTICAST
    cause = CUDA_DRIVER_MISMATCH if failure.node_fault is NodeFault.DRIVER_MISMATCH else FABRIC_MANAGER_DOWN
    what = "NVLink multicast fails" if is_multicast else "CUDA does not start"
    return cause.found(
        f"{what} on this node: {failure.detail}",
        severity=Severity.WARNING,
        component=Component.GPU,
        fix=FIX_MULTICAST if is_multicast else "",
    )


def made_critical(finding: Finding, reason: str) -> Finding:
    return replace(finding, severity=Severity.CRITICAL, evidence=f"{finding.evidence.rstrip('.')}. {reason}")


def _fix(cause: Cause, culprits: Sequence[Gpu]) -> str:
    if culprits:
        return FIX_GPU.format(culprits[0].uuid) if len(culprits) == 1 else FIX_LINK
    return FIX_CRASH if cause is INIT_CRASH else cause.fix


def _conclusion(verdict: SearchResult) -> str:
    size = len(verdict.failing)
    if verdict.scope is FailureScope.ALL:
        return f"No smaller set fails steadily, so it may be these GPUs or any {size}"
    if verdict.scope is FailureScope.ANY and size == 1:
        return "Each GPU that was tried fails alone, so none is singled out"
    if verdict.scope is FailureScope.ANY:
        return f"Any {size} GPUs that were tried fail, while {size - 1} pass, so none is singled out"
    if size == 1:
        return "It fails alone, where another GPU passes"
    if len(verdict.culprits) == 1:
        return f"{named(verdict.culprits)} is at fault: the set passes only with another GPU in its place"
    return f"{named(verdict.culprits)} fail together: the set passes with another GPU in the place of one"


class LocalRingOutcome(Struct, frozen=True, kw_only=True):
    """Failed if there is a finding, not checked if there is an obstacle, and otherwise passed."""

    summary: str  # one line for people, in each of the three cases
    finding: Finding | None = None
    obstacle: Obstacle | None = None
    node_fault: NodeFault | None = None

    @property
    def passed(self) -> bool:
        return not self.finding and not self.obstacle


def not_checked(obstacle: Obstacle) -> LocalRingOutcome:
    return LocalRingOutcome(summary=obstacle.detail, obstacle=obstacle)


async def check_local_ring(
    python: str | None,
    environment: Mapping[str, str],
    reading: GpuReading,
    read_use: Callable[[], Awaitable[Mapping[str, GpuUse]]],
    *,
    timeout: float = NCCL.default_timeout,
    read_owners: ReadOwners,
) -> LocalRingOutcome:
    """Run the local ring on the idle GPUs that a job with this interpreter and environment would see.

    `reading` and `read_use` come from one GPU collector, which stays open meanwhile. The ring stops if a
    process appears on its GPUs. `timeout` is for each phase with two GPUs, and grows with more. `read_owners`
    lists the allocations other than the caller's own.
    """
    if reading.unreadable:
        return not_checked(Obstacle(SkipReason.NO_READINGS, "not every GPU can be read"))
    visible = visible_gpus(reading.gpus, environment)
    if isinstance(visible, Obstacle):
        return not_checked(visible)
    if obstacle := too_few(visible):
        return not_checked(obstacle)
    idle = [gpu for gpu in visible if not owner_of(gpu.use)]
    left_out = "".join(f"; GPU {gpu.index}: {owner_of(gpu.use)}" for gpu in visible if gpu not in idle)
    if too_few(idle):
        return not_checked(Obstacle(SkipReason.GPU_OWNED, f"a ring needs two idle GPUs{left_out}"))

    async def read_own_use() -> dict[str, GpuUse]:
        uses = await read_use()
        if gone := [gpu.uuid for gpu in idle if gpu.uuid not in uses]:
            raise CollectorError(f"NVML no longer lists {gone[0]}")
        return {gpu.uuid: uses[gpu.uuid] for gpu in idle}

    admission = GpuAdmission(read_own_use, read_owners, idle_time=0)
    admission.allocations.observe(OwnersReading())
    runner = LocalTrialRunner(python, {**dict.fromkeys(os.environ), **environment}, timeout, admission)
    outcome = await examine(idle, runner.run)
    return LocalRingOutcome(summary=outcome.summary + left_out) if outcome.passed else outcome


def too_few(gpus: Sequence[Gpu]) -> Obstacle | None:
    if len(gpus) > 1:
        return None
    return Obstacle(
        SkipReason.NO_GPU, f"a ring needs two GPUs, and {'only one' if gpus else 'none'} is visible"
    )


async def examine(gpus: Sequence[Gpu], run_trial: RunTrial) -> LocalRingOutcome:
    """Run the trials that the search asks for. A trial that cannot run, or does not count, ends it."""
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
            result = None  # only multicast failed, and the search is looking for another fault
        before = failures.get(wanted)
        if result and before and result.node_fault and result.node_fault is before.node_fault:
            finding = node_finding(result)
            return LocalRingOutcome(summary=finding.evidence, finding=finding, node_fault=result.node_fault)
        if result:
            failures[wanted] = result
        else:
            passed.append(wanted)
        try:
            wanted = trials.send(result is None)
        except StopIteration as end:
            return _concluded(end.value, by_index, failures, passed)


def _concluded(
    verdict: SearchResult,
    by_index: Mapping[int, Gpu],
    failures: Mapping[Gpus, Failure],
    passed: Sequence[Gpus],
) -> LocalRingOutcome:
    every = tuple(sorted(by_index))
    if verdict.scope is FailureScope.PASSED:
        return LocalRingOutcome(summary=f"NCCL moved and summed data correctly among {named(every)}")
    if verdict.scope is FailureScope.UNSTEADY:
        doubt = f"the ring of {named(every)} failed, but not every time: {described(failures[every])}"
        return not_checked(Obstacle(SkipReason.UNPROVEN, doubt))
    failure = failures[verdict.failing]
    if failure.node_fault:
        return not_checked(
            Obstacle(SkipReason.UNPROVEN, f"the ring failed in different ways: {described(failure)}")
        )
    finding = finding_of(weakened(verdict, failure, passed), failure, by_index)
    return LocalRingOutcome(summary=finding.evidence, finding=finding)
