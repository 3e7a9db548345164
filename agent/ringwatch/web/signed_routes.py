"""The routes that make the agent act, and which token each takes."""

from typing import NamedTuple

from aiohttp import web

from ringwatch.config.tokens import Tokens
from ringwatch.rings.participant import Participant
from ringwatch.rings.protocol import Request
from ringwatch.web.clear_desk import ClearDesk
from ringwatch.web.clear_messages import CLEAR_PATH, ClearRequest
from ringwatch.web.client import PEER_PATH
from ringwatch.web.gate import Gate
from ringwatch.web.hold_desk import HoldDesk
from ringwatch.web.hold_messages import HOLD_PATH, RELEASE_PATH, HoldRequest, ReleaseRequest


class Desks(NamedTuple):
    participant: Participant
    holds: HoldDesk
    clearing: ClearDesk


def signed_routes(desks: Desks, tokens: Tokens) -> list[web.RouteDef]:
    gate = Gate()
    peers = [tokens.peer] if tokens.peer.value else []
    people = [token for token in (tokens.peer, tokens.probe) if token.value]
    return [
        web.post(PEER_PATH, gate.route(peers, Request, desks.participant.answer)),
        web.post(HOLD_PATH, gate.route(people, HoldRequest, desks.holds.hold)),
        web.post(RELEASE_PATH, gate.route(people, ReleaseRequest, desks.holds.release)),
        web.post(CLEAR_PATH, gate.route(peers or people, ClearRequest, desks.clearing.clear)),
        web.post("/api/v1/probes", gate.unknown_route(people)),
        web.route("*", "/peer/{rest:(?s:.*)}", gate.unknown_route(peers)),
    ]
