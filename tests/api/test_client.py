"""What an agent makes of a mock peer's replies: it uses only one that is signed, small and well-formed."""

import asyncio
import contextlib

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from ringwatch.api import signing
from ringwatch.api.client import MAX_BODY_BYTES, AgentClient, Transport
from ringwatch.model.protocol import Hello, PeerError
from ringwatch.model.rings import Member, Profile
from tests.labs.agent import free_port

TOKEN = b"token"
PROFILE = b'{"node": "mock", "version": "1"}'


async def hello(port, timeout=30):
    async with contextlib.aclosing(Transport()) as transport:
        client = AgentClient(transport, lambda: [TOKEN])
        return await client.call(Member("mock", "127.0.0.1", port), Hello(), Profile, timeout)


async def hello_to_mock(reply_to):
    """`reply_to` makes the reply from the request's signature."""

    async def handle(request):
        return reply_to(request.headers[signing.SIGNATURE])

    async with RawTestServer(handle) as mock:
        return await hello(mock.port)


def signed(request_signature, body=PROFILE, token=TOKEN):
    signature = signing.sign_reply(token, request_signature, body)
    return web.Response(body=body, headers={signing.SIGNATURE: signature})


async def test_a_signed_reply_is_used():
    assert (await hello_to_mock(signed)).node == "mock"


UNUSABLE = {
    "unsigned": (lambda _: web.Response(body=PROFILE), "did not sign its reply"),
    "another token": (lambda request: signed(request, token=b"another"), "did not sign its reply"),
    "to another request": (lambda _: signed("another"), "did not sign its reply"),
    "oversized": (lambda request: signed(request, PROFILE.ljust(MAX_BODY_BYTES + 1)), "is larger than"),
    "another shape": (lambda request: signed(request, b"[]"), "makes no sense"),
    "a redirect": (lambda _: web.Response(status=307, headers={"Location": "/"}), "answered 307"),
    "a new target each time": (
        lambda request: web.Response(status=401, headers={signing.TARGET: request}),
        "answered 401",
    ),
}


@pytest.mark.parametrize(("reply_to", "complaint"), UNUSABLE.values(), ids=UNUSABLE)
async def test_a_reply_that_is_not_used(reply_to, complaint):
    with pytest.raises(PeerError, match=complaint):
        await hello_to_mock(reply_to)


async def test_nobody_listens():
    with pytest.raises(PeerError, match=r"cannot reach the agent at 127\.0\.0\.1:\d+: Connection refused"):
        await hello(free_port())


@pytest.mark.parametrize(
    ("sent", "timeout", "complaint"),
    [(b"", 0.1, r"did not answer within 0\.1 s"), (b"SSH-2.0-mock\r\n\r\n", 30, "broke off")],
)
async def test_something_else_listens(sent, timeout, complaint):
    class Stranger(asyncio.Protocol):
        def connection_made(self, transport):
            transports.append(transport)

        def data_received(self, _data):
            transports[-1].write(sent)

    transports = []
    async with await asyncio.get_running_loop().create_server(Stranger, "127.0.0.1", 0) as server:
        with pytest.raises(PeerError, match=complaint):
            await hello(server.sockets[0].getsockname()[1], timeout)
        for transport in transports:
            transport.close()
