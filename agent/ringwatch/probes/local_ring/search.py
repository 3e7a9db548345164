"""Narrows a ring that fails down to the fewest GPUs that still fail, and finds which of them matter.

The search is pure: it yields each set of GPUs that it wants tried, and is sent whether that set passed.
"""

from collections.abc import Generator, Iterable
from enum import StrEnum
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Gpus = tuple[int, ...]  # indices, in order
Trials = Generator[Gpus, bool, T]

CONFIRMATIONS = 2


class FailureScope(StrEnum):
    PASSED = "passed"
    UNSTEADY = "unsteady"  # it failed, but not every time
    ANY = "any"  # the number of GPUs matters, and not which they are
    CULPRITS = "culprits"  # one GPU, or a pair or more that fail together
    ALL = "all"  # no smaller set fails for sure, so no GPU is left to compare with


class SearchResult(NamedTuple):
    scope: FailureScope
    failing: Gpus = ()  # none of them can be left out
    culprits: Gpus = ()  # those of `failing` without which the set passes, given another GPU instead


def search(gpus: Gpus) -> Trials[SearchResult]:
    if (yield gpus):
        return SearchResult(FailureScope.PASSED)
    if (yield gpus):
        return SearchResult(FailureScope.UNSTEADY)
    failing = yield from _shrink(gpus)
    if failing != gpus:
        failing, controls = yield from _compare(failing, _without(gpus, failing))
        if (yield from _confirm(failing, controls.values())):
            return SearchResult(
                FailureScope.CULPRITS if controls else FailureScope.ANY, failing, tuple(controls)
            )
    if (yield from _confirm(gpus, [])):
        return SearchResult(FailureScope.ALL, gpus)
    return SearchResult(FailureScope.UNSTEADY)


def _shrink(failing: Gpus) -> Trials[Gpus]:
    """Halve while a half fails, then leave out one GPU at a time."""
    passed: list[Gpus] = [()]

    def fails(gpus: Gpus) -> Trials[bool]:
        if any(set(gpus) <= set(larger) for larger in passed):
            return False
        if (yield gpus):
            passed.append(gpus)
            return False
        return True

    while (middle := len(failing) // 2) > 0:
        if (yield from fails(failing[:middle])):
            failing = failing[:middle]
        elif (yield from fails(failing[middle:])):
            failing = failing[middle:]
        else:
            break
    for gpu in reversed(failing):
        if (yield from fails(fewer := _without(failing, [gpu]))):
            failing = fewer
    return failing


def _compare(failing: Gpus, others: Gpus) -> Trials[tuple[Gpus, dict[int, Gpus]]]:
    """Return a failing set with its controls. There are none if other GPUs fail just as well."""
    controls = yield from _controls(failing, others)
    spares = others[: len(failing)]
    if controls or len(spares) < len(failing) or not (yield spares):
        return failing, controls
    # The set has several bad GPUs, so replacing one does not make it pass. Replace all but one.
    for gpu, spare in zip(failing, spares[:-1], strict=False):
        if (yield (swapped := _swap(failing, gpu, spare))):
            break
        failing = swapped
    failing = yield from _shrink(failing)
    return failing, (yield from _controls(failing, _without(spares, failing)))


def _controls(failing: Gpus, others: Gpus) -> Trials[dict[int, Gpus]]:
    """Return, for each GPU that matters, a set that passes with another GPU in its place."""
    spares = dict.fromkeys([others[-1], others[0]])  # two, in case that one of them is bad as well
    controls = {}
    for gpu in failing:
        for spare in spares:
            if (yield (swapped := _swap(failing, gpu, spare))):
                controls[gpu] = swapped
                break
    return controls


def _confirm(failing: Gpus, controls: Iterable[Gpus]) -> Trials[bool]:
    """Repeat the controls and the failing set in turn.

    A fault that comes and goes with time would also fail a control, or let the failing set pass.
    """
    for _ in range(CONFIRMATIONS):
        for control in controls:
            if not (yield control):
                return False
        if (yield failing):
            return False
    return True


def _swap(gpus: Gpus, leaving: int, joining: int) -> Gpus:
    return _without((*gpus, joining), [leaving])


def _without(gpus: Gpus, some: Iterable[int]) -> Gpus:
    return tuple(sorted(set(gpus) - set(some)))
