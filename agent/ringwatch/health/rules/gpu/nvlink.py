"""A GPU's NVLinks, and the NVSwitch fabric behind them."""

from collections.abc import Iterator

from ringwatch.health.rule import Facts, Past, Undecided, Values, Verdicts
from ringwatch.health.rules.gpu.each import for_each_gpu, readable_gpus, siblings_of
from ringwatch.model.catalogue import gpu as causes
from ringwatch.model.findings import Severity
from ringwatch.model.gpu import Fabric, Gpu, NvLinks

ACTIVE = "active"
TRAINING_SECONDS = 300

WINDOW = 600
CRC_WINDOW = 60  # the shortest time over which a rate of CRC errors is taken
MOST_CRC_PER_SECOND = 100  # as in DCGM's health watch
ERRORS = {
    "failed_recovery": ("failed recoveries", Severity.CRITICAL),
    "recovery": ("recoveries", Severity.CRITICAL),
    "crc": ("CRC errors", Severity.CRITICAL),
    "replay": ("replays", Severity.WARNING),
    "symbol": ("symbol errors", Severity.WARNING),
}


def active_links(facts: Facts) -> Values:
    return (((gpu.uuid, ACTIVE), gpu.nvlinks.active) for gpu in readable_gpus(facts) if gpu.nvlinks)


@for_each_gpu
def down(gpu: Gpu, facts: Facts, past: Past) -> Verdicts:
    if gpu.use.mig:
        return  # MIG turns the links off
    if gpu.use.mig is None or gpu.nvlinks is None or (active := gpu.nvlinks.active) is None:
        yield Undecided(gpu.uuid)
    elif not (more := _more_than(active, gpu, facts, past)):
        return
    elif _is_training(gpu):
        yield Undecided(gpu.uuid)
    elif not _may_lead_to_mig(facts):
        numbers = [str(number) for number, link in enumerate(gpu.nvlinks.links) if not link.active]
        which = f" (down: {', '.join(numbers)})" if active and numbers else ""
        yield causes.NVLINK_DOWN.found(
            f"GPU {gpu.index} has {active} NVLinks up{which}, but {more}", gpu.uuid
        )


def _more_than(active: int, gpu: Gpu, facts: Facts, past: Past) -> str:
    """Why more links should be up, in words."""
    best, expected = past.peaks.get((gpu.uuid, ACTIVE), 0), facts.expect.nvlinks
    if active < best:
        return f"it had {best:g} earlier in this boot"
    if expected is not None:
        return f"`expect` says {expected}" if active < expected else ""
    if (gpu.uuid, ACTIVE) in past.dismissed:
        return ""
    # Only a switch gives all GPUs the same links. Bridges and meshes need not.
    switched = (each.nvlinks for each in siblings_of(gpu, facts) if each.nvlinks and each.nvlinks.switched)
    most = max((links.active or 0 for links in switched), default=0)
    return f"others on its board have {most}" if active < most else ""


def _is_training(gpu: Gpu) -> bool:
    """Links take a while after a boot, a reset or a driver reload."""
    if gpu.fabric:
        return gpu.fabric.state != "completed"  # if that lasts, it is `fabric_manager_down`
    # Where no fabric tells, the energy counter does: it starts from zero with the GPU.
    return gpu.energy_joules is not None and gpu.energy_joules < TRAINING_SECONDS * (gpu.power_watts or 0)


def _may_lead_to_mig(facts: Facts) -> bool:
    """Without a switch between them, a GPU's links go down with those of the GPU at the far end."""
    gpus = readable_gpus(facts)
    return any(gpu.use.mig for gpu in gpus) and not any(gpu.nvlinks and gpu.nvlinks.switched for gpu in gpus)


def without_links(facts: Facts) -> Iterator[tuple[str, str]]:
    """Yield each GPU whose NVLinks NVML cannot read, although it reads those of others on the board."""
    for gpu in readable_gpus(facts):
        is_unread = gpu.nvlinks is None or gpu.nvlinks.active is None
        others = (each.nvlinks for each in siblings_of(gpu, facts) if each.nvlinks)
        if is_unread and gpu.use.mig is False and any(each.switched and each.active for each in others):
            yield gpu.uuid, f"NVML reads the other GPUs' NVLinks but not those of GPU {gpu.index}"


def error_counts(facts: Facts) -> Values:
    for gpu in readable_gpus(facts):
        if gpu.nvlinks:
            yield from (((gpu.uuid, kind), total) for kind, total in gpu.nvlinks.errors.items())


@for_each_gpu
def errors(gpu: Gpu, _facts: Facts, past: Past) -> Verdicts:
    for kind, (words, severity) in ERRORS.items():
        rise = past.rises.get((gpu.uuid, kind))
        if rise is None or not rise.amount:
            continue
        if kind != "crc" or rise.amount >= MOST_CRC_PER_SECOND * max(rise.rising_seconds, CRC_WINDOW):
            evidence = f"the NVLinks of GPU {gpu.index} had {rise.amount:.0f} {words} in {rise.seconds:.0f} s"
            yield causes.NVLINK_ERRORS.found(
                evidence + _worst_link(gpu.nvlinks, kind), gpu.uuid, severity=severity
            )


def _worst_link(nvlinks: NvLinks | None, kind: str) -> str:
    totals = [link.errors.get(kind, 0) for link in nvlinks.links] if nvlinks else []
    return f" (the highest total is on link {totals.index(max(totals))})" if any(totals) else ""


@for_each_gpu
def fabric_manager_down(gpu: Gpu, facts: Facts, _past: Past) -> Verdicts:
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
    """Before Hopper there is no fabric state, but it is the fabric manager that trains the links."""
    reading = facts.readings.gpu
    if reading is None or not reading.nvswitches:
        return False
    return not any(gpu.nvlinks and gpu.nvlinks.active for gpu in reading.gpus)


@for_each_gpu
def fabric_degraded(gpu: Gpu, _facts: Facts, _past: Past) -> Verdicts:
    fabric = gpu.fabric
    if fabric is None:
        yield Undecided(gpu.uuid)
    elif fabric.ready and (fabric.problems or fabric.health == "limited"):
        evidence = f"GPU {gpu.index} reports its fabric as {_described(fabric, 'limited')}"
        yield causes.NVLINK_FABRIC_DEGRADED.found(evidence, gpu.uuid)


def _described(fabric: Fabric, summary: str) -> str:
    return f"{summary}: {', '.join(fabric.problems)}" if fabric.problems else summary
