"""Diagnoses a text, in this process or with the installed command."""

import json

from ringwatch.diagnose.ranking import diagnose
from ringwatch.diagnose.search import Search, find_plainly
from tests.labs.agent import ringwatch

WARN = "node1:70:81 [0] misc/socket.cc:50 NCCL WARN "
INFO = "node1:70:81 [0] NCCL INFO "
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 8, in <module>\n'
TRAINING = "epoch 3, step 120, loss: 0.731\n"
TORCHRUN_FAILED = (
    "E0302 10:00:09.100 55 api.py:869] failed (exitcode: {}) local_rank: 1 (pid: 71) of binary: python\n"
)


def timeout(rank, sequence=41, operation="ALLREDUCE"):
    return (
        f"[E302 10:00:00.5 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective operation "
        f"timeout: WorkNCCL(SeqNum={sequence}, OpType={operation}, Timeout(ms)=600000) ran for 600011 ms\n"
    )


def joins(process, hour=9, port=6070):
    return f"I0302 {hour:02}:00:00.1 {process} tcp_utils.cc:130] Successfully connected to 10.0.0.1:{port}\n"


def matches(text, file="job.log"):
    return Search(file, find_plainly).run([text.encode()])


def findings(*texts):
    """Each text is a rank's file."""
    seen = [each for rank, text in enumerate(texts) for each in matches(text, f"log/workerlog.{rank}")]
    return diagnose(seen).findings


def causes(*texts):
    return [finding.cause for finding in findings(*texts)]


def run(*paths, **variables):
    """The installed command's exit status and findings."""
    result = ringwatch("diagnose", "--json", *paths, **variables)
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)["findings"]
