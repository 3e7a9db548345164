"""The map of one sweep: which flows to trace next, and which uplinks and spines the traced ones cross.

No switch has to be known beforehand. An uplink is named by its far address, which is a trace's first hop,
and two uplinks end on one spine if a path of three switches joins them.
"""

import functools
import ipaddress
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ringwatch.model.fabric import SOURCE_PORTS, Path

Pair = tuple[str, str]  # sender and receiver, as members
Link = tuple[str, str]  # a member, and the far address of one of its leaf's uplinks

FLOWS_PER_LINK = 2  # of each pair
MAX_FLOWS = 160  # of each pair
SPINE_PATH = 2  # the hops of a path through one spine: the spine, and the receiver's leaf
MIN_BATCH, MAX_BATCH = 4, 48  # fresh flows in one step; switches limit their ICMP errors
MAX_PENDING = 8
LIMITED_SILENCES = 12
# Traces for each known link. One pair's traces then miss an uplink in use with a chance of e^-5.
SEARCH_DEPTH, MIN_SEARCH = 5, 8
# Steps without a whole trace until a search stops. A switch that has answered before may only be busy.
MUTE_SWITCH_STEPS, BUSY_SWITCH_STEPS = 8, 24


class Flow(NamedTuple):
    sender: str
    receiver: str
    source: int

    @property
    def pair(self) -> Pair:
        return self.sender, self.receiver


class Route(NamedTuple):
    """The uplinks that a flow crosses, by their far addresses. One that is not known is empty."""

    up: str
    down: str


class _Search:
    """The tracing of one pair's flows."""

    def __init__(self, first_source: int) -> None:
        self._sources = itertools.islice(itertools.cycle(SOURCE_PORTS), first_source, None)
        self.paths: dict[int, tuple[str, ...]] = {}  # the flows that are kept, by source port
        self.pending: dict[int, Path] = {}  # flows that arrive, but whose traces lack a hop
        self._silences: Counter[int] = Counter()  # how often the spine of each has not answered
        self.first_hops: Counter[str] = Counter()  # of all traces
        self._kept: Counter[tuple[int, str]] = Counter()  # by position and address
        self._batch = MIN_BATCH
        self.whole = 0  # traces that showed every hop
        self._since_news = 0
        self._steps_without_trace = 0

    @property
    def is_complete(self) -> bool:
        return self._since_news >= MIN_SEARCH + (SEARCH_DEPTH - 1) * len(self.first_hops)

    @property
    def is_usable(self) -> bool:
        """Whether most links have been seen. The search goes on for the rest."""
        return self.whole >= MIN_BATCH + FLOWS_PER_LINK * len(self.first_hops) or self.is_stalled

    @property
    def is_stalled(self) -> bool:
        return self._steps_without_trace >= (BUSY_SWITCH_STEPS if self.first_hops else MUTE_SWITCH_STEPS)

    @property
    def hides_a_link(self) -> bool:
        # While switches answer few traces, any spine is silent for a few steps.
        is_limited = self._batch == MIN_BATCH
        return max(self._silences.values(), default=0) >= (LIMITED_SILENCES if is_limited else 2)

    def next_sources(self, *, forced: bool) -> list[int]:
        """Return the flows whose traces lacked a hop, and then fresh ones while any may show more."""
        if self.is_stalled and not forced:
            return []
        fresh = (each for each in self._sources if each not in self.paths and each not in self.pending)
        return [*self.pending, *itertools.islice(fresh, self._batch if forced or not self.is_complete else 0)]

    def learn(self, paths: Mapping[int, Path], *, others_answered: bool) -> None:
        """Record traces.

        `others_answered`: the sender's other pairs may have used up the switches' ICMP limit.
        """
        fresh = [path for source, path in paths.items() if source not in self.pending]
        mostly_whole = 4 * sum(path.arrived and not path.is_whole for path in fresh) <= len(fresh)
        any_whole = any(path.is_whole for path in paths.values())
        self._batch = min(2 * self._batch, MAX_BATCH) if mostly_whole and any_whole else MIN_BATCH
        self._steps_without_trace = 0 if any_whole else self._steps_without_trace + (not others_answered)
        for source, traced in paths.items():
            before = self.pending.pop(source, None)
            path = _merged(before, traced) if before else traced
            if path.first_hop and not (before and before.first_hop):
                self.first_hops[path.first_hop] += 1
            silences = self._silences.pop(source, 0)
            if path.is_whole:
                self._keep_if_new(source, path.hops)
            elif path.arrived and len(self.pending) < MAX_PENDING:
                self.pending[source] = path
                self._silences[source] = 0 if path.first_hop else silences + 1

    def _keep_if_new(self, source: int, hops: tuple[str, ...]) -> None:
        self.whole += 1
        ends = [(0, hops[0]), (-1, hops[-1])] if hops else []
        self._since_news = self._since_news + 1 if all(self._kept[end] for end in ends) else 0
        if any(self._kept[end] < FLOWS_PER_LINK for end in ends) and len(self.paths) < MAX_FLOWS:
            self.paths[source] = hops
            self._kept.update(ends)
        elif len(self.paths) >= MAX_FLOWS:
            self._since_news += 1


def _merged(before: Path, now: Path) -> Path:
    """Fill in the hops that only the earlier trace got an answer from."""
    if len(before.hops) != len(now.hops) or not now.arrived or now.contradicts(before.hops):
        return now
    return Path(tuple(one or other for one, other in zip(now.hops, before.hops, strict=True)), arrived=True)


class RouteMap:
    """The flows between a sweeper and its partners on other leaves, and among those partners.

    `LeafSweep` feeds it traces, and replaces it when a flow has moved.
    """

    def __init__(self, me: str, partners: Sequence[str], first_source: int = 0) -> None:
        self.me = me
        self.partners = tuple(partners)
        # The flows among the partners cross the spines, but none of this leaf's uplinks.
        around = zip(partners, [*partners[1:], *partners[:1]], strict=True)
        self.bypasses = [pair for pair in around if len(partners) > 1]
        self.outward = [(me, each) for each in partners]
        self.inward = [(each, me) for each in partners]
        pairs = [*self.outward, *self.inward, *self.bypasses]
        self._searches = {pair: _Search(first_source) for pair in pairs}
        self.routes: dict[Flow, Route] = {}
        self.confirmed_uplinks: list[str] = []  # crossed by several flows, as one could be forged
        self._own_links: dict[Flow, str] = {}
        self._spines: dict[Link, frozenset[Link]] = {}

    @property
    def is_ready(self) -> bool:
        return all(each.is_usable for each in self._searches.values())

    @property
    def gets_no_answers(self) -> bool:
        """Whether flows arrive, and some switches on their way never answer."""
        return any(each.is_stalled and each.pending for each in self._searches.values())

    @property
    def hides_a_link(self) -> bool:
        """Whether flows arrive through a spine that has not answered their traces so far."""
        return any(self._searches[pair].hides_a_link for pair in self.outward)

    @property
    def tells_spines_apart(self) -> bool:
        """False if all uplinks seem to end on one spine, as when switches answer from their route back."""
        links = self.uplinks()
        return len(links) > 1 and len({self.spine_of(link) for link in links}) > 1

    def to_trace(self, *, everywhere: bool = False) -> list[Flow]:
        """Return the next flows to trace. With `everywhere`, finished pairs are searched again."""
        # Switches may answer only the first few traces, so the pairs take turns, the neediest first.
        searches = sorted(self._searches.items(), key=lambda each: each[1].whole)
        queues = (
            [Flow(*pair, each) for each in search.next_sources(forced=everywhere)]
            for pair, search in searches
        )
        return [flow for turn in itertools.zip_longest(*queues) for flow in turn if flow]

    def learn(self, asked: Iterable[Flow], paths: Mapping[Flow, Path]) -> None:
        """Record the traces of the flows that `to_trace` gave. `paths` lacks those of a silent sender."""
        by_pair: dict[Pair, dict[int, Path]] = defaultdict(dict)
        for flow in asked:
            by_pair[flow.pair][flow.source] = paths.get(flow, Path())
        answered = {flow.sender for flow, path in paths.items() if path.is_whole}
        for pair, traced in by_pair.items():
            self._searches[pair].learn(traced, others_answered=pair[0] in answered)
        self._derive_routes()
        self._own_links = {
            flow: route.up if flow.sender == self.me else route.down
            for flow, route in self.routes.items()
            if self.me in flow.pair
        }
        crossings = Counter(self._own_links.values())
        self.confirmed_uplinks = [link for link, flows in crossings.items() if link and flows > 1]

    def note_first_hops(self, paths: Mapping[Flow, Path]) -> None:
        """Record traces that went only as far as the spine."""
        for flow, path in paths.items():
            if path.first_hop:
                self._searches[flow.pair].first_hops[path.first_hop] += 1

    def moved(self, paths: Mapping[Flow, Path]) -> list[Flow]:
        """Return the flows whose new traces contradict the map."""
        return [
            flow
            for flow, path in paths.items()
            if path.contradicts(self._searches[flow.pair].paths[flow.source])
        ]

    def uplinks(self, member: str = "") -> set[str]:
        """Return the far addresses that traces from a member have crossed; by default, from the sweeper."""
        sent = (each for (sender, _), each in self._searches.items() if sender == (member or self.me))
        return {address for each in sent for address in each.first_hops}

    def has_searched(self, pairs: Iterable[Pair], links: int) -> bool:
        """Whether each pair has been traced often enough to have crossed all of `links` uplinks."""
        return all(self._searches[pair].first_hops.total() >= SEARCH_DEPTH * links for pair in pairs)

    def spine_of(self, link: str) -> frozenset[Link]:
        """Return all known links that end on the same spine as this uplink of the sweeper's."""
        return self._spines.get((self.me, link), frozenset({(self.me, link)}))

    def own_link(self, flow: Flow) -> str:
        """Return the uplink of the sweeper's that a flow crosses, or "" if none is known."""
        return self._own_links.get(flow, "")

    def flows(self, pairs: Iterable[Pair]) -> list[Flow]:
        return [Flow(*pair, source) for pair in pairs for source in self._searches[pair].paths]

    def bypassing(self, link: str) -> list[Flow]:
        """Return the flows among the partners that cross the uplink's spine."""
        spine = self.spine_of(link)
        return [flow for flow in self.flows(self.bypasses) if (flow.sender, self.routes[flow].up) in spine]

    def _derive_routes(self) -> None:
        self.routes, self._spines = {}, {}
        for receiver in (self.me, *self.partners):
            arriving = {
                Flow(*pair, source): hops
                for pair, search in self._searches.items()
                if pair[1] == receiver
                for source, hops in search.paths.items()
            }
            far = self.uplinks(receiver)
            other_ends = _other_ends({hops[-1] for hops in arriving.values()}, far)
            for flow, hops in arriving.items():
                # Without addresses on its links, a spine answers everyone from the same one.
                is_unnumbered = len(hops) >= SPINE_PATH and hops[-2] in far
                route = self.routes[flow] = Route(
                    hops[0], hops[-2] if is_unnumbered else other_ends.get(hops[-1], "")
                )
                if len(hops) == SPINE_PATH and route.down:
                    self._join((flow.sender, route.up), (receiver, route.down))

    def _join(self, one: Link, other: Link) -> None:
        if other not in self._spines.get(one, ()):
            spine = frozenset({one, other}).union(self._spines.get(one, ()), self._spines.get(other, ()))
            self._spines |= dict.fromkeys(spine, spine)


def _other_ends(near: Iterable[str], far: set[str]) -> dict[str, str]:
    """Match a leaf's own addresses on its uplinks with the far ones.

    The two ends of a /31 differ in the last bit, and those of a /30 in the last two.
    """
    numbers = {each: _number(each) for each in near}
    by_number = {_number(each): each for each in far}
    in_31s = {each: by_number[n ^ 1] for each, n in numbers.items() if n ^ 1 in by_number}
    in_30s = {each: by_number[n ^ 3] for each, n in numbers.items() if n ^ 3 in by_number and n & 3 in (1, 2)}
    return max(in_31s, in_30s, key=len)


@functools.lru_cache(1024)
def _number(address: str) -> int:
    try:
        return int(ipaddress.ip_address(address))
    except ValueError:  # a peer sent it
        return -1
