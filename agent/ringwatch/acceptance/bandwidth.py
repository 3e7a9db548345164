"""Loads each rail with pairs of nodes, and decides which port makes a slow pair slow.

A port passes when one pair with it is fast in both directions, across leaves where there are several. It is
blamed only if it is slow with two partners, and one of those is fast with another node.
"""

import asyncio
import contextlib
import math
import random
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ringwatch.model.acceptance import Measurement, Quantity, Spread
from ringwatch.model.backends import RDMA
from ringwatch.model.catalogue.acceptance import BANDWIDTH_LOW, RAIL_BELOW_RATE
from ringwatch.model.findings import Component, Finding
from ringwatch.model.rings import Obstacle
from ringwatch.model.text import natural_key, rail_and_device
from ringwatch.views.units import bandwidth, link_rate

RATE_SHARE = 0.8  # of the port's rate; headers take up to 8% of it
RDMA_PEERS_SHARE, TCP_PEERS_SHARE = 0.85, 0.7  # TCP's speed varies with the CPU
USUAL_QUANTILE = 0.9  # a slow port slows its partner too, so the median may be a slow pair's
FAR_PARTNERS, MATES, CONTROLS = 3, 2, 2  # the most that a port is tried with
MIN_NODES_TO_BLAME_A_RAIL = 3
SAMPLE, AT_ONCE = 32, 32  # candidates and concurrent pairs; limited so that the agent keeps answering


class LoadPort(NamedTuple):
    """One node's port on one rail."""

    member: str
    node: str
    rail: str
    device: str
    number: int | None
    backend: str
    fabric: str  # ports can be paired only if this is equal
    kind: str  # of the node
    leaf: str  # empty if it is not known
    rate: float | None  # in bytes a second, as it reports
    obstacle: str = ""  # why it cannot be loaded


class PairResult(NamedTuple):
    """The result of loading one pair of ports."""

    rate: float = 0  # of the slower direction, or 0 with an error
    error: str = ""
    doubt: str = ""  # why a low rate does not count


class Refusal(NamedTuple):
    port: LoadPort
    obstacle: Obstacle


class PortVerdict(NamedTuple):
    """A port has passed if it has neither a finding nor a gap."""

    finding: Finding | None = None
    gap: str = ""
    measurement: Measurement | None = None


Load = Callable[[LoadPort, LoadPort], Awaitable[PairResult | Refusal]]


class _PairLocks:
    """Lets each leaf, and each node, carry one pair at a time. The tests of all rails share it."""

    def __init__(self) -> None:
        self._locks: defaultdict[tuple[bool, str], asyncio.Lock] = defaultdict(asyncio.Lock)

    @contextlib.asynccontextmanager
    async def take(self, leaves: Iterable[str], members: Iterable[str]) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as held:
            # In one order, so that no two pairs wait for each other.
            for key in sorted({*((False, each) for each in leaves), *((True, each) for each in members)}):
                await held.enter_async_context(self._locks[key])
            yield


def rail_tests(subjects: Iterable[LoadPort], ports: Iterable[LoadPort], load: Load) -> list["RailTest"]:
    """Sort the ports to test into sets that should be equally fast. `ports` has them, and all partners."""
    by_rail, alike, locks = defaultdict(list), defaultdict(list), _PairLocks()
    for port in ports:
        by_rail[port.backend, port.rail, port.fabric].append(port)
    for port in subjects:
        alike[port.backend, port.rail, port.fabric, port.kind, port.rate].append(port)
    return [RailTest(each, by_rail[key[:3]], load, locks) for key, each in alike.items()]


class RailTest:
    """Tests a rail's ports that should be equally fast. `AcceptanceRun` runs all such tests at once."""

    def __init__(
        self, subjects: Sequence[LoadPort], ports: Sequence[LoadPort], load: Load, locks: _PairLocks
    ) -> None:
        self.subjects = sorted(subjects, key=lambda port: (natural_key(port.leaf), natural_key(port.node)))
        self.done = 0
        self._example = subjects[0]
        self._is_rdma = self._example.backend == RDMA.name
        self._on_leaf = Counter(port.leaf for port in ports if port.leaf)
        self._idle = {
            port: None for port in (*self.subjects, *ports) if self._suits(port) and not port.obstacle
        }
        self._partners = list(self._idle)
        self._named = set(subjects)
        self._is_all_slow = False
        self._refusals = {port: port.obstacle for port in subjects if port.obstacle}
        self._load, self._locks = load, locks
        self._trials: defaultdict[LoadPort, dict[LoadPort, PairResult]] = defaultdict(dict)
        self._asked: defaultdict[LoadPort, set[LoadPort]] = defaultdict(set)  # also pending partners
        self._usual: float | None = None

    async def run(self) -> dict[LoadPort, PortVerdict]:
        idle = [port for port in self.subjects if port in self._idle]
        halves = list(zip(idle, idle[math.ceil(len(idle) / 2) :], strict=False))
        random.shuffle(halves)  # so that the pairs under way are of many leaves
        await _all(self._try(*pair) for pair in halves if _is_across(*pair) or not self._can_cross(pair[0]))
        await _all(self._try_another(port) for port in idle if not self._trials[port])
        await self._find_usual()
        await _all(map(self._retest, self.subjects))
        self._update_usual()
        self._is_all_slow = self._is_whole_rail_slow()
        peers = Spread.of(self._peers_rates())
        return {
            port: self._verdict(port)._replace(measurement=self._measured(port, peers))
            for port in self.subjects
        }

    def _suits(self, port: LoadPort) -> bool:
        """Whether a port can be a partner. TCP's speed depends on the node, and RDMA's only on the port."""
        if self._is_rdma and port.rate and self._example.rate:
            return port.rate >= self._example.rate
        return self._is_peer(port)

    def _is_peer(self, port: LoadPort) -> bool:
        return (port.kind, port.rate) == (self._example.kind, self._example.rate)

    def _can_cross(self, port: LoadPort) -> bool:
        return len(self._on_leaf) > 1 and any(_is_across(port, other) for other in self._idle)

    async def _try(self, one: LoadPort, other: LoadPort) -> None:
        self._asked[one].add(other)
        self._asked[other].add(one)
        # A port whose leaf is not known may be on any.
        leaves = (one.leaf, other.leaf) if one.leaf and other.leaf else ("", *self._on_leaf)
        async with self._locks.take(leaves, (one.member, other.member)):
            if one not in self._idle or other not in self._idle:
                return
            is_first = [not self._trials[each] and each in self._named for each in (one, other)]
            result = await self._load(one, other)
        if isinstance(result, Refusal):
            self._idle.pop(result.port, None)
            self._refusals[result.port] = result.obstacle.detail or result.obstacle.reason
        else:
            self._trials[one][other] = self._trials[other][one] = result
            self.done += sum(is_first)

    async def _try_another(
        self, port: LoadPort, *, in_leaf: bool = False, without: LoadPort | None = None
    ) -> LoadPort | None:
        """Try the port with a new partner, from another leaf if there is one, and return that partner."""
        while port in self._idle:
            if not (others := self._candidates(port, in_leaf=in_leaf, without=without)):
                break
            partner = min(
                others,
                key=lambda each: (
                    not _is_across(port, each),
                    not self._is_proven(each),
                    bool(self._trials[each]) and each in self._named and not self._is_proven(each),
                    len(self._asked[each]),
                ),
            )
            await self._try(port, partner)
            if partner in self._trials[port]:
                return partner
        return None

    def _candidates(self, port: LoadPort, *, in_leaf: bool, without: LoadPort | None) -> list[LoadPort]:
        """List possible partners: in a large cluster, those of a sample if it has any."""
        must_cross = not in_leaf and without is None and self._can_cross(port)

        def suits(other: LoadPort) -> bool:
            if (in_leaf and other.leaf != port.leaf) or (must_cross and not _is_across(port, other)):
                return False
            return other in self._idle and other not in (port, without) and other not in self._asked[port]

        sample = random.sample(self._partners, SAMPLE) if len(self._partners) > SAMPLE and not in_leaf else ()
        return list(filter(suits, sample)) or list(filter(suits, self._partners))

    async def _find_usual(self) -> None:
        """Add pairs until no port is in all of them, as it would limit them all. Then set the usual rate."""
        while not (self._is_rdma and self._example.rate) and (hub := self._port_in_all_pairs()):
            for partner in list(self._trials[hub]):
                if await self._try_another(partner, without=hub):
                    break
            else:
                break
        self._update_usual()

    def _port_in_all_pairs(self) -> LoadPort | None:
        pairs = sum(map(len, self._trials.values())) // 2
        return next((port for port, trials in self._trials.items() if pairs and len(trials) == pairs), None)

    def _peers_rates(self) -> list[float]:
        """Return the best rate of each port of this kind, across leaves if it has been tried that way."""
        return [rate for port in list(self._trials) if self._is_peer(port) and (rate := self._best(port))]

    def _best(self, port: LoadPort) -> float:
        trials = self._trials[port]
        across = [trial.rate for other, trial in trials.items() if _is_across(port, other)]
        return max(across or [trial.rate for trial in trials.values()], default=0)

    def _update_usual(self) -> None:
        rates = sorted(self._peers_rates())
        self._usual = None
        if rates and not self._port_in_all_pairs():
            self._usual = rates[math.ceil(USUAL_QUANTILE * (len(rates) - 1))]

    @property
    def _min_rate(self) -> float:
        """The least rate that passes, or 0 if there is nothing to judge by."""
        by_peers = (self._usual or 0) * (RDMA_PEERS_SHARE if self._is_rdma else TCP_PEERS_SHARE)
        return max(by_peers, (self._example.rate or 0) * RATE_SHARE if self._is_rdma else 0)

    def _fast_with(self, port: LoadPort) -> list[LoadPort]:
        return [other for other, trial in self._trials[port].items() if 0 < self._min_rate <= trial.rate]

    def _slow_with(self, port: LoadPort) -> list[LoadPort]:
        counting = ((other, trial) for other, trial in self._trials[port].items() if not trial.doubt)
        return [other for other, trial in counting if trial.error or trial.rate < self._min_rate]

    def _is_proven(self, port: LoadPort) -> bool:
        return bool(self._fast_with(port))

    def _has_crossed(self, port: LoadPort) -> bool:
        return any(_is_across(port, other) for other in self._fast_with(port))

    def _has_passed(self, port: LoadPort) -> bool:
        return self._has_crossed(port) if port.leaf and len(self._on_leaf) > 1 else self._is_proven(port)

    def _is_at_fault(self, port: LoadPort) -> bool:
        slow = self._slow_with(port)
        if self._is_proven(port) or len(slow) < 2:
            return False
        if self._on_leaf[port.leaf] == 1:  # its leaf's uplinks serve no other node
            return any(map(self._has_crossed, slow))
        return any(self._is_proven(other) and not _is_across(port, other) for other in slow)

    async def _retest(self, port: LoadPort) -> None:
        for in_leaf, most in ((False, FAR_PARTNERS), (True, MATES if self._can_cross(port) else 0)):
            for _ in range(most):
                if self._has_passed(port) or self._is_at_fault(port) or (in_leaf and self._is_proven(port)):
                    return
                is_shown_slow = len(slow := self._slow_with(port)) > 1 and any(map(self._has_crossed, slow))
                if (is_shown_slow and not in_leaf) or not await self._try_another(port, in_leaf=in_leaf):
                    break
                for partner in self._slow_with(port) if not self._has_passed(port) else ():
                    if not self._is_proven(partner) and len(self._asked[partner] - {port}) < CONTROLS:
                        await self._try_another(partner, without=port)

    def _measured(self, port: LoadPort, peers: Spread | None) -> Measurement | None:
        if not (best := self._best(port)):
            return None
        return Measurement(
            quantity=Quantity.RAIL,
            rail=port.rail,
            values={port.device: best},
            peers=peers,
            least=self._min_rate or None,
        )

    def _verdict(self, port: LoadPort) -> PortVerdict:
        if self._has_passed(port):
            return PortVerdict()
        where = rail_and_device(port.rail, port.device)
        slow, trials = self._slow_with(port), self._trials[port]
        seen = " and ".join(_in_words(other, trials[other]) for other in slow)
        goal = f"its rate is {link_rate(port.rate)}" if self._is_rdma and port.rate else ""
        if self._usual and any(map(self._is_proven, slow)):
            goal = " and ".join(filter(None, [goal, f"its peers carry {bandwidth(self._usual)}"]))
        component = None if port.number else Component.NETDEV
        if self._is_at_fault(port):
            evidence = f"{where} {seen}, but {goal or 'a partner is fast with others'}"
            finding = BANDWIDTH_LOW.found(evidence, port.device, port=port.number, component=component)
            return PortVerdict(finding)
        if self._is_all_slow and slow:
            evidence = f"{where} {seen}, but {goal}. No other pair on the rail reached that either"
            return PortVerdict(RAIL_BELOW_RATE.found(evidence, port.device, port=port.number))
        return PortVerdict(gap=f"{where}: {self._why_undecided(port, seen)}")

    def _is_whole_rail_slow(self) -> bool:
        if not self._is_rdma or any(map(self._is_proven, list(self._trials))):
            return False
        slow = [port for port in self.subjects if self._best(port) and len(self._slow_with(port)) > 1]
        return len(slow) >= MIN_NODES_TO_BLAME_A_RAIL

    def _why_undecided(self, port: LoadPort, seen: str) -> str:
        trials = self._trials[port]
        if port in self._refusals:
            return self._refusals[port]
        if not trials:
            return "no idle member with a like port could be its partner"
        if self._is_proven(port):
            if any(_is_across(port, other) for other in self._slow_with(port)):
                return f"it is fast within its leaf, but {seen}; uplinks may be slow, or busy with a job"
            return "it is fast within its leaf, but no load to another leaf could be measured"
        if seen:
            return f"it {seen}, and nothing shows which end is at fault"
        if not self._min_rate:
            return f"it carried {bandwidth(self._best(port))}, and there is no other pair to compare with"
        return next(trial.doubt for trial in trials.values() if trial.doubt)


def _is_across(one: LoadPort, other: LoadPort) -> bool:
    return bool(one.leaf and other.leaf) and one.leaf != other.leaf


def _in_words(partner: LoadPort, trial: PairResult) -> str:
    if trial.error:
        return f"failed with {partner.node} ({trial.error})"
    return f"carried {bandwidth(trial.rate)} with {partner.node}"


async def _all(steps: Iterator[Awaitable[object]]) -> None:
    async def take_steps() -> None:
        for step in steps:
            await step

    await asyncio.gather(*(take_steps() for _ in range(AT_ONCE)))
