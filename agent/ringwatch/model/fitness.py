"""The one verdict on a node: may a job run here? `probe`, the node conditions and the pages all use it."""

from msgspec import Struct

from ringwatch.model.findings import Finding


class Fitness(Struct, frozen=True, kw_only=True):
    fit: bool | None = None  # None is "cannot tell"
    own: tuple[Finding, ...] = ()  # the critical findings that make it unfit
    shared: tuple[Finding, ...] = ()  # those that are its leaf's, or that most peers have too
    doubts: tuple[str, ...] = ()  # what could hide a fault
