"""Running jobs under real agents: ranks of NVIDIA's libnccl on the stand-ins, and what can happen to them."""

import contextlib
import ctypes
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.labs.agent import TOKEN, clean_environment, ringwatch
from tests.labs.cluster import nccl_cluster
from tests.labs.job_rank import FOR_ALL, Seat, seats
from tests.labs.support import REPOSITORY, wait_for

CULPRIT = 2  # the rank that scenes happen to
FAULTS = ("died", "frozen", "absent", "cut", "stuck-gpu")
HARMLESS = (
    "healthy", "slow-host", "slow-gpu", "checkpoint", "evaluate", "idle", "suspended", "finished",
    "management-cut",
)  # fmt: skip
NCCL = {
    "PYTHONPATH": REPOSITORY / "agent/ringwatch/workers",
    "NCCL_DEBUG": "WARN",
    "NCCL_SOCKET_IFNAME": "eth0",
    "NCCL_NET": "IB",
    "NCCL_BUFFSIZE": 1 << 20,
    # The one data path that the stand-in for CUDA has.
    "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "Simple",
    "NCCL_P2P_LL_THRESHOLD": 0,
    "NCCL_MAX_NCHANNELS": 1,
    "STANDIN_NAP": 0,  # agents tell a rank that waits by its spinning
}
TIED = ("setpriv", "--pdeathsig", "KILL")
POD = ("unshare", "--pid", "--mount-proc", "--kill-child")
_PORTS = itertools.count(29500)


@contextlib.contextmanager
def job_cluster(folder, nodes=4, *, gpus=1, rails="rail0", **settings):
    """Yields agents that are not started yet, with a rail for each GPU. NVML lists what `list_ranks` says."""
    defaults = {"backend": "tcp", "interval": "3s", "probe_timeout": "1.5s", "stall_time": "6s"}
    with nccl_cluster(folder, nodes, rails=gpus, **defaults | settings) as cluster:
        for agent in cluster:
            agent.settings["rails"] = rails
        yield cluster


def list_ranks(agent, pids, gpu=0):
    """Have the node's NVML list these processes on one GPU."""
    agent.hardware.nvml.change(gpu, processes=tuple((pid, 1000) for pid in pids))


def jobs_of(agent):
    """The agent's jobs as its snapshot has them, which costs less than the command."""
    return agent.status()["jobs"]


def ask_jobs(agent):
    """Return the exit status and the output of `ringwatch jobs --json`."""
    result = ringwatch("jobs", "--json", "--agent", agent.address, RINGWATCH_TOKEN=TOKEN)
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)


def wait_for_state(agents, state, *, job=None, timeout=60):
    """Wait until each agent has the job, or its only one, in this state. Return the job."""

    def found():
        listed = [[each for each in jobs_of(agent) if job in (None, each["job"])] for agent in agents]
        return all([each["state"] for each in jobs] == [state] for jobs in listed) and listed[-1][0]

    return wait_for(found, lambda: f"{state}, not {[jobs_of(agent) for agent in agents]}", timeout, pause=0.5)


def torchrun(job, rank):
    address, port = job.name.split(":")
    return {"RANK": rank, "WORLD_SIZE": len(job.agents), "MASTER_ADDR": address, "MASTER_PORT": port}


class Job:
    """One rank on each node of a `job_cluster`, on the GPU with that index. Use it in a `with` block.

    Its shape is `flat` (an all-reduce in each step), `grid` (2 by 2 communicators) or `pipeline` (send and
    receive). With `pods`, each rank has a PID namespace. `launcher` gives a rank's variables.
    """

    def __init__(self, cluster, shape="flat", *, step=0.1, gpu=0, pods=False, launcher=torchrun, **variables):
        self._network, self.agents, self._gpu = cluster.network, list(cluster), gpu
        self.name = f"{self.agents[0].host}:{next(_PORTS)}"
        self._folder = self.agents[0].folder.parent / f"job-{self.name}"
        self._folder.mkdir()
        (self._folder / "seats").write_bytes(bytes(ctypes.sizeof(Seat) * len(self.agents)))
        self._seats = seats(self._folder, len(self.agents))
        script = Path(__file__).with_name("job_rank.py")
        self._command = [*TIED, *POD * pods, sys.executable, script, self._folder, shape, str(step)]
        self._launcher, self._variables, self._pods = launcher, variables, pods
        self._children, self.pids = [], []

    def __enter__(self):
        try:
            self._children = [self._start(rank, agent) for rank, agent in enumerate(self.agents)]
            self.wait_for_steps(2, timeout=180)
            self.pids = [_child_of(each.pid) if self._pods else each.pid for each in self._children]
            for agent, pid in zip(self.agents, self.pids, strict=True):
                _give_way(pid)
                list_ranks(agent, [pid], self._gpu)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for agent, child in zip(self.agents, self._children, strict=False):
            child.kill()
            child.wait()
            list_ranks(agent, [], self._gpu)
        self._network.repair()

    @property
    def steps(self):
        return min(seat.step for seat in self._seats)

    def wait_for_steps(self, count, timeout=60):
        def has_stepped():
            assert all(child.poll() is None for child in self._children), self._log()
            return self.steps >= goal

        goal = self.steps + count
        wait_for(has_stepped, lambda: f"{count} steps:\n{self._log()}", timeout)

    def play(self, scene, rank=CULPRIT):
        """Start one of FAULTS or HARMLESS. It takes hold within a few steps, and lasts until `heal`."""
        assert scene in (*FAULTS, *HARMLESS), scene
        if scene == "died":
            os.kill(self.pids[rank], signal.SIGKILL)
            list_ranks(self.agents[rank], [], self._gpu)
        elif scene == "cut":
            self._network.blackhole(rank + 1)
        elif scene == "management-cut":
            self._network.cut_management(rank + 1)
        elif scene != "healthy":
            self._seats[0 if scene.encode() in FOR_ALL else rank].order = scene.encode()

    def heal(self):
        """Let the job go on, which it can unless a rank has ended or NCCL has given up."""
        self._network.repair()
        for seat, pid in zip(self._seats, self.pids, strict=True):
            seat.order, seat.pause_at = b"", 0
            os.kill(pid, signal.SIGCONT)

    def _start(self, rank, agent):
        hardware = agent.hardware
        own = {
            "LAB_RANK": rank,
            "LAB_SIZE": len(self.agents),
            "NCCL_HOSTID": agent.name,
            "NCCL_IB_HCA": "mlx5_0",
            "CUDA_VISIBLE_DEVICES": hardware.nvml.gpus[self._gpu].uuid,
        }
        variables = hardware.environment | NCCL | own | self._launcher(self, rank) | self._variables
        with (self._folder / "log").open("a") as log:
            command = [*agent.wrapper, *self._command]
            return subprocess.Popen(command, env=clean_environment(**variables), stdout=log, stderr=log)

    def _log(self):
        return (self._folder / "log").read_text()


def _child_of(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


def _give_way(pid):
    """Waiting ranks spin, and the agents need the CPU."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, int(thread.name), 19)
