"""Every route of the agent, with the tokens that it accepts."""

import zlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.api import messages
from ringwatch.api.client import PEER_PATH
from ringwatch.config.secrets import Tokens
from ringwatch.fabric.service import FabricService
from ringwatch.jobs.service import JobService
from ringwatch.model.protocol import (
    AcceptRequest,
    FabricRequest,
    JobRequest,
    PeerError,
    PeerRequest,
    ProbeRequest,
)
from ringwatch.model.snapshot import Snapshot
from ringwatch.rings.service import RingService
from ringwatch.server.app import SnapshotCache
from ringwatch.server.auth import SignatureAuth, StatusAccess
from ringwatch.server.handlers import (
    ClearHandler,
    HistoryHandler,
    HoldHandler,
    NvidiaSmiHandler,
    PrologHandler,
)
from ringwatch.server.runs import AcceptHandler, ProbeHandler
from ringwatch.views.fabric import MANAGEMENT, fabric_reply
from ringwatch.views.report import node_report
from ringwatch.views.summary import verdict
from ringwatch.views.templating import runbook

# By path: the type of the request, and the function that answers it.
Routes = dict[str, tuple[Any, Callable[[Any], Awaitable[object]]]]


class Handlers(NamedTuple):
    """The parts of the agent that answer requests. `Agent` builds it."""

    snapshots: SnapshotCache
    page: Handler
    rings: RingService
    fabric: FabricService
    jobs: JobService
    list_jobs: Callable[[], messages.JobsReply]
    list_members: Callable[[], messages.Members]
    probes: ProbeHandler
    acceptances: AcceptHandler
    prolog: PrologHandler
    holds: HoldHandler
    clearing: ClearHandler
    history: HistoryHandler
    nvidia_smi: NvidiaSmiHandler

    async def answer_peer(self, request: PeerRequest) -> object:
        if isinstance(request, FabricRequest):
            return await self.fabric.answer(request)
        if isinstance(request, JobRequest):
            return await self.jobs.answer(request)
        return await self.rings.answer(request)


def agent_routes(handlers: Handlers, tokens: Tokens, access: StatusAccess) -> list[web.RouteDef]:
    return [
        web.get("/metrics", handlers.snapshots.metrics),
        web.get("/runbook", runbook),
        web.get("/healthz", handlers.snapshots.healthz),
        web.get("/readyz", handlers.snapshots.readyz),
        *_status_routes(handlers, access),
        *_signed_routes(handlers, tokens),
    ]


def _status_routes(handlers: Handlers, access: StatusAccess) -> list[web.RouteDef]:
    """List the page and the status API. They only read, and `status_access` covers them all."""
    snapshot = handlers.snapshots.snapshot

    def activity_checksum() -> int:
        return zlib.crc32(msgspec.json.encode(handlers.history.activity()))

    public = {
        messages.STATUS_PATH: _as_json(snapshot),
        messages.SUMMARY_PATH: _as_json(lambda: _summary(snapshot())),
        messages.FABRIC_PATH: _as_json(lambda: fabric_reply(snapshot())),
        messages.REPORT_PATH: _as_json(lambda: node_report(snapshot(), activity_checksum())),
        messages.MEMBERS_PATH: _as_json(handlers.list_members),
        "/": handlers.page,
    }
    private = {path: _by_query(*route) for path, route in _private_reads(handlers).items()}
    return [
        *(web.get(path, access.guard(handler)) for path, handler in public.items()),
        *(web.get(path, access.guard(handler, is_private=True)) for path, handler in private.items()),
    ]


def _signed_routes(handlers: Handlers, tokens: Tokens) -> list[web.RouteDef]:
    """List the routes that take a signed POST: all that make the agent act, and the private reads."""
    peer_token = [tokens.peer] if tokens.peer.value else []
    either_token = [token for token in (tokens.peer, tokens.probe) if token.value]
    for_peers: Routes = {PEER_PATH: (PeerRequest, handlers.answer_peer)}
    for_admins: Routes = {
        messages.CLEAR_PATH: (messages.ClearRequest, handlers.clearing.clear),
        messages.SILENCE_PATH: (messages.SilenceRequest, handlers.history.silence),
        **_run_routes(messages.ACCEPT_PATH, AcceptRequest, handlers.acceptances),
    }
    for_operators: Routes = {
        messages.HOLD_PATH: (messages.HoldRequest, handlers.holds.hold),
        messages.RELEASE_PATH: (messages.ReleaseRequest, handlers.holds.release),
        messages.PROLOG_PATH: (messages.PrologRequest, handlers.prolog.answer),
        **_run_routes(messages.PROBES_PATH, ProbeRequest, handlers.probes),
    }
    # Without a signing token, loopback may post unsigned. That must not get round the status token.
    if either_token or not tokens.status.value:
        for_operators |= _private_reads(handlers)
        for_operators[messages.MEMBERS_PATH] = _without_fields(handlers.list_members)
    groups = (peer_token, for_peers), (peer_token or either_token, for_admins), (either_token, for_operators)
    auth = SignatureAuth()
    return [
        *(
            web.post(path, auth.route(accepted, *route))
            for accepted, routes in groups
            for path, route in routes.items()
        ),
        web.route("*", "/peer/{rest:(?s:.*)}", auth.unknown_route(peer_token)),
    ]


def _private_reads(handlers: Handlers) -> Routes:
    """List the routes whose replies name users' jobs. They need any one of the tokens."""
    return {
        messages.JOBS_PATH: _without_fields(handlers.list_jobs),
        messages.ACTIVITY_PATH: _without_fields(handlers.history.activity),
        messages.HISTORY_PATH: (messages.HistoryRequest, handlers.history.read),
        messages.NVIDIA_SMI_PATH: (messages.EmptyRequest, handlers.nvidia_smi.query),
    }


def _run_routes(path: str, request: type, handler: ProbeHandler | AcceptHandler) -> Routes:
    return {
        path: (request, handler.begin),
        f"{path}/poll": (messages.ProbeId, handler.poll),
        f"{path}/cancel": (messages.ProbeId, handler.cancel),
    }


def _without_fields(read: Callable[[], object]) -> tuple[type, Callable[[Any], Awaitable[object]]]:
    async def answer(_request: messages.EmptyRequest) -> object:
        return read()

    return messages.EmptyRequest, answer


def _as_json(read: Callable[[], object]) -> Handler:
    async def handle(_request: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(read()), content_type="application/json")

    return handle


def _by_query(message: type, answer: Callable[[Any], Awaitable[object]]) -> Handler:
    """Make a handler that takes the fields of `message` from the query."""

    async def handle(request: web.Request) -> web.Response:
        try:
            reply = await answer(msgspec.convert(dict(request.query), message, strict=False))
        except msgspec.ValidationError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except PeerError as error:
            raise web.HTTPConflict(text=str(error)) from None
        return web.Response(body=msgspec.json.encode(reply), content_type="application/json")

    return handle


def _summary(snapshot: Snapshot) -> messages.Summary:
    judged = verdict(snapshot)
    return messages.Summary(
        findings=snapshot.findings,
        node=snapshot.node,
        version=snapshot.version,
        level=judged.level,
        verdict=str(judged),
        fit=snapshot.fitness.fit,
        doubts=(
            *snapshot.fitness.doubts,
            *dict.fromkeys(f"others share its {each.cause}" for each in snapshot.fitness.shared),
        ),
        silence=snapshot.silence,
        slurm_name=snapshot.slurm_name,
        group=snapshot.group,
        leaves=tuple(sorted({rail.domain for rail in snapshot.rails if rail.name != MANAGEMENT} - {""})),
    )
