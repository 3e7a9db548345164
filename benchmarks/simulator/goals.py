"""One line of the table: a goal, and what was measured."""

import math
import statistics
from typing import NamedTuple

MIN_VERDICTS = 3000


class Row(NamedTuple):
    subject: str
    goal: str
    measured: str
    met: bool | None  # None for a known limit, which has no goal


def median(values, count):
    """Of `count` values, where those that are missing never came."""
    return statistics.median([*values, *[math.inf] * (count - len(values))])


def worst(values, count):
    return max(values) if len(values) == count else math.inf


def named_in_three_rounds(subject, score):
    share = score.share_within(3)
    measured = f"{share:.2%} of {score.due}, median {median(score.rounds, score.due):.1f} rounds"
    return Row(subject, "99.8% named in 3 rounds", measured, share >= 0.998)


def all_named(subject, score, rounds=None):
    last = worst(score.rounds, score.due)
    goal = f"all named in {rounds} rounds" if rounds else "all named"
    met = last <= rounds if rounds else last < math.inf
    return Row(subject, goal, f"{len(score.rounds)} of {score.due}, the last in {last:.1f} rounds", met)


def none_wrong(subject, score, least=0):
    goal = f"none wrong in {least:,} verdicts" if least else "none wrong"
    met = not score.wrong and score.verdicts >= least
    return Row(subject, goal, f"{len(score.wrong)} of {score.verdicts:,}", met)


def no_deadlock(subject, score):
    measured = f"{score.stalled} lanes stalled, {len(score.rounds)} of {score.due} dead ports named"
    return Row(subject, "no deadlock", measured, not score.stalled and len(score.rounds) == score.due)


def overall(score, *, complete):
    """Only the complete run makes enough verdicts to hold their number against it."""
    return [
        none_wrong("all of the above", score, MIN_VERDICTS if complete else 0),
        Row("", "none dropped before the repair", f"{score.lapses} dropped", not score.lapses),
        Row("", "all cleared after the repair", f"{score.uncleared} left", not score.uncleared),
        Row("", "every lane passes again", f"{score.stalled} stalled", not score.stalled),
    ]
