"""The machine turns against the agent, which goes on answering, blames nobody, and recovers by itself."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from ringwatch.model.state import FORMAT
from tests.labs.agent import TOKEN, Agent, is_running, ringwatch
from tests.labs.cluster import nccl_cluster
from tests.labs.hostile import (
    WallClock,
    after_shell,
    as_seen_by,
    full_pipe,
    no_descriptors,
    ringing_pair,
    run_among_mounts_of,
    with_own_mounts,
)
from tests.labs.own_namespace import own_namespace
from tests.labs.support import shell_script, wait_for

pytestmark = pytest.mark.lab

HOST = "192.0.2.1"
DAY = 24 * 3600
RELEASE_SECONDS, EXIT_SECONDS, SLACK = 1, 2, 3


@pytest.fixture
def pair(tmp_path):
    return ringing_pair(tmp_path)


def assert_rings_go_on(pair):
    for agent, passes in [(agent, agent.probes("ok")) for agent in pair]:
        wait_for(lambda agent=agent, passes=passes: agent.probes("ok") > passes, pair.logs, timeout=60)
        assert agent.get("/healthz") == "ok\n"
    assert pair.faults() == set()


def wait_for_line(agent, words):
    wait_for(lambda: words in agent.log, lambda: f"{words!r} in:\n{agent.log}")


def oom_score(pid):
    return int(Path(f"/proc/{pid}/oom_score").read_text())


@pytest.mark.parametrize("behind_a_script", [False, True])
def test_workers_go_first_for_want_of_memory_and_none_keeps_a_gpu_after_kill_9(tmp_path, behind_a_script):
    script = shell_script(tmp_path / "python", f'{sys.executable} "$@"; exit')
    with nccl_cluster(tmp_path, 2, interval="1s", probe_timeout="60s") as cluster:
        agent, hardware = cluster[1], cluster[1].hardware
        agent.settings["python"] = script if behind_a_script else None
        hardware.nccl.fail_cuda("hang")
        with cluster:
            ((_, on_gpu), *_) = wait_for(hardware.nccl.cuda_inits, "a worker on the GPU")
            (reader,) = agent.workers("nvml")
            assert min(oom_score(on_gpu), oom_score(reader)) > oom_score(agent.process.pid)

            for worker in (on_gpu, reader):
                os.kill(worker, signal.SIGKILL)  # as the OOM killer does
            (_, (_, on_gpu), *_) = wait_for(lambda: inits(hardware, 2), "the next worker on the GPU")
            assert agent.get("/healthz") == "ok\n"
            assert hardware.nvml.initialised
            assert cluster.faults() == set()

            agent.stop(signal.SIGKILL)
            wait_for(
                lambda: not is_running(on_gpu) and not hardware.nvml.initialised,
                "the GPU to be free",
                timeout=RELEASE_SECONDS * SLACK,
            )


def test_a_coordinator_that_is_stopped_in_mid_ring_frees_its_partners_gpu(tmp_path):
    with nccl_cluster(tmp_path, 2, interval="1000h", probe_timeout="60s") as cluster:
        coordinator, partner = cluster
        for agent in cluster:
            agent.hardware.nccl.fail_cuda("hang")
        with partner:
            partner.wait_for(lambda m: m.value("ring_skips_total"), "its own first ring to be skipped")
            with coordinator:
                ((_, on_gpu),) = wait_for(partner.hardware.nccl.cuda_inits, cluster.logs)
            wait_for(lambda: not is_running(on_gpu), "the GPU to be free", timeout=RELEASE_SECONDS * SLACK)


def inits(hardware, least):
    return len(found := hardware.nccl.cuda_inits()) >= least and found


def test_a_full_disk_under_the_state_and_the_log_and_a_read_only_root(pair, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    pair[1].settings["state_dir"] = disk
    pair[1].wrapper = with_own_mounts(
        f"mount -t tmpfs -o size=64k none {disk}; head -c 64k /dev/zero >{disk}/filler; exec 2>{disk}/log"
    )
    mounts = {"/", next(str(each) for each in (tmp_path, *tmp_path.parents) if each.is_mount())}
    pair[2].wrapper = with_own_mounts("\n".join(f"mount -o remount,bind,ro {each}" for each in mounts))
    with pair:
        assert_rings_go_on(pair)
        disk = as_seen_by(pair[1], disk)
        assert {file.name: file.stat().st_size for file in disk.glob("[ls]*[gn]")} == {"log": 0}
        for agent, why in zip(pair, ["No space left on device", "Read-only file system"], strict=True):
            (finding,) = wait_for(lambda agent=agent: agent.findings("state_not_saved"), pair.logs)
            held = ringwatch("hold", "--agent", agent.address, RINGWATCH_TOKEN=TOKEN)
            assert (held.returncode, why in held.stderr, why in finding["evidence"]) == (1, True, True)
            ringwatch("release", "--agent", agent.address, RINGWATCH_TOKEN=TOKEN)

        (disk / "filler").unlink()
        for each in mounts:
            run_among_mounts_of(pair[2], "mount", "-o", "remount,bind,rw", each)
        for file in (disk / "state.json", pair[2].folder / "state/state.json"):
            wait_for(file.exists, "the state file")
            assert json.loads(file.read_text())["lanes"][0]["has_passed"]
        wait_for(lambda: not any(agent.findings() for agent in pair), pair.logs)
        wait_for(lambda: "log lines were lost" in (disk / "log").read_text(), "word of the lost lines")


def test_a_torn_state_file_and_a_newer_one(pair):
    contents = {pair[1]: '{"format": 1, "lanes": [{"la', pair[2]: json.dumps({"format": FORMAT + 1})}
    for agent, content in contents.items():
        (agent.folder / "state").mkdir()
        (agent.folder / "state/state.json").write_text(content)
    with pair:
        assert_rings_go_on(pair)
    for agent, content in contents.items():
        assert (agent.folder / "state/state.unreadable").read_text() == content
        assert json.loads((agent.folder / "state/state.json").read_text())["format"] == FORMAT


def test_closed_standard_streams_and_a_log_pipe_that_nobody_reads(pair, tmp_path):
    pair[1].wrapper = after_shell("exec <&- >&- 2>&-")
    pair[2].wrapper = after_shell(f"exec >{tmp_path}/pipe 2>&1")
    with full_pipe(tmp_path / "pipe"), pair:
        assert_rings_go_on(pair)
        streams = {Path(f"/proc/{pair[1].process.pid}/fd/{number}").readlink() for number in range(3)}
        assert streams == {Path(os.devnull)}
        for agent in pair:
            began = time.monotonic()
            assert agent.stop() == 0
            assert time.monotonic() - began < EXIT_SECONDS * SLACK


def test_no_descriptor_left(pair):
    with pair:
        assert_rings_go_on(pair)
        with no_descriptors(pair[1].process.pid):
            wait_for_line(pair[1], "collector failed")
            pair.wait_for_rounds(2, 2)
        assert_rings_go_on(pair)
        pair[1].wait_for(
            lambda metrics: {each.value for each in metrics.series("collector_success")} == {1}, "readings"
        )
        wait_for(lambda: not pair[1].findings(), pair.logs)
        assert pair[2].findings() == []


def test_a_clock_that_is_stepped_both_ways_on_one_node_and_on_both(pair, tmp_path):
    clocks = [WallClock(tmp_path / f"{agent.name}-clock") for agent in pair]
    for agent, clock in zip(pair, clocks, strict=True):
        agent.environment |= clock.environment
    with pair:
        for offset in (DAY, -DAY):
            clocks[0].set_offset(offset)
            wait_for(
                lambda offset=offset: abs(pair[1].status()["time"] - time.time() - offset) < 60, "a step"
            )
            pair.wait_for_rounds(2)
            assert pair[1].get("/healthz") == "ok\n"
            clocks[1].set_offset(offset)
            assert_rings_go_on(pair)
        assert "from this agent's clock" in pair[1].log
        assert {cause for _, cause in pair.findings_ever()} <= {"clock_skew"}  # true while they differed


def test_a_step_of_the_clock_neither_ends_a_hold_nor_lengthens_it(tmp_path):
    clock = WallClock(tmp_path / "clock")
    with Agent(tmp_path, environment=clock.environment | {"RINGWATCH_TOKEN": TOKEN}) as agent:
        assert (
            ringwatch("hold", "--agent", agent.address, "--for", "1h", RINGWATCH_TOKEN=TOKEN).returncode == 0
        )
        for offset in (DAY, -DAY):
            clock.set_offset(offset)
            wait_for(lambda offset=offset: abs(agent.status()["time"] - time.time() - offset) < 60, "a step")
            status = agent.status()
            assert [round((each["until"] - status["time"]) / 600) for each in status["holds"].values()] == [6]


@contextlib.contextmanager
def silent_name_server():
    with own_namespace() as ip, socket.socket(type=socket.SOCK_DGRAM) as server:
        ip("link set lo up", "link add eth0 up type veth peer name far", "link set far up")
        ip(f"address add {HOST}/24 dev eth0")
        server.bind(("127.0.0.1", 53))
        server.settimeout(30)
        yield server


def test_a_name_server_that_is_silent_at_the_start_and_again_later(tmp_path):
    pair = ringing_pair(tmp_path, HOST)
    files = {"hosts": "", "resolv.conf": "nameserver 127.0.0.1\noptions timeout:1 attempts:1\n"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    for agent in pair:
        agent.wrapper = with_own_mounts("\n".join(f"mount --bind {tmp_path}/{n} /etc/{n}" for n in files))
        agent.settings |= {"rails": "eth0", "peers": ",".join(f"dns:{n.name}.test:{n.port}" for n in pair)}
    with silent_name_server() as server, pair:
        server.recv(512)
        wait_for_line(pair[1], "cannot look up the peer node2.test")
        assert pair[1].get("/healthz") == "ok\n"

        (tmp_path / "hosts").write_text(f"{HOST} node1.test node2.test\n")
        assert_rings_go_on(pair)

        (tmp_path / "hosts").write_text("")
        wait_for(lambda: pair[1].log.count("cannot look up the peer node2.test") == 2, pair.logs)
        assert_rings_go_on(pair)
        assert pair.findings_ever() == set()
