"""Finds Slurm's commands and this node's name in Slurm, with no setting.

A service's PATH seldom has a site's own build of Slurm. The running slurmd shows where that is.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ringwatch.sensors.base import SensorError

PACKAGED_SQUEUE = Path("/usr/bin/squeue")
PACKAGED_CONFIGURATIONS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/run/slurm/conf/slurm.conf",  # written by a slurmd that gets it from the controller
)
RUNS_AS_ROOT = re.compile(r"^Uid:\t0\t0\t", re.MULTILINE)


class SlurmCommands(NamedTuple):
    folder: Path
    variables: dict[str, str | None]  # for the commands; None removes one
    has_slurmd: bool
    node_names: tuple[str, ...]  # only those that a slurmd was given with -N


class _Slurmd(NamedTuple):
    node_name: str
    configuration: str = ""
    commands_folder: str = ""


def find_commands(environment: Mapping[str, str]) -> SlurmCommands | None:
    """Returns None if this machine does not use Slurm. It blocks."""
    daemons = list(_running_slurmds())
    folders = [*(each.commands_folder for each in daemons), *os.get_exec_path(environment)]
    squeue = shutil.which("squeue", path=os.pathsep.join(filter(None, folders)))
    if not squeue:
        if daemons:
            raise SensorError("slurmd runs on this node, but squeue is neither beside it nor on the PATH")
        return None
    configurations = [*(each.configuration for each in daemons), environment.get("SLURM_CONF")]
    configuration = next(filter(None, configurations), None)
    is_set_up = daemons or configuration or environment.get("SLURM_CONF_SERVER")
    if not is_set_up and _is_unused_package(Path(squeue)):
        return None
    # A user's defaults would filter the list, or send the request to another cluster.
    filters = (name for name in environment if name.startswith(("SQUEUE_", "SINFO_", "SLURM_CLUSTERS")))
    return SlurmCommands(
        folder=Path(squeue).parent,
        variables={**dict.fromkeys(filters), "SLURM_CONF": configuration},
        has_slurmd=bool(daemons),
        node_names=tuple(sorted({each.node_name for each in daemons if each.node_name})),
    )


def _is_unused_package(squeue: Path) -> bool:
    return squeue.resolve() == PACKAGED_SQUEUE and not any(map(os.path.exists, PACKAGED_CONFIGURATIONS))


def _running_slurmds() -> Iterator[_Slurmd]:
    for pid in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208 - a Path would intern every pid
        with contextlib.suppress(OSError):
            with open(f"/proc/{pid}/comm", "rb") as name:  # noqa: PTH123
                if name.read() != b"slurmd\n":
                    continue
            process = Path("/proc", pid)
            # Any user can give a process that name, and must not choose what the agent runs.
            is_root = RUNS_AS_ROOT.search((process / "status").read_text())
            if is_root and (process / "net/dev").samefile("/proc/self/net/dev"):  # one network namespace
                yield _describe(process)


def _describe(process: Path) -> _Slurmd:
    arguments = os.fsdecode((process / "cmdline").read_bytes())
    node_name = _option(arguments, "N")
    with contextlib.suppress(PermissionError):  # only root may see the rest
        if (process / "root").samefile("/"):  # the paths of another container mean nothing here
            variables = os.fsdecode((process / "environ").read_bytes())
            inherited = re.search(r"(?:^|\0)SLURM_CONF=([^\0]+)", variables)
            configuration = _option(arguments, "f") or (inherited[1] if inherited else "")
            prefix = (process / "exe").readlink().parent.parent
            return _Slurmd(
                node_name, configuration if configuration.startswith("/") else "", str(prefix / "bin")
            )
    return _Slurmd(node_name)


def _option(arguments: str, letter: str) -> str:
    """Returns the value of `-N gpu1`, `-Ngpu1` or `-DN gpu1`."""
    found = re.search(rf"\0-[bcDMsvZ]*{letter}\0?([^\0]+)", arguments)
    return found[1] if found else ""
