"""The installed `ringwatch demo`, seen from outside."""

import contextlib
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
from pathlib import Path

import pytest
from click.testing import CliRunner

from ringwatch.cli.demo import demo as demo_command
from tests.labs.agent import DIRECT, RINGWATCH, clean_environment, is_running
from tests.labs.support import REPOSITORY, require, require_programs, require_root, soak, wait_for

ALL_PASS = "All four nodes pass their rings"
USER_NAMESPACE = ["unshare", "--user", "--map-root-user"]
# The limit belongs to the new user namespace, and ends with it.
NO_NAMESPACES = [*USER_NAMESPACE, "sh", "-ec", 'echo 0 >/proc/sys/user/max_net_namespaces; exec "$@"', "sh"]
# As under Ubuntu's AppArmor, the namespace is granted, and no interface can be made in it.
NO_INTERFACES = [*USER_NAMESPACE, "setpriv", "--bounding-set=-net_admin"]
AS_NOBODY = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
SYSTEM_PYTHON = "/usr/bin/python3"


class Demo:
    def __init__(self, folder, command, variables):
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self.scratch.chmod(0o777)
        self._output = folder / "output"
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=clean_environment(TMPDIR=self.scratch, PYTHONWARNINGS="error", **variables),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._output.read_text()

    @property
    def words(self):
        """The output, wherever its lines were wrapped."""
        return " ".join(self.output.split())

    def wait_to_say(self, text):
        wait_for(lambda: text in self.words, lambda: f"{text!r} in:\n{self.output}", timeout=120)

    def processes(self, part_of_command=""):
        """The demo, its agents and their workers, which all inherit its TMPDIR."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                is_ours = f"TMPDIR={self.scratch}".encode() in (process / "environ").read_bytes()
                if is_ours and part_of_command in (process / "cmdline").read_text():
                    found.append(int(process.name))
        return list(filter(is_running, found))

    def assert_ends_cleanly(self, status=0):
        assert self.process.wait(timeout=240) == status, self.output
        assert "Traceback" not in self.output
        assert "Warning" not in self.output
        assert list(self.scratch.iterdir()) == []
        wait_for(lambda: not self.processes(), "the agents and their workers to end")


@pytest.fixture
def folder():
    """Unlike `tmp_path`, open to every user."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def start(folder):
    with contextlib.ExitStack() as stack:

        def start_demo(*arguments, wrapper=(), program=RINGWATCH, **variables):
            demo = Demo(folder, [*wrapper, program, "demo", *arguments], variables)
            stack.enter_context(demo.process)
            stack.callback(demo.process.kill)
            return demo

        yield start_demo


def succeeds(*command):
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def require_user_namespaces(wrapper=()):
    require_programs("unshare", "setpriv", "ip")
    allowed = succeeds(*wrapper, *USER_NAMESPACE, "--net", "ip", "link", "set", "lo", "up")
    require(allowed, "the right to use user namespaces")


def page_at(address):
    assert address.startswith("http://127.0.0.1:")
    try:
        response = DIRECT.open(address, timeout=20)
    except urllib.error.HTTPError as error:
        error.close()
        raise
    with response:
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        return response.read().decode()


def assert_serves_pages(demo):
    """To this test, which is outside the demo's namespaces, as a browser is."""
    demo.wait_to_say("in your browser")
    address = re.search(r"Watch the cluster in your browser: (\S+)", demo.output)[1]
    nodes = {f"node{number}" for number in range(1, 5)}

    def nodes_with_pages():
        with contextlib.suppress(OSError):
            links = set(re.findall(r'href="(node\?name=\w+)"', page_at(address)))
            return {re.search("<h1>(.*)</h1>", page_at(address + link))[1] for link in links}

    wait_for(lambda: nodes_with_pages() == nodes, lambda: f"each node's page:\n{demo.output}", 120, pause=0.3)


def assert_tells_the_story(demo):
    assert_serves_pages(demo)
    demo.assert_ends_cleanly()
    story = re.search(
        rf"backend tcp.*{ALL_PASS}.*drops all traffic of (?P<cut>node\d)'s rail0"
        r".*(?P=cut) faulty .* node/down .*(?P=cut) reports link_down \(critical\) evidence: \S.* fix: \S"
        r".*named (?P=cut) [\d.]+ s after the cut.*Repair"
        r".*(?P=cut) no longer reports link_down.*All four nodes pass again",
        demo.words,
    )
    assert story, demo.output
    assert set(re.findall(r"(node\d) (?:faulty|reports)", demo.words)) == {story["cut"]}
    assert max(map(len, demo.output.splitlines())) <= 80
    assert "\x1b" not in demo.output


@pytest.mark.lab
def test_root_sees_the_cut_node_named_and_cleared_and_keeps_its_interfaces(start):
    require_root()
    interfaces = socket.if_nameindex()
    demo = start(RINGWATCH_BACKEND="none")  # a setting that is meant for this machine's real agent
    demo.wait_to_say(ALL_PASS)
    assert socket.if_nameindex() == interfaces
    pids = [os.getpid(), demo.process.pid, *demo.processes("--node-name")]
    assert len({Path(f"/proc/{pid}/ns/net").readlink() for pid in pids}) == 6
    assert_tells_the_story(demo)


@pytest.mark.lab
@pytest.mark.soak
def test_an_unprivileged_user_sees_the_same_story(start, folder):
    wrapper, program = (), RINGWATCH
    if os.geteuid() == 0:
        require_programs("setpriv")
        wrapper, program = AS_NOBODY, install_for_everyone(folder / "venv")
    require_user_namespaces(wrapper)
    assert_tells_the_story(start(wrapper=wrapper, program=program))


def install_for_everyone(venv):
    """Root's own interpreter and checkout are often under /root, which no other user may enter."""
    is_recent = Path(SYSTEM_PYTHON).exists() and succeeds(SYSTEM_PYTHON, "-c", "import tomllib")
    require(is_recent, f"Python 3.11 or newer as {SYSTEM_PYTHON}")
    subprocess.run([SYSTEM_PYTHON, "-m", "venv", "--without-pip", venv], check=True, umask=0o022)
    pip = [sys.executable, "-m", "pip", "--python", venv]
    install = [*pip, "install", "--constraint", REPOSITORY / "constraints.txt", REPOSITORY]
    subprocess.run(install, check=True, umask=0o022)
    return venv / "bin/ringwatch"


@pytest.mark.lab
@pytest.mark.parametrize(
    "wrapper",
    [NO_NAMESPACES, pytest.param(NO_INTERFACES, marks=pytest.mark.soak)],
    ids=["refused", "granted but useless"],
)
def test_without_namespaces_it_says_so_and_runs_on_loopback(start, wrapper):
    require_user_namespaces()
    demo = start(wrapper=wrapper)
    assert_serves_pages(demo)
    demo.assert_ends_cleanly()
    assert "not allowed here" in demo.words
    assert "on loopback" in demo.words
    assert ALL_PASS in demo.words
    assert "Cut:" not in demo.words


@pytest.mark.lab
@pytest.mark.soak
def test_a_duration_outlasts_the_story(start):
    require_user_namespaces()
    began = time.monotonic()
    start("--duration", "20s", wrapper=NO_NAMESPACES).assert_ends_cleanly()
    assert time.monotonic() - began >= 20


@pytest.mark.lab
@pytest.mark.soak  # test_readme.py runs a short demo too
def test_a_short_duration_ends_with_the_first_rings(start):
    demo = start("--duration", "100ms")
    demo.assert_ends_cleanly()
    assert ALL_PASS in demo.words
    assert "Cut:" not in demo.words


@pytest.mark.lab
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, soak(signal.SIGTERM)], ids=lambda each: each.name)
def test_a_stop_signal_is_a_clean_end(start, stop_signal):
    demo = start("--duration", "1h")
    demo.wait_to_say(ALL_PASS)
    os.killpg(demo.process.pid, stop_signal)  # to the group, as a terminal sends it
    demo.assert_ends_cleanly()


@pytest.mark.lab
def test_no_process_outlives_a_killed_demo(start):
    demo = start("--duration", "1h")
    demo.wait_to_say(ALL_PASS)
    assert len(demo.processes()) >= 5
    demo.process.kill()
    wait_for(lambda: not demo.processes(), "the agents and their workers to end")


@pytest.mark.lab
def test_an_agent_that_dies_has_its_log_shown(start):
    demo = start("--duration", "1h")
    demo.wait_to_say(ALL_PASS)
    os.kill(min(demo.processes("--node-name=node2")), signal.SIGKILL)
    demo.assert_ends_cleanly(status=3)
    assert "the agent on node2 was killed by signal 9" in demo.words
    assert "on node2 listens at" in demo.words


@pytest.mark.lab
@pytest.mark.soak
def test_an_agent_that_never_passes_a_ring_is_named(start):
    demo = start()
    starting = wait_for(lambda: demo.processes("--node-name=node2"), "the agent's process")
    os.kill(min(starting), signal.SIGSTOP)
    demo.assert_ends_cleanly(status=3)
    assert "the agent on node2 is not passing rings" in demo.words


@pytest.mark.lab
def test_a_terminal_gets_a_table_that_is_redrawn_in_place():
    reader, writer = pty.openpty()
    environment = clean_environment(TERM="xterm", COLUMNS=80)
    shown = b""
    with subprocess.Popen([RINGWATCH, "demo", "--duration=1s"], stdout=writer, env=environment) as demo:
        os.close(writer)
        with contextlib.suppress(OSError):  # how a terminal says that the other side has closed
            while chunk := os.read(reader, 65536):
                shown += chunk
    os.close(reader)
    cursor_up, show_cursor = b"\x1b[1A", b"\x1b[?25h"
    assert demo.returncode == 0
    assert re.search(rb"\d Gb/s", shown)
    assert cursor_up in shown
    assert show_cursor in shown


@pytest.mark.parametrize("duration", ["soon", "-5s", "0", ""])
def test_a_bad_duration_is_refused(duration):
    result = CliRunner().invoke(demo_command, [f"--duration={duration}"])
    assert result.exit_code == 2
    assert "--duration" in result.stderr


def test_the_demos_libraries_are_loaded_for_no_other_command():
    script = "import sys, ringwatch.cli.run; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"rich", "aiohttp", "pyroute2"}.isdisjoint(loaded)
