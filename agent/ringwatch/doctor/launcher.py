"""Checks what a launcher needs: ranks that add up, and ssh to the hosts of its host file."""

import asyncio
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ringwatch.config.settings import SettingsError
from ringwatch.doctor.check import CheckResult, judged, not_checked
from ringwatch.isolation import WorkerError, output_of
from ringwatch.model.catalogue.job import LAUNCHER_SSH_FAILED, RANK_NEVER_JOINED
from ringwatch.model.text import counted, first_few

RANKS, SSH = "Ranks", "ssh"
MAX_HOSTS, MAX_NAMED, AT_ONCE = 64, 4, 8
MAX_HOSTFILE_BYTES = 1 << 20
CONNECT_TIMEOUT = 5
# Each number of a process or a node, with the count that it must be below.
COUNTED = (
    ("RANK", "WORLD_SIZE"),
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("NODE_RANK", "NNODES"),
    ("PET_NODE_RANK", "PET_NNODES"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
)


def ranks_check(environment: Mapping[str, str]) -> CheckResult:
    numbers = {name: int(text) for name, text in environment.items() if text.isdecimal() and len(text) < 10}
    if not (sizes := [f"{size}={numbers[size]}" for _, size in COUNTED if size in numbers]):
        return not_checked(RANKS, "the environment has no WORLD_SIZE or NNODES")
    return judged(RANKS, ", ".join(sizes), map(RANK_NEVER_JOINED.found, _miscounts(numbers)))


def _miscounts(numbers: Mapping[str, int]) -> Iterator[str]:
    for rank, size in COUNTED:
        if rank in numbers and size in numbers and numbers[rank] >= numbers[size]:
            yield f"{rank}={numbers[rank]} is not below {size}={numbers[size]}; they count from 0"
    for size in ("NNODES", "PET_NNODES"):
        if numbers.get(size, 0) > numbers.get("SLURM_JOB_NUM_NODES", numbers.get(size, 0)):
            yield f"{size}={numbers[size]}, but Slurm gave the job {numbers['SLURM_JOB_NUM_NODES']}"


def read_hostfile(path: Path) -> list[str]:
    """Return the hosts of a file for Open MPI, MPICH or DeepSpeed: `node1 slots=8` or `node1:8`."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_HOSTFILE_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"--hostfile: cannot read {path}: {error.strerror}") from None
    lines = (line.partition("#")[0].split() for line in text.splitlines())
    hosts = [words[0].partition(":")[0] if words[0].count(":") == 1 else words[0] for words in lines if words]
    if not hosts or len(text) > MAX_HOSTFILE_BYTES or not all(map(str.isprintable, hosts)):
        raise SettingsError(f"--hostfile: {path} is not a list of hosts in UTF-8, of at most 1 MiB")
    return list(dict.fromkeys(hosts))


async def ssh_check(hosts: Sequence[str], timeout: float) -> CheckResult:
    if not hosts:
        return not_checked(SSH, "it takes --hostfile")
    if not shutil.which("ssh"):
        return judged(SSH, "not installed", [LAUNCHER_SSH_FAILED.found("there is no ssh on the PATH")])
    turns, tried = asyncio.Semaphore(AT_ONCE), hosts[:MAX_HOSTS]

    async def failure(host: str) -> str:
        command = ["ssh", "-n", "-oBatchMode=yes", f"-oConnectTimeout={CONNECT_TIMEOUT}", "--", host, "true"]
        try:
            async with turns, asyncio.timeout(timeout):
                await output_of(command, {})
        except WorkerError as error:
            return f"{host}: {str(error).partition(': ')[2] or error}"
        except TimeoutError:
            return f"{host}: no answer"
        return ""

    failures = list(filter(None, await asyncio.gather(*map(failure, tried))))
    findings = [LAUNCHER_SSH_FAILED.found(first_few(failures, MAX_NAMED, sentences=True))] if failures else []
    return judged(SSH, f"reaches {len(tried) - len(failures)} of {counted(len(tried), 'host')}", findings)
