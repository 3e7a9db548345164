"""Tests one Ethernet leaf's uplinks, round by round, with flows to and from a few other leaves.

Each round checks that the traced flows have not moved, and screens every uplink with a few packets. Where
any is lost, it examines that uplink with many. `localize` judges the results.
"""

import asyncio
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from ringwatch.fabric.flows import FabricClient, FlowEnd, FlowRunner
from ringwatch.fabric.localize import (
    CONFIRMATIONS,
    LIGHT_LOSS,
    LIGHT_LOSS_CONFIRMATIONS,
    FaultTracker,
    Outcome,
    Sample,
    Samples,
    Suspect,
    Unblamed,
    judge_leaf,
    judge_uplink,
    judge_withdrawn,
    total,
)
from ringwatch.fabric.partners import PortDirectory, SweepPartners
from ringwatch.fabric.routes import Flow, Link, Pair, RouteMap
from ringwatch.model.fabric import (
    SOURCE_PORTS,
    FabricFault,
    FabricScope,
    LeafStatus,
    Limit,
    Path,
    Uplink,
    UplinkState,
)
from ringwatch.model.text import natural_key

# Packets in a train. An uplink has two flows each way with each partner.
SCREEN, SHORT, LONG, UNTRACED = 24, 32, 400, 4
HEAVY_LOSS = 0.25  # a short train is enough to confirm it
MAX_LONG, MAX_SHORT = 3, 16  # uplinks that one round examines with such trains
CONTROLS = 2
# Flows on unknown paths, in each direction. A few find a dead uplink that was never traced.
FEW_UNTRACED, MANY_UNTRACED = 8, 96

FIRST_HOP_ONLY = 2
WITNESS_STEPS = 3
TRACING_SHARE, SURVEY_SHARE = 0.6, 0.8  # of a round
MAX_TRACING_PAUSE = 1.5  # seconds; Linux answers one trace a second

# In rounds.
SURVEY_ROUNDS = 4  # after flows have moved
FRESH = 4  # for which a pass counts
RETRACE, RETRACE_WHILE_LACKING, RETRACE_WHILE_SPRAYING = 40, 8, 40
LEAF_PAUSE_WHEN_CLEAN, LEAF_PAUSE_WHEN_RAISED = 8, 2

LIMITS = {
    Limit.NO_OTHER_LEAF: "no node on another leaf is known",
    Limit.UNREACHED: "no full-sized UDP packet gets to another leaf and back",
    Limit.TRACING: "the uplinks are still being traced",
    Limit.NOT_ROUTED: "no router beyond the leaf shows in traces, so the uplinks are tested only as a whole",
    Limit.NO_ICMP: "switches do not answer traces with ICMP, so their uplinks are tested only as a whole",
    Limit.SPRAYING: "a flow's packets take different paths, so the uplinks are tested only as a whole",
    Limit.ONE_SPINE: "traces show only one spine, so the uplinks are tested only as a whole",
}


class LeafSweep:
    """The sweep of one leaf on one rail. `FabricService` calls `round` on the node that was elected."""

    def __init__(
        self,
        rail: str,
        me: FlowEnd,
        *,
        directory: PortDirectory,
        client: FabricClient,
        interval: float,
        wall: Callable[[], float],
        rng: random.Random,
    ) -> None:
        self._rail, self._leaf, self._me = rail, me.port.leaf, me.member.name
        self._interval, self._wall, self._rng = interval, wall, rng
        self._runner = FlowRunner(rail, me, client)
        self._partners = SweepPartners(rail, me, directory, self._runner, rng)
        # The same flows are traced each time, so unchanged routes give an unchanged map.
        self._first_source = rng.randrange(len(SOURCE_PORTS))
        self._round = self._mapped_in = self._sprays_until = self._leaf_due = 0
        self._routes = RouteMap(self._me, ())
        self._known: dict[str, frozenset[Link]] = {}  # each uplink that was ever mapped, with its spine
        self._passed_in: dict[Suspect, int] = {}
        self._suspects: dict[Suspect, float] = {}  # with their last loss
        self._verdicts: dict[str, FaultTracker] = defaultdict(FaultTracker)  # by uplink
        self._leaf_verdict = FaultTracker()

    async def round(self) -> LeafStatus:
        self._round += 1
        await self._partners.update()
        if self._partners.names != self._routes.partners:
            self._map_anew()
        if self._routes.partners:
            crossed = await self._update_map()
            is_unexplained = await self._screen()
            is_unexplained |= await self._examine_uplinks()
            self._judge_missing(crossed)
            await self._examine_leaf(is_suspect=is_unexplained)
        return self.status()

    def restore(self, saved: LeafStatus) -> None:
        """Restore the faults from before a restart, since a dead uplink cannot be traced again."""
        faults = {link: fault for fault in saved.faults for link in (fault.link, *fault.aliases)}
        self._leaf_verdict.fault = faults.get("")
        for link in (each.link for each in saved.uplinks if each.link in faults):
            self._verdicts[link].fault, self._known[link] = faults[link], frozenset()

    def clear(self) -> None:
        """Forget the faults, and the uplinks that are gone. One that is still bad is found again."""
        self._known, self._suspects, self._leaf_verdict = {}, {}, FaultTracker()
        self._verdicts.clear()

    def status(self) -> LeafStatus:
        verdicts = [*self._verdicts.values(), self._leaf_verdict]
        faults = {(each.fault.scope, each.fault.link): each.fault for each in verdicts if each.fault}
        links = self._known.keys() | (() if self._sprays else self._routes.uplinks())
        reason = self._limit()
        return LeafStatus(
            rail=self._rail,
            switch=self._leaf,
            uplinks=tuple(self._uplink(link) for link in sorted(links, key=natural_key)),
            faults=tuple(faults.values()),
            reason=reason,
            limit=LIMITS[reason] if reason else "",
        )

    # The map.

    @property
    def _sprays(self) -> bool:
        return self._round < self._sprays_until

    @property
    def _can_locate(self) -> bool:
        return self._routes.is_ready and self._routes.tells_spines_apart

    @property
    def _missing(self) -> set[str]:
        return self._known.keys() - self._routes.uplinks()

    def _map_anew(self) -> None:
        self._routes = RouteMap(self._me, self._partners.names, self._first_source)
        self._mapped_in = self._round

    async def _update_map(self) -> set[Link]:
        """Check the map and extend it. Return the links that new traces have crossed."""
        routes = self._routes
        outward = routes.flows(routes.outward) if routes.is_ready else []  # else the search needs the ICMP
        one_for_each = {routes.own_link(flow): flow for flow in self._rng.sample(outward, len(outward))}
        await self._retrace(one_for_each.values(), FIRST_HOP_ONLY)
        if self._sprays:
            return set()
        age = self._round - self._mapped_in
        period = RETRACE_WHILE_LACKING if self._missing or self._routes.gets_no_answers else RETRACE
        looks_again = age % period == period - 1 or (bool(self._missing) and age < period)
        crossed = await self._look_for_missing() if age < SURVEY_ROUNDS else set()
        if not (crossed and self._missing):
            crossed = await self._extend_map(everywhere=looks_again)
        if self._can_locate:
            self._known |= {link: self._routes.spine_of(link) for link in self._routes.confirmed_uplinks}
        return crossed

    async def _look_for_missing(self) -> set[Link]:
        """Trace only as far as the spines, which finds out soonest whether an uplink is still in use."""
        loop, routes, crossed = asyncio.get_running_loop(), self._routes, set[Link]()
        stop, links = loop.time() + SURVEY_SHARE * self._interval, len(self._known)
        for step in itertools.count():
            # Each verdict needs a trace of this round that shows whether other leaves still reach the spine.
            unnamed = (link for link in self._missing if not self._verdicts[link].fault)
            needs_witness = step < WITNESS_STEPS and any(not self._known[link] & crossed for link in unnamed)
            pairs = [
                pair
                for pair in (*routes.outward, *routes.bypasses)
                if needs_witness or not routes.has_searched([pair], links)
            ]
            if not (self._missing and pairs and loop.time() < stop):
                break
            await asyncio.sleep(self._rng.uniform(0, MAX_TRACING_PAUSE))
            flows = list(self._untraced(pairs, min(2 * links, MANY_UNTRACED // 2)))
            paths = await self._runner.trace(self._rng.sample(flows, len(flows)), FIRST_HOP_ONLY)
            routes.note_first_hops(paths)
            crossed |= _first_links(paths)
        return crossed

    async def _extend_map(self, *, everywhere: bool) -> set[Link]:
        loop, routes, crossed = asyncio.get_running_loop(), self._routes, set[Link]()
        stop = loop.time() + TRACING_SHARE * self._interval
        flows = routes.to_trace(everywhere=everywhere)
        while flows:
            # Without the jitter, the later of two sweepers in step would get no ICMP answers.
            await asyncio.sleep(self._rng.uniform(0, MAX_TRACING_PAUSE))
            paths = await self._runner.trace(flows)
            routes.learn(flows, paths)
            crossed |= _first_links(paths)
            flows = routes.to_trace() if loop.time() + MAX_TRACING_PAUSE / 2 < stop else []
        return crossed

    async def _retrace(self, flows: Iterable[Flow], last_hop: int) -> set[Link] | None:
        """Return the links whose spines answer. If a flow has moved, drop the map and return None."""
        flows = list(flows)
        paths = await self._runner.trace(flows, last_hop)
        if not self._routes.moved(paths):
            return _first_links(paths)
        again = await self._runner.trace(flows, last_hop)
        changed = sum(path.contradicts(paths[flow].hops) for flow, path in again.items() if flow in paths)
        if 3 * changed > len(again):
            self._sprays_until = self._round + RETRACE_WHILE_SPRAYING
            self._known = {link: spine for link, spine in self._known.items() if self._verdicts[link].fault}
        self._map_anew()
        return None

    # The packets.

    async def _screen(self) -> bool:
        """Send a few packets over each uplink. Return whether some were lost where no uplink is suspected."""
        partners = self._routes.partners
        working = [name for name in partners if not self._partners.is_failing(name)]
        is_unexplained = False
        for name in filter(self._partners.is_failing, partners):
            await self._screen_with(name)
        for turn in range(len(working)):
            partner = working[(self._round + turn) % len(working)]
            is_unexplained = await self._screen_with(partner)
            if not self._partners.is_failing(partner):
                break
        return is_unexplained

    async def _screen_with(self, partner: str) -> bool:
        routes, pairs = self._routes, [(self._me, partner), (partner, self._me)]
        traced = [flow for flow in routes.flows(pairs) if routes.own_link(flow)] if self._can_locate else []
        untraced = self._untraced(pairs, FEW_UNTRACED if traced else MANY_UNTRACED // 2)
        samples = await self._runner.measure(untraced | dict.fromkeys(traced, SCREEN))
        arriving = {flow.pair for flow, sample in samples.items() if not sample.is_dead}
        self._partners.note(partner, worked=len(arriving) == len(pairs))
        if self._partners.is_failing(partner):
            return False
        on_map = {flow: samples[flow] for flow in traced if flow in samples}
        for suspect, sample in self._by_direction(on_map).items():
            if not sample.lost:
                self._passed_in[suspect] = self._round
            elif not self._verdicts[suspect.link].is_open:  # an open verdict keeps its direction
                self._suspects[suspect] = sample.loss
        off_map = [sample for flow, sample in samples.items() if flow not in on_map]
        if not traced:
            return total(off_map).lost > 1
        return any(each.is_dead for each in off_map) and not any(each.is_dead for each in on_map.values())

    async def _examine_uplinks(self) -> bool:
        """Examine the suspects. Return whether packets were lost at a place that could not be named."""
        if not self._suspects or not self._can_locate:
            return False
        routes, suspects = self._routes, self._chosen_suspects()
        crossing = {
            flow: packets
            for suspect, packets in suspects.items()
            for flow in routes.flows(suspect.pairs(routes))
            if routes.own_link(flow) == suspect.link
        }
        bypassing = {
            flow: packets for each, packets in suspects.items() for flow in routes.bypassing(each.link)
        }
        suspected = {"", *(each.link for each in suspects)}
        pairs = {pair for each in suspects for pair in each.pairs(routes)}
        controls = dict.fromkeys(self._controls(sorted(pairs), suspected), max(suspects.values(), default=0))
        both_ways = [flow for flow in routes.routes if routes.own_link(flow) in suspected - {""}]
        answering = await self._retrace([*both_ways, *bypassing], last_hop=FIRST_HOP_ONLY + 1)
        if answering is None:
            return False
        samples = await self._runner.measure(dict(sorted((crossing | controls | bypassing).items())))
        outcomes = {each: judge_uplink(each, routes, samples, suspected, answering) for each in suspects}
        losses = self._by_direction({flow: samples[flow] for flow in crossing if flow in samples})
        for suspect, outcome in outcomes.items():
            self._record(suspect, outcome, losses.get(suspect, Sample()))
        return Unblamed.UNLOCATED in outcomes.values()

    def _chosen_suspects(self) -> dict[Suspect, int]:
        """Choose one direction of some suspected uplinks, each with the length of its trains."""
        links = self._routes.uplinks()
        self._suspects = {each: loss for each, loss in self._suspects.items() if each.link in links}
        worst: dict[str, Suspect] = {}
        for each in sorted(self._suspects, key=self._suspects.__getitem__):
            worst[each.link] = each
        self._suspects = {each: self._suspects[each] for each in worst.values()}

        def urgency(suspect: Suspect) -> tuple[bool, bool, float]:
            verdict = self._verdicts[suspect.link]
            if verdict.fault:  # these take turns
                return True, True, self._rng.random()
            return False, not verdict.pending, -self._suspects[suspect]

        # One uplink must be left for the controls.
        by_loss = sorted(self._suspects, key=self._suspects.__getitem__, reverse=True)[: len(links) - 1]
        ordered = sorted(by_loss, key=urgency)
        heavy = [each for each in ordered if self._suspects[each] >= HEAVY_LOSS]
        light = [each for each in ordered if each not in heavy]
        return dict.fromkeys(heavy[:MAX_SHORT], SHORT) | dict.fromkeys(light[:MAX_LONG], LONG)

    def _controls(self, pairs: Iterable[Pair], suspected: set[str]) -> Iterator[Flow]:
        """Yield each pair's flows over a few other uplinks, those that have lost least."""
        losses = {each.link: loss for each, loss in self._suspects.items()}
        for pair in pairs:
            flows = {self._routes.own_link(flow): flow for flow in self._routes.flows([pair])}
            others = sorted(flows.keys() - suspected)
            self._rng.shuffle(others)
            others.sort(key=lambda link: losses.get(link, 0))
            yield from (flows[link] for link in others[:CONTROLS])

    def _record(self, suspect: Suspect, outcome: Outcome, sample: Sample) -> None:
        verdict = self._verdicts[suspect.link]
        verdict.record(outcome, self._wall(), LIGHT_LOSS_CONFIRMATIONS if sample.loss < LIGHT_LOSS else 0)
        if outcome is Unblamed.CLEAN:
            self._passed_in[suspect] = self._round
        if verdict.is_open or outcome is Unblamed.UNLOCATED:
            self._suspects[suspect] = sample.loss
        else:
            self._suspects.pop(suspect, None)  # `clear` may have come during the round

    def _judge_missing(self, crossed: set[Link]) -> None:
        missing = self._missing
        for link in sorted(missing) if crossed else ():
            outcome = judge_withdrawn(link, self._known[link], self._routes, crossed, len(self._known))
            verdict = self._verdicts[link]
            was_spine = verdict.pending is not None and verdict.pending.scope is FabricScope.SPINE
            if was_spine and isinstance(outcome, FabricFault) and outcome.scope is FabricScope.UPLINK:
                # The spine is back, and this leaf's traces are from before that.
                verdict.record(Unblamed.UNLOCATED, self._wall())
                self._map_anew()
                break
            verdict.record(outcome, self._wall())
        # An uplink that is back must pass its retests.
        examined = missing | {each.link for each in self._suspects}
        unexamined = (link for link, each in self._verdicts.items() if each.is_open and link not in examined)
        for link in sorted(unexamined):
            self._suspects[Suspect(link, is_outward=True)] = 1

    async def _examine_leaf(self, *, is_suspect: bool) -> None:
        verdict, routes = self._leaf_verdict, self._routes
        if any(each.is_open for each in self._verdicts.values()):
            verdict.record(Unblamed.CLEAN, self._wall())  # an uplink explains the loss
            return
        if not (is_suspect or verdict.is_open) or self._round < self._leaf_due or not routes.bypasses:
            return
        samples: dict[Flow, Sample] = {}
        mate = await self._partners.mate()
        # One partner at a time keeps the sockets few.
        groups = [*zip(routes.outward, routes.inward, routes.bypasses, strict=True)]
        for pairs in [*groups, [(self._me, mate), (mate, self._me)]] if mate else []:
            samples |= await self._runner.measure(self._untraced(pairs, MANY_UNTRACED))
        outcome = judge_leaf(routes, mate, samples)
        verdict.record(outcome, self._wall(), max(CONFIRMATIONS.values()))
        if verdict.fault or not (verdict.pending or (outcome is Unblamed.UNSURE and samples)):
            pause = LEAF_PAUSE_WHEN_RAISED if verdict.fault else LEAF_PAUSE_WHEN_CLEAN
            self._leaf_due = self._round + pause

    def _untraced(self, pairs: Iterable[Pair], count: int) -> dict[Flow, int]:
        return {
            Flow(*pair, port): UNTRACED for pair in pairs for port in self._rng.sample(SOURCE_PORTS, count)
        }

    def _by_direction(self, samples: Samples) -> Mapping[Suspect, Sample]:
        grouped = defaultdict(list)
        for flow, sample in samples.items():
            grouped[Suspect(self._routes.own_link(flow), flow.sender == self._me)].append(sample)
        return {suspect: total(each) for suspect, each in grouped.items()}

    # The status.

    def _uplink(self, link: str) -> Uplink:
        fault = self._verdicts[link].fault
        if fault:
            return Uplink(link, fault.kind, f"its spine is {fault.kind}" if fault.aliases else fault.evidence)
        if link in self._missing and self._routes.is_ready:
            return Uplink(link, UplinkState.UNTESTED, "traces no longer cross it")
        if any(each.link == link for each in self._suspects):
            return Uplink(link, UplinkState.UNTESTED, "flows over it lose packets, and it is not known where")
        passes = (self._passed_in.get(Suspect(link, way)) for way in (True, False))
        is_tested = all(each is not None and self._round - each < FRESH for each in passes)
        return Uplink(link, UplinkState.OK if is_tested else UplinkState.UNTESTED)

    def _limit(self) -> Limit | None:
        routes = self._routes
        for holds, limit in (
            (not self._partners.has_other_leaves, Limit.NO_OTHER_LEAF),
            (all(map(self._partners.is_failing, routes.partners)), Limit.UNREACHED),
            (self._sprays, Limit.SPRAYING),
            (not routes.is_ready, Limit.TRACING),
            (routes.gets_no_answers, Limit.NO_ICMP),
            (not routes.uplinks(), Limit.NOT_ROUTED),
            (not routes.tells_spines_apart, Limit.ONE_SPINE),
        ):
            if holds:
                return limit
        return None


def _first_links(paths: Mapping[Flow, Path]) -> set[Link]:
    return {(flow.sender, path.first_hop) for flow, path in paths.items() if path.first_hop}
