"""Seeded trouble for a live cluster. The seed fixes what is done, and the machine how it interleaves."""

import contextlib
import os
import random
import signal
import time
from collections import Counter

from tests.labs.cluster import Fault
from tests.labs.network import Network

ELDER = 1  # this node's agent is never ended, so that what it leaks adds up
LINK_FAULTS = (Network.blackhole, Network.drop_sent_by, Network.pull_cable, Network.shrink_switch_mtu)
LONGEST_PAUSE = 2  # seconds between two blows; longer than a probe's deadline


class Chaos:
    def __init__(self, cluster, rails, seed):
        self._cluster = cluster
        self._rails = rails
        self._rng = random.Random(seed)
        self.truth = set()
        self.bereaved = set()  # the nodes that have lost a worker
        self.pulls = Counter()  # of each cable
        self._story = []

    def storm(self, blows):
        """Strike agents, and swap the broken links on the way. Only those links are broken afterwards."""
        kinds = [self._kill, self._kill_workers, self._freeze, self._partition, self._restart]
        chosen = self._rng.sample(kinds * -(-blows // len(kinds)), blows)
        swap_at = self._rng.randrange(blows)
        with contextlib.ExitStack() as troubles:
            for place, blow in enumerate(chosen):
                if place == swap_at:
                    self._swap_broken_links()
                troubles.enter_context(blow())
                time.sleep(self._rng.uniform(0, LONGEST_PAUSE))
                if self._rng.random() < 0.5:
                    troubles.close()
        for agent in self._cluster:
            agent.wait_until_ready()

    def repair(self):
        self._cluster.network.repair()
        self.truth = set()
        self._tell("repair")

    def _swap_broken_links(self):
        """One port on a rail at most, so that there are witnesses."""
        self.repair()
        for rail in self._rng.sample(range(self._rails), self._rng.randint(1, self._rails)):
            fault, node = self._rng.choice(LINK_FAULTS), self._rng.choice(list(self._cluster.agents))
            fault(self._cluster.network, node, rail)
            self.truth.add(Fault(f"node{node}", f"rail{rail}"))
            self.pulls[f"node{node}", f"rail{rail}"] += fault is Network.pull_cable
            self._tell(f"{fault.__name__} node{node} rail{rail}")

    @contextlib.contextmanager
    def _kill(self):
        agent = self._pick("kill", spare=ELDER)
        agent.stop(signal.SIGKILL)
        yield
        if agent.has_exited:
            agent.start(wait=False)

    @contextlib.contextmanager
    def _restart(self):
        agent = self._pick("restart", spare=ELDER)
        agent.stop()
        agent.start(wait=False)
        yield

    @contextlib.contextmanager
    def _kill_workers(self):
        agent = self._pick("kill the workers of")
        deadline = time.monotonic() + LONGEST_PAUSE  # an agent that is down or frozen starts none
        while not (workers := agent.workers("tcp")) and time.monotonic() < deadline:
            time.sleep(0.01)
        self.bereaved.add(agent.name)
        for pid in workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        yield

    @contextlib.contextmanager
    def _freeze(self):
        process = self._pick("freeze").process
        process.send_signal(signal.SIGSTOP)
        yield
        process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def _partition(self):
        """Some agents hear nothing of the others. The rails carry on."""
        hosts = list(self._cluster.network.hosts.values())
        apart = self._rng.sample(hosts, self._rng.randint(1, len(hosts) // 2))
        others = ", ".join(host.address for host in hosts if host not in apart)
        table = f"ip partition{len(self._story)}"
        self._tell(f"partition {' '.join(host.name for host in apart)}")
        chain = f"type filter hook input priority 0; ip saddr {{ {others} }} drop;"
        for host in apart:
            host.run(f"nft 'table {table} {{ chain input {{ {chain} }}; }}'")
        yield
        for host in apart:
            host.run(f"nft delete table {table}")

    def _pick(self, deed, spare=None):
        agent = self._cluster[self._rng.choice([each for each in self._cluster.agents if each != spare])]
        self._tell(f"{deed} {agent.name}")
        return agent

    def _tell(self, deed):
        self._story.append(deed)
        print(time.strftime("%T", time.gmtime()), deed)  # noqa: T201 - pytest shows it beside a failure
