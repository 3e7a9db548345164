"""A check: the trials by which a lane that failed a ring finds out where the fault is.

A check is a generator. It yields the trials to run side by side, and is sent their rings. The agent runs
the trials over the network, and the simulator by calling a function.
"""

from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TypeVar

from ringwatch.model.faults import Kind, LeafState, Scope
from ringwatch.model.rings import LaneProfile, Result, Ring, SkipReason
from ringwatch.rings.blame.case import Case
from ringwatch.rings.blame.judge import (
    Trial,
    TrialOutcome,
    TrialResult,
    directions_always_failed,
    fastest_seconds,
    read_trial,
)
from ringwatch.rings.blame.witnesses import NEIGHBOURS, Pair

T = TypeVar("T")
Steps = Generator[list[Trial], list[Ring], T]

# Each trial takes a fresh flow label. With fewer, one bad spine link in eight would often look like a path
# fault.
PATH_CONFIRMATIONS = 4
PATH_CONTROLS = 3  # further trials of each end with the witness
# With one uplink of two dead, three hops in four fail. So a few failures do not show that nothing crosses,
# and fewer still that one direction is broken.
BATCH = 6  # trials
MAX_BATCHES = 3


class NoFault(Enum):
    CLEAN = auto()  # a retest that counts towards clearing
    MIXED = auto()  # some passes and some failures
    UNSURE = auto()  # too few trials ran


@dataclass(frozen=True)
class Conclusion:
    """The result of a check. `outcomes` are the trials that support it, in order."""

    verdict: Scope | NoFault
    outcomes: Sequence[TrialOutcome] = ()
    witnesses: Sequence[str] = ()
    paths: dict[str, "Conclusion"] = field(default_factory=dict)  # by partner
    failed_with: Collection[str] = ()  # every member that it failed with, also outside `outcomes`
    leaf: LeafState = LeafState.UNKNOWN  # what its mates' trials showed, if it failed with all
    together: Sequence[str] = ()  # the members that began to fail in the same moment
    left_leaf: bool = False  # a hop passed with a member of another leaf
    inside: Sequence[TrialOutcome] = ()  # its trials with the case's `insiders`

    @property
    def is_down(self) -> bool:
        """Whether all its failures are of traffic that did not arrive."""
        return _are_down(self.outcomes)


def check(case: Case) -> Steps[Conclusion]:
    return Check(case).run()


def with_cheaper_lane(conclusion: Conclusion, leaf: LeafState) -> Conclusion:
    """Correct a GPU backend's conclusion by what `rdma` or `tcp` has found on the same rail.

    They can try mates that run a job, and can afford the many trials that distinguish a bad uplink.
    """
    if leaf is LeafState.DOUBTED:
        paths = {name: each for name, each in conclusion.paths.items() if each.verdict is not Scope.PATH}
        conclusion = replace(conclusion, paths=paths)
    if not isinstance(conclusion.verdict, Scope) or not conclusion.is_down or leaf is LeafState.UNKNOWN:
        return conclusion
    if leaf is LeafState.WORKS:
        is_alone = conclusion.leaf is LeafState.DOUBTED
        return replace(conclusion, verdict=Scope.NODE, leaf=LeafState.UNKNOWN) if is_alone else conclusion
    return replace(
        conclusion, verdict=Scope.DOMAIN if leaf is LeafState.FAILED else Scope.UNRESOLVED, leaf=leaf
    )


def _any(answer: TrialResult, outcomes: Iterable[TrialOutcome]) -> bool:
    return any(outcome.answer is answer for outcome in outcomes)


def _all(answer: TrialResult, outcomes: Iterable[TrialOutcome]) -> bool:
    return all(outcome.answer is answer for outcome in outcomes)


def _failures(outcomes: Iterable[TrialOutcome]) -> list[TrialOutcome]:
    return [each for each in outcomes if each.answer is TrialResult.FAILED]


def _fail_alike(outcomes: Sequence[TrialOutcome]) -> bool:
    """Whether one direction failed in every trial, as with a broken link and unlike random loss."""
    return any(directions_always_failed(outcomes))


def _has_good_hop(outcomes: Iterable[TrialOutcome]) -> bool:
    return any(hop.result is Result.OK for each in outcomes for hop in each.ring.hops)


def _are_down(outcomes: Iterable[TrialOutcome]) -> bool:
    return all(hop.result is Result.DOWN for each in outcomes for hop in each.failed_hops)


def _is_powered(lane: LaneProfile) -> bool:
    """Whether a mate's port is up, although a job or a hold keeps it out of trials."""
    return lane.obstacle in (SkipReason.GPU_OWNED, SkipReason.HELD)


class Check:
    """One run of a check. Each step yields trials and returns a conclusion."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._me = case.me
        self._flow_labels = dict(case.flow_labels)
        self._side_by_side = case.spec.max_workers > 1
        self._reference: float | None = None
        self._own: list[TrialOutcome] = []  # the trials that it was in

    def run(self) -> Steps[Conclusion]:
        conclusion = yield from self._with_witnesses()
        if conclusion.verdict in (NoFault.CLEAN, NoFault.MIXED) and self._may_be_apart():
            conclusion = (yield from self._with_unreached()) or conclusion
        if conclusion.verdict in (NoFault.CLEAN, NoFault.MIXED) and self._case.insiders:
            inside = yield from self._try(self._with_each(self._case.insiders))
            conclusion = replace(conclusion, inside=inside)
        far = [each for each in self._own if self._case.topology.are_apart(self._me, each.trial.other)]
        return replace(conclusion, failed_with=self._others(TrialResult.FAILED), left_leaf=_has_good_hop(far))

    def _others(self, answer: TrialResult) -> set[str]:
        return {each.trial.other for each in self._own if each.answer is answer}

    def _may_be_apart(self) -> bool:
        """Whether the lane, which passes with known members, may be on another fabric than the rest."""
        case = self._case
        failed, passed = (
            self._others(each) - set(case.reached) for each in (TrialResult.FAILED, TrialResult.PASSED)
        )
        return not case.timed and (
            case.is_apart or ((case.failed_with_unreached or bool(failed)) and not passed)
        )

    def _with_unreached(self) -> Steps[Conclusion | None]:
        """Try members that it has never reached. Return None unless it fails with two that pass together."""
        pairs = self._case.unreached_pairs
        for pair in pairs:
            # A pass with another such member may show that this node is on the larger fabric.
            others = [name for each in pairs for name in each if name not in pair]
            names = [*pair, *others[:1]] if self._side_by_side else pair
            outcomes = (yield from self._try(self._with_each(names)))[: len(pair)]
            # One hop that arrives shows that they share a fabric, and that the port is at most flaky.
            if _has_good_hop(outcomes):
                return None
            if _all(TrialResult.FAILED, outcomes):
                control = yield from self._try([Trial(*pair)])
                if _all(TrialResult.PASSED, control):
                    passes = [each for each in self._own if each.answer is TrialResult.PASSED]
                    # Its own port may have died since those passes.
                    again = yield from self._try(self._with_each(each.trial.other for each in passes[:2]))
                    if passes and not _any(TrialResult.PASSED, again):
                        return Conclusion(NoFault.UNSURE)
                    batches = 0 if self._case.has_fault(Scope.DOMAIN) else MAX_BATCHES
                    if (yield from self._keeps_failing(outcomes, pair, batches)):
                        return None
                    return Conclusion(Scope.DOMAIN, [*outcomes, *control, *passes], pair)
        return None

    def _with_witnesses(self) -> Steps[Conclusion]:
        """Try each pair of witnesses, until the lane passes with one or the pair passes without it."""
        case = self._case
        if not case.pairs:
            return (yield from self._without_witnesses())
        if case.silent:
            control, of_mates = yield from self._try_control(case.pairs[0])
            if control.answer is TrialResult.PASSED:
                return (yield from self._locate(case.pairs[0], [control], of_mates))
        isolated: list[TrialOutcome] = []
        for pair in case.pairs:
            if case.timed and not (yield from self._take_reference(pair)):
                continue
            before = yield from self._try(self._with_each(pair))
            if _any(TrialResult.PASSED, before):
                return (yield from self._with_a_pass(before))
            if not _all(TrialResult.FAILED, before):
                continue
            control, of_mates = yield from self._try_control(pair)
            if control.answer is TrialResult.PASSED:
                return (yield from self._locate(pair, [*before, control], of_mates))
            if control.answer is TrialResult.FAILED:
                isolated += [*before, control]
        return (yield from self._without_a_good_pair(isolated)) if isolated else Conclusion(NoFault.UNSURE)

    def _try_control(self, pair: Pair) -> Steps[tuple[TrialOutcome, list[TrialOutcome]]]:
        """Try the witnesses with each other. At the same time, try a mate with one of them."""
        mates = [] if self._has_mate_in(pair) else self._free_mates()[:1]
        control, *of_mates = yield from self._try([Trial(*pair), *(Trial(mate, pair[0]) for mate in mates)])
        return control, [control] if self._has_mate_in(pair) else of_mates

    def _free_mates(self) -> Sequence[str]:
        return self._case.neighbours if self._case.has_mates else ()

    def _has_mate_in(self, pair: Pair) -> bool:
        return any(self._case.topology.share_leaf(self._me, name) for name in pair)

    def _without_a_good_pair(self, isolated: list[TrialOutcome]) -> Steps[Conclusion]:
        """Conclude when all witnesses fail. If they are all on one other leaf, that leaf may be the cause."""
        leaves = {self._case.topology.domain(each.trial.other) for each in isolated}
        if len(leaves) == 1 and "" not in leaves and (mates := self._free_mates()):
            outcomes = yield from self._try(self._with_each(mates))
            if _any(TrialResult.PASSED, outcomes):
                return Conclusion(NoFault.MIXED)
        return Conclusion(Scope.UNRESOLVED, isolated)

    def _without_witnesses(self) -> Steps[Conclusion]:
        """Check with one peer or none. That can show a failure, but cannot locate it."""
        if self._case.port_down:
            return Conclusion(Scope.DOMAIN if self._case.domain_dark else Scope.UNRESOLVED)
        if self._case.lone_witness is None or self._case.timed:
            return Conclusion(NoFault.UNSURE)
        outcomes = yield from self._try(self._with_each([self._case.lone_witness]))
        if _all(TrialResult.FAILED, outcomes):
            return Conclusion(Scope.UNRESOLVED, outcomes)
        if not _all(TrialResult.PASSED, outcomes):
            return Conclusion(NoFault.UNSURE)
        return Conclusion(NoFault.CLEAN, paths={self._case.lone_witness: Conclusion(NoFault.CLEAN)})

    def _take_reference(self, pair: Pair) -> Steps[bool]:
        """Time the witnesses with each other, and return whether they pass."""
        self._reference = None
        (control,) = yield from self._try([Trial(*pair)])
        self._reference = fastest_seconds(control.ring.hops)
        return control.answer is TrialResult.PASSED

    def _locate(
        self, pair: Pair, so_far: list[TrialOutcome], of_mates: list[TrialOutcome]
    ) -> Steps[Conclusion]:
        """Decide between a node fault and a domain fault, after failing with witnesses that pass together."""
        of_mates = yield from self._try_more_mates(pair, of_mates)
        # With one worker, six more deadlines in every round would leave no time for the other rails.
        leaf_may_work = not self._case.has_mates or self._leaf_forwards(of_mates)
        if not self._side_by_side and leaf_may_work and self._fails_as_before(so_far):
            return Conclusion(Scope.NODE, so_far, pair)
        # Try the witnesses again: a short outage of the whole fabric may have ended before their own trial.
        others = [name for name in self._case.neighbours if name not in pair]
        witnesses = [*pair, *self._extra_witnesses(pair, NEIGHBOURS - len(others))]
        outcomes = yield from self._try(self._with_each([*witnesses, *others]))
        again, nearby = outcomes[: len(witnesses)], outcomes[len(witnesses) :]
        if _any(TrialResult.PASSED, again):
            has_failed = _any(TrialResult.FAILED, so_far)
            return Conclusion(NoFault.MIXED) if has_failed else (yield from self._with_a_pass(again))
        if not _all(TrialResult.FAILED, again):
            return Conclusion(NoFault.UNSURE)
        if passing := next((each for each in nearby if each.answer is TrialResult.PASSED), None):
            return (yield from self._cut_off_with(passing, pair, so_far + again))
        if self._case.has_mates:
            return (yield from self._among_mates(pair, so_far + again, nearby, of_mates))
        return (yield from self._alone(pair, so_far + again, nearby))

    def _try_more_mates(self, pair: Pair, of_mates: list[TrialOutcome]) -> Steps[list[TrialOutcome]]:
        """Look for a sign that the leaf forwards, if the first mate gave none: its port may be dead too."""
        mates = self._free_mates()
        rest = [name for name in mates[1:] if name not in self._case.failing_mates]
        if not rest or self._leaf_forwards(of_mates):
            return of_mates
        # A trial inside the leaf does not depend on its uplinks.
        trials = [*(Trial(mate, pair[1]) for mate in rest), Trial(mates[0], rest[0])]
        return of_mates + (yield from self._try(trials))

    def _leaf_forwards(self, of_mates: Sequence[TrialOutcome]) -> bool:
        return _any(TrialResult.PASSED, of_mates) or (not self._case.timed and _has_good_hop(of_mates))

    def _cut_off_with(
        self, passing: TrialOutcome, pair: Pair, so_far: list[TrialOutcome]
    ) -> Steps[Conclusion]:
        """Conclude for a lane that fails with the witnesses, but passes with one member."""
        theirs = yield from self._try([Trial(passing.trial.other, witness) for witness in pair])
        if not _all(TrialResult.FAILED, theirs):
            return Conclusion(NoFault.MIXED if _any(TrialResult.PASSED, theirs) else NoFault.UNSURE)
        failures = _failures(so_far) + theirs
        is_new = not self._case.has_fault(Scope.DOMAIN) or self._case.is_apart
        if is_new and self._side_by_side and not self._case.timed:
            outsiders = self._outsiders(pair, passing.trial.other)
            outcomes = yield from self._try(self._with_each([*outsiders, *pair * BATCH][:BATCH]))
            passed = [each.trial.other for each in outcomes if each.answer is TrialResult.PASSED]
            # Where leaves are unknown, a few outsiders may be its mates. If it passes with more, it is the
            # witnesses that are cut off.
            is_far = (name in pair or self._case.topology.are_apart(self._me, name) for name in passed)
            if any(is_far) or (passed and 2 * len(passed) >= len(outsiders)):
                return Conclusion(NoFault.MIXED)
            failures += _failures(outcomes)
        if doubt := (yield from self._keeps_failing(failures, pair, batches=int(is_new))):
            return Conclusion(doubt)
        return Conclusion(Scope.DOMAIN, [*so_far, passing, *theirs], pair)

    def _outsiders(self, pair: Pair, mate: str) -> list[str]:
        """Return a few more members from beyond the leaf. Prefer those that share no witness's leaf."""
        topology, names = self._case.topology, self._case.outsiders
        others = [name for name in names if name not in (*pair, mate)]
        others.sort(key=lambda name: any(topology.share_leaf(name, each) for each in pair))
        return others[:NEIGHBOURS]

    def _keeps_failing(self, failures: list[TrialOutcome], pair: Pair, batches: int) -> Steps[NoFault | None]:
        """Try the witnesses some more, to rule out a bad uplink. Return None if all trials fail alike."""
        if self._case.port_down or self._case.timed or not self._side_by_side or not _are_down(failures):
            return None
        done = 0
        while _fail_alike(failures):
            if done >= (MAX_BATCHES if _has_good_hop(failures) else batches):
                return None
            outcomes = yield from self._try(self._with_each((pair * BATCH)[:BATCH]))
            if _any(TrialResult.PASSED, outcomes):
                return NoFault.MIXED
            if 2 * len(_failures(outcomes)) < len(outcomes):  # on busy hosts a few trials are void
                return NoFault.UNSURE
            failures, done = failures + _failures(outcomes), done + 1
        return NoFault.MIXED

    def _extra_witnesses(self, pair: Pair, missing_neighbours: int) -> list[str]:
        """Return a witness to try again for each missing neighbour.

        A flaky port often fails a few trials in a row, and would look dead. Extra trials take no extra time
        when they run side by side.
        """
        return [pair[each % 2] for each in range(missing_neighbours)] if self._side_by_side else []

    def _fails_as_before(self, outcomes: list[TrialOutcome]) -> bool:
        fault, kinds = self._case.fault, {Kind(hop.result) for each in outcomes for hop in each.failed_hops}
        return fault is not None and fault.scope is Scope.NODE and kinds == {fault.kind}

    def _among_mates(
        self, pair: Pair, so_far: list[TrialOutcome], nearby: list[TrialOutcome], of_mates: list[TrialOutcome]
    ) -> Steps[Conclusion]:
        """Conclude for a lane that passes with no mate either. It is to blame only if its leaf forwards."""
        case, outcomes = self._case, so_far + nearby
        if not case.port_down and not _fail_alike(_failures(outcomes)):
            return Conclusion(NoFault.MIXED)
        if self._leaf_forwards(of_mates):
            # No trial with a mate counted, as under a job's traffic. Rule out a bad uplink by more trials.
            if not self._has_mate_in(pair) and not _any(TrialResult.FAILED, nearby):
                if case.timed or not self._side_by_side:
                    return Conclusion(NoFault.UNSURE)
                if doubt := (yield from self._keeps_failing(_failures(so_far), pair, MAX_BATCHES)):
                    return Conclusion(doubt)
            shown = [each for each in of_mates if each not in outcomes]
            return Conclusion(Scope.NODE, outcomes + shown, pair, leaf=LeafState.WORKS)
        failing = case.failing_mates | {each.trial.one for each in _failures(of_mates)}
        if case.port_down and not of_mates and any(map(_is_powered, case.mates.values())):
            return Conclusion(Scope.NODE, outcomes, pair)  # its mates run jobs, so the leaf has power
        if failing and len(failing) >= min(2, len(case.mates)):
            return Conclusion(Scope.DOMAIN, outcomes + of_mates, pair)
        if _any(TrialResult.UNSURE, of_mates):
            return Conclusion(NoFault.UNSURE)
        return Conclusion(Scope.UNRESOLVED, outcomes, pair, leaf=LeafState.DOUBTED)

    def _alone(self, pair: Pair, so_far: list[TrialOutcome], nearby: list[TrialOutcome]) -> Steps[Conclusion]:
        """Conclude for a lane that knows no mate, and passes with no neighbour. See failing_peers.py."""
        outcomes = so_far + nearby
        if self._case.port_down:
            return Conclusion(Scope.NODE, outcomes, pair)
        # Keep a domain fault if no neighbour could be tried this time.
        domain_unchecked = self._case.has_fault(Scope.DOMAIN) and not _any(TrialResult.FAILED, nearby)
        if (domain_unchecked and self._case.neighbours) or _any(TrialResult.UNSURE, nearby):
            return Conclusion(NoFault.UNSURE)
        if not _fail_alike(_failures(outcomes)):
            return Conclusion(NoFault.MIXED)
        is_new = not self._case.has_fault(Scope.NODE)
        # Behind a bad uplink a lane is checked in every round, and one check would fail throughout by chance.
        batches = MAX_BATCHES if self._case.is_lossy else 0
        if is_new and (doubt := (yield from self._keeps_failing(_failures(outcomes), pair, batches))):
            return Conclusion(doubt)
        return Conclusion(Scope.NODE, outcomes, pair)

    def _with_a_pass(self, outcomes: list[TrialOutcome]) -> Steps[Conclusion]:
        """Check the path to each partner that the lane failed with, now that its port is known to work."""
        partners = self._case.partners
        passed = [each.trial.other for each in outcomes if each.answer is TrialResult.PASSED]
        paths = {}
        for partner in partners:
            if witness := next((name for name in passed if name != partner), None):
                paths[partner] = yield from self._path_to(partner, witness)
            else:
                paths[partner] = Conclusion(NoFault.CLEAN)
        others = [each for each in outcomes if each.trial.other not in partners]
        return Conclusion(NoFault.MIXED if _any(TrialResult.FAILED, others) else NoFault.CLEAN, paths=paths)

    def _path_to(self, partner: str, witness: str) -> Steps[Conclusion]:
        first, theirs = yield from self._try([*self._with_each([partner]), Trial(witness, partner)])
        if first.answer is TrialResult.PASSED:
            return Conclusion(NoFault.CLEAN)
        if theirs.answer is TrialResult.FAILED:
            return Conclusion(NoFault.MIXED)  # the partner has a fault of its own, and will report it
        if first.answer is not TrialResult.FAILED or theirs.answer is not TrialResult.PASSED:
            return Conclusion(NoFault.UNSURE)
        failures = [first]
        for _ in range(PATH_CONFIRMATIONS):
            failures += yield from self._try(self._with_each([partner]))
            if failures[-1].answer not in (TrialResult.PASSED, TrialResult.FAILED):
                return Conclusion(NoFault.UNSURE)
            if not _fail_alike(failures):
                return Conclusion(NoFault.MIXED)
        # A bad uplink or spine also fails other trials that begin or end on the same two leaves.
        unfit = (partner, witness, *self._case.failing_mates)
        of_mates = [Trial(name, partner) for name in self._free_mates() if name not in unfit]
        for trial in [*[Trial(self._me, witness), Trial(witness, partner)] * PATH_CONTROLS, *of_mates[:1]]:
            if _any(TrialResult.FAILED, (yield from self._try([trial]))):
                return Conclusion(NoFault.MIXED)
        return Conclusion(Scope.PATH, [first, theirs, *failures[1:]])

    def try_failing_peers(self, found: Conclusion, peers: Sequence[str]) -> Steps[Conclusion]:
        """Test a `node` conclusion further. A failing peer that passes with this node shares its leaf."""
        pair, failures = (found.witnesses[0], found.witnesses[1]), []
        for start in range(0, len(peers), BATCH):
            outcomes = yield from self._try(self._with_each(peers[start : start + BATCH]))
            if passing := next((each for each in outcomes if each.answer is TrialResult.PASSED), None):
                with_pair = [each for each in found.outcomes if each.trial.other in pair]
                conclusion = yield from self._cut_off_with(passing, pair, with_pair)
                return replace(conclusion, failed_with=found.failed_with)
            if not _any(TrialResult.FAILED, outcomes) and _any(TrialResult.UNSURE, outcomes):
                return Conclusion(NoFault.UNSURE)
            failures += _failures(outcomes)
        # A hop that arrives in the direction that seemed broken shows random loss.
        is_alike = _fail_alike(_failures(found.outcomes) + failures)
        return found if is_alike or not failures else Conclusion(NoFault.MIXED)

    def _with_each(self, others: Iterable[str]) -> list[Trial]:
        """Make a trial with each member. A member's first trial reuses the flow label that last failed."""
        return [Trial(self._me, other, self._flow_labels.pop(other, None)) for other in others]

    def _try(self, wanted: list[Trial]) -> Steps[list[TrialOutcome]]:
        if not wanted or (self._case.port_down and wanted[0].one == self._me):
            return [TrialOutcome(trial, TrialResult.FAILED, Ring()) for trial in wanted]
        rings = []
        # Trials that share a port would slow each other.
        for batch in [[trial] for trial in wanted] if self._case.timed else [wanted]:
            rings += yield batch
        spec = self._case.spec
        outcomes = [
            read_trial(trial, ring, spec, self._reference) for trial, ring in zip(wanted, rings, strict=True)
        ]
        self._own += [each for each in outcomes if each.trial.one == self._me]
        return outcomes
