"""`ringwatch status`, and who may read an agent."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from ringwatch.cli.output import Line
from ringwatch.cli.status import Silent, cluster_lines
from ringwatch.cli.tables import column, table
from tests.labs.agent import RINGWATCH, TOKEN, Agent, clean_environment, free_port, ringwatch
from tests.labs.cluster import loopback_cluster
from tests.labs.full_node import full_node
from tests.labs.support import wait_for

STATUS_TOKEN = "a token for reading"
READ_ROUTES = ("/", "/api/v1/status", "/api/v1/summary", "/api/v1/members")


def status(agent, *flags, **variables):
    result = ringwatch("status", f"--agent={agent.address}", *flags, **variables)
    assert "\x1b" not in result.stdout
    assert "--json" in flags or all(len(line) <= 80 for line in result.stdout.splitlines())
    return result


def once_it_can_tell(agent, *flags, **variables):
    """A busy machine makes a reading late, or a lane suspect, for a moment."""

    def told():
        result = status(agent, *flags, **variables)
        return result.returncode != 3 and result

    return wait_for(told, "a verdict")


@pytest.mark.lab
def test_a_full_node(tmp_path):
    with full_node(tmp_path, expect="gpus=9") as agent:
        wait_for(agent.findings, "a finding")
        result, document = status(agent), json.loads(status(agent, "--json").stdout)
        finding = agent.findings()[0]
    assert result.returncode == 1
    assert document["findings"][0] == finding
    assert len(document["readings"]["gpu"]["gpus"]) == 8
    words = " ".join(result.stdout.split())
    in_order = [finding["evidence"], finding["fix"], "7 ok 68 C 689/700 W", "mlx5_8 ok up 400 Gb/s"]
    assert sorted(in_order, key=words.index) == in_order


@pytest.mark.lab
def test_a_cluster_shows_the_worst_first_and_names_the_silent(tmp_path):
    cluster = loopback_cluster(tmp_path, 3)
    with cluster:
        cluster.wait_until_healthy()
        alone, together = once_it_can_tell(cluster[1]), once_it_can_tell(cluster[1], "--cluster")
        assert (alone.returncode, together.returncode) == (0, 0)
        assert re.search(r"tcp lo +ok +[\d.]+ Gb/s .* node[23]", alone.stdout)
        assert "No fault found:\n  node1 node2 node3\n" in together.stdout

        wait_for(lambda: "node2" in cluster[1].get("/api/v1/members"), "node1 to meet node2")
        cluster[2].stop()
        result = status(cluster[1], "--cluster")
        assert result.returncode == 3
        assert f"node2  cannot reach the agent at {cluster[2].address}" in result.stdout

        cluster[3].settings["expect"] = "gpus=8"
        cluster[3].restart()
        wait_for(cluster[3].findings, "a finding")
        result, document = status(cluster[1], "--cluster"), status(cluster[1], "--cluster", "--json")
    assert (result.returncode, document.returncode) == (1, 1)
    assert result.stdout.index("node3") < result.stdout.index("Silent") < result.stdout.index("node1")
    answers = json.loads(document.stdout)
    assert {finding["node"] for finding in answers["findings"]} == {"node3"}
    assert [each["node"] for each in answers["nodes"]] == ["node3", "node1"]
    assert [each["member"] for each in answers["silent"]] == [cluster[2].address]


@pytest.mark.lab
def test_a_failing_collector_is_not_shown_as_health(tmp_path):
    with Agent(tmp_path, kmsg="/absent/kmsg") as agent:
        result = status(agent)
    assert result.returncode == 3
    assert "Cannot tell" in result.stdout
    assert "The kmsg collector fails" in result.stdout


def test_an_agent_that_is_not_there():
    result = ringwatch("status", f"--agent=127.0.0.1:{free_port()}")
    assert (result.returncode, result.stdout) == (3, "")
    assert result.stderr.endswith("Connection refused; check that it runs, and --agent\n")


@pytest.mark.lab
@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        ({"status": 401, "text": "<html>", "content_type": "text/html"}, "is that an agent's port?"),
        ({"text": '{"me": "a:1", "members": [], "nodes": {}}'}, "makes no sense"),
    ],
)
async def test_something_that_is_no_agent_is_no_healthy_cluster(reply, complaint):
    async def answer(_request):
        return web.Response(**reply)

    async with RawTestServer(answer) as mock:
        result = await asyncio.to_thread(ringwatch, "status", "--cluster", f"--agent=127.0.0.1:{mock.port}")
    assert result.returncode == 3
    assert complaint in " ".join((result.stdout + result.stderr).split())


def test_a_silent_node_with_a_long_name_fits():
    lines = cluster_lines([], [Silent("n" * 253, "a:1", "it hung up")])
    assert max(len(line.text) for line in lines) <= 80


@pytest.mark.lab
def test_behind_a_token(tmp_path):
    tokens = {"RINGWATCH_STATUS_TOKEN": STATUS_TOKEN, "RINGWATCH_TOKEN": TOKEN}
    with Agent(tmp_path, status_access="token", environment=tokens, log_level="debug") as agent:
        # As curl sends a token from a file that was saved with CRLF.
        with socket.create_connection((agent.host, agent.port), 30) as line:
            line.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {STATUS_TOKEN}\r\r\n\r\n".encode())
            assert b" 400 " in line.recv(100)
        for path in READ_ROUTES:
            assert agent.get(path, {"Authorization": f"Bearer {STATUS_TOKEN}"})
            for offered in ("", f"Bearer {TOKEN}", "Basic \xff=", "Bearer "):
                with pytest.raises(OSError, match="401"):
                    agent.get(path, {"Authorization": offered})
        assert agent.metrics().value("build_info") == 1
        assert once_it_can_tell(agent, "--cluster", RINGWATCH_STATUS_TOKEN=STATUS_TOKEN).returncode == 0
        refused = status(agent, RINGWATCH_STATUS_TOKEN="another")
        assert refused.returncode == 2
        assert refused.stderr.endswith("check RINGWATCH_STATUS_TOKEN or --status-token-file\n")
        assert ringwatch("release", f"--agent={agent.address}", RINGWATCH_TOKEN=STATUS_TOKEN).returncode == 2
    assert STATUS_TOKEN not in agent.log


@pytest.mark.lab
def test_turned_off(tmp_path):
    with Agent(tmp_path, status_access="off") as agent:
        for path in READ_ROUTES:
            with pytest.raises(OSError, match="404"):
                agent.get(path)
        assert agent.metrics().value("build_info") == 1
        result = status(agent)
    assert result.returncode == 3
    assert "see status_access" in result.stderr


@pytest.mark.lab
def test_a_rotation_that_makes_the_status_token_one_that_signs_is_logged_once(tmp_path):
    file, complaint = tmp_path / "token", "must differ from the others"
    file.write_text(TOKEN)
    environment = {"RINGWATCH_STATUS_TOKEN": STATUS_TOKEN}
    with Agent(tmp_path, status_access="token", token_file=file, environment=environment) as agent:

        def log_after_reading():
            assert agent.get("/", {"Authorization": f"Bearer {STATUS_TOKEN}"})
            return agent.log

        assert complaint not in log_after_reading()
        file.write_text(f"{STATUS_TOKEN}\n{TOKEN}\n")
        wait_for(lambda: complaint in log_after_reading(), "the complaint")
        log_after_reading()
    assert agent.log.count(complaint) == 1
    assert STATUS_TOKEN not in agent.log


@pytest.mark.lab
@pytest.mark.parametrize(("token", "complaint"), [("", "there is none"), (TOKEN, "must differ")])
def test_a_status_token_that_will_not_do(tmp_path, token, complaint):
    flags = Agent(tmp_path, status_access="token").flags
    result = ringwatch("run", *flags, RINGWATCH_TOKEN=TOKEN, RINGWATCH_STATUS_TOKEN=token)
    assert result.returncode == 2
    assert complaint in result.stderr


def has_socket(pid):
    with contextlib.suppress(OSError):
        return any("socket:" in str(each.readlink()) for each in Path(f"/proc/{pid}/fd").iterdir())


@pytest.mark.lab
def test_a_command_that_cannot_finish_never_reads_as_a_finding(tmp_path):
    def start(output):
        command = [RINGWATCH, "status", f"--agent={agent.address}"]
        return subprocess.Popen(command, env=clean_environment(), stdout=output, stderr=subprocess.PIPE)

    def end_of(process):
        return process.communicate(timeout=60)[1].decode(), process.returncode

    with Agent(tmp_path) as agent, Path("/dev/full").open("wb") as full:
        assert end_of(start(full)) == ("ringwatch: cannot write the output: No space left on device\n", 3)
        reader, writer = os.pipe()
        os.close(reader)
        assert end_of(start(writer)) == ("", 3)
        os.close(writer)

        agent.process.send_signal(signal.SIGSTOP)
        waiting = start(subprocess.DEVNULL)
        wait_for(lambda: has_socket(waiting.pid), "the command to call")
        waiting.send_signal(signal.SIGINT)
        assert end_of(waiting) == ("", 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rest",
    [
        "--no-such-flag 2>/dev/full",
        "--status-token-file=absent 2>/dev/full",
        ">&- 2>&-",
    ],
)
def test_nor_does_a_complaint_that_cannot_be_written(tmp_path, rest):
    command = ["sh", "-c", f'"$0" status --agent=127.0.0.1:{free_port()} {rest}', RINGWATCH]
    assert subprocess.run(command, env=clean_environment(), cwd=tmp_path, check=False).returncode == 3


def test_a_cell_is_text_and_its_row_keeps_its_colour():
    lines = table([column("[b]A"), column("B")], [(("[red]x[/]", ":smile:"), "cyan")])
    assert lines == [Line("[b]A       B"), Line("[red]x[/]  :smile:", "cyan")]


def test_a_wide_table_folds_and_loses_nothing():
    owner = "pod " + "n" * 63 + "/" + "p" * 63
    lines = table([column("GPU"), column("OWNER")], [(("0", f"\x1b{owner}"), None)])
    assert max(len(line.text) for line in lines) == 80
    assert "".join("".join(line.text.split()) for line in lines[1:]) == "0" + owner.replace(" ", "")


@pytest.mark.lab
@pytest.mark.parametrize("host", ["127.0.0.2", "127.0.0.1"])
def test_an_agent_can_listen_on_loopback_too(tmp_path, host):
    with Agent(tmp_path, host=host, listen_on_loopback="true") as agent:
        assert ringwatch("release", f"--agent=127.0.0.1:{agent.port}").returncode == 0
