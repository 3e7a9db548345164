"""Serves the node's page, and asks the peers that it links to whether they are faulty or silent."""

import asyncio
import time
import zlib
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.api.client import UnreachableError
from ringwatch.config.values import Address
from ringwatch.model.findings import Level
from ringwatch.model.protocol import Hello, PeerError
from ringwatch.model.rings import Member, Profile
from ringwatch.model.snapshot import Snapshot
from ringwatch.rings.interfaces import PeerClient
from ringwatch.views.page import PAGES, PeerLink, recent_partners, status_page
from ringwatch.views.rows import SILENT, RowStatus, peer_status

PAUSE, MAX_AGE = 5, 15  # seconds between two requests to a peer, and until its answer is too old to show
TIMEOUT, PAGE_WAITS = 3, 0.5
MAX_NAMES = 8192
NOT_YET = RowStatus(Level.UNKNOWN, "no answer yet")


class PeerState(NamedTuple):
    node: str  # empty if its name has never been heard
    status: RowStatus | None = None  # None if it answers, and has no critical finding


AskPeers = Callable[[Sequence[Member]], Awaitable[Mapping[str, PeerState]]]


class PeerWatch:
    """Asks the linked peers for their state, only while somebody views the page. It changes no verdict."""

    def __init__(
        self,
        network: PeerClient,
        names: Callable[[], Mapping[str, str]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._network, self._names_from_rings, self._clock = network, names, clock
        self._names: dict[str, str] = {}
        self._answers: dict[str, tuple[float, RowStatus | None]] = {}
        self._asking: asyncio.Future[list[None]] | None = None
        self._asked = float("-inf")

    async def states(self, peers: Sequence[Member]) -> dict[str, PeerState]:
        now = self._clock()
        self._answers = {name: each for name, each in self._answers.items() if now - each[0] <= MAX_AGE}
        if now - self._asked >= PAUSE:
            self._asked, self._asking = now, asyncio.gather(*map(self._ask, peers))
        if self._asking and any(peer.name not in self._answers for peer in peers):
            await asyncio.wait([self._asking], timeout=PAGE_WAITS)
        met = self._names_from_rings()
        return {
            peer.name: PeerState(
                met.get(peer.name) or self._names.get(peer.name, ""),
                self._answers.get(peer.name, (0, None if self._is_done else NOT_YET))[1],
            )
            for peer in peers
        }

    @property
    def _is_done(self) -> bool:
        """Whether no request is pending. A peer without an answer is then new, and has not been asked."""
        return self._asking is None or self._asking.done()

    async def _ask(self, peer: Member) -> None:
        status: RowStatus | None
        try:
            profile = await self._network.call(peer, Hello(), Profile, TIMEOUT)
        except UnreachableError:
            status = SILENT
        except PeerError:
            status = RowStatus(Level.UNKNOWN, "refuses this agent")
        else:
            status = peer_status(profile.critical)
            if len(self._names) >= MAX_NAMES:
                self._names.clear()
            self._names[peer.name] = profile.node
        self._answers[peer.name] = self._clock(), status


def page_handler(
    snapshot: Callable[[], Snapshot], members: Callable[[], Collection[Member]], ask: AskPeers | None = None
) -> Handler:
    """Make the handler of `/`. `snapshot` raises 503, with the reason, while there is no fresh snapshot."""

    async def page(request: web.Request) -> web.Response:
        try:
            latest = snapshot()
        except web.HTTPServiceUnavailable as error:
            return PAGES.outage((error.text or error.reason).strip())
        peers = [member for member in members() if member.name != latest.member]
        shown = recent_partners(latest, peers)
        links = _links(latest, shown, await ask(shown) if ask else {}, request.scheme)
        version = f"{latest.time!r}-{zlib.crc32(ascii(links).encode())}"
        if (unchanged := PAGES.unchanged(request, version)) is not None:
            return unchanged
        return PAGES.response(status_page(PAGES, latest, links, len(peers)), version)

    return page


def _links(
    snapshot: Snapshot, peers: Sequence[Member], states: Mapping[str, PeerState], scheme: str
) -> list[PeerLink]:
    rings = (probe.ring for lane in snapshot.lanes for probe in lane.history)
    names = {member: node for ring in rings for member, node in ring.nodes.items()}
    links = []
    for peer in peers:
        node, status = states.get(peer.name, PeerState(""))
        links.append(PeerLink(peer.name, node or names.get(peer.name, peer.name), _url(peer, scheme), status))
    return links


def _url(peer: Member, scheme: str) -> str:
    """Use the host as `peers` lists it, which a certificate would match. In Kubernetes, use the address."""
    host = peer.name if peer.name.endswith(f":{peer.port}") else str(Address(peer.address, peer.port))
    return f"{scheme}://{quote(host, safe=':[]')}/"
