"""Puts the search's verdict into findings."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from ringwatch.model.catalogue.gpu import FABRIC_MANAGER_DOWN
from ringwatch.model.catalogue.job import CUDA_DRIVER_MISMATCH, INIT_CRASH
from ringwatch.model.catalogue.ring import LOCAL_RING_FAILED
from ringwatch.model.findings import Cause, Component, Finding, Severity
from ringwatch.model.gpu import Gpu
from ringwatch.probes.local_ring_search import Gpus, Scope, Verdict
from ringwatch.probes.local_ring_trial import Failure, NodeFault, Phase

WHERE = {
    Phase.DRIVER: "cuInit",
    Phase.CONTEXTS: "the making of CUDA contexts",
    Phase.INIT: "ncclCommInitAll",
    Phase.EXCHANGE: "ncclSend and ncclRecv",
    Phase.ALLREDUCE: "ncclAllReduce",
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


def named(indices: Sequence[int]) -> str:
    *first, last = map(str, indices)
    return f"GPUs {', '.join(first)} and {last}" if first else f"GPU {last}"


def described(failure: Failure) -> str:
    where = WHERE[failure.phase]
    return failure.detail if failure.detail.startswith(where) else f"in {where}, {failure.detail}"


def tempered(verdict: Verdict, failure: Failure, passed: Iterable[Gpus]) -> Verdict:
    """The verdict, less the blame that the kind of failure or the sets that passed speak against."""
    if verdict.culprits and failure.is_own_limit:
        return Verdict(Scope.ALL, verdict.failing)
    # Among bridged pairs that cannot reach each other, the search's spare may be the other's partner.
    as_large = (gpus for gpus in passed if len(gpus) >= len(verdict.failing))
    if len(verdict.culprits) == 1 and any(verdict.culprits[0] in gpus for gpus in as_large):
        return verdict._replace(culprits=verdict.failing)
    return verdict


def finding_of(verdict: Verdict, failure: Failure, gpus: Mapping[int, Gpu]) -> Finding:
    """`failure` is that of the verdict's failing set, and `gpus` go by index."""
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
        # With no GPU to tell apart, the fault may lie in this NCCL, and jobs may bring another.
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


def _conclusion(verdict: Verdict) -> str:
    size = len(verdict.failing)
    if verdict.scope is Scope.ALL:
        return f"No smaller set fails steadily, so it may be these GPUs or any {size}"
    if verdict.scope is Scope.ANY and size == 1:
        return "Each GPU that was tried fails alone, so none is singled out"
    if verdict.scope is Scope.ANY:
        return f"Any {size} GPUs that were tried fail, while {size - 1} pass, so none is singled out"
    if size == 1:
        return "It fails alone, where another GPU passes"
    if len(verdict.culprits) == 1:
        return f"{named(verdict.culprits)} is at fault: the set passes only with another GPU in its place"
    return f"{named(verdict.culprits)} fail together: the set passes with another GPU in the place of one"
