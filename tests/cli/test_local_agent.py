"""Commands find this node's agent, its TLS settings and its tokens, with no flags."""

import re
import shlex
import sys

import pytest

from ringwatch import cli
from ringwatch.cli import connection
from ringwatch.cli.agent import status_tokens
from ringwatch.config import local_agent
from ringwatch.config.local_agent import LocalAgent
from ringwatch.config.settings import SettingsError
from ringwatch.config.values import address
from tests.labs.agent import RINGWATCH, ringwatch
from tests.labs.certificates import Authority
from tests.labs.machine import machine
from tests.labs.support import REPOSITORY, wait_for

UNIT = REPOSITORY / "deploy" / "systemd"
# The interpreter may lie where only root can read, so everything is imported first.
AS_NOBODY = "import os, encodings.idna, ringwatch.cli.jobs, ringwatch.cli as c; os.setuid(65534); c.main()"


def no_hardware(folder):
    (folder / "sys").mkdir()
    return {"RINGWATCH_SYSFS": folder / "sys", "RINGWATCH_DISABLE_COLLECTORS": "gpu,kmsg,pci"}


@pytest.mark.lab
def test_the_runbooks_commands_work_under_the_unit_with_credentials(tmp_path):
    start = re.search(r"ExecStart=\S+ (.*)", (UNIT / "ringwatch.service").read_text())[1].split()
    runbook = (REPOSITORY / "docs" / "alerts.md").read_text()
    commands = {"status", "jobs", "fabric", "clear uplink_fault"}
    assert all(f"ringwatch {each}" in runbook for each in commands)
    commands |= {"history", "silence --for 1h --reason repair", f"bundle -o {tmp_path}", "status --cluster"}
    credentials = "/run/credentials/ringwatch.service"
    variables = no_hardware(tmp_path) | {
        "RINGWATCH_LISTEN": "127.0.0.7:1234",
        "RINGWATCH_TOKEN_FILE": f"{credentials}/token",
        "RINGWATCH_STATUS_TOKEN": "only-for-reading",
    }
    with machine(tmp_path / "machine") as node:
        node.shell(f"""
            mkdir -p /etc/ringwatch {credentials}; chmod 700 {credentials}
            echo for-the-peers > {credentials}/token
            echo RINGWATCH_LISTEN=\\"127.0.0.7:1234\\" > /etc/default/ringwatch
            printf 'status_access: token\nprobe_token_file: /etc/ringwatch/probe-token' > {start[-1]}
            umask 077; echo for-prologs > /etc/ringwatch/probe-token
        """)
        with node.agent(tmp_path / "log", RINGWATCH, *start, **variables):
            wait_for(lambda: node.run(RINGWATCH, "status").stdout, "the first snapshot", 120)
            for command in sorted(commands):
                result = node.run(RINGWATCH, *shlex.split(command))
                assert not re.search("token|cannot reach|Traceback", result.stderr), command
                assert result.stdout or "uplink_fault" in result.stderr, (command, result.stderr)

            refused = node.run(sys.executable, "-c", AS_NOBODY, "jobs")
    assert refused.returncode == 2
    assert "run this as root" in refused.stderr
    assert "/etc/ringwatch/probe-token: Permission denied" in refused.stderr


@pytest.mark.lab
def test_an_agent_that_was_started_by_hand_is_found_with_its_tls_and_relative_paths(tmp_path):
    tls = Authority(tmp_path / "ca").issue(tmp_path / "tls", "DNS:localhost")
    (tmp_path / "token").write_text("a token")
    settings = tls | {"listen": "0.0.0.0:1234", "token_file": "token", "node_name": "localhost"}
    settings |= {"peers": "localhost", "backend": "none"}
    (tmp_path / "mine.yaml").write_text("".join(f"{key}: {value}\n" for key, value in settings.items()))
    start = ("env", "-C", tmp_path, sys.executable, "-m", "ringwatch", "run", "--config=mine.yaml")
    with machine(tmp_path / "machine") as node, node.agent(tmp_path / "log", *start, **no_hardware(tmp_path)):
        for flags in ((), ("--config", tmp_path / "mine.yaml"), ("--agent=127.0.0.1:1234",)):
            result = node.run(RINGWATCH, "release", *flags)
            assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.lab
@pytest.mark.parametrize(("listen", "status"), [("0.0.0.0", 0), ("127.0.0.7", 0), ("127.0.0.7:1234", 3)])
def test_an_agent_with_only_flags_is_the_nodes_if_it_has_the_default_port(tmp_path, listen, status):
    start = (RINGWATCH, "run", "--listen", listen, "--backend=none")
    variables = no_hardware(tmp_path) | {"RINGWATCH_TOKEN": "from another shell"}
    with machine(tmp_path / "machine") as node, node.agent(tmp_path / "log", *start, **variables):
        assert node.run(RINGWATCH, "release").returncode == status


@pytest.mark.parametrize(
    ("differences", "is_found"),
    [
        ({}, True),
        ({"user": 4711}, False),
        ({"user": 4711, "cgroup": "/system.slice/ringwatch.service"}, True),
        ({"user": 4711, "cgroup": "/user.slice/mine:/system.slice/ringwatch.service"}, False),
        ({"exe": "/usr/bin/sudo"}, False),
        ({"root": "container"}, False),
    ],
    ids=["root's", "a user's", "the unit's", "a cgroup of a like name", "setuid", "in a container"],
)
def test_only_a_process_that_root_or_this_user_has_started_counts(
    tmp_path, monkeypatch, differences, is_found
):
    facts = {"user": 0, "cgroup": "/", "exe": "/usr/bin/python3.11", "root": "/"} | differences
    (config := tmp_path / "mine.yaml").touch()
    (process := tmp_path / "proc" / "70").mkdir(parents=True)
    (shared := process / "container" / config.relative_to("/")).parent.mkdir(parents=True)
    shared.hardlink_to(config)
    for name, text in {
        "comm": "ringwatch\n",
        "cmdline": f"ringwatch\0run\0--config={config}\0",
        "environ": "",
        "status": f"Uid:\t{facts['user']}\n",
        "cgroup": f"0::{facts['cgroup']}\n",
    }.items():
        (process / name).write_text(text)
    for name, target in {"cwd": "/", "exe": facts["exe"], "root": facts["root"], "net": "/proc/net"}.items():
        (process / name).symlink_to(target)
    (process.parent / "self").symlink_to("/proc/self")
    monkeypatch.setattr(local_agent, "PROC", process.parent)
    monkeypatch.setattr(local_agent, "UNIT_CONFIG", tmp_path / "none")
    assert [each.config for each in local_agent.find(None)] == [config] * is_found


@pytest.fixture
def running(tmp_path, monkeypatch):
    """Makes up running agents, each from the text of its settings file."""

    def set_up(*texts):
        agents = []
        for number, text in enumerate(texts):
            (file := tmp_path / f"{number}.yaml").write_text(text)
            agents.append(LocalAgent(file, {"RINGWATCH_STATUS_TOKEN": "secret"}, is_running=True))
        monkeypatch.setattr(local_agent, "_running", lambda: agents)
        return agents

    monkeypatch.setattr(local_agent, "UNIT_CONFIG", tmp_path / "none")
    monkeypatch.delenv("RINGWATCH_STATUS_TOKEN", raising=False)
    return set_up


@pytest.mark.parametrize(
    ("named", "with_config", "is_sent"),
    [
        (None, False, True),
        ("localhost:7", False, True),
        ("127.0.0.1:8", False, False),
        ("gpu02:7", False, False),
        ("gpu02:7", True, True),
    ],
)
def test_a_status_token_that_was_found_goes_in_the_clear_only_to_its_own_agent(
    running, named, with_config, is_sent
):
    (agent,) = running("listen: 0.0.0.0:7")
    found = connection.connect(named and address(named), agent.config if with_config else None)
    assert status_tokens(found) == ((b"secret",) if is_sent else ())
    assert str(found.address) == (named or "127.0.0.1:7")


@pytest.mark.parametrize(("user", "sent"), [(0, (b"secret",)), (4711, ())])
def test_a_user_who_has_taken_a_stopped_agents_port_gets_no_token(tmp_path, monkeypatch, running, user, sent):
    (tmp_path / "token").write_text("secret")
    (tmp_path / "mine.yaml").write_text(f"listen: 127.0.0.1:19476\nstatus_token_file: {tmp_path}/token")
    (tmp_path / "net").mkdir()
    (tmp_path / "net/tcp").write_text(f"sl\n0: 0100007F:4C14 00000000:0000 0A 0:0 00:0 0 {user} 0 1234\n")
    running()
    monkeypatch.setattr(local_agent, "PROC", tmp_path)
    assert status_tokens(connection.connect(None, tmp_path / "mine.yaml")) == sent


def test_among_several_agents_the_user_chooses(running):
    agents = running("listen: 127.0.0.1:7", "listen: 127.0.0.1:8")
    with pytest.raises(SettingsError, match=r"127\.0\.0\.1:7, 127\.0\.0\.1:8: choose one"):
        connection.connect(None, None)
    assert connection.connect(None, agents[1].config).address.port == 8


def test_a_mistake_in_the_file_stops_a_command_only_if_the_user_named_the_file(running):
    (agent,) = running("listen: [")
    assert "not valid YAML" in connection.connect(None, None).problems[0]
    with pytest.raises(SettingsError, match="not valid YAML"):
        connection.connect(None, agent.config)
    running("listen: 127.0.0.1:7\npython: /no/such\nnew_setting: 1")
    assert connection.connect(None, None).address.port == 7


def test_doctor_takes_what_describes_the_node_and_not_the_probes_interpreter(running):
    running("expect: {gpus: 8}\npython: sh")
    assert list(connection.node_settings()) == ["expect"]


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_takes_the_settings_file(name):
    assert any("--config" in each.opts for each in cli.ringwatch.get_command(None, name).params)


def test_diagnose_alone_reads_no_settings_and_loads_no_http_client(tmp_path):
    (tmp_path / "bad.yaml").write_text("listen: [")
    (tmp_path / "log").write_text("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    result = ringwatch(
        "diagnose", tmp_path / "log", "--config", tmp_path / "bad.yaml", PYTHONPROFILEIMPORTTIME=1
    )
    assert (result.returncode, result.stdout[:6]) == (1, "Cause:")
    assert "ringwatch.cli.options" in result.stderr
    assert "aiohttp" not in result.stderr
