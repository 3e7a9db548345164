"""Tests an InfiniBand leaf's uplinks by reading their state, rate and error counters with Gets.

Adaptive routing may send any packet over any uplink, so no traffic can single one out.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from ringwatch.collectors import mad
from ringwatch.collectors.mad_client import Get, MadError, MadPort, Route
from ringwatch.health.engine import Counters
from ringwatch.health.rules.link_quality import ERROR_WINDOW, INFINIBAND_LIMITS
from ringwatch.model.fabric import FabricFault, FabricScope, LeafStatus, Limit, Uplink, UplinkState
from ringwatch.model.network import saturated
from ringwatch.model.switches import FarEnd, KnownLeaf, KnownUplink
from ringwatch.model.text import counted

CONFIRMATIONS = 3  # rounds
ROUNDS_PER_COUNTERS, ROUNDS_PER_SCAN, ROUNDS_PER_WITNESSES = 4, 20, 240
FASTER_SHARE = 0.75  # of the other uplinks; a leaf may have spines of two generations
LIMITS = INFINIBAND_LIMITS | {"link_downed": 2}
ENDS = ("the leaf", "the spine")


class InfinibandUplinks:
    """Tests one rail's leaf, on the node that `FabricService` has elected."""

    def __init__(
        self,
        rail: str,
        switch: str,
        port: Callable[[], MadPort | None],
        wall: Callable[[], float],
    ) -> None:
        """`port` returns the local port, or None while it is down."""
        self._rail, self._switch, self._port, self._wall = rail, switch, port, wall
        self._faults: tuple[FabricFault, ...] = ()
        self._start(KnownLeaf())

    async def round(self) -> LeafStatus:
        try:
            await self._read()
        except MadError as error:
            # The faults stay, since a leaf that cannot be read is not known to be repaired.
            untested = (Uplink(_link(each.far), UplinkState.UNTESTED) for each in self._uplinks.values())
            return self._status(tuple(untested), Limit.UNREADABLE, f"the leaf cannot be read: {error}")
        self._judge()
        if not self._uplinks:
            return self._status((), Limit.NO_OTHER_LEAF, "the leaf has no active link to another switch")
        return self._status(tuple(self._uplink(port) for port in sorted(self._uplinks)))

    def restore(self, saved: LeafStatus) -> None:
        """Restore the faults from before a restart. They need no new confirmation."""
        self._start(saved.known or KnownLeaf())
        self._faults = saved.faults
        kinds = {fault.link: fault.kind for fault in saved.faults}
        for port, each in self._uplinks.items():
            if kind := kinds.get(_link(each.far)) or kinds.get(each.far.guid):
                (self._lost_rounds if kind is UplinkState.DOWN else self._slow_rounds)[port] = CONFIRMATIONS

    def clear(self) -> None:
        """Accept the leaf as it is: forget lost uplinks and past errors, and take the present rates."""
        uplinks = {
            port: replace(each, errors="") for port, each in self._uplinks.items() if not self._is_down(port)
        }
        for port in self._slow.keys() & uplinks.keys():
            uplinks[port] = replace(uplinks[port], gigabits=0, is_accepted=True)
        self._start(KnownLeaf(guid=self._guid, uplinks=uplinks, witnesses=self._witnesses.known))

    def _start(self, known: KnownLeaf) -> None:
        self._guid, self._uplinks = known.guid, dict(known.uplinks)
        self._witnesses = _Witnesses(known.witnesses)
        self._started = self._wall()
        self._rounds = 0
        self._infos: dict[int, mad.PortInfo] = {}
        self._lost: dict[int, str] = {}  # by port: the symptom
        self._lost_rounds, self._slow_rounds = Counter[int](), Counter[int]()
        self._slow: dict[int, str] = {}
        self._dead_spines: dict[str, int] = {}  # by GUID: how many other leaves have lost it
        self._counters = Counters(ERROR_WINDOW)
        self._totals: dict[tuple[int, str], dict[str, int]] = {}  # by port and end
        self._errors: dict[int, dict[tuple[str, str], float]] = {}  # by port, then end and counter
        self._faults = ()

    # Reading

    async def _read(self) -> None:
        if (gets := self._port()) is None:
            raise MadError("its port is down")
        leaf = await gets.leaf()
        gets.worker.linger()
        if leaf.guid != self._guid:
            self._start(KnownLeaf(guid=leaf.guid))
        if self._rounds % ROUNDS_PER_SCAN == 0:
            others = (port for port in range(1, leaf.ports + 1) if port not in (leaf.port, *self._uplinks))
            await self._note_far_ends(gets, await _far_ends(gets, (), others))
        await self._read_links(gets)
        working = {port: each.far for port, each in self._uplinks.items() if port not in self._lost}
        await self._read_counters(gets, working)
        await self._ask_about_spines(gets, working)
        self._rounds += 1
        if self._rounds % ROUNDS_PER_WITNESSES == 0:
            self._witnesses.search_again()
        # A search would not find the cables of a spine that is lost.
        if not (self._lost and self._witnesses.known):
            await self._witnesses.learn_one(gets, self._guid, working)

    async def _note_far_ends(self, gets: MadPort, nodes: Mapping[int, mad.NodeInfo]) -> None:
        """Follow the cables. A port is an uplink once a switch has answered behind it."""
        for port, node in nodes.items():
            far = FarEnd(node.guid, node.port)
            if port in self._uplinks and self._uplinks[port].far == far:
                continue
            # Either end may have been moved.
            for old in [old for old, each in self._uplinks.items() if old == port or each.far == far]:
                del self._uplinks[old]
                self._forget_counters(old)
            if node.is_switch and node.guid != self._guid:
                (reply,) = await gets.ask([Get(mad.NODE_DESCRIPTION, (port,))])
                self._uplinks[port] = KnownUplink(far=far, name=mad.node_name(reply) or "")

    async def _read_links(self, gets: MadPort) -> None:
        ports = list(self._uplinks)
        replies = await gets.ask([Get(mad.PORT_INFO, port=port) for port in ports])
        infos = {port: info for port, info in zip(ports, map(mad.port_info, replies), strict=True) if info}
        lost = {}
        for port, info in infos.items():
            gets.trust((port,))
            if info.state != mad.ACTIVE:
                gets.link_went_down((port,))
                lost[port] = "has no link" if info.state == mad.DOWN else "has a link that is not active"
        active = [port for port in infos if port not in lost]
        replies = await gets.ask([Get(mad.NODE_INFO, (port,)) for port in active])
        # A leaf that has just died would look like the loss of all its uplinks.
        if len(infos) < len(ports) or (None in replies and await gets.ask([Get(mad.NODE_INFO)]) == [None]):
            raise MadError("the switch does not answer")
        answers = dict(zip(active, replies, strict=True))
        lost |= {port: "is active, but nothing answers over it" for port in active if not answers[port]}
        await self._note_far_ends(
            gets, {port: node for port, reply in answers.items() if (node := mad.node_info(reply))}
        )
        self._infos = {port: info for port, info in infos.items() if port in self._uplinks}
        self._lost = {port: how for port, how in lost.items() if port in self._uplinks}
        self._lost_rounds = Counter({port: self._lost_rounds[port] + 1 for port in self._lost})

    async def _read_counters(self, gets: MadPort, working: Mapping[int, FarEnd]) -> None:
        """Read both ends of a share of the uplinks. Each end counts the errors in what it receives."""
        due = [
            port for port in working if not self._rounds or (port + self._rounds) % ROUNDS_PER_COUNTERS == 0
        ]
        # Port 0 has a switch's LID, which the subnet manager may change.
        replies = await gets.ask([Get(mad.PORT_INFO, route) for route in [(), *zip(due)]] if due else [])
        lids = [info.lid if (info := mad.port_info(reply)) else 0 for reply in replies]
        wanted = {
            (port, end): Get(mad.PORT_COUNTERS, port=number, lid=lid)
            for port, spine_lid in zip(due, lids[1:], strict=True)
            for end, number, lid in zip(ENDS, (port, working[port].port), (lids[0], spine_lid), strict=True)
            if lid
        }
        for (port, end), reply in zip(wanted, await gets.ask(list(wanted.values())), strict=True):
            if (totals := mad.port_counters(reply)) is None:
                continue
            # Errors come in a burst as a link drops and trains.
            if totals["link_downed"] > self._totals.get((port, end), totals)["link_downed"]:
                self._forget_errors(port, end)
            self._totals[port, end] = totals
            values = (((f"{port} {end}", name), value) for name, value in totals.items())
            self._counters.add(values, self._wall(), math.inf)

    def _forget_errors(self, port: int, end: str) -> None:
        self._counters.forget(lambda key: key[0] == f"{port} {end}" and key[1] != "link_downed")

    def _forget_counters(self, port: int) -> None:
        self._counters.forget(lambda key: key[0].startswith(f"{port} "))
        self._totals = {key: each for key, each in self._totals.items() if key[0] != port}
        self._errors.pop(port, None)

    async def _ask_about_spines(self, gets: MadPort, working: Mapping[int, FarEnd]) -> None:
        down = {each.far.guid for port, each in self._uplinks.items() if self._is_down(port)}
        before, self._dead_spines = self._dead_spines, {}
        for spine in down - {far.guid for far in working.values()}:
            lost = await self._witnesses.have_lost(gets, spine, working)
            if count := before.get(spine, 0) if lost is None else lost:
                self._dead_spines[spine] = count
        # A spine's links come back one by one.
        for port, each in self._uplinks.items():
            if each.far.guid in before.keys() - self._dead_spines.keys():
                del self._lost_rounds[port]

    # Judging

    def _is_down(self, port: int) -> bool:
        return self._lost_rounds[port] >= CONFIRMATIONS

    def _judge(self) -> None:
        self._judge_rates()
        self._judge_errors()
        since = {(each.link, each.kind): each.since for each in self._faults}
        self._faults = tuple(
            replace(each, since=since.get((each.link, each.kind), self._wall()))
            for each in self._new_faults()
        )

    def _judge_rates(self) -> None:
        rates = {port: each.gigabits for port, each in self._infos.items() if port not in self._lost}
        slow = {}
        for port, rate in rates.items():
            known = self._uplinks[port]
            faster = [each for each in rates.values() if each > rate]
            runs = f"runs at {self._infos[port].lanes}x, {rate:g} Gbit/s"
            if 0 < rate < known.gigabits:
                slow[port] = f"{runs}, and has had {known.gigabits:g}"
            elif rate and faster and len(faster) >= FASTER_SHARE * (len(rates) - 1) and not known.is_accepted:
                slow[port] = f"{runs}, against {min(faster):g} on {counted(len(faster), 'other uplink')}"
            self._uplinks[port] = replace(known, gigabits=max(rate, known.gigabits))
        self._slow_rounds = Counter({port: self._slow_rounds[port] + 1 for port in slow})
        self._slow = {port: how for port, how in slow.items() if self._slow_rounds[port] >= CONFIRMATIONS}

    def _judge_errors(self) -> None:
        increases = self._counters.increases()
        before, self._errors = self._errors, {}
        for (port, end), totals in self._totals.items():
            for name, limit in LIMITS.items():
                increase = increases.get((f"{port} {end}", name))
                amount = increase.amount if increase and increase.amount > limit else 0
                # A counter that has reached its ceiling cannot show that the errors have stopped.
                if not amount and (end, name) in before.get(port, ()) and name in saturated(totals):
                    amount = before[port][end, name]
                if amount:
                    self._errors.setdefault(port, {})[end, name] = amount

    def _uplink(self, port: int) -> Uplink:
        known = self._uplinks[port]
        state, how = self._state(port)
        spine = f"{known.name or known.far.guid} port {known.far.port}"
        return Uplink(_link(known.far), state, f"port {port}, to {spine}, {how}")

    def _state(self, port: int) -> tuple[UplinkState, str]:
        if port in self._lost:
            return UplinkState.DOWN if self._is_down(port) else UplinkState.UNTESTED, self._lost[port]
        if troubles := [each for each in (self._slow.get(port), self._errors_in_words(port)) if each]:
            return UplinkState.LOSSY, ", and ".join(troubles)
        totals = [self._totals[port, end] for end in ENDS if (port, end) in self._totals]
        if stopped := [name for each in totals for name in saturated(each)]:
            return UplinkState.UNTESTED, f"has {stopped[0]} at its ceiling; reset it with `perfquery -R`"
        if not totals:
            return UplinkState.UNTESTED, "is active, but its error counters cannot be read"
        return UplinkState.OK, f"runs at {self._infos[port].gigabits:g} Gbit/s"

    def _errors_in_words(self, port: int) -> str:
        if errors := self._errors.get(port):
            risen = ", ".join(f"{name} by {amount:.0f} at {end}" for (end, name), amount in errors.items())
            return f"has raised {risen} within {ERROR_WINDOW // 60} minutes"
        # A restart loses the counters' history, so saved errors count until a whole window has passed.
        return self._uplinks[port].errors if self._wall() - self._started < ERROR_WINDOW else ""

    def _new_faults(self) -> Iterator[FabricFault]:
        if len(self._lost) == len(self._uplinks) > 1:
            return  # The leaf is cut off, which the rings report as one `domain` fault.
        for guid, others in sorted(self._dead_spines.items()):
            name = next(each.name for each in self._uplinks.values() if each.far.guid == guid) or "it"
            evidence = f"this leaf has lost every link to {name}, and so has each other leaf asked ({others})"
            yield FabricFault(scope=FabricScope.SPINE, kind=UplinkState.DOWN, link=guid, evidence=evidence)
        for port, known in sorted(self._uplinks.items()):
            uplink = self._uplink(port)
            is_bad = uplink.state in (UplinkState.DOWN, UplinkState.LOSSY)
            if is_bad and known.far.guid not in self._dead_spines:
                yield FabricFault(
                    scope=FabricScope.UPLINK, kind=uplink.state, link=uplink.link, evidence=uplink.detail
                )

    def _status(
        self, uplinks: tuple[Uplink, ...], reason: Limit | None = None, limit: str = ""
    ) -> LeafStatus:
        return LeafStatus(
            rail=self._rail,
            switch=self._switch,
            uplinks=uplinks,
            faults=self._faults,
            reason=reason,
            limit=limit,
            known=self._known() if self._faults else None,
        )

    def _known(self) -> KnownLeaf:
        uplinks = {
            port: replace(each, errors=self._errors_in_words(port)) for port, each in self._uplinks.items()
        }
        return KnownLeaf(guid=self._guid, uplinks=uplinks, witnesses=dict(self._witnesses.known))


def _link(far: FarEnd) -> str:
    return f"{far.guid}/{far.port}"


WITNESSES = 3
MAX_CANDIDATES = 8  # a spine's other neighbours may be core switches, or the leaves of other spines


async def _far_ends(gets: MadPort, route: Route, ports: Iterable[int]) -> dict[int, mad.NodeInfo]:
    """Identify what answers behind these ports of the switch at `route`, if they are active."""
    ports, active = list(ports), []
    replies = await gets.ask([Get(mad.PORT_INFO, route, port) for port in ports])
    for port, info in zip(ports, map(mad.port_info, replies), strict=True):
        if info and info.state == mad.ACTIVE:
            active.append(port)
        elif info:
            gets.link_went_down((*route, port))
    replies = await gets.ask([Get(mad.NODE_INFO, (*route, port)) for port in active])
    return {port: node for port, node in zip(active, map(mad.node_info, replies), strict=True) if node}


class _Witnesses:
    """A few other leaves, and their cables to this leaf's spines. They show whether a spine is lost to all.

    They are learnt while the spines work, since a dead spine cannot list its neighbours. They are asked
    through the other spines.
    """

    def __init__(self, known: Mapping[str, dict[int, FarEnd]]) -> None:
        self.known = dict(known)
        self._found: dict[str, dict[int, FarEnd]] | None = None if known else {}  # during a search
        self._candidates: list[tuple[Route, mad.NodeInfo]] = []

    def search_again(self) -> None:
        """Start a new search, to follow changes in the cabling. The known leaves are used until it ends."""
        self._found, self._candidates = {}, []

    async def learn_one(self, gets: MadPort, leaf: str, working: Mapping[int, FarEnd]) -> None:
        """Look at one more leaf, if a search is on. `working` has this leaf's good uplinks, by port."""
        spines = {far.guid for far in working.values()}
        if self._found is None or len(spines) < 2:
            return
        if not any(route[0] in working for route, _ in self._candidates):
            self._candidates = await _switches_behind(gets, leaf, *min(working.items()))
        if self._candidates:
            route, node = self._candidates.pop(0)
            ends = await _far_ends(gets, route, range(1, node.ports + 1))
            uplinks = {
                port: FarEnd(each.guid, each.port) for port, each in ends.items() if each.guid in spines
            }
            if len({far.guid for far in uplinks.values()}) > 1:
                self._found[node.guid] = uplinks
        if len(self._found) >= WITNESSES or not self._candidates:
            self.known, self._found = self._found, None

    async def have_lost(self, gets: MadPort, spine: str, working: Mapping[int, FarEnd]) -> int | None:
        """Count the leaves that have lost the spine: 0 if any has it, and None if too few can be asked."""
        cabled = {
            guid: ports
            for guid, uplinks in self.known.items()
            if (ports := [port for port, far in uplinks.items() if far.guid == spine])
        }
        lost = 0
        for guid, ports in cabled.items():
            if (route := await self._route_to(gets, guid, working)) is None:
                continue
            for port in ports:
                gets.trust((*route, port))
            if any(node.guid == spine for node in (await _far_ends(gets, route, ports)).values()):
                return 0
            lost += gets.is_answering(route)
        return lost if lost >= min(2, len(cabled)) else None

    async def _route_to(self, gets: MadPort, guid: str, working: Mapping[int, FarEnd]) -> Route | None:
        own_ports = {far.guid: port for port, far in working.items()}
        routes = [
            (own_ports[far.guid], far.port) for far in self.known[guid].values() if far.guid in own_ports
        ]
        for uplink, downlink in routes[:2]:
            gets.trust((uplink, downlink))
            node = (await _far_ends(gets, (uplink,), [downlink])).get(downlink)
            if node and node.guid == guid:
                return uplink, downlink
        return None


async def _switches_behind(
    gets: MadPort, leaf: str, uplink: int, far: FarEnd
) -> list[tuple[Route, mad.NodeInfo]]:
    """List a spine's other switches. Each leaf starts after its own port, so leaves get different ones."""
    (reply,) = await gets.ask([Get(mad.NODE_INFO, (uplink,))])
    count = spine.ports if (spine := mad.node_info(reply)) else 0
    ends = await _far_ends(gets, (uplink,), [*range(far.port + 1, count + 1), *range(1, far.port)])
    others: dict[str, tuple[Route, mad.NodeInfo]] = {
        node.guid: ((uplink, port), node) for port, node in ends.items() if node.is_switch
    }
    return [each for guid, each in others.items() if guid != leaf][:MAX_CANDIDATES]
