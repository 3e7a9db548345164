"""The script behind `helm test` fails when it should. The cluster's story shows it passing in a pod."""

import runpy

import pytest

from tests.deploy.chart import CHART
from tests.labs.agent import Agent, free_port

SCRIPT = runpy.run_path(CHART / "files" / "check_agents.py")


def test_an_agent_that_does_not_answer_fails_it():
    with pytest.raises(SystemExit, match=r"127\.0\.0\.1 does not answer"):
        SCRIPT["main"]("127.0.0.1", free_port(), seconds=0)


@pytest.mark.lab
def test_a_failing_collector_and_a_lack_of_rings_are_named(tmp_path):
    settings = {
        "peers": f"127.0.0.1:{free_port()}",
        "backend": "tcp",
        "sysfs": "/sys",
        "kmsg": tmp_path / "no",
    }
    with Agent(tmp_path, "lonely", disable_collectors="gpu", **settings) as agent:
        agent.wait_for(lambda metrics: metrics.series("ring_state"), "a lane")
        agent.wait_for(lambda metrics: metrics.value("collector_success", collector="kmsg") == 0, "a failure")
        problems = "\n".join(SCRIPT["check_agent"](agent.host, agent.port, agents=3))
    assert "lonely: the collector kmsg fails" in problems
    assert "lonely: no ring has completed; it knows 2 of the 3 agents" in problems


@pytest.mark.lab
def test_it_reads_an_agent_behind_a_token_and_says_what_it_cannot_see(tmp_path, capsys, monkeypatch):
    token = tmp_path / "token"
    token.write_bytes(b"\xef\xbb\xbffor reading\r\n")
    with Agent(tmp_path, status_access="token", status_token_file=token) as agent:
        with pytest.raises(SystemExit, match="401"):
            SCRIPT["main"](agent.host, agent.port, seconds=0)
        monkeypatch.setenv("RINGWATCH_STATUS_TOKEN_FILE", str(token))
        SCRIPT["main"](agent.host, agent.port)
        assert capsys.readouterr().out == "agents that work: 1\n"

        agent.settings["status_access"] = "off"
        monkeypatch.setenv("RINGWATCH_STATUS_ACCESS", "off")
        SCRIPT["main"](agent.restart().host, agent.port)
        assert "collectors and rings were not checked" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("backend", "reason", "fails"),
    [("paddle", "gpu_owned", False), ("rdma", "unsupported", False), ("rdma", "no_partner", True)],
)
def test_a_lane_that_a_healthy_node_cannot_probe_needs_no_ring(backend, reason, fails):
    lane = {"backend": backend, "why_unknown": {"reason": reason}, "last_success": None}
    status = {"collectors": [], "lanes": [lane], "members": 3}
    assert any(SCRIPT["problems_of"](status, agents=3)) == fails
