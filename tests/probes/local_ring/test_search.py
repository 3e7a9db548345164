import itertools
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ringwatch.probes.local_ring.search import CONFIRMATIONS, FailureScope, SearchResult, search

seeded = settings(
    derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
nodes = st.sets(st.integers(0, 31), min_size=2, max_size=16).map(lambda gpus: tuple(sorted(gpus)))


def most_trials(count):
    """The bound of a search among `count` GPUs, whatever the answers."""
    shrinking = 2 * count.bit_length() + count
    swapping = 2 * count
    confirming = CONFIRMATIONS * (count + 1)
    return 2 + 2 * (shrinking + swapping) + count + confirming + CONFIRMATIONS


def run(gpus, fails):
    """The verdict, and each trial as (GPUs, whether they failed)."""
    trials, steps = [], search(gpus)
    wanted = next(steps)
    while True:
        trials.append((wanted, fails(set(wanted))))
        try:
            wanted = steps.send(not trials[-1][1])
        except StopIteration as end:
            return end.value, trials


def some_of(data, gpus, count):
    return tuple(sorted(data.draw(st.permutations(gpus))[:count]))


@seeded
@given(nodes)
def test_a_healthy_node_takes_one_trial(gpus):
    assert run(gpus, lambda _: False) == (SearchResult(FailureScope.PASSED), [(gpus, False)])


@seeded
@given(nodes, st.data())
def test_where_the_number_matters_it_is_found_and_no_gpu_is_blamed(gpus, data):
    least = data.draw(st.integers(1, len(gpus)))
    verdict, _ = run(gpus, lambda tried: len(tried) >= least)
    assert verdict.scope is (FailureScope.ALL if least == len(gpus) else FailureScope.ANY)
    assert (len(verdict.failing), verdict.culprits) == (least, ())


@seeded
@given(nodes, st.data())
def test_a_gpu_or_a_pair_is_named_however_much_company_it_needs(gpus, data):
    bad = some_of(data, gpus, data.draw(st.integers(1, min(3, len(gpus) - 1))))
    least = data.draw(st.integers(len(bad), len(gpus) - 1))
    verdict, _ = run(gpus, lambda tried: tried >= set(bad) and len(tried) >= least)
    assert (verdict.scope, verdict.culprits, len(verdict.failing)) == (FailureScope.CULPRITS, bad, least)


@seeded
@given(nodes.filter(lambda gpus: len(gpus) >= 4), st.data(), st.integers(1, 2))
def test_of_two_bad_gpus_no_healthy_one_takes_the_blame(gpus, data, least):
    bad = set(some_of(data, gpus, 2))
    verdict, _ = run(gpus, lambda tried: bool(tried & bad) and len(tried) >= least)
    assert len(verdict.culprits) == 1
    assert set(verdict.culprits) < bad


@seeded
@given(nodes, st.data())
def test_under_any_mix_of_faults_no_gpu_of_the_failing_set_can_be_left_out(gpus, data):
    faults = data.draw(st.lists(st.sets(st.sampled_from(gpus), min_size=1), min_size=1, max_size=4))

    def fails(tried):
        return any(fault <= tried for fault in faults)

    failing = set(run(gpus, fails)[0].failing)
    assert fails(failing)
    assert not any(fails(failing - {gpu}) for gpu in failing)


@seeded
@given(nodes, st.randoms(use_true_random=True), st.floats(0, 1))
def test_whatever_the_answers_it_is_bounded_and_confirms_before_it_blames(gpus, rng, chance):
    verdict, trials = run(gpus, lambda _: rng.random() < chance)
    assert len(trials) <= most_trials(len(gpus))
    assert all(tried and set(tried) <= set(gpus) for tried, _ in trials)
    if verdict.failing:
        assert trials.count((verdict.failing, True)) > CONFIRMATIONS
        assert trials[-1] == (verdict.failing, True)
    for culprit in verdict.culprits:
        rest = set(verdict.failing) - {culprit}
        passes = [
            tried for tried, failed in trials if not failed and culprit not in tried and rest < set(tried)
        ]
        assert len(passes) > CONFIRMATIONS


@seeded
@given(nodes, st.integers(1, 40), st.integers(1, 4))
def test_a_fault_that_ends_during_the_search_blames_no_gpu(gpus, lasts, least):
    clock = itertools.count()
    verdict, _ = run(gpus, lambda tried: next(clock) < lasts and len(tried) >= least)
    assert verdict.culprits == ()


def test_one_failure_is_not_searched():
    answers = iter([True, False])
    assert run((0, 1, 2, 3), lambda _: next(answers))[0] == SearchResult(FailureScope.UNSTEADY)


@pytest.mark.parametrize("chance", [0.1, 0.3, 0.5, 0.7, 0.9])
def test_failures_that_strike_at_random_seldom_blame_a_gpu(chance):
    rng = random.Random(1)
    verdicts = [run(tuple(range(8)), lambda _: rng.random() < chance)[0] for _ in range(2000)]
    assert sum(bool(verdict.culprits) for verdict in verdicts) < 0.02 * len(verdicts)
