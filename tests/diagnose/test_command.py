"""The installed command, on the four reports that the project began from, and on bad input."""

import bz2
import gzip
import json
import os
import subprocess
import tarfile

import pytest

from tests.diagnose import stories
from tests.diagnose.support import INFO, TRACEBACK, TRAINING, run
from tests.labs.agent import RINGWATCH, ringwatch

pytestmark = pytest.mark.slow

ENDPOINTS = "10.0.0.1:6070,10.0.0.1:6071,10.0.0.2:6070,10.0.0.2:6071"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "job.log"


def test_a_paddle_launch_that_dies_without_a_word(tmp_path):
    (tmp_path / "launch.log").write_text(
        f"| PADDLE_TRAINER_ENDPOINTS   {ENDPOINTS} |\n[INFO]: train job failed! train_ret: 1\n"
    )
    status, (finding,) = run(tmp_path)
    assert (status, finding["cause"]) == (1, "silent_exit")
    assert "workerlog.N" in finding["fix"]

    retry = (
        "connect addr=10.0.0.2:6071 failed {} times with reason: Connection refused retry after 3 seconds\n"
    )
    (tmp_path / "workerlog.0").write_text("".join(map(retry.format, range(1, 200))))
    (tmp_path / "workerlog.1").write_text("")
    status, (finding, _) = run(tmp_path)
    assert (status, finding["cause"]) == (1, "bootstrap_refused")
    assert f"on 10.0.0.2:6071. That is rank 3: read `{tmp_path}/workerlog.1` on 10.0.0.2." in finding["fix"]


def test_a_crash_with_three_gpus(log):
    log.write_text(
        "*** SIGSEGV (@0x8) received by PID 70 (TID 0x7f00) from PID 8; stack trace: ***\n"
        "    @     0x7f0000001000 (unknown)\n    @     0x7f0000002000 ncclCommInitAll\n"
    )
    status, (finding,) = run(log)
    assert (status, finding["cause"]) == (1, "init_crash")
    assert list(finding) == ["cause", "severity", "component", "device", "evidence", "fix", "ranks"]
    assert f"{log}:3: @ 0x7f0000002000 ncclCommInitAll" in finding["evidence"]


def test_a_container_without_the_unversioned_library(log, tmp_path):
    log.write_text(
        'File "/opt/venv/lib/python3.10/site-packages/paddle/distributed/parallel.py", line 9\n'
        "RuntimeError: (error code is libnccl.so: cannot open shared object file)\n"
    )
    status, (finding,) = run(log, LD_LIBRARY_PATH="")
    assert (status, finding["cause"]) == (1, "nccl_library_missing")
    assert "ln -s libnccl.so.2 /" in finding["fix"]

    (tmp_path / "libnccl.so.2").touch()
    _, (finding,) = run(log, LD_LIBRARY_PATH=str(tmp_path))
    assert f"`ln -s libnccl.so.2 {tmp_path}/libnccl.so`" in finding["fix"]


def test_sockets_on_a_roce_cluster(log):
    sockets = stories.SOCKETS.format("bond0") + stories.OVER_THE_NETWORK
    log.write_text(INFO + "NCCL_IB_HCA set to mlx5_9\n" + sockets + TRAINING)
    result = ringwatch("diagnose", log)
    assert result.returncode == 1
    assert result.stdout.startswith("Cause: socket_fallback.\n")
    assert "NCCL_IB_HCA set to mlx5_9" in result.stdout


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        (TRAINING, 0, "No failure found"),
        ("Loading the data set\n", 3, "Nothing recognised.*NCCL_DEBUG=INFO"),
        (TRACEBACK + "KeyError: 'label'\n", 3, "no known cause matches.*KeyError: 'label'"),
        (TRAINING + stories.STORE_LOST, 3, "No failure is certain. Possible: peer_died"),
    ],
    ids=["healthy", "nothing", "unknown failure", "only a hint"],
)
def test_not_knowing_differs_from_health(log, text, status, words):
    log.write_text(text)
    result = ringwatch("diagnose", log)
    assert result.returncode == status
    assert all(part in result.stdout for part in words.split(".*"))


@pytest.mark.parametrize("arguments", [["-"], []])
def test_standard_input_may_be_compressed(arguments):
    compressed = gzip.compress(stories.OUT_OF_MEMORY.encode())
    result = subprocess.run(
        [RINGWATCH, "diagnose", *arguments], input=compressed, capture_output=True, check=False
    )
    assert result.returncode == 1
    assert b"standard input:1: " in result.stdout


def test_each_bad_file_is_named_with_its_reason(tmp_path):
    files = {
        "empty": (b" \n", "is empty"),
        "core": (b"\x7fELF" + bytes(range(256)) * 9, "is binary, or text that must first be saved as UTF-8"),
        "logs.zip": (b"PK\x03\x04 and so on", "is a zip archive; unpack it first"),
        "logs.tgz": (gzip.compress(tarfile.TarInfo("a.log").tobuf()), "is a tar archive; unpack it first"),
        "stub.gz": (b"\x1f\x8b\x08", "is cut short or damaged"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "folder/pipe")
    result = ringwatch("diagnose", *(tmp_path / name for name in [*files, "folder"]))
    reasons = [f"{name} {reason}" for name, (_, reason) in files.items()] + ["folder holds no file"]
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.splitlines() == [f"ringwatch: {tmp_path}/{reason}" for reason in reasons]


def test_a_missing_file_stops_the_run(log):
    log.write_text(TRAINING)
    result = ringwatch("diagnose", log, "no.log")
    assert (result.returncode, result.stdout, result.stderr) == (2, "", "ringwatch: no.log does not exist\n")


def test_what_a_cut_archive_holds_is_read(log):
    log.write_bytes(gzip.compress((stories.OUT_OF_MEMORY + TRAINING * 50).encode())[:-12])
    result = ringwatch("diagnose", log)
    assert result.returncode == 1
    assert "is cut short or damaged; the part before that was read" in result.stderr


def test_health_is_not_claimed_while_a_log_cannot_be_read(log, tmp_path):
    log.write_text(TRAINING)
    (tmp_path / "empty").touch()
    assert ringwatch("diagnose", tmp_path).returncode == 0
    (tmp_path / "rank\n1").symlink_to("unmounted")
    result = ringwatch("diagnose", tmp_path)
    assert result.returncode == 3
    assert rf"{tmp_path}/rank\n1 cannot be read" in result.stderr


def test_a_linked_directory_is_named_and_read_on_request(tmp_path):
    for folder in ("job", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "elsewhere/0.log.bz2").write_bytes(bz2.compress(stories.OUT_OF_MEMORY.encode(), 1))
    (tmp_path / "job/node2").symlink_to("../elsewhere")
    assert "node2 is a link to a directory" in ringwatch("diagnose", tmp_path / "job").stderr
    assert run(tmp_path / "job/node2")[0] == 1


def test_closed_standard_input_is_bad_input():
    result = subprocess.run(["sh", "-c", '"$0" diagnose <&-', RINGWATCH], capture_output=True, check=False)
    assert (result.returncode, result.stderr) == (2, b"ringwatch: standard input is closed\n")


def test_the_summary_fits_the_terminal(log):
    log.write_text("Loading the data set\n")
    assert max(map(len, ringwatch("diagnose", log, COLUMNS="80").stdout.splitlines())) <= 80


def test_control_characters_never_reach_the_terminal(tmp_path):
    hostile = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e\x08\x7f\\u001b[1A\\u0007"
    line = f"{hostile}[rank1]: Connect to a{hostile}b<1> failed : Connection refused {hostile}\n"
    (tmp_path / "job\x1b[2J.log").write_text(TRAINING * 20 + line)
    (tmp_path / "empty\x07.log").touch()
    for_people, for_programs = ringwatch("diagnose", tmp_path), ringwatch("diagnose", tmp_path, "--json")
    (finding,) = json.loads(for_programs.stdout)["findings"]
    assert finding["cause"] == "bootstrap_refused"
    for text in (for_people.stdout, for_people.stderr, *map(str, finding.values())):
        assert text.replace("\n", "").isprintable()
