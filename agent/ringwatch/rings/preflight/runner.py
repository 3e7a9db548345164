"""A member's side of a probe on request: it runs the errands that it is given."""

import asyncio
import functools
import logging
import random
from collections.abc import Awaitable, Callable, Mapping

import msgspec

from ringwatch.model.fitness import Fitness
from ringwatch.model.preflight import NodeResult
from ringwatch.model.rings import Profile, Waiver
from ringwatch.rings.coordinator import Coordinator
from ringwatch.rings.directory import Directory
from ringwatch.rings.investigator import Investigator
from ringwatch.rings.lanes import Lanes
from ringwatch.rings.preflight.courier import LEASE_SECONDS
from ringwatch.rings.preflight.errands import Errands
from ringwatch.rings.preflight.examiner import Examiner
from ringwatch.rings.preflight.partners import PartnerSearch
from ringwatch.rings.preflight.soak import Soaker
from ringwatch.rings.preflight.waived_network import WaivedNetwork
from ringwatch.rings.protocol import (
    Assess,
    Begin,
    Dismiss,
    Errand,
    ErrandRequest,
    Hello,
    Lead,
    Poll,
    Settle,
    Soak,
    Tidings,
)
from ringwatch.rings.surroundings import Cluster, Health, Network, PeerError
from ringwatch.rings.survey import Surveyor
from ringwatch.rings.trial_runner import TrialRunner

log = logging.getLogger(__name__)

FIRST_WAIT = 0.02  # a node whose rings passed answers within this, and needs no second call
UNDER_WAY = Tidings(done=False)


class ErrandRunner:
    def __init__(
        self,
        *,
        lanes: Mapping[str, Lanes],
        cluster: Cluster,
        directory: Directory,
        network: Network,
        profile: Callable[[], Profile],
        health: Health,
        assess: Callable[[], Awaitable[Fitness]],
        rng: random.Random,
        changed: Callable[[], None],
    ) -> None:
        self._lanes = lanes
        self._cluster = cluster
        self._directory = directory
        self._network = network
        self._profile = profile
        self._health = health
        self._assess = assess
        self._rng = rng
        self._changed = changed
        self._errands = Errands[Tidings](LEASE_SECONDS)

    async def answer(self, request: ErrandRequest) -> Tidings | None:
        match request:
            case Begin(ticket, errand):
                if not self._can_run(errand):
                    raise PeerError("it does not run these rings")
                # Whoever joined a soak would get a shorter one than was asked for.
                what = ticket if isinstance(errand, Soak) else msgspec.json.encode(errand)
                self._errands.begin(ticket, what, functools.partial(self._run, errand))
                return await self._errands.result(ticket, FIRST_WAIT) or UNDER_WAY
            case Poll(ticket, wait):
                return await self._errands.result(ticket, wait) or UNDER_WAY
            case Dismiss(ticket):
                self._errands.dismiss(ticket)
                return None

    async def close(self) -> None:
        await self._errands.close()

    def _can_run(self, errand: Errand) -> bool:
        if isinstance(errand, Assess):
            return True
        backends = errand.backends if isinstance(errand, Soak) else [errand.backend]
        return bool(backends) and self._lanes.keys() >= set(backends)

    async def _run(self, errand: Errand) -> Tidings:
        if isinstance(errand, Assess):
            return Tidings(fitness=await self._assess())
        network = WaivedNetwork(self._network, errand.waiver)
        try:
            match errand:
                case Lead():
                    return await self._lead(errand, network)
                case Settle():
                    return Tidings(result=await self._settle(errand, network))
                case Soak():
                    return Tidings(result=await self._soak(errand, network))
        except (asyncio.CancelledError, Exception):
            await network.call_off()
            raise
        finally:
            self._changed()

    async def _lead(self, lead: Lead, network: Network) -> Tidings:
        listed = self._cluster.members
        members = [listed[name] for name in lead.members if name in listed]
        return Tidings(rings=await self._coordinator(lead.backend, network).run(members, lead.rails))

    async def _settle(self, settle: Settle, network: Network) -> NodeResult:
        examiner = self._examiner(settle.backend, settle.waiver, network)
        graded = list(map(examiner.with_standing_faults, await examiner.examine(settle.rings, settle.guest)))
        return NodeResult(
            node=self._profile().node,
            lanes=tuple(each.result for each in graded),
            findings=self._health.prepared(finding for each in graded for finding in each.findings),
        )

    async def _soak(self, soak: Soak, network: Network) -> NodeResult:
        examiners = [self._examiner(name, soak.waiver, network) for name in dict.fromkeys(soak.backends)]
        log.info("a soak of %g s begins", soak.seconds)
        try:
            result = await Soaker(self._profile().node, examiners, self._health).run(soak.seconds)
        except asyncio.CancelledError:
            log.info("the soak is called off")
            raise
        log.info("the soak has %s", "passed" if result.has_passed and not result.findings else "not passed")
        return result

    def _coordinator(self, backend: str, network: Network) -> Coordinator:
        return Coordinator(network, self._lanes[backend].prober, self._profile, self._rng)

    def _examiner(self, backend: str, waiver: Waiver, network: Network) -> Examiner:
        lanes, cluster, rng = self._lanes[backend], self._cluster, self._rng
        coordinator = self._coordinator(backend, network)
        ask = functools.partial(self._ask, network)
        surveyor = Surveyor(cluster, self._directory, lanes.timing.control, rng, ask)
        return Examiner(
            lanes,
            waiver,
            PartnerSearch(lanes, waiver, cluster, coordinator, surveyor, rng),
            Investigator(cluster, self._directory, surveyor, TrialRunner(coordinator, cluster, rng)),
        )

    async def _ask(self, network: Network, name: str, timeout: float) -> Profile | None:
        """As the directory asks, but under the errand's waiver."""
        if (member := self._cluster.members.get(name)) is None:
            return None
        try:
            profile = await network.call(member, Hello(), Profile, timeout)
        except PeerError:
            return None
        return profile if self._directory.learn(name, profile) else None
