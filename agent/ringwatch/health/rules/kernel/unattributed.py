"""Failures that the NVIDIA driver logs without saying on which GPU.

Each is a warning about the node. It becomes critical, and names a GPU, when NVML shows which one it is.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import inf

from ringwatch.health.rule import Facts, Past, Rule, Values, Verdicts
from ringwatch.health.rules.kernel.latch import Incident, Latch
from ringwatch.health.rules.kernel.nvidia import board_resets
from ringwatch.model.catalogue.kernel import WARNING_SECONDS
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.kernel import KernelReading, Source, Unattributed

TITLES = {
    Unattributed.NVLINK_FAILED: "the driver logged an NVLink failure",
    Unattributed.FABRIC_OUT_OF_SYNC: "the driver and the fabric manager are out of sync",
    Unattributed.DRIVER_FAILED: "the driver logged a failure that needs a reset or a reboot",
}
FIX = (
    "The line names no GPU. Run `ringwatch doctor` on the idle node, and read the kernel log around it. "
    "If jobs fail or the line returns, drain the node and reboot it."
)

# Yields the UUID of each GPU in which NVML shows the failure, and what it shows.
Witness = Callable[[Facts], Iterator[tuple[str, str]]]


def with_kernel_lines(rule: Rule, kind: Unattributed, witness: Witness = lambda _: iter(())) -> Rule:
    """Extend a rule on NVML's readings with the kernel lines of one kind."""
    recent = Latch(rule.cause, partial(_incidents, kind), board_resets, WARNING_SECONDS, Severity.WARNING)
    unrepaired = replace(recent, lasts=inf)

    def peaks(facts: Facts) -> Values:
        yield from rule.peaks(facts)
        yield from recent.peaks(facts)
        # `ringwatch clear` dismisses one device's peaks, so a GPU that is named must have the line's too.
        for uuid, _ in witness(facts):
            yield from (((uuid, name), value) for (_, name), value in recent.peaks(facts))

    def check(facts: Facts, past: Past) -> Verdicts:
        yield from rule.check(facts, past)
        lines = "; ".join(each.evidence for each in _findings(unrepaired, facts, past))
        is_recent = any(_findings(recent, facts, past))
        confirmed = [
            rule.cause.found(f"{shown}, and {lines}", uuid)
            for uuid, shown in (witness(facts) if lines else ())
            if is_recent or (uuid and uuid in past.standing)
        ]
        yield from confirmed
        if is_recent and not confirmed:
            yield rule.cause.found(lines, severity=Severity.WARNING, fix=FIX)

    return replace(rule, check=check, peaks=peaks)


def _findings(latch: Latch, facts: Facts, past: Past) -> Iterator[Finding]:
    return (each for each in latch.check(facts, past) if isinstance(each, Finding))


def _incidents(kind: Unattributed, _facts: Facts, kernel: KernelReading) -> Iterator[Incident]:
    return (
        Incident("", TITLES[kind], each) for each in kernel.events_of(Source.NVIDIA) if each.event == kind
    )
