"""`ringwatch run` as an operator meets it: its refusals, its pages, its log and its end."""

import gzip
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from ringwatch import __version__
from tests.labs.agent import DIRECT, TOKEN, Agent, is_running, ringwatch
from tests.labs.nvml import NvmlLab, h100
from tests.labs.own_namespace import own_namespace
from tests.labs.support import require_programs, wait_for

EXIT_SECONDS = 2
SLACK = 3


def imported_by(*arguments):
    """The modules that a command has loaded when it ends."""
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    script = f"{report}; import ringwatch.cli; ringwatch.cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    )
    return set(result.stderr.split())


def test_the_list_of_commands_loads_none_of_them():
    assert {
        name for name in imported_by("--help") if name.startswith(("ringwatch.cli.", "rich", "aiohttp"))
    } == {"ringwatch.cli.output"}


@pytest.mark.slow
def test_the_agent_loads_neither_rich_nor_another_command():
    script = "import sys, ringwatch.cli.run, ringwatch.daemon.process; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name for name in loaded if name.startswith(("ringwatch.cli.", "rich"))} == {
        "ringwatch.cli.output",
        "ringwatch.cli.run",
    }


def refusal(*flags, **variables):
    """The one line with which the command exits 2."""
    result = ringwatch("run", *flags, **variables)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    (line,) = result.stderr.splitlines()
    return line


def test_a_mistyped_setting_names_the_key_the_file_and_the_nearest_key(tmp_path):
    file = tmp_path / "site.yaml"
    file.write_text("intervall: 5s\n")
    expected = f"ringwatch: {file}, line 1: unknown setting 'intervall'; the nearest is 'interval'"
    assert refusal("--config", file) == refusal(RINGWATCH_CONFIG=file) == expected


def test_a_malformed_peer():
    assert "--peers: '127.0.0.1:http' is not HOST" in refusal("--peers", "127.0.0.1:http")


def test_a_missing_token_file(tmp_path):
    assert f"cannot read the token file {tmp_path}/absent" in refusal("--token-file", tmp_path / "absent")


@pytest.mark.lab
def test_kubernetes_outside_a_pod_or_without_an_account(tmp_path):
    flags = Agent(tmp_path, node_conditions="true", service_account_dir=tmp_path).flags
    assert "KUBERNETES_SERVICE_HOST is unset" in refusal(*flags, KUBERNETES_SERVICE_HOST="")
    assert f"cannot read {tmp_path}/token" in refusal(*flags, KUBERNETES_SERVICE_HOST="127.0.0.1")


@pytest.mark.lab
def test_a_token_file_that_changes_is_followed_and_one_that_breaks_is_not(tmp_path):
    def is_accepted(token):
        return ringwatch("release", "--agent", agent.address, RINGWATCH_TOKEN=token).returncode == 0

    file = tmp_path / "token"
    file.write_text("old")
    with Agent(tmp_path, token_file=file) as agent:
        file.unlink()
        wait_for(lambda: "keeping the last token" in agent.log, "the warning")
        assert (is_accepted("old"), is_accepted("")) == (True, False)
        file.write_text("new")
        wait_for(lambda: "has changed" in agent.log, "the new token")
        assert (is_accepted("old"), is_accepted("new")) == (False, True)


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        assert f"cannot listen on {address}: the port is in use" in refusal("--listen", address)


@pytest.mark.lab
@pytest.mark.parametrize(
    ("flags", "variables", "complaint"),
    [
        ("--listen 0.0.0.0 --peers 127.0.0.2,192.0.2.1", {}, "192.0.2.1 is beyond loopback"),
        ("--listen 0.0.0.0 --peers dns:agents.example", {}, "need a shared token"),
        ("--listen [::] --peers 2001:db8::1", {"RINGWATCH_PROBE_TOKEN": TOKEN}, "need a shared token"),
        ("--peers 192.0.2.1", {"RINGWATCH_TOKEN": TOKEN}, "set --listen"),
        ("--listen 192.0.2.1", {}, "this machine does not have that address"),
    ],
)
def test_addresses_that_cannot_work(flags, variables, complaint):
    with own_namespace() as ip:
        ip("link set lo up")
        assert complaint in refusal(*flags.split(), **variables)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """Set up by a file, by variables and by flags at once."""
    folder = tmp_path_factory.mktemp("agent")
    (folder / "site.yaml").write_text("rails: {a: mlx5_9}\nnode_name: file\nlog_format: text\n")
    variables = {
        "RINGWATCH_NODE_NAME": "variable",
        "RINGWATCH_LOG_FORMAT": "json",
        "RINGWATCH_PORT": "tcp://192.0.2.1:19476",
    }
    with Agent(folder, "flag", config=folder / "site.yaml", environment=variables) as agent:
        yield agent


@pytest.mark.lab
def test_the_pages(agent):
    assert agent.get("/healthz") == agent.get("/readyz") == "ok\n"
    assert 'href="metrics"' in agent.get("/")  # relative, so that it works behind a proxy
    assert (agent.status()["node"], agent.status()["version"]) == ("flag", __version__)
    assert agent.metrics().value("build_info", version=__version__) == 1


@pytest.mark.lab
def test_metrics_come_gzipped_on_request(agent):
    request = urllib.request.Request(f"http://{agent.address}/metrics", headers={"Accept-Encoding": "gzip"})
    with DIRECT.open(request, timeout=20) as response:
        assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        assert response.headers["Content-Encoding"] == "gzip"
        assert b"\nringwatch_build_info{" in gzip.decompress(response.read())


@pytest.mark.lab
def test_a_named_rail_that_is_absent_is_a_finding(agent):
    (finding,) = wait_for(lambda: agent.findings("rail_missing"), "the finding")
    assert (finding["severity"], finding["device"]) == ("critical", "mlx5_9")
    assert "rail a" in finding["evidence"]
    assert agent.metrics().value("finding", cause="rail_missing", device="mlx5_9") == 1


@pytest.mark.lab
def test_json_logs(agent):
    entries = [json.loads(line) for line in agent.log.splitlines()]
    assert all(entry.keys() == {"time", "level", "logger", "message"} for entry in entries)
    assert entries[0]["level"] == "info"
    assert agent.address in entries[0]["message"]


@pytest.mark.lab
def test_a_signal_ends_agents_that_run_rings_and_their_logs_are_plain_lines(tmp_path):
    first, second = (
        Agent(tmp_path / name, name, interval="0.2s", probe_timeout="1s") for name in ("first", "second")
    )
    first.settings["peers"] = second.settings["peers"] = f"{first.address},{second.address}"
    with first, second:
        workers = wait_for(lambda: first.workers("tcp"), "a worker")
        assert_clean_exit(first, workers)
        assert_clean_exit(second, second.workers(), signal.SIGINT)
    line = r"\d{4}-\d\d-\d\dT[\d:.]{12}Z (INFO   |WARNING) \S.*\n"
    assert re.fullmatch(f"({line})+", first.log)


@pytest.mark.lab
def test_sigterm_during_the_start(tmp_path):
    slow_file = tmp_path / "site.yaml"
    os.mkfifo(slow_file)
    agent = Agent(tmp_path, config=slow_file).start(wait=False)
    with slow_file.open("w"):  # returns once the agent has opened it too
        assert agent.stop() == 0
    assert agent.log == ""


def assert_clean_exit(agent, workers, signal_number=signal.SIGTERM):
    began = time.monotonic()
    assert agent.stop(signal_number) == 0
    assert time.monotonic() - began < EXIT_SECONDS * SLACK
    assert not any(map(is_running, workers))


@pytest.mark.lab
def test_with_no_arguments_it_monitors_this_machine(tmp_path):
    require_programs("unshare", "mount")
    private_var_lib = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /var/lib && exec "$@"', "-"]
    agent = Agent(tmp_path, port=19476, wrapper=private_var_lib)
    agent.settings = {}
    with own_namespace() as ip:
        ip("link set lo up")
        with agent:
            assert agent.status()["node"] == socket.gethostname()
            collectors = {each["name"] for each in agent.status()["collectors"]}
            assert collectors >= {"gpu", "rdma", "netdev", "kmsg"}
            agent.wait_for(lambda metrics: metrics.value("collector_success", collector="netdev"), "links")
            state_file = Path(f"/proc/{agent.process.pid}/root/var/lib/ringwatch/state.json")
            wait_for(state_file.exists, "the state file")


@pytest.fixture
def agent_with_hung_nvml(tmp_path):
    """Its long interval gives the worker a deadline that no test reaches."""
    nvml = NvmlLab(tmp_path / "nvml")
    nvml.set_gpus([h100(0)])
    nvml.hang("nvmlInit")
    variables = {"LD_LIBRARY_PATH": nvml.library_dir, "RINGWATCH_TOKEN": TOKEN, "RINGWATCH_LOG_LEVEL": "info"}
    with Agent(tmp_path, environment=nvml.environment | variables, collect_interval="1m") as agent:
        wait_for(lambda: nvml.count("hang"), "NVML to hang")
        yield agent


@pytest.mark.lab
def test_sigterm_ends_an_agent_whose_nvml_hangs(agent_with_hung_nvml):
    (worker,) = agent_with_hung_nvml.workers("nvml")
    assert_clean_exit(agent_with_hung_nvml, [worker])


@pytest.mark.lab
def test_no_worker_outlives_a_killed_agent(agent_with_hung_nvml):
    (worker,) = agent_with_hung_nvml.workers("nvml")
    assert agent_with_hung_nvml.stop(signal.SIGKILL) == -signal.SIGKILL
    wait_for(lambda: not is_running(worker), "the worker to die", timeout=EXIT_SECONDS * SLACK)


@pytest.mark.lab
def test_no_setting_or_token_reaches_a_worker(agent_with_hung_nvml):
    (worker,) = agent_with_hung_nvml.workers("nvml")
    environment = Path(f"/proc/{worker}/environ").read_bytes()
    assert b"LD_LIBRARY_PATH=" in environment
    assert b"RINGWATCH_" not in environment
    assert TOKEN.encode() not in environment


@pytest.mark.lab
def test_a_state_file_that_never_answers_stops_neither_the_start_nor_the_exit(tmp_path):
    (tmp_path / "state").mkdir()
    os.mkfifo(tmp_path / "state/state.json")
    with Agent(tmp_path) as agent:
        assert "starting without the state file" in agent.log
        assert agent.stop() == 0
    assert (tmp_path / "state/state.json").is_fifo()  # what was not read is not overwritten
