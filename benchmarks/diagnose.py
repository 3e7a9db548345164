"""`ringwatch diagnose` on large logs, beside `grep -cE` with the same keywords."""

import os
import re
import subprocess

from benchmarks.figure import Figure
from ringwatch.diagnose.search import KEYWORDS
from tests.labs.agent import RINGWATCH

GB = 10**9
RUNS = 3
MAX_TIMES_GREP, MAX_MIB, MAX_GROWTH = 2, 100, 5

TRAINING = (
    "[2025-03-02 10:{0:02}:07,{1:03}] [INFO] epoch 3, step {2}, loss: 0.{1:03}, lr: 3.0e-04, 1.{1} s/batch\n"
    "node{0}:70:81 [3] NCCL INFO AllReduce: opCount {2:x} sendbuff 0x7f{2:08x} count 4096 datatype 7 op 0\n"
    "[rank{0}]: reading shard /data/corpus/part-{2:07}.parquet, {1} MiB, from the cache\n"
)
RETRIES = (
    "W0302 10:{0:02}:07.{1:06} 70 gen_comm_id_helper.cc:120] connect addr=10.0.0.2:6071 failed {2} times "
    "with reason: Connection refused retry after 3 seconds\n"
)
FAILURE = b"node7:70:81 [3] include/alloc.h:178 NCCL WARN Cuda failure 2 'out of memory' "
LOGS = {
    "a training log": TRAINING,
    "one enormous line": TRAINING.replace("\n", " "),
    "a log in which every line is a symptom": RETRIES,
    "a log whose loss is never a number": TRAINING.replace("loss: 0.", "loss: nan "),
    "a log in which every line is coloured": re.sub(r"(?m)^.+$", "\x1b[36m\\g<0>\x1b[0m", TRAINING),
}


def write_log(path, template, size):
    """The failure is in the middle, so that no sample of either end would find it."""
    block = "".join(template.format(step % 60, step % 1000, step) for step in range(10_007)).encode()
    with path.open("wb") as file:
        for half in (FAILURE, b""):
            file.writelines([block] * round(size / 2 / len(block)))
            file.write(half)


def measure(*command):
    """The best of a few runs' CPU seconds, which other work disturbs least; peak MiB; and the output."""
    seconds, peak = [], 0
    for _ in range(RUNS):
        # grep is slower in any other locale, and stops at the first match if its output is /dev/null.
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"LC_ALL": "C"}) as process:
            output = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
        seconds.append(usage.ru_utime + usage.ru_stime)
        peak = max(peak, usage.ru_maxrss / 1024)
    return min(seconds), peak, output


def diagnose(path):
    seconds, peak, output = measure(RINGWATCH, "diagnose", path)
    assert output.startswith(b"Cause: gpu_out_of_memory"), output
    return seconds, peak


def run(folder):
    path, patterns = folder / "job.log", folder / "keywords"
    patterns.write_bytes(b"\n".join(re.sub(rb"[][\\.*+?(){}|^$]", rb"\\\g<0>", each) for each in KEYWORDS))
    for name, template in LOGS.items():
        write_log(path, template, GB)
        seconds, peak = diagnose(path)
        if "\n" in template:
            grep = measure("grep", "-cE", "-f", patterns, path)[0]
            measured = f"{seconds:.1f} s of CPU, {seconds / grep:.2f} times grep's"
            goal, met = f"at most {MAX_TIMES_GREP} times grep's", seconds <= MAX_TIMES_GREP * grep
        else:  # grep holds a whole line in memory, and stops at its first match
            write_log(path, template, GB // 4)
            growth = seconds / diagnose(path)[0]
            measured = f"{seconds:.1f} s of CPU, {growth:.1f} times that of a quarter of it"
            goal, met = f"at most {MAX_GROWTH} times", growth <= MAX_GROWTH
        yield Figure(
            f"diagnose on 1 GB, {name}",
            f"{measured}, in {peak:.0f} MiB",
            f"{goal}, in {MAX_MIB} MiB",
            met and peak <= MAX_MIB,
        )
