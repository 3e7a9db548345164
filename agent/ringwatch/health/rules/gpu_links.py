"""The rules on a GPU's links: its NVLinks, the NVSwitch fabric behind them, and its PCIe link."""

from collections import Counter
from collections.abc import Iterator

from ringwatch.health.rule import Facts, Findings, RuleHistory, Undecided, Values, rule
from ringwatch.health.rules.gpu import for_each_gpu, siblings_of
from ringwatch.health.rules.kmsg import with_kernel_lines
from ringwatch.model.catalogue import gpu as causes
from ringwatch.model.findings import Severity
from ringwatch.model.gpu import Fabric, Gpu, NvLinks
from ringwatch.model.kernel import Unattributed

ACTIVE = "active"
TRAINING_SECONDS = 300


def _active_nvlinks(facts: Facts) -> Values:
    return (((gpu.uuid, ACTIVE), gpu.nvlinks.active) for gpu in facts.readings.gpus if gpu.nvlinks)


def _unreadable_nvlinks(facts: Facts) -> Iterator[tuple[str, str]]:
    """Yield each GPU whose NVLinks NVML cannot read, although it reads those of others on the board."""
    for gpu in facts.readings.gpus:
        is_unread = gpu.nvlinks is None or gpu.nvlinks.active is None
        others = (each.nvlinks for each in siblings_of(gpu, facts) if each.nvlinks)
        if is_unread and gpu.use.mig is False and any(each.switched and each.active for each in others):
            yield gpu.uuid, f"NVML reads the other GPUs' NVLinks but not those of GPU {gpu.index}"


@with_kernel_lines(Unattributed.NVLINK_FAILED, _unreadable_nvlinks)
@rule(causes.NVLINK_DOWN, peaks=_active_nvlinks)
@for_each_gpu
def nvlink_down(gpu: Gpu, facts: Facts, history: RuleHistory) -> Findings:
    if gpu.use.mig:
        return  # MIG turns the links off
    if gpu.use.mig is None or gpu.nvlinks is None or (active := gpu.nvlinks.active) is None:
        yield Undecided(gpu.uuid)
    elif not (more := _why_more_links(active, gpu, facts, history)):
        return
    elif _is_training(gpu):
        yield Undecided(gpu.uuid)
    elif not _far_end_may_be_in_mig(facts):
        numbers = [str(number) for number, link in enumerate(gpu.nvlinks.links) if not link.active]
        which = f" (down: {', '.join(numbers)})" if active and numbers else ""
        yield causes.NVLINK_DOWN.found(
            f"GPU {gpu.index} has {active} NVLinks up{which}, but {more}", gpu.uuid
        )


def _why_more_links(active: int, gpu: Gpu, facts: Facts, history: RuleHistory) -> str:
    """Return the evidence that more links should be up, or "" if there is none."""
    best, expected = history.peaks.get((gpu.uuid, ACTIVE), 0), facts.expect.nvlinks
    if active < best:
        return f"it had {best:g} earlier in this boot"
    if expected is not None:
        return f"`expect` says {expected}" if active < expected else ""
    if (gpu.uuid, ACTIVE) in history.dismissed:
        return ""
    # Only a switch gives all GPUs the same links. Bridges and meshes need not.
    switched = (each.nvlinks for each in siblings_of(gpu, facts) if each.nvlinks and each.nvlinks.switched)
    most = max((links.active or 0 for links in switched), default=0)
    return f"others on its board have {most}" if active < most else ""


def _is_training(gpu: Gpu) -> bool:
    """Return whether the links may still be training after a boot, a reset or a driver reload."""
    if gpu.fabric:
        return gpu.fabric.state != "completed"  # if that lasts, it is `fabric_manager_down`
    # Without a fabric state, estimate the GPU's uptime from its energy counter, which starts from zero.
    return gpu.energy_joules is not None and gpu.energy_joules < TRAINING_SECONDS * (gpu.power_watts or 0)


def _far_end_may_be_in_mig(facts: Facts) -> bool:
    """Whether a link may be down because the GPU at its far end is in MIG mode. A switch prevents that."""
    gpus = facts.readings.gpus
    return any(gpu.use.mig for gpu in gpus) and not any(gpu.nvlinks and gpu.nvlinks.switched for gpu in gpus)


NVLINK_WINDOW = 600
CRC_WINDOW = 60  # the shortest time over which a rate of CRC errors is taken
MAX_CRC_PER_SECOND = 100  # as in DCGM's health watch
NVLINK_ERROR_KINDS = {
    "failed_recovery": ("failed recoveries", Severity.CRITICAL),
    "recovery": ("recoveries", Severity.CRITICAL),
    "crc": ("CRC errors", Severity.CRITICAL),
    "replay": ("replays", Severity.WARNING),
    "symbol": ("symbol errors", Severity.WARNING),
}


def _nvlink_error_counts(facts: Facts) -> Values:
    for gpu in facts.readings.gpus:
        if gpu.nvlinks:
            yield from (((gpu.uuid, kind), total) for kind, total in gpu.nvlinks.errors.items())


@rule(causes.NVLINK_ERRORS, counters=_nvlink_error_counts, window=NVLINK_WINDOW, collector="gpu")
@for_each_gpu
def nvlink_errors(gpu: Gpu, _facts: Facts, history: RuleHistory) -> Findings:
    for kind, (words, severity) in NVLINK_ERROR_KINDS.items():
        increase = history.increases.get((gpu.uuid, kind))
        if increase is None or not increase.amount:
            continue
        if kind != "crc" or increase.amount >= MAX_CRC_PER_SECOND * max(increase.rising_seconds, CRC_WINDOW):
            amount = f"{increase.amount:.0f} {words} in {increase.seconds:.0f} s"
            evidence = f"the NVLinks of GPU {gpu.index} had {amount}{_worst_link(gpu.nvlinks, kind)}"
            yield causes.NVLINK_ERRORS.found(evidence, gpu.uuid, severity=severity)


def _worst_link(nvlinks: NvLinks | None, kind: str) -> str:
    totals = [link.errors.get(kind, 0) for link in nvlinks.links] if nvlinks else []
    return f" (the highest total is on link {totals.index(max(totals))})" if any(totals) else ""


@with_kernel_lines(Unattributed.FABRIC_OUT_OF_SYNC)
@rule(causes.FABRIC_MANAGER_DOWN)
@for_each_gpu
def fabric_manager_down(gpu: Gpu, facts: Facts, _history: RuleHistory) -> Findings:
    fabric = gpu.fabric
    if fabric is None:
        if _has_only_dead_links(gpu) and _no_link_reaches_the_switches(facts):
            evidence = f"this node has NVSwitches, but no NVLink is up on GPU {gpu.index} or any other"
            yield causes.FABRIC_MANAGER_DOWN.found(evidence, gpu.uuid)
        elif not (gpu.use.mig or (gpu.nvlinks and gpu.nvlinks.active)):
            yield Undecided(gpu.uuid)
    elif not fabric.ready:
        if fabric.state != "completed":
            evidence = f"the fabric registration of GPU {gpu.index} is {fabric.state}"
        elif fabric.error:
            evidence = f"the fabric registration of GPU {gpu.index} failed: {fabric.error}"
        else:
            evidence = f"GPU {gpu.index} reports its fabric as {_described(fabric, 'unhealthy')}"
        yield causes.FABRIC_MANAGER_DOWN.found(evidence, gpu.uuid)


def _has_only_dead_links(gpu: Gpu) -> bool:
    return bool(gpu.use.mig is False and gpu.nvlinks and gpu.nvlinks.links and gpu.nvlinks.active == 0)


def _no_link_reaches_the_switches(facts: Facts) -> bool:
    """Whether an NVSwitch board has no link up. Before Hopper, only that shows a dead fabric manager."""
    reading = facts.readings.gpu
    if reading is None or not reading.nvswitches:
        return False
    return not any(gpu.nvlinks and gpu.nvlinks.active for gpu in reading.gpus)


@rule(causes.NVLINK_FABRIC_DEGRADED)
@for_each_gpu
def nvlink_fabric_degraded(gpu: Gpu, _facts: Facts, _history: RuleHistory) -> Findings:
    fabric = gpu.fabric
    if fabric is None:
        yield Undecided(gpu.uuid)
    elif fabric.ready and (fabric.problems or fabric.health == "limited"):
        evidence = f"GPU {gpu.index} reports its fabric as {_described(fabric, 'limited')}"
        yield causes.NVLINK_FABRIC_DEGRADED.found(evidence, gpu.uuid)


def _described(fabric: Fabric, summary: str) -> str:
    return f"{summary}: {', '.join(fabric.problems)}" if fabric.problems else summary


WIDTH, GENERATION = "width", "generation"
BUSY_UTILIZATION = 0.5
SLOWEST_WORKING_STATE = 2  # CUDA runs consumer cards in P2


def _pcie_links(facts: Facts) -> Values:
    for gpu in facts.readings.gpus:
        yield (gpu.uuid, WIDTH), gpu.pcie.width
        yield (gpu.uuid, GENERATION), gpu.pcie.generation


@rule(causes.GPU_PCIE_DEGRADED, peaks=_pcie_links)
@for_each_gpu
def gpu_pcie_degraded(gpu: Gpu, facts: Facts, history: RuleHistory) -> Findings:
    """Compare a link with its past and its siblings, not with NVML's maximum: clouds hide x8 slots."""
    yield from _narrowed(gpu, facts, history)
    yield from _slowed(gpu, facts, history)


def _narrowed(gpu: Gpu, facts: Facts, history: RuleHistory) -> Findings:
    width, expected = gpu.pcie.width, facts.expect.pcie_width
    if not width:
        yield Undecided(gpu.uuid)
        return
    evidence = f"GPU {gpu.index} has {width} PCIe lanes, but"
    if expected is not None and width < expected:
        yield causes.GPU_PCIE_DEGRADED.found(f"{evidence} `expect` says {expected}", gpu.uuid)
    elif better := _why_higher(gpu, WIDTH, expected or _slot_width(gpu, facts), facts, history):
        yield (
            Undecided(gpu.uuid)
            if _saves_power(gpu)
            else causes.GPU_PCIE_DEGRADED.found(f"{evidence} {better}", gpu.uuid)
        )


def _slot_width(gpu: Gpu, facts: Facts) -> int | None:
    """Return the slot's width. NVML may give the card's own, so use the port above it, except in a VM."""
    pci = facts.readings.pci
    devices = pci.gpus if pci and not pci.virtual_machine else ()
    port_width = next((each.port_width for each in devices if each.address == gpu.pci_address), None)
    return min(filter(None, (port_width, gpu.pcie.max_width)), default=None)


def _slowed(gpu: Gpu, facts: Facts, history: RuleHistory) -> Findings:
    generation = gpu.pcie.generation
    better = _why_higher(gpu, GENERATION, gpu.pcie.max_generation, facts, history) if generation else ""
    previous = history.previous.get(gpu.uuid)
    if better and not _saves_power(gpu) and (gpu.use.utilization_ratio or 0) >= BUSY_UTILIZATION:
        evidence = f"GPU {gpu.index} works at PCIe {GENERATION} {generation}, but {better}"
        yield causes.GPU_PCIE_DEGRADED.found(evidence, gpu.uuid)
    elif (better or not generation) and previous and GENERATION in previous.evidence:
        yield Undecided(gpu.uuid)  # An idle link slows down by design, so wait for the next load.


def _why_higher(gpu: Gpu, what: str, limit: int | None, facts: Facts, history: RuleHistory) -> str:
    """Return the evidence that the width or generation should be higher. `limit` is the slot's."""
    now, best = getattr(gpu.pcie, what), history.peaks.get((gpu.uuid, what), 0)
    if now < best:
        return f"it had {best:g} earlier in this boot"
    if (gpu.uuid, what) in history.dismissed:
        return ""
    siblings = siblings_of(gpu, facts)
    for usual, count in Counter(history.peaks.get((each.uuid, what), 0) for each in siblings).most_common(1):
        if 2 * count > len(siblings) + 1 and now < usual <= (limit or 0):
            return f"{count} others of its model have {usual:g}"
    return ""


def _saves_power(gpu: Gpu) -> bool:
    return (gpu.performance_state or 0) > SLOWEST_WORKING_STATE


PCIE_WINDOW = 300
# What a bit error rate of 1e-12 gives on one lane of generation 3. It doubles with each generation.
REPLAYS_PER_MINUTE = 0.48


def _replay_counts(facts: Facts) -> Values:
    return (((gpu.uuid, "replays"), gpu.pcie.replays) for gpu in facts.readings.gpus)


@rule(causes.GPU_PCIE_REPLAYS, counters=_replay_counts, window=PCIE_WINDOW, collector="gpu")
@for_each_gpu
def gpu_pcie_replays(gpu: Gpu, _facts: Facts, history: RuleHistory) -> Findings:
    increase, link = history.increases.get((gpu.uuid, "replays")), gpu.pcie
    if increase is None:
        return
    generation, lanes = link.max_generation or 5, link.max_width or 16
    allowed = REPLAYS_PER_MINUTE * 2 ** (generation - 3) * lanes * max(increase.seconds, PCIE_WINDOW) / 60
    if increase.amount > allowed:
        evidence = (
            f"the PCIe link of GPU {gpu.index} repeated {increase.amount:.0f} packets "
            f"in {increase.seconds:.0f} s, where {allowed:.0f} are allowed"
        )
        yield causes.GPU_PCIE_REPLAYS.found(evidence, gpu.uuid)
