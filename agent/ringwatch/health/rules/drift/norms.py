"""What is usual among the nodes of this one's kind."""

from collections import Counter
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from ringwatch.health.rule import Facts
from ringwatch.model.traits import RailTraits, Traits

T = TypeVar("T")

# This node has a vote too, so two against two blames nobody. The margin covers the luck of the sample.
MAJORITY = 0.6


class Norm(NamedTuple, Generic[T]):
    value: T
    source: str  # as in "but 3 of 4 like peers have"


def norm(values: Iterable[T | None], expected: T | None = None) -> Norm[T] | None:
    """The expected value, or else that of most peers. A peer that does not know its own has no vote."""
    if expected is not None:
        return Norm(expected, "`expect` says")
    votes = Counter(value for value in values if value is not None and value != "")
    for value, count in votes.most_common(1):
        if count >= MAJORITY * (votes.total() + 1):
            return Norm(value, f"{count} of {votes.total()} like peers have")
    return None


def same_model(facts: Facts) -> list[Traits]:
    mine = facts.traits
    return [
        peer
        for peer in facts.peers.values()
        if (peer.product, peer.gpu_model) == (mine.product, mine.gpu_model)
    ]


def same_kind(facts: Facts) -> list[Traits]:
    """Some clouds give one product name to machines of every size, so the size counts as well."""
    mine = facts.traits.gpus or 0
    return [peer for peer in same_model(facts) if not is_smaller_machine(*sorted((mine, peer.gpus or 0)))]


def is_smaller_machine(gpus: int, usual: int) -> bool:
    return 0 < gpus <= usual / 2


def on_rail(peers: Iterable[Traits], rail: str) -> list[RailTraits]:
    return [peer.rails[rail] for peer in peers if peer.rails and rail in peer.rails]


def port_of(facts: Facts, rail: str) -> int | None:
    return next((each.port for each in facts.rails if each.name == rail), None)


def device_of(facts: Facts, rail: str) -> str:
    return next((each.device for each in facts.rails if each.name == rail), "")
