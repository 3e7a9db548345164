"""Workers that misbehave in every way, each of which must end as one clear error and no process."""

import asyncio
import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from ringwatch import isolation
from ringwatch.isolation import KILL_GRACE, NICENESS, STOP_GRACE, Worker, WorkerError, WorkerTimeoutError
from tests.labs.agent import is_running
from tests.labs.hostile import opening_hangs
from tests.labs.support import until

PATIENT = 30
SLACK = 3
IGNORES_SIGTERM = "trap '' TERM; echo $$; exec sleep 600"


@pytest.fixture
async def start():
    """Starts a shell script as a worker."""
    workers = []

    async def start(script, pinned=None):
        workers.append(await Worker.start(["sh", "-c", script], pinned))
        return workers[-1]

    yield start
    assert all([await worker.stop() for worker in workers])


async def test_messages_go_both_ways_in_order(start):
    worker = await start("exec cat")
    messages = [{"text": "line\nbreak"}, {"text": "x" * 300_000}, {}]
    for message in messages:
        worker.send(message)
    assert [await worker.receive(dict, PATIENT) for _ in messages] == messages


async def test_what_a_worker_said_before_it_exited_is_delivered(start):
    worker = await start("echo 1; echo first >&2; echo last words >&2; exit 127")
    assert await worker.receive(int, PATIENT) == 1
    with pytest.raises(WorkerError, match=r"exited 127: last words$"):
        await worker.receive(int, PATIENT)


async def test_a_segfault(start):
    worker = await start("ulimit -c 0; kill -SEGV $$")
    for _ in range(2):
        worker.send("anybody there?")
        with pytest.raises(WorkerError, match=r"died of signal 11 \(Segmentation fault\)"):
            await worker.receive(int, PATIENT)


async def test_a_crash_is_not_called_a_hang_when_a_child_keeps_the_pipes_open(start):
    worker = await start("sleep 600 & exit 7")
    await until(lambda: not Path(f"/proc/{worker.pid}").exists(), "the script to exit")
    assert worker.alive  # its child may hold a device
    with pytest.raises(WorkerError, match="exited 7"):
        await worker.receive(int, 0.05)


@pytest.mark.parametrize("script", ["exec sleep 600", "printf '{'; exec sleep 600", "exec yes >&2"])
async def test_a_hang(start, script):
    worker = await start(script)
    with pytest.raises(WorkerTimeoutError, match=r"did not answer within 0\.05 s"):
        await worker.receive(int, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["read line; echo 1", "read line; sleep 2.2; echo 1"])
@pytest.mark.parametrize("receive", [Worker.receive, partial(isolation.receive, starved_share=1)])
async def test_a_pause_of_the_whole_agent_is_no_hang_and_no_crash(start, script, receive):
    worker = await start(script)
    reply = asyncio.create_task(receive(worker, int, 2))
    await asyncio.sleep(0)
    worker.send("go")
    time.sleep(2.1)  # noqa: ASYNC251 - the pause
    assert await reply == 1


@pytest.mark.parametrize("line", ["NCCL WARN", "", r"\377\376", r'["\377"]', "[1]"])
async def test_garbage(start, line):
    worker = await start(f"printf '{line}\\n'")
    with pytest.raises(WorkerError, match="not a message"):
        await worker.receive(list[str], PATIENT)


async def test_a_flood(start):
    worker = await start("exec cat /dev/zero")
    with pytest.raises(WorkerError, match="floods its output"):
        await worker.receive(int, PATIENT)


async def test_a_worker_is_asked_before_it_is_killed(start, tmp_path):
    worker = await start(f"trap ': > {tmp_path}/asked; exit' TERM; echo $$; read line")
    await worker.receive(int, PATIENT)
    assert await worker.stop()
    assert (tmp_path / "asked").exists()


@pytest.mark.lab
async def test_a_worker_that_ignores_sigterm_is_killed(start):
    worker = await start(IGNORES_SIGTERM)
    await worker.receive(int, PATIENT)
    began = time.monotonic()
    assert await worker.stop()
    assert time.monotonic() - began < SLACK * (STOP_GRACE + KILL_GRACE)
    assert not is_running(worker.pid)


@pytest.mark.lab
async def test_a_worker_is_killed_although_its_stopper_is_cancelled(start):
    worker = await start(IGNORES_SIGTERM)
    await worker.receive(int, PATIENT)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(worker.stop(), 0.01)
    with pytest.raises(WorkerError, match="died of signal 9"):
        await worker.receive(int, PATIENT)


@pytest.mark.lab
async def test_a_worker_behind_a_wrapper_script_is_killed_too(start):
    wrapper = await start('sh -c "$SCRIPT"; exit', {"SCRIPT": IGNORES_SIGTERM})
    pid = await wrapper.receive(int, PATIENT)
    assert await wrapper.stop()
    async with asyncio.timeout(SLACK * KILL_GRACE):
        while is_running(pid):  # noqa: ASYNC110 - it is not a child of this process
            await asyncio.sleep(0.01)


AGENT = """
import asyncio, sys
from ringwatch.isolation import Worker

async def main():
    worker = await Worker.start([sys.executable, "-Sc", sys.argv[1]])
    print(await worker.receive(int, 30), flush=True)
    await asyncio.sleep(600)

asyncio.run(main())
"""
# Without a lifeline, the kernel sends SIGHUP to a group that is orphaned while it is stopped.
DEAF = (
    "import ctypes, os, signal; signal.signal(signal.SIGHUP, signal.SIG_IGN); print(os.getpid(), flush=True)"
)
HOLDS_THE_GIL = f"{DEAF}; ctypes.PyDLL(None).sleep(60)"


@pytest.mark.parametrize("is_stopped", [False, True], ids=["in a C call", "stopped"])
async def test_a_worker_that_cannot_act_dies_with_a_killed_agent(is_stopped):
    agent = await asyncio.create_subprocess_exec(
        sys.executable, "-c", AGENT, HOLDS_THE_GIL, stdout=asyncio.subprocess.PIPE
    )
    try:
        pid = int(await agent.stdout.readline())
        if is_stopped:
            os.kill(pid, signal.SIGSTOP)
    finally:
        agent.kill()
        await agent.wait()
    await until(lambda: not is_running(pid), "the worker to die")


async def test_a_missing_interpreter():
    worker = await Worker.start(isolation.command("tcp", python="/no/such/python"))
    with pytest.raises(WorkerError, match=r"^cannot start the worker: ./no/such/python.: No such file"):
        await worker.receive(dict, PATIENT)
    assert await worker.stop()


async def test_an_interpreter_on_a_hung_file_system_stops_only_its_worker(tmp_path):
    interpreter = shutil.copy("/bin/cat", tmp_path)
    with opening_hangs(interpreter) as is_awaited:
        worker = await Worker.start([interpreter])
        await until(is_awaited, "the worker to wait for its interpreter")
        worker.send("an echo, if it ran")
        with pytest.raises(WorkerTimeoutError):
            await worker.receive(str, 0.05)
        assert await worker.stop()


@pytest.mark.parametrize("turns", range(1, 7))
async def test_a_start_that_is_cancelled_leaves_no_process(turns):
    before = children()
    starting = asyncio.create_task(Worker.start(["sleep", "600"]))
    for _ in range(turns):
        await asyncio.sleep(0)
    starting.cancel()
    await asyncio.wait([starting], timeout=PATIENT)
    if not starting.cancelled():
        await starting.result().stop()
    assert children() <= before


async def test_a_worker_yields_to_jobs(start):
    worker = await start("nice; exec cat")
    assert await worker.receive(int, PATIENT) == max(NICENESS, os.nice(0))
    assert oom_score_adjustment(worker.pid) == 1000


async def test_a_worker_inherits_the_environment_but_for_settings_and_what_is_pinned(start, monkeypatch):
    for name in ("RINGWATCH_TOKEN", "KEPT", "PINNED", "REMOVED"):
        monkeypatch.setenv(name, "inherited")
    worker = await start(
        f"exec {sys.executable} -Sc 'import json, os; print(json.dumps(dict(os.environ)))'",
        {"PINNED": "pinned", "REMOVED": None},
    )
    seen = await worker.receive(dict, PATIENT)
    assert (seen["KEPT"], seen["PINNED"]) == ("inherited", "pinned")
    assert not seen.keys() & {"RINGWATCH_TOKEN", "REMOVED"}


def children():
    mine = set()
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            if f"\nPPid:\t{os.getpid()}\n" in status.read_text():
                mine.add(status.parent.name)
        except OSError:
            continue
    return mine


def oom_score_adjustment(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())
