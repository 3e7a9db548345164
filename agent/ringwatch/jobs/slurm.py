"""Finds Slurm's commands, and runs them to list this node's jobs and the cluster's nodes."""

import contextlib
import functools
import os
import re
import shutil
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ringwatch import isolation
from ringwatch.blocking import ThreadRunner
from ringwatch.collectors.base import CollectorError
from ringwatch.config import host_lists
from ringwatch.config.values import PeerSource
from ringwatch.isolation import WorkerError
from ringwatch.model.node import Owner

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
    """Find Slurm's commands and this node's name in Slurm. Return None without Slurm. This blocks.

    A service's PATH seldom has a site's own build of Slurm, so it looks beside the running slurmd first.
    """
    daemons = list(_running_slurmds())
    folders = [*(each.commands_folder for each in daemons), *os.get_exec_path(environment)]
    squeue = shutil.which("squeue", path=os.pathsep.join(filter(None, folders)))
    if not squeue:
        if daemons:
            raise CollectorError("slurmd runs on this node, but squeue is neither beside it nor on the PATH")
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
    """Return the value of `-N gpu1`, `-Ngpu1` or `-DN gpu1`."""
    found = re.search(rf"\0-[bcDMsvZ]*{letter}\0?([^\0]+)", arguments)
    return found[1] if found else ""


SEARCH_TIMEOUT = 5
IDLE = re.compile(r"idle(\+(?!completing)\w+)*")  # as in idle+drain
# A suspended job keeps its GPUs while the node may read as idle: gpu:h100:2(IDX:0-1)
GRES_IN_USE = re.compile(r":[1-9]\d*[KMG]?(\(|,|$)")
NOT_A_SLURM_NODE = re.compile("Invalid node name|Could not establish a configuration source")


class SlurmController:
    """Runs Slurm's commands for `Scheduler`, the drain and `doctor`, which set the deadline."""

    def __init__(self, node_name: str, environment: Mapping[str, str] = os.environ) -> None:
        self._node_name = node_name
        self._environment = environment
        self._threads = ThreadRunner()

    async def jobs(self) -> list[Owner] | None:
        """List this node's jobs, or return None if it is no Slurm node. Raises CollectorError."""
        if not (commands := await self.find_commands()):
            return None
        try:
            return await self._jobs(commands)
        except WorkerError as error:
            if not commands.has_slurmd and NOT_A_SLURM_NODE.search(str(error)):
                return None
            raise CollectorError(f"cannot list this node's Slurm jobs: {error}") from None

    async def find_node(self) -> tuple[SlurmCommands, str] | None:
        """Return Slurm's commands and its one name for this node, or None without Slurm."""
        if not (commands := await self.find_commands()):
            return None
        names = commands.node_names or await self._names_in_configuration(commands)
        if len(names) > 1 and self._node_name not in names:
            raise CollectorError(f"Slurm has several nodes here: set node_name to one of {', '.join(names)}")
        return commands, names[0] if len(names) == 1 else self._node_name

    async def find_commands(self) -> SlurmCommands | None:
        search = functools.partial(find_commands, self._environment)
        try:
            return await self._threads.run("Slurm's commands", search, SEARCH_TIMEOUT)
        except OSError as error:
            why = str(error) or "a folder on the PATH hangs"
            raise CollectorError(f"cannot look for squeue: {why}") from None

    async def _jobs(self, commands: SlurmCommands) -> list[Owner]:
        """Ask `sinfo` first, which fetches one node. An idle node then needs no `squeue`.

        `squeue --nodelist` fetches every job and node of the cluster, and filters them itself.
        """
        nodes = ",".join(commands.node_names or await self._names_in_configuration(commands))
        states = await _states(commands, nodes)
        has_gres_in_use = any(GRES_IN_USE.search(gres) for _, gres in states)
        if states and not has_gres_in_use and all(IDLE.fullmatch(state) for state, _ in states):
            return []
        listed = await run_command(
            commands, "squeue", "--noheader", "--all", f"--nodelist={nodes}", "--format=%A"
        )
        jobs = sorted(set(filter(None, map(str.strip, listed.splitlines()))))
        if has_gres_in_use and not jobs and os.geteuid() != 0:
            raise CollectorError(
                "Slurm has allocated GPUs here, and shows the job only to root (PrivateData)"
            )
        return [Owner(job=job) for job in jobs]

    async def _names_in_configuration(self, commands: SlurmCommands) -> list[str]:
        """Look the host name up in slurm.conf, as slurmd does. A dynamic node is not listed there."""
        names = []
        with contextlib.suppress(WorkerError):
            names = (await run_command(commands, "scontrol", "show", "aliases")).split()
        if self._node_name in names or not (names or commands.has_slurmd or "." in self._node_name):
            return [self._node_name]
        return names or [socket.gethostname().partition(".")[0]]


async def _states(commands: SlurmCommands, nodes: str) -> list[tuple[str, str]]:
    """Return each node's state and its used GRES, or nothing if sinfo fails. Then squeue decides."""
    columns = "--Format=StateComplete:200,GresUsed:1000"
    try:
        listed = await run_command(
            commands, "sinfo", "--noheader", "--all", "--Node", f"--nodes={nodes}", columns
        )
    except WorkerError:
        return []
    return [(state, gres.strip()) for state, _, gres in (row.partition(" ") for row in listed.splitlines())]


async def run_command(commands: SlurmCommands, name: str, *arguments: str) -> str:
    return await isolation.output_of([str(commands.folder / name), *arguments], commands.variables)


POWERED_DOWN = "~"  # to save power, so its silence is no fault


async def list_peers(slurm: SlurmController, partitions: Sequence[str]) -> list[PeerSource]:
    """List the partitions' nodes, for `peers: slurm`. The caller sets the deadline. Raises CollectorError."""
    if not (commands := await slurm.find_commands()):
        raise CollectorError("this node has no Slurm")
    peers = []
    for partition in partitions:
        # Without --Node, a node has one line however many partitions it is in.
        chosen = f"--partition={partition}" if partition else "--all"
        try:
            listed = await run_command(commands, "sinfo", "--noheader", chosen, "--format=%N|%o|%t|%G")
            found = peers_in(listed, only_gpus=not partition)
        except (WorkerError, ValueError) as error:
            raise CollectorError(f"sinfo {chosen} fails: {error}") from None
        if not found:
            raise CollectorError(f"sinfo {chosen} lists no node")
        peers += found
    return peers


def peers_in(listed: str, *, only_gpus: bool) -> list[PeerSource]:
    """Parse sinfo's output. Where Slurm knows of no GPU at all, `only_gpus` leaves no node out."""
    rows = [row for line in listed.splitlines() if len(row := line.split("|")) == 4]
    with_gpus = [row for row in rows if any(each.startswith("gpu:") for each in row[3].split(","))]
    addresses = {
        name.lower(): address.lower()
        for names, address, state, _ in (only_gpus and with_gpus) or rows
        for name in host_lists.expand(names)
        if POWERED_DOWN not in state
    }
    return [PeerSource(address, None, name=name) for name, address in sorted(addresses.items())]
