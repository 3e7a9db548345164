"""Real agents drain and resume their nodes in a real Slurm, which has other names for them."""

import asyncio
import contextlib
import json
import sys
import time
from pathlib import Path

import pytest

from ringwatch.drain.slurm import SlurmBackend
from ringwatch.jobs.slurm import SlurmCommands
from ringwatch.model.drain import DrainCause
from ringwatch.model.findings import Component
from tests.agent.test_verdict import give_gpus
from tests.labs.agent import TOKEN, ringwatch
from tests.labs.cluster import nccl_cluster, tcp_cluster
from tests.labs.kmsg import KernelLog, xid
from tests.labs.local_ring import LocalRingLab
from tests.labs.nvml import h100
from tests.labs.slurm import prolog, slurm
from tests.labs.support import shell_script, wait_for

pytestmark = [pytest.mark.lab, pytest.mark.timeout(900)]

SWITCH = "10.76.0.254"
SETTINGS = {"drain": "slurm", "drain_soak": "1s", "collect_interval": "0.5s", "max_probe_bytes": "64GiB"}
BY_HAND = "second drain in a week, so it waits for a person: scontrol update NodeName=s1 State=RESUME"


class Site:
    """Slurm's s1 is ringwatch's node1, and so on. The cap is one node."""

    def __init__(self, cluster, lab, folder):
        self.cluster, self.slurm, self.folder = cluster, lab, folder

    def wait_for(self, condition, what):
        return wait_for(condition, lambda: f"{what}{self.slurm.logs()}{self.cluster.logs()}", 180, 0.2)

    def wait_for_finding(self, number, cause, words=""):
        def found():
            return [each for each in self.cluster[number].findings(cause) if words in each["evidence"]]

        return self.wait_for(found, f"{cause} with {words!r} on node{number}")[0]

    def command(self, number, *words):
        result = ringwatch(*words, "--agent", self.cluster[number].address, RINGWATCH_TOKEN=TOKEN)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def break_gpu(self, number):
        """Returns the reason to expect."""
        agent = self.cluster[number]
        gpu = agent.nvml.gpus[0]
        KernelLog(agent.folder / "kmsg").print(xid(gpu.pci_address, 79, "GPU has fallen off the bus."))
        return f"ringwatch: xid_fatal on {gpu.uuid}"

    def submit(self, node, script):
        flags = ("--parsable", f"--nodelist={node}", "--output=/dev/null")
        return self.slurm.run("sbatch", *flags, "--wrap", script).strip()

    def job_state(self, job):
        return self.slurm.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T").strip()

    def prolog_log(self):
        log = self.folder / "prolog.log"
        return log.read_text() if log.exists() else ""


@contextlib.contextmanager
def running_site(cluster, folder, *lines):
    lines += ("SchedulerParameters=nohold_on_prolog_fail,batch_sched_delay=0,sched_interval=1",)
    lines += ("BatchStartTimeout=600", "MessageTimeout=60", "RebootProgram=/bin/true")
    names = {f"s{number}": (agent.host, agent.wrapper) for number, agent in cluster.agents.items()}
    with slurm(names, address=SWITCH, lines=lines) as lab, cluster:
        site = Site(cluster, lab, folder)
        site.wait_for(lambda: all(each.status()["fitness"]["fit"] for each in cluster), "fit nodes")
        yield site


@contextlib.contextmanager
def site_with_nccl(folder, **settings):
    """NVIDIA's libnccl runs the rings between nodes, and the scripted one the ring inside node1."""
    with nccl_cluster(folder, 2, **SETTINGS | settings, interval="4s", probe_timeout="30s") as cluster:
        for agent in cluster:
            agent.nvml = agent.hardware.nvml
        agent = cluster[1]
        agent.nvml.set_gpus([*agent.nvml.gpus, h100(1)])
        agent.local_ring = LocalRingLab(folder / "local", gpus=2)
        scripted = " ".join(f"{name}={value}" for name, value in agent.local_ring.environment.items())
        python = f'case "$*" in *local_ring*) export {scripted};; esac; exec {sys.executable} "$@"'
        agent.settings |= {"python": shell_script(folder / "python", python), "local_ring_interval": "1000h"}
        with running_site(cluster, folder) as site:
            yield site


@contextlib.contextmanager
def site_with_prolog(folder):
    script = prolog(folder, "10.76.0.${SLURMD_NODENAME#s}:19476")
    with tcp_cluster(folder, 4, **SETTINGS, probe_timeout="20s") as cluster:
        for agent in cluster:
            give_gpus(agent, 1)
        with running_site(cluster, folder, f"Prolog={script}") as site:
            yield site


def test_from_a_fatal_xid_to_the_return_of_the_node(tmp_path):
    with site_with_nccl(tmp_path) as site:
        agent, lab = site.cluster[1], site.slurm
        job = site.submit("s1", f"touch {tmp_path}/runs; until [ -e {tmp_path}/end ]; do sleep 0.1; done")
        site.wait_for((tmp_path / "runs").exists, "the job to start")

        reason = site.break_gpu(1)
        site.wait_for(lambda: lab.reasons() == {"s1": reason}, "the drain")
        assert (lab.state("s1"), site.job_state(job)) == ("draining", "RUNNING")
        (tmp_path / "end").touch()
        site.wait_for(lambda: site.job_state(job) == "COMPLETED", "the job to end by itself")

        site.command(1, "silence", "--for=1h", "--reason=reseating the GPU")
        lab.slurmds["s1"].stop()
        stopped = time.time()
        agent.reboot()
        site.wait_for(lambda: time.time() > stopped + 1, "another second, in which Slurm can tell a reboot")
        lab.start_slurmd("s1", "-b")
        site.wait_for(lambda: "DOWN" in lab.run("scontrol", "show", "node", "s1"), "Slurm to see the reboot")
        site.wait_for(lambda: not agent.findings("xid_fatal"), "the reboot to end the fault")
        site.wait_for_finding(1, "node_drained", "the node is silenced")
        assert lab.reasons() == {"s1": reason}

        trials = len(agent.local_ring.trials())
        site.command(1, "silence", "--end")
        site.wait_for(lambda: not lab.reasons() and not lab.reservations(), "the resume")
        assert len(agent.local_ring.trials()) > trials

        events = iter(json.loads(site.command(1, "history", "--json"))["events"])
        expected = [
            {"kind": "xid"},
            {"kind": "drain", "cause": "xid_fatal"},
            {"kind": "silence"},
            {"kind": "boot"},
            {"kind": "silence_ended"},
            {"kind": "soak", "passed": True},
            {"kind": "resume"},
        ]
        in_order = [want for want in expected if any(want.items() <= each.items() for each in events)]
        assert in_order == expected, site.command(1, "history")

        site.break_gpu(1)
        site.wait_for(lambda: lab.reasons() == {"s1": f"{reason}; {BY_HAND}"}, "the second drain")
        assert (
            "scontrol update NodeName=s1 State=RESUME"
            in site.wait_for_finding(1, "drain_needs_person")["fix"]
        )


@pytest.mark.soak
def test_a_node_returns_although_every_partner_has_a_job(tmp_path):
    with site_with_nccl(tmp_path, backend="nccl,tcp") as site:
        site.slurm.allocate("s2")
        site.cluster[2].nvml.change(0, processes=[(4242, 500)], memory_used_mib=500)
        reason = site.break_gpu(1)
        site.wait_for(lambda: site.slurm.reasons() == {"s1": reason}, "the drain")
        site.wait_for_finding(1, "node_drained")  # a reboot before Slurm's answer would cost five minutes
        site.cluster[1].reboot()
        site.wait_for(lambda: not site.slurm.reasons(), "the resume")
        events = json.loads(site.command(1, "history", "--json"))["events"]
        assert [each.get("passed") for each in events if each["kind"] == "soak"][-1]


def test_the_cap_the_prolog_and_people(tmp_path):
    with site_with_prolog(tmp_path) as site:
        first, second = of_two_nodes_that_fail_at_once_one_is_drained(site)
        at_the_cap_the_prolog_lets_a_job_start(site, second)
        a_persons_resume_is_respected_and_frees_the_slot(site, first, second)
        a_drain_that_a_person_takes_over_is_given_up(site, second)
        site.command(first, "clear", "xid_fatal")
        without_drain_the_prolog_drains_and_requeues(site)


def of_two_nodes_that_fail_at_once_one_is_drained(site):
    with site.cluster.frozen():
        reasons = {number: site.break_gpu(number) for number in (1, 2)}
    (second,) = site.wait_for(
        lambda: [n for n in (1, 2) if site.cluster[n].findings("drain_cap_reached")], "the cap"
    )
    first = 3 - second
    site.wait_for(lambda: site.slurm.reasons() == {f"s{first}": reasons[first]}, "one drain")
    site.slurm.run("scontrol", "reconfigure")
    assert site.slurm.reservations() == {"ringwatch-drain-1": f"s{first}"}
    return first, second


def at_the_cap_the_prolog_lets_a_job_start(site, number):
    job = site.submit(f"s{number}", "true")
    site.wait_for(lambda: site.job_state(job) == "COMPLETED", "the job")
    assert "the job starts: ringwatch drains at most 1 node of 4" in site.prolog_log()
    assert f"s{number}" not in site.slurm.reasons()


def a_persons_resume_is_respected_and_frees_the_slot(site, first, second):
    site.slurm.update(f"s{first}", "State=RESUME")
    site.wait_for_finding(first, "drain_overridden")
    site.wait_for(lambda: list(site.slurm.reasons()) == [f"s{second}"], "the node that waited")
    job = site.submit(f"s{first}", "true")
    site.wait_for(lambda: site.job_state(job) == "COMPLETED", "a job on the resumed node")
    assert "a person has resumed it" in site.prolog_log()


def a_drain_that_a_person_takes_over_is_given_up(site, number):
    reason = site.slurm.reasons()[f"s{number}"] + " (ticket 7)"
    site.slurm.update(f"s{number}", "State=DRAIN", f"Reason={reason}")
    site.command(number, "clear", "xid_fatal")
    site.wait_for(lambda: not site.slurm.reservations(), "the slot to be freed")
    assert "somebody else has taken over" in site.cluster[number].log
    assert site.slurm.reasons() == {f"s{number}": reason}


def without_drain_the_prolog_drains_and_requeues(site):
    agent = site.cluster[3]
    agent.settings["drain"] = None
    agent.restart()
    reason = site.break_gpu(3)
    site.wait_for_finding(3, "xid_fatal")
    job = site.submit("s3", f"touch {site.folder}/started")
    site.wait_for(lambda: "Restarts=1" in site.slurm.run("scontrol", "show", "job", job), "the requeue")
    assert site.slurm.reasons()["s3"] == reason
    assert site.slurm.reservations() == {"ringwatch-drain-1": "s3"}
    assert not (site.folder / "started").exists()

    site.slurm.cancel(job)
    site.slurm.update("s3", "State=RESUME")
    site.wait_for(lambda: not site.slurm.reservations(), "the slot to be freed")
    the_backend_keeps_to_its_own_drain(site.slurm)


class Controller:
    def __init__(self, lab, node):
        self._found = SlurmCommands(Path("/usr/bin"), lab.environment, True, (node,)), node

    async def find_node(self):
        return self._found


def the_backend_keeps_to_its_own_drain(lab):
    """On s4, whose agent has no fault and so does not look."""

    async def check():
        backend, other = (SlurmBackend(Controller(lab, node), lambda: 100) for node in ("s4", "s3"))
        assert [(await each.read_view(with_jobs=False)).size for each in (backend, other)] == [4, 4]
        assert [await backend.take_slot(1), await other.take_slot(1)] == [True, False]
        lab.cancel(lab.allocate("s4", "--time=UNLIMITED", "--exclusive"))  # a slot keeps no job off
        lab.wait_for_state("s4", "idle")

        cause = DrainCause("netdev_down", 'é" State=DOWN\n;$(x)', Component.NETDEV)
        reason = backend.reason_for(cause, needs_person=True)
        assert await backend.drain(reason)
        view = await backend.read_view(with_jobs=False)
        assert (view.reason, view.own_reason, view.busy) == (
            reason,
            ("netdev_down", "___State_DOWN____x_", True),
            "",
        )
        assert "s4" in view.drained
        assert not await backend.drain("ringwatch: another")

        # Slurm 23.02 and later do this to a node that is switched off.
        lab.update("s4", "State=DRAIN", f"Reason={reason} : Not responding : reboot timed out")
        view = await backend.read_view(with_jobs=False)
        assert (view.reason, "s4" in view.drained) == (reason, True)
        assert await backend.resume(reason)
        assert await backend.drain(reason)

        lab.run("scontrol", "reboot", "s4")
        assert not await backend.resume(reason)
        view = await backend.read_view(with_jobs=False)
        assert (view.reason, "reboot" in view.busy) == (reason, True)

    asyncio.run(check())
