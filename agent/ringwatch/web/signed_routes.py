"""The routes that make the agent act, and which token each takes."""

from typing import NamedTuple

from aiohttp import web

from ringwatch.config.tokens import Tokens
from ringwatch.model.preflight import Order
from ringwatch.rings.protocol import Request
from ringwatch.rings.service import RingService
from ringwatch.web.clear_desk import ClearDesk
from ringwatch.web.clear_messages import CLEAR_PATH, ClearRequest
from ringwatch.web.client import PEER_PATH
from ringwatch.web.gate import Gate
from ringwatch.web.hold_desk import HoldDesk
from ringwatch.web.hold_messages import HOLD_PATH, RELEASE_PATH, HoldRequest, ReleaseRequest
from ringwatch.web.probe_desk import ProbeDesk
from ringwatch.web.probe_messages import CANCEL_PATH, POLL_PATH, PROBES_PATH, ProbeId


class Desks(NamedTuple):
    rings: RingService
    probes: ProbeDesk
    holds: HoldDesk
    clearing: ClearDesk


def signed_routes(desks: Desks, tokens: Tokens) -> list[web.RouteDef]:
    gate = Gate()
    peers = [tokens.peer] if tokens.peer.value else []
    people = [token for token in (tokens.peer, tokens.probe) if token.value]
    return [
        web.post(PEER_PATH, gate.route(peers, Request, desks.rings.answer)),
        web.post(HOLD_PATH, gate.route(people, HoldRequest, desks.holds.hold)),
        web.post(RELEASE_PATH, gate.route(people, ReleaseRequest, desks.holds.release)),
        web.post(CLEAR_PATH, gate.route(peers or people, ClearRequest, desks.clearing.clear)),
        web.post(PROBES_PATH, gate.route(people, Order, desks.probes.begin)),
        web.post(POLL_PATH, gate.route(people, ProbeId, desks.probes.poll)),
        web.post(CANCEL_PATH, gate.route(people, ProbeId, desks.probes.cancel)),
        web.route("*", "/peer/{rest:(?s:.*)}", gate.unknown_route(peers)),
    ]
