"""The ports and interfaces on which a launch waits for ever. Node 1 runs doctor, and node 2 is its peer."""

import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.lab

ME, PEER, SWITCH = "10.76.0.1", "10.76.0.2", "10.76.0.254"
LISTEN = "import socket, sys; s = socket.create_server(('', 6170)); print(flush=True); sys.stdin.read()"


def paddle(*hosts, current=ME):
    return {
        "PADDLE_TRAINER_ENDPOINTS": ",".join(f"{host}:6170" for host in hosts),
        "PADDLE_CURRENT_ENDPOINT": f"{current}:6170",
    }


def test_a_peer_that_does_not_listen_yet_is_named_but_is_no_failure(node):
    with socket.create_server((SWITCH, 6170)):
        verdict = node.doctor(**paddle(ME, PEER, SWITCH))
    assert (verdict.status, verdict.notes) == (0, {"bootstrap_refused"})
    assert f"{PEER}:6170" in verdict["bootstrap_refused"]["evidence"]
    assert verdict.checks["Ports"]["detail"] == (
        f"{ME}:6170 free, {PEER}:6170 not listening yet, {SWITCH}:6170 answering"
    )


def test_a_stale_job_on_the_port_is_named_unless_it_is_this_jobs_own_master(node):
    command = [*node.host.wrapper, sys.executable, "-c", LISTEN]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stale:
        stale.stdout.readline()
        verdict = node.doctor(**paddle(ME, PEER))
        later_rank = node.doctor(MASTER_ADDR=ME, MASTER_PORT=6170, RANK=1)
    assert verdict.causes == {"port_in_use"}
    assert f"process {stale.pid}," in verdict["port_in_use"]["evidence"]
    assert later_rank.findings == []


def test_a_firewall_and_a_missing_route_are_named(node):
    node.net.firewall(2, allowed_port=22)
    verdict = node.doctor(MASTER_ADDR=PEER, PADDLE_MASTER="10.77.0.1:6170")
    assert verdict.causes == {"peer_unreachable"}
    evidence = verdict["peer_unreachable"]["evidence"]
    assert f"{PEER}:29500 (MASTER_ADDR): no answer" in evidence
    assert "10.77.0.1:6170 (PADDLE_MASTER): Network is unreachable" in evidence


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (paddle("127.0.0.1", ME, PEER, current="127.0.0.1"), "is loopback"),
        (paddle(PEER, SWITCH), "is not in PADDLE_TRAINER_ENDPOINTS"),
        (paddle(ME, PEER, current=PEER), "is not an address of this machine"),
        ({"MASTER_ADDR": ME, "MASTER_PORT": "70000"}, "has no port from 1 to 65535"),
    ],
)
def test_endpoints_at_which_the_ranks_cannot_meet(node, variables, words):
    verdict = node.doctor(**variables)
    assert verdict.causes == {"bootstrap_refused"}
    assert words in verdict.findings[0]["evidence"]


def test_an_interface_that_peers_cannot_reach_is_replaced_by_the_one_that_leads_to_them(node):
    job = {"MASTER_ADDR": PEER, "NCCL_SOCKET_IFNAME": "^docker", "GLOO_SOCKET_IFNAME": "eth"}
    verdict = node.doctor(**job)
    assert verdict.causes == {"peer_unreachable", "no_socket_interface"}
    assert "on lo (127.0.0.1)" in verdict["peer_unreachable"]["evidence"]
    after = node.doctor(after="\n".join(map(verdict.commands, verdict.causes)), **job)
    assert (after.status, after.nccl["bootstrap"]) == (0, "eth0")
