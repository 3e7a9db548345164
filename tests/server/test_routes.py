"""The signed routes of running agents on loopback: what is refused, and that a refusal starts nothing."""

import contextlib
import http.client
import json
import socket
import time
from typing import NamedTuple

import pytest

from ringwatch.api import signing
from ringwatch.api.client import MAX_BODY_BYTES, PEER_PATH
from ringwatch.api.messages import RELEASE_PATH
from tests.labs.agent import TOKEN, Agent, free_port
from tests.labs.own_namespace import own_namespace
from tests.labs.support import wait_for

pytestmark = pytest.mark.lab

PROBE_TOKEN = "a token for prologs"
HELLO = b'{"type": "hello"}'
RELEASE = b'{"name": "none"}'


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def send(agent, path, body, headers=None, *, method="POST", host=None):
    with contextlib.closing(http.client.HTTPConnection(host or agent.host, agent.port, timeout=20)) as line:
        line.request(method, path, body, headers or {})
        response = line.getresponse()
        return Reply(response.status, response.headers, response.read())


def signature(agent, path, body, *, token=TOKEN, age=0):
    target = send(agent, PEER_PATH, b"").headers[signing.TARGET]
    return signing.sign_request(token.encode(), target, path, body, time.time() - age)


def send_signed(agent, path, body, **how):
    return send(agent, path, body, signature(agent, path, body, **how))


def message(kind, **fields):
    return json.dumps({"type": kind, "ring": "ring", **fields}).encode()


def ring_counters(agent):
    return agent.metrics().series("ring_probes_total")


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """It has a lane and no partner, and its next round is months away, so only a test can move it."""
    port = free_port()
    tokens = {"RINGWATCH_TOKEN": TOKEN, "RINGWATCH_PROBE_TOKEN": PROBE_TOKEN}
    settings = {"peers": f"127.0.0.1:{port}", "backend": "tcp", "interval": "8000h", "probe_timeout": "1m"}
    folder = tmp_path_factory.mktemp("agent")
    with Agent(folder, port=port, environment=tokens, log_level="debug", **settings) as agent:
        wait_for(lambda: ring_counters(agent), "a lane")
        yield agent


@pytest.fixture
def prepare(agent):
    """A request that would start a worker, since the agent has accepted the invitation before it."""
    profile = {"node": "test", "version": "0"}
    invite = message("invite", protocol=1, backend="tcp", rails=["management"], guest="it", profile=profile)
    assert json.loads(send_signed(agent, PEER_PATH, invite).body)["accepted"] == ["management"]
    yield message("prepare", rails=["management"])
    assert send_signed(agent, PEER_PATH, message("finish", outcomes={})).status == 200


def test_a_signed_request_starts_a_worker_and_gets_a_signed_reply(agent, prepare):
    headers = signature(agent, PEER_PATH, prepare)
    reply = send(agent, PEER_PATH, prepare, headers)
    assert reply.status == 200
    assert agent.workers("tcp")
    expected = signing.sign_reply(TOKEN.encode(), headers[signing.SIGNATURE], reply.body)
    assert reply.headers[signing.SIGNATURE] == expected


def replay(agent, _body):
    headers = signature(agent, PEER_PATH, HELLO)
    assert send(agent, PEER_PATH, HELLO, headers).status == 200
    return send(agent, PEER_PATH, HELLO, headers)


REFUSALS = {
    "unsigned": (401, lambda agent, body: send(agent, PEER_PATH, body)),
    "another token": (401, lambda agent, body: send_signed(agent, PEER_PATH, body, token="another")),
    "the probe token": (401, lambda agent, body: send_signed(agent, PEER_PATH, body, token=PROBE_TOKEN)),
    "too old": (401, lambda agent, body: send_signed(agent, PEER_PATH, body, age=signing.MAX_SKEW + 5)),
    "replayed": (401, replay),
    "another body": (
        401,
        lambda agent, body: send(agent, PEER_PATH, body, signature(agent, PEER_PATH, HELLO)),
    ),
    "another path": (401, lambda agent, body: send(agent, PEER_PATH, body, signature(agent, "/peer/", body))),
    "oversized": (413, lambda agent, body: send_signed(agent, PEER_PATH, body.ljust(MAX_BODY_BYTES + 1))),
    "cut short": (400, lambda agent, body: send_signed(agent, PEER_PATH, body[:-1])),
    "not text": (400, lambda agent, body: send_signed(agent, PEER_PATH, body.replace(b"man", b"\xff"))),
    "another shape": (400, lambda agent, _: send_signed(agent, PEER_PATH, message("prepare", rails=1))),
    "nested": (400, lambda agent, _: send_signed(agent, PEER_PATH, b'{"a":' * 40_000)),
    "another rail": (409, lambda agent, _: send_signed(agent, PEER_PATH, message("prepare", rails=["b"]))),
}


def test_a_refused_request_starts_nothing_and_counts_nothing(agent, prepare):
    def counters_of_a_new_snapshot():
        now = time.time()
        wait_for(lambda: agent.status()["time"] > now, "a new snapshot")
        return ring_counters(agent)

    before = counters_of_a_new_snapshot()
    answered = {name: attempt(agent, prepare).status for name, (_, attempt) in REFUSALS.items()}
    assert answered == {name: status for name, (status, _) in REFUSALS.items()}
    assert not agent.workers("tcp")
    assert counters_of_a_new_snapshot() == before


@pytest.mark.parametrize(
    ("method", "path"),
    [
        *((method, PEER_PATH) for method in ("GET", "POST", "PUT")),
        *(("POST", path) for path in ("/peer/", "/peer/a/b", "/peer/%0a", "/peer/%ff", "/%70eer/rings")),
        *(("POST", f"/api/v1/{name}") for name in ("probes", "hold", "release")),
    ],
)
def test_unsigned_is_401(agent, method, path):
    assert send(agent, path, HELLO, method=method).status == 401


@pytest.mark.parametrize("token", [TOKEN, PROBE_TOKEN])
def test_either_token_opens_the_routes_for_people(agent, token):
    assert send_signed(agent, RELEASE_PATH, RELEASE, token=token).status == 200


def test_a_request_is_good_for_one_run_of_one_agent(agent, tmp_path):
    with Agent(tmp_path, environment={"RINGWATCH_TOKEN": TOKEN}) as second:
        assert send(second, PEER_PATH, HELLO, signature(agent, PEER_PATH, HELLO)).status == 401
        headers = signature(second, PEER_PATH, HELLO)
        assert send(second, PEER_PATH, HELLO, headers).status == 200
        assert send(second.restart(), PEER_PATH, HELLO, headers).status == 401


POST = b"POST /peer/rings HTTP/1.1\r\nHost: a\r\n"
MALFORMED_HTTP = {
    "nothing": b"",
    "TLS": b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03\r\n\r\n",
    "HTTP/2": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    "a broken URL": b"GET http://[ HTTP/1.1\r\nHost: a\r\n\r\n",
    "a broken port": b"GET http://a:b/ HTTP/1.1\r\nHost: a\r\n\r\n",
    "no host": b"GET /metrics HTTP/1.1\r\n\r\n",
    "an unread scrape": b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n",
    "a long header": POST + b"A: " + b"a" * 20_000 + b"\r\n\r\n",
    "a negative length": POST + b"Content-Length: -1\r\n\r\n",
    "half a body": POST + b"Content-Length: 9\r\n\r\n{",
    "a broken chunk": POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\nzz\r\n",
    "false gzip": POST + b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}",
    "no wait for continue": POST + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n",
    "a broken expectation": POST + b"Expect: \xff\r\nContent-Length: 2\r\n\r\n",
}


@pytest.mark.parametrize("request_bytes", MALFORMED_HTTP.values(), ids=MALFORMED_HTTP)
def test_a_clumsy_client_leaves_no_error_in_the_log(agent, request_bytes):
    logged = len(agent.log)
    with socket.create_connection((agent.host, agent.port), timeout=20) as hangs_up_at_once:
        hangs_up_at_once.sendall(request_bytes)
    with socket.create_connection((agent.host, agent.port), timeout=20) as waits_for_the_end:
        waits_for_the_end.sendall(request_bytes)
        assert agent.get("/healthz") == "ok\n"
        with contextlib.suppress(OSError):
            waits_for_the_end.shutdown(socket.SHUT_WR)
            while waits_for_the_end.recv(1 << 16):
                pass
    assert agent.get("/healthz") == "ok\n"
    assert "Traceback" not in agent.log[logged:]
    assert "ERROR" not in agent.log[logged:]


def test_agents_with_different_tokens_both_say_so_and_show_neither(tmp_path):
    tokens = {"caller": "one site's token", "called": "another site's token"}
    for name, token in tokens.items():
        (tmp_path / f"{name}.token").write_text(f"{token}\n")
    caller, called = (
        Agent(tmp_path / name, name, token_file=tmp_path / f"{name}.token", log_level="debug")
        for name in tokens
    )
    caller.settings |= {"peers": called.address, "interval": "0.2s", "probe_timeout": "0.5s"}
    with called, caller:
        wait_for(lambda: "the tokens differ" in caller.log, lambda: f"a warning in:\n{caller.log}")
        assert f"the agent at {called.address} answered 401" in caller.log
        assert called.log.count("from 127.0.0.1: the signature is wrong: the tokens differ") == 1
        assert caller.probes("ok") == caller.probes("down") == 0
        pages = [each.get(path) for each in (caller, called) for path in ("/", "/metrics", "/api/v1/status")]
    shown = "".join([*pages, caller.log, called.log])
    assert not [token for token in tokens.values() if token in shown]


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "[::]"])
def test_without_a_token_only_loopback_is_taken(tmp_path, wildcard):
    with own_namespace() as ip:
        ip("link set lo up", "address add 192.0.2.1/32 dev lo")
        with Agent(tmp_path, port=19476, listen=f"{wildcard}:19476") as agent:
            for path, body in ((PEER_PATH, HELLO), (RELEASE_PATH, RELEASE)):
                assert send(agent, path, body).status == 200
                assert send(agent, path, body, {"Origin": "http://page.example"}).status == 401
                assert send(agent, path, body, {"X-Forwarded-For": "::1"}, host="192.0.2.1").status == 401
            assert send(agent, "/metrics", None, method="GET", host="192.0.2.1").status == 200
